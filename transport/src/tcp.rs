//! Listening and dialling over TCP.

use std::{io, net::SocketAddr, time::Duration};

use anyhow::Context;
use overlay_proto::Endpoint;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::{dial::Whereabouts, srv::Service};

/// Room for a burst of connections. The kernel caps it at `net.core.somaxconn`.
const BACKLOG: u32 = 4096;
/// Finds peers that vanished without a word, and keeps NAT mappings alive.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(60));
/// Long enough for descriptors to free up, short enough to go unnoticed.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Accepted connections inherit these options from their listener.
fn socket(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_nodelay(true)?;
    SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE)?;
    Ok(socket)
}

pub fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let bind = || {
        let socket = socket(address)?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    bind().with_context(|| format!("cannot listen on {address}"))
}

/// Waits out errors, such as having no descriptors left.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

/// An `srv:` endpoint here names controllers.
pub async fn connect(endpoints: &[Endpoint]) -> anyhow::Result<TcpStream> {
    connect_to(Whereabouts::new(Service::Controller, endpoints)).await
}

pub async fn connect_to(whereabouts: Whereabouts<'_>) -> anyhow::Result<TcpStream> {
    whereabouts.dial(|address| async move { socket(address)?.connect(address).await }).await
}

/// Where others should dial a listener: what its owner says, or else each address that it is bound to.
pub fn advertised(bound: SocketAddr, advertise: &[Endpoint]) -> io::Result<Vec<Endpoint>> {
    if !advertise.is_empty() {
        return Ok(advertise.to_vec());
    }
    if !bound.ip().is_unspecified() {
        return Ok(vec![bound.into()]);
    }
    let mut interfaces = if_addrs::get_if_addrs()?;
    interfaces.retain(|interface| !interface.is_link_local() && (bound.is_ipv6() || interface.ip().is_ipv4()));
    if interfaces.iter().any(|interface| !interface.is_loopback()) {
        interfaces.retain(|interface| !interface.is_loopback());
    }
    Ok(interfaces.iter().map(|interface| SocketAddr::new(interface.ip(), bound.port()).into()).collect())
}
