//! TCP services for agents to expose. Each displays as its URL.

use std::{fmt, net};

use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

use super::{Port, Stream, eventually, wait::RUNTIME};

pub struct Backend {
    pub port: Port,
    _task: AbortOnDropHandle<()>,
}

impl Backend {
    /// Sends back what it receives, and half-closes when its client does.
    pub fn echo() -> Self {
        Self::serve(Port::free(), |mut stream| async move {
            let (mut reader, mut writer) = stream.split();
            if tokio::io::copy(&mut reader, &mut writer).await.is_ok() {
                _ = writer.shutdown().await;
            }
        })
    }

    pub(super) fn serve<F>(port: Port, handle: impl Fn(TcpStream) -> F + Send + 'static) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let listener = port.listen();
        let task = RUNTIME.spawn(async move {
            let (listener, mut connections) = (TcpListener::from_std(listener).unwrap(), JoinSet::new());
            loop {
                let (stream, _) = listener.accept().await.unwrap();
                connections.spawn(handle(stream));
            }
        });
        Self { port, _task: AbortOnDropHandle::new(task) }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tcp://{}", self.port)
    }
}

/// A service that the test plays itself.
pub struct Manual {
    pub port: Port,
    listener: net::TcpListener,
}

impl Manual {
    pub fn new() -> Self {
        let port = Port::free();
        Self { listener: port.listen(), port }
    }

    /// The next connection, if one is waiting.
    pub fn try_accept(&self) -> Option<Stream> {
        self.listener.accept().ok().map(|(stream, _)| stream.into())
    }

    #[track_caller]
    pub fn accept(&self) -> Stream {
        let mut accepted = None;
        eventually("the backend gets a connection", || {
            accepted = self.try_accept();
            accepted.is_some()
        });
        accepted.unwrap()
    }

    /// The client's and the server's end of a connection through a forwarded port, after a byte has gone each way.
    #[track_caller]
    pub fn pair(&self, forwarded: &Port) -> (Stream, Stream) {
        let (client, server) = (forwarded.connect(), self.accept());
        for (from, to) in [(&server, &client), (&client, &server)] {
            from.send("!");
            to.expect("!");
        }
        (client, server)
    }
}

impl fmt::Display for Manual {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tcp://{}", self.port)
    }
}
