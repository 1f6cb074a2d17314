//! Entering the network: dial an onramp, verify it, and ask it for a service.

use std::{io, time::Duration};

use overlay_proto::{
    Address, Endpoint, Refusal, Token, WIRE_VERSION,
    wire::{Answer, ClientHello},
};
use overlay_transport::{Expect, frame, tcp, tls};

use crate::Connection;

/// Covers a chain of lazy links that each have to be dialled.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// Why a connection did not open.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No onramp took the TCP connection.
    #[error("cannot reach an onramp")]
    Unreachable(#[source] Box<dyn std::error::Error + Send + Sync>),
    /// The onramp is not an agent of the token's network. The token was not sent.
    #[error("the token is for another network, or the onramp is not a valid agent")]
    Untrusted(#[source] io::Error),
    /// The onramp broke off, or speaks another protocol.
    #[error("the onramp did not answer as an agent's --listen port does")]
    Protocol(#[source] io::Error),
    /// An agent refused the connection, and says why.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The connection was not open within the client's timeout.
    #[error("no answer from the onramp within {0:?}")]
    Timeout(Duration),
}

/// Where to enter a network, and as whom.
#[derive(Debug, Clone)]
pub struct Client {
    onramps: Vec<Endpoint>,
    token: Token,
    timeout: Duration,
}

impl Client {
    /// A client that uses the first of `onramps` to take its connection. It dials nothing yet.
    pub fn new(onramps: impl IntoIterator<Item = Endpoint>, token: Token) -> Self {
        Self { onramps: onramps.into_iter().collect(), token, timeout: DEFAULT_TIMEOUT }
    }

    /// Sets how long opening a connection may take: 10 seconds unless set. An open one has no time limit.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Opens a connection to the TCP service at `address`, and returns once the service has accepted it.
    pub async fn connect(&self, address: &Address) -> Result<Connection, Error> {
        tokio::time::timeout(self.timeout, self.open(address)).await.map_err(|_| Error::Timeout(self.timeout))?
    }

    async fn open(&self, address: &Address) -> Result<Connection, Error> {
        let config = tls::client(Expect::AnyAgent(self.token.network), None, tls::alpn::NATIVE);
        let config = config.expect("only a client's own key can be unusable");
        let socket = tcp::connect(&self.onramps).await.map_err(|error| Error::Unreachable(error.into()))?;
        let mut stream = tls::connect(config, socket).await.map_err(handshake_error)?;
        let hello = ClientHello { version: WIRE_VERSION, token: self.token.reveal(), connect: address.to_string() };
        frame::write(&mut stream, &hello).await.map_err(Error::Protocol)?;
        let answer: Answer = frame::read(&mut stream).await.map_err(Error::Protocol)?;
        match answer.refusal {
            Some(refusal) => Err(refusal.into()),
            None => Ok(Connection::new(stream)),
        }
    }
}

fn handshake_error(error: io::Error) -> Error {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(tokio_rustls::rustls::Error::InvalidCertificate(_)) => Error::Untrusted(error),
        _ => Error::Protocol(error),
    }
}
