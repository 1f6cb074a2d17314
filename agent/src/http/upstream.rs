//! An HTTP/1.1 connection that requests are sent on, one at a time.

use http::{Request, Response};
use http_body_util::{Either, Full};
use hyper::{
    body::{Body as _, Incoming},
    client::conn::{TrySendError, http1},
};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use super::{Body, MAX_BUFFER};

pub struct Upstream(http1::SendRequest<Body>);

pub struct Failure {
    pub error: hyper::Error,
    /// The request, if none of it was sent.
    pub unsent: Option<Request<Body>>,
}

impl Upstream {
    /// Some devices' servers match header names by case, which `title_case` is for.
    pub async fn over(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, title_case: bool) -> Self {
        let mut builder = http1::Builder::new();
        builder.title_case_headers(title_case).max_buf_size(MAX_BUFFER);
        let (sender, connection) =
            builder.handshake(TokioIo::new(stream)).await.expect("HTTP/1 has no handshake to fail");
        // It ends when this is dropped and the last response has been read.
        tokio::spawn(connection.with_upgrades());
        Self(sender)
    }

    pub fn is_ready(&self) -> bool {
        self.0.is_ready()
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    pub async fn send(&mut self, request: Request<Body>) -> Result<Response<Incoming>, Box<Failure>> {
        let failure =
            |mut error: TrySendError<_>| Box::new(Failure { unsent: error.take_message(), error: error.into_error() });
        self.0.try_send_request(request).await.map_err(failure)
    }
}

/// A copy of a request that is safe to send again, should a reused connection turn out to have closed.
pub fn replica(request: &Request<Body>) -> Option<Request<Body>> {
    (request.method().is_idempotent() && request.body().is_end_stream()).then(|| {
        let mut copy = Request::new(Either::Right(Full::default()));
        (*copy.method_mut(), *copy.uri_mut()) = (request.method().clone(), request.uri().clone());
        *copy.headers_mut() = request.headers().clone();
        copy
    })
}
