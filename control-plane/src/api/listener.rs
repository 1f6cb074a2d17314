//! Accepts connections, finds out who is calling, and serves each only what its role allows.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Context;
use hyper::{server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use overlay_proto::wire::{
    admin_server::AdminServer, control_server::ControlServer, enrolment_server::EnrolmentServer,
};
use overlay_transport::{
    Peer, Role,
    grpc::{ENROLMENT_PREFACE, HEARTBEAT},
    tcp,
};
use parking_lot::Mutex;
use tokio::{
    io::AsyncReadExt,
    net::{TcpListener, TcpStream},
    task::{AbortHandle, JoinSet},
    time::timeout,
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tonic::{
    Request, Status,
    service::{Interceptor, Routes, interceptor::InterceptedService},
};
use tower::ServiceExt;

use super::{admin::Administration, control::ControlStreams, enrolment::Enrolments};
use crate::network::Network;

/// Room for a handshake relayed over several slow links.
const HANDSHAKE: Duration = Duration::from_secs(20);
/// A caller with no certificate makes one call.
const ENROLMENT_VISIT: Duration = Duration::from_secs(30);
/// Connections that have shown no certificate. One more closes the oldest, so idle ones can't keep members out.
const STRANGERS: usize = 2048;
const MEMBER_STREAMS: u32 = 128;
const STRANGER_STREAMS: u32 = 4;
const STRANGER_WINDOW: u32 = 65_535;
const HEADER_BYTES: u32 = 16 << 10;
/// Holds the largest announcement.
const CONTROL_BYTES: usize = 4 << 20;
const ADMIN_BYTES: usize = 1 << 20;
const ENROLMENT_BYTES: usize = 4 << 10;

type Strangers = Arc<Mutex<BTreeMap<u64, AbortHandle>>>;

/// Never returns. Dropping it closes every connection.
pub async fn serve(listener: TcpListener, tls: TlsAcceptor, network: Arc<Network>) -> anyhow::Error {
    let admin = AdminServer::new(Administration(network.clone())).max_decoding_message_size(ADMIN_BYTES);
    let control = ControlServer::new(ControlStreams(network.clone())).max_decoding_message_size(CONTROL_BYTES);
    let routes = Routes::new(EnrolmentServer::new(Enrolments(network)).max_decoding_message_size(ENROLMENT_BYTES))
        .add_service(InterceptedService::new(admin, Only(Role::Operator)))
        .add_service(InterceptedService::new(control, Only(Role::Agent)))
        .prepare();
    let (mut connections, strangers) = (JoinSet::new(), Strangers::default());
    let mut number = 0;
    loop {
        let (stream, address) = tokio::select! {
            accepted = tcp::accept(&listener) => accepted,
            Some(_) = connections.join_next() => continue,
        };
        number += 1;
        let (tls, routes, roll) = (tls.clone(), routes.clone(), strangers.clone());
        let mut strangers = strangers.lock();
        let connection = connections.spawn(async move {
            let strike_off = || drop(roll.lock().remove(&number));
            if let Err(error) = converse(stream, tls, routes, strike_off).await {
                tracing::debug!(%address, error = format!("{error:#}"), "a connection failed");
            }
            strike_off();
        });
        strangers.insert(number, connection);
        if strangers.len() > STRANGERS
            && let Some((_, oldest)) = strangers.pop_first()
        {
            oldest.abort();
        }
    }
}

async fn converse(stream: TcpStream, tls: TlsAcceptor, routes: Routes, on_member: impl Fn()) -> anyhow::Result<()> {
    let (stream, peer) = timeout(HANDSHAKE, shake_hands(stream, tls)).await.context("the handshake")??;
    let is_member = peer.is_some();
    let service = service_fn(move |mut request: hyper::Request<_>| {
        if let Some(peer) = &peer {
            request.extensions_mut().insert(peer.clone());
        }
        routes.clone().oneshot(request)
    });
    let mut http = http2::Builder::new(TokioExecutor::new());
    http.timer(TokioTimer::new()).keep_alive_interval(HEARTBEAT).keep_alive_timeout(HEARTBEAT);
    http.max_header_list_size(HEADER_BYTES);
    if is_member {
        on_member();
        return Ok(http.max_concurrent_streams(MEMBER_STREAMS).serve_connection(TokioIo::new(stream), service).await?);
    }
    http.max_concurrent_streams(STRANGER_STREAMS).initial_connection_window_size(STRANGER_WINDOW);
    Ok(timeout(ENROLMENT_VISIT, http.serve_connection(TokioIo::new(stream), service)).await??)
}

async fn shake_hands(
    mut stream: TcpStream,
    tls: TlsAcceptor,
) -> anyhow::Result<(TlsStream<TcpStream>, Option<Arc<Peer>>)> {
    let mut first = [0];
    stream.peek(&mut first).await?;
    let only_enrols = first == [ENROLMENT_PREFACE];
    if only_enrols {
        stream.read_u8().await?;
    }
    let stream = tls.accept(stream).await?;
    let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).filter(|_| !only_enrols);
    let peer = certificate.map(|certificate| Peer::of(certificate)).transpose()?;
    Ok((stream, peer.map(Arc::new)))
}

/// Refuses other callers before their request is read.
#[derive(Clone)]
struct Only(Role);

impl Interceptor for Only {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        match request.extensions().get::<Arc<Peer>>() {
            Some(peer) if peer.role == self.0 => Ok(request),
            Some(_) => Err(Status::permission_denied(format!("this call needs an {}'s certificate", self.0.unit()))),
            None => Err(Status::permission_denied("this connection may only enrol")),
        }
    }
}
