//! The two ends of the demo's traffic: a robot's small web server, and a client that asks it for a page.

use std::{convert::Infallible, future::ready, net::SocketAddr};

use http_body_util::{BodyExt, Empty, Full};
use hyper::{Request, Response, StatusCode, body::Bytes, client, header, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use overlay_transport::tcp;
use serde_json::json;
use tokio::{net::TcpListener, task::JoinSet, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use super::network::LOOPBACK;

pub struct Robot {
    pub address: SocketAddr,
    _server: AbortOnDropHandle<()>,
}

impl Robot {
    pub fn start() -> anyhow::Result<Self> {
        let listener = tcp::listen(LOOPBACK.parse()?)?;
        Ok(Self { address: listener.local_addr()?, _server: AbortOnDropHandle::new(tokio::spawn(serve(listener))) })
    }
}

async fn serve(listener: TcpListener) {
    let started = Instant::now();
    let answer = service_fn(move |request: Request<_>| {
        let page = json!({"robot": "welder", "path": request.uri().path(), "uptime_s": started.elapsed().as_secs()});
        let response = Response::builder().header(header::CONTENT_TYPE, "application/json");
        let response = response.body(Full::<Bytes>::from(format!("{page}\n"))).expect("the header is valid");
        ready(Ok::<_, Infallible>(response))
    });
    let mut connections = JoinSet::new();
    loop {
        let (stream, _) = tcp::accept(&listener).await;
        let mut server = http1::Builder::new();
        // `overlayctl connect` half-closes as soon as its input ends.
        server.half_close(true).timer(TokioTimer::new());
        connections.spawn(server.serve_connection(TokioIo::new(stream), answer));
        while connections.try_join_next().is_some() {}
    }
}

pub async fn get(server: SocketAddr, path: &str, token: Option<&str>) -> anyhow::Result<(StatusCode, String)> {
    let stream = TokioIo::new(tcp::connect(&[server.into()]).await?);
    let (mut sender, connection) = client::conn::http1::handshake(stream).await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let mut request = Request::get(path).header(header::HOST, server.to_string());
    if let Some(token) = token {
        request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
    }
    let (head, body) = sender.send_request(request.body(Empty::<Bytes>::new())?).await?.into_parts();
    Ok((head.status, String::from_utf8_lossy(&body.collect().await?.to_bytes()).trim().into()))
}
