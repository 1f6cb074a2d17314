//! Connections to the server behind an exposed service.

use std::{
    io,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use overlay_transport::{Expect, tcp, tls};
use parking_lot::Mutex;
use rustls::pki_types::{CertificateDer, ServerName, pem::PemObject};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::expose::{Expose, Tls, Trust};
use crate::{http::Upstream, socket::Socket};

/// A backend is on the agent's own network. One that is silent for this long is taken for dead.
const SILENT: Duration = Duration::from_millis(800);
/// Unless it has taken other connections meanwhile: then its queue is full, and TCP's retransmissions will get in.
const BUSY: Duration = Duration::from_secs(20);
/// Small devices take seconds for a handshake.
const HANDSHAKE: Duration = Duration::from_secs(15);
const HTTP_1: &[u8] = b"http/1.1";

pub struct Backend {
    pub expose: Expose,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    last_connected: Mutex<Option<Instant>>,
}

impl Backend {
    pub fn new(expose: Expose) -> anyhow::Result<Self> {
        let tls = expose.tls.as_ref().map(connector).transpose()?;
        Ok(Self { expose, tls, last_connected: Mutex::default() })
    }

    pub async fn connect(&self) -> anyhow::Result<Socket> {
        let patience = self.expose.timeout.unwrap_or(SILENT);
        let mut connecting = pin!(tcp::connect(std::slice::from_ref(&self.expose.endpoint)));
        let mut connected = timeout(patience, &mut connecting).await;
        if connected.is_err() && self.last_connected.lock().is_some_and(|at| at.elapsed() < patience + SILENT / 4) {
            connected = timeout(BUSY, connecting).await;
        }
        let Ok(connected) = connected else { bail!("no answer within {}", humantime::format_duration(patience)) };
        let socket = Socket::new(connected?)?;
        *self.last_connected.lock() = Some(Instant::now());
        Ok(socket)
    }

    pub async fn connect_http(&self) -> anyhow::Result<Upstream> {
        let socket = self.connect().await?;
        let Some((connector, name)) = &self.tls else { return Ok(Upstream::over(socket, true).await) };
        let secured = timeout(HANDSHAKE, connector.connect(name.clone(), socket)).await;
        Ok(Upstream::over(secured.unwrap_or(Err(io::ErrorKind::TimedOut.into())).context("TLS failed")?, true).await)
    }
}

fn connector(Tls { name, trust }: &Tls) -> anyhow::Result<(TlsConnector, ServerName<'static>)> {
    let config = match trust {
        Trust::Pin(pin) => tls::client(Expect::Pinned(*pin), None, HTTP_1)?,
        Trust::System => {
            tls::trusting(rustls_native_certs::load_native_certs().certs, HTTP_1).context("the system's CAs")?
        }
        Trust::Authority(file) => {
            let read = || tls::trusting(CertificateDer::pem_file_iter(file)?.collect::<Result<_, _>>()?, HTTP_1);
            read().with_context(|| format!("cannot use the CA {}", file.display()))?
        }
    };
    Ok((Arc::new(config).into(), name.clone().try_into().with_context(|| format!("{name:?} is not a host name"))?))
}
