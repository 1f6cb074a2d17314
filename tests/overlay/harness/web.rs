//! An HTTP backend that reports what it received.
//!
//! It answers with JSON: `method`, `target`, `headers`, and the body's `length` and `checksum`. The request headers
//! `reply-status` and `reply-header` shape the answer. A path that ends in `/mirror` streams the body back instead,
//! and a WebSocket gets its messages back.

use std::{fmt, sync::Arc};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use http_body_util::{BodyExt, Either, Full};
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use tokio_rustls::TlsAcceptor;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{handshake::derive_accept_key, protocol::Role},
};
use tokio_util::either::Either as EitherIo;

use super::{Backend, Certificate, Port, checksum};

type Targets = Arc<Mutex<Vec<String>>>;

pub struct Web {
    pub port: Port,
    scheme: &'static str,
    targets: Targets,
    _backend: Backend,
}

impl Web {
    pub fn new() -> Self {
        Self::on(Port::free())
    }

    pub fn on(port: Port) -> Self {
        Self::serve(port, None)
    }

    pub fn tls(certificate: &Certificate) -> Self {
        Self::serve(Port::free(), Some(certificate.acceptor()))
    }

    /// The target of every request so far.
    pub fn targets(&self) -> Vec<String> {
        self.targets.lock().clone()
    }

    fn serve(port: Port, tls: Option<TlsAcceptor>) -> Self {
        let (scheme, targets) = (if tls.is_some() { "https" } else { "http" }, Targets::default());
        let seen = targets.clone();
        let backend = Backend::serve(port.clone(), move |stream| {
            let (tls, seen) = (tls.clone(), seen.clone());
            async move {
                let stream = match tls {
                    None => EitherIo::Left(stream),
                    Some(tls) => match tls.accept(stream).await {
                        Ok(stream) => EitherIo::Right(stream),
                        Err(_) => return,
                    },
                };
                let service = service_fn(|request: Request<Incoming>| {
                    seen.lock().push(request.uri().to_string());
                    answer(request)
                });
                _ = http1::Builder::new().serve_connection(TokioIo::new(stream), service).with_upgrades().await;
            }
        });
        Self { port, scheme, targets, _backend: backend }
    }
}

impl fmt::Display for Web {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.scheme, self.port)
    }
}

async fn answer(mut request: Request<Incoming>) -> hyper::Result<Response<Either<Full<Bytes>, Incoming>>> {
    let upgrade = hyper::upgrade::on(&mut request);
    let (head, body) = request.into_parts();
    let values = |name: &str| head.headers.get_all(name).iter().map(|v| v.to_str().unwrap()).collect::<Vec<_>>();
    let mut reply = Response::builder().status(*values("reply-status").first().unwrap_or(&"200"));
    for (name, value) in values("reply-header").iter().map(|header| header.split_once(": ").unwrap()) {
        reply = reply.header(name, value);
    }
    let body = if let (["websocket"], [key]) = (&values("upgrade")[..], &values("sec-websocket-key")[..]) {
        reply = reply.status(101).header("connection", "upgrade").header("upgrade", "websocket");
        reply = reply.header("sec-websocket-accept", derive_accept_key(key.as_bytes()));
        tokio::spawn(echo_messages(upgrade));
        Either::Left(Full::default())
    } else if head.uri.path().ends_with("/mirror") {
        Either::Right(body)
    } else {
        let body = body.collect().await?.to_bytes();
        let headers: Map<_, Value> =
            head.headers.keys().map(|name| (name.to_string(), values(name.as_str()).join(", ").into())).collect();
        let report = json!({
            "method": head.method.as_str(),
            "target": head.uri.to_string(),
            "headers": headers,
            "length": body.len(),
            "checksum": checksum(&body),
        });
        Either::Left(report.to_string().into())
    };
    Ok(reply.body(body).unwrap())
}

/// Ends when the agent closes the connection.
async fn echo_messages(upgrade: OnUpgrade) {
    let Ok(stream) = upgrade.await else { return };
    let (sink, messages) = WebSocketStream::from_raw_socket(TokioIo::new(stream), Role::Server, None).await.split();
    _ = messages.try_filter(|message| std::future::ready(!message.is_close())).forward(sink).await;
}
