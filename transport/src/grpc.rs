//! gRPC to a controller, with TLS end to end over any byte stream.

use std::{future::ready, io, time::Duration};

use anyhow::Context;
use hyper_util::rt::TokioIo;
use overlay_proto::NetworkId;
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::transport::{Channel, Endpoint};

use crate::{Expect, Identity, tls};

/// What an agent sends ahead of the bytes that it relays for a peer with no certificate. The controller then
/// serves only enrolment on that connection. No TLS record starts with it.
pub const ENROLMENT_PREFACE: u8 = b'E';

/// Both ends ping this often, and give up after as long again without an answer.
pub const HEARTBEAT: Duration = Duration::from_secs(5);

/// A channel that lasts as long as `stream`. It never redials: the caller knows which way to try next.
pub async fn channel<S>(stream: S, network: NetworkId, identity: Option<&Identity>) -> anyhow::Result<Channel>
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let config = tls::client(Expect::Controller(network), identity, tls::alpn::GRPC)?;
    let mut stream = Some(TokioIo::new(tls::connect(config, stream).await.context("TLS with the controller failed")?));
    let once = tower::service_fn(move |_| ready(stream.take().ok_or(io::Error::from(io::ErrorKind::NotConnected))));
    let endpoint = Endpoint::from_static("http://controller")
        .http2_keep_alive_interval(HEARTBEAT)
        .keep_alive_timeout(HEARTBEAT)
        .initial_stream_window_size(1 << 20)
        .initial_connection_window_size(2 << 20);
    Ok(endpoint.connect_with_connector(once).await?)
}
