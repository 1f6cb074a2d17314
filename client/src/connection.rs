//! An open connection to a service, on which a cut never looks like an end.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tokio_rustls::client::TlsStream;

/// A two-way byte pipe to a service.
///
/// Each direction ends on its own. `shutdown` tells the service that no more is coming, and its reply can still be
/// read. A read of zero bytes means that the service finished. Any other end is an error of kind
/// [`io::ErrorKind::ConnectionReset`], and the service sees a reset if this is dropped before `shutdown`.
///
/// Writes may be buffered: `flush` before waiting for a reply.
#[derive(Debug)]
pub struct Connection(TlsStream<TcpStream>);

impl Connection {
    pub(crate) fn new(stream: TlsStream<TcpStream>) -> Self {
        Self(stream)
    }
}

/// rustls reports an end without `close_notify` as `UnexpectedEof`, which many readers take for an end of file.
fn name_cut(error: io::Error) -> io::Error {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, NotConnected, UnexpectedEof};
    match error.kind() {
        BrokenPipe | ConnectionReset | NotConnected | UnexpectedEof => {
            io::Error::new(ConnectionReset, "the connection was cut")
        }
        _ => error,
    }
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer).map_err(name_cut)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes).map_err(name_cut)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx).map_err(name_cut)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx).map_err(name_cut)
    }
}
