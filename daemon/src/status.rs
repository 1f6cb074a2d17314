//! A daemon's metrics and readiness, and the endpoints that serve them.

use std::{convert::Infallible, sync::Arc};

use http_body_util::Full;
use hyper::{
    Request, Response, StatusCode, body::Bytes, header::CONTENT_TYPE, server::conn::http1, service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use overlay_transport::tcp;
use prometheus::{Registry, TextEncoder, core::Collector};
use tokio::{net::TcpListener, sync::watch};

/// Each daemon has its own, so that many can share a process.
#[derive(Debug, Clone)]
pub struct Status {
    registry: Registry,
    readiness: Arc<watch::Sender<Result<(), String>>>,
}

impl Default for Status {
    fn default() -> Self {
        Self { registry: Registry::new(), readiness: Arc::new(watch::Sender::new(Err("starting".into()))) }
    }
}

impl Status {
    /// Adds a metric, and gives it back for use.
    pub fn register<C: Collector + Clone + 'static>(&self, metric: prometheus::Result<C>) -> C {
        let metric = metric.expect("metric names are valid");
        self.registry.register(Box::new(metric.clone())).expect("metric names are unique");
        metric
    }

    pub(crate) fn register_process(&self) {
        let process = prometheus::process_collector::ProcessCollector::for_self();
        self.registry.register(Box::new(process)).expect("metric names are unique");
    }

    /// Ready, or why not.
    pub fn set_readiness(&self, readiness: Result<(), String>) {
        self.readiness.send_if_modified(|old| std::mem::replace(old, readiness) != *old);
    }

    pub async fn ready(&self) {
        self.readiness.subscribe().wait_for(Result::is_ok).await.expect("this holds the sender");
    }

    pub(crate) async fn serve(self, listener: TcpListener) {
        loop {
            let (stream, _) = tcp::accept(&listener).await;
            let status = self.clone();
            let service = service_fn(move |request| std::future::ready(Ok::<_, Infallible>(status.answer(&request))));
            tokio::spawn(
                http1::Builder::new().timer(TokioTimer::new()).serve_connection(TokioIo::new(stream), service),
            );
        }
    }

    fn answer<B>(&self, request: &Request<B>) -> Response<Full<Bytes>> {
        let (status, body) = match request.uri().path() {
            "/healthz" => (StatusCode::OK, "ok\n".into()),
            "/readyz" => match &*self.readiness.borrow() {
                Ok(()) => (StatusCode::OK, "ready\n".into()),
                Err(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {why}\n")),
            },
            "/metrics" => match TextEncoder::new().encode_to_string(&self.registry.gather()) {
                Ok(text) => (StatusCode::OK, text),
                Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")),
            },
            _ => (StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz\n".into()),
        };
        let response =
            Response::builder().status(status).header(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8");
        response.body(body.into()).expect("the header is valid")
    }
}
