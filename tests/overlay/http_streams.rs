//! Bodies stream, cut ones never look whole, and upgrades pass.

use std::thread;

use http_body_util::BodyExt;
use tokio_tungstenite::tungstenite::{self, Message, client::IntoClientRequest};

use crate::harness::*;

const PLAYED: &str = "/(robot.plant.example)/played";

/// A chain with one more HTTP service, which the test plays.
fn with_played_backend() -> (Chain, Manual) {
    let backend = Manual::new();
    (Chain::with("", &format!("--expose {PLAYED}=http://{}", backend.port)), backend)
}

#[test]
fn both_bodies_stream_before_either_ends() {
    let site = Chain::new();
    for (client, prefix) in [(site.desk(), API), (site.desk().http2(), API), (Http::new(&site.robot.to_web), "")] {
        let mut connection = client.open().unwrap();
        let (request, mut reply) = connection.stream(&format!("{prefix}/mirror"), "1");
        for (received, next) in [("1", "2"), ("2", "3")] {
            assert_eq!(block_on(reply.frame()).unwrap().unwrap().into_data().unwrap(), received);
            request.send(next).unwrap();
        }
        drop(request);
        assert_eq!(block_on(reply.collect()).unwrap().to_bytes(), "3");
    }
}

#[test]
fn a_large_body_crosses_whole() {
    let (site, body) = (Chain::new(), noise(1, 24 << 20));
    for client in [site.desk(), site.desk().http2()] {
        assert_eq!(checksum(&client.post(&format!("{API}/mirror"), body.clone()).body), checksum(&body));
    }
}

#[test]
fn a_reply_that_is_cut_short_is_an_error_at_the_client() {
    let (site, backend) = with_played_backend();
    for client in [site.desk(), site.desk().http2()] {
        for framing in ["content-length: 100\r\n\r\n", "transfer-encoding: chunked\r\n\r\n64\r\n", "\r\n"] {
            let outcome = thread::scope(|scope| {
                let reply = scope.spawn(|| client.try_get(PLAYED));
                let server = backend.accept();
                server.read_through("\r\n\r\n");
                server.send(format!("HTTP/1.1 200 OK\r\n{framing}half of a"));
                server.abort();
                reply.join().unwrap()
            });
            assert!(outcome.is_err() || outcome.is_ok_and(|reply| reply.status == 502), "{framing:?}");
        }
    }
}

#[test]
fn an_upload_that_is_cut_short_never_ends_at_the_backend() {
    let (site, backend) = with_played_backend();
    let client = site.vendor.http.connect();
    let head = format!("POST {PLAYED} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {}\r\n", site.token);
    client.send(format!("{head}transfer-encoding: chunked\r\n\r\n4\r\nhalf\r\n"));
    let server = backend.accept();
    server.read_through("half\r\n");
    client.abort();
    assert_eq!(server.until_closed(), b"", "no last chunk follows");
}

#[test]
fn a_backend_that_answers_nonsense_or_nothing_is_a_bad_gateway() {
    let (site, backend) = with_played_backend();
    for answer in ["", "SSH-2.0-OpenSSH\r\n"] {
        let reply = thread::scope(|scope| {
            let reply = scope.spawn(|| site.desk().get(PLAYED));
            let server = backend.accept();
            server.read_through("\r\n\r\n");
            server.send(answer);
            server.finish();
            reply.join().unwrap()
        });
        assert_eq!(reply.status, 502, "{answer:?}");
    }
}

#[test]
fn a_backend_may_close_between_requests() {
    let site = Chain::new();
    let mut connection = site.desk().header("reply-header", "connection: close").open().unwrap();
    for _ in 0..20 {
        assert_eq!(connection.send("POST", API, noise(1, 10)).unwrap().seen()["length"], 10);
    }
}

#[test]
fn a_websocket_crosses_the_onramp_and_a_forwarded_port() {
    let site = Chain::new();
    for (port, prefix) in [(&site.vendor.http, API), (&site.robot.to_web, "")] {
        let mut request = format!("ws://{port}{prefix}/socket").into_client_request().unwrap();
        if prefix == API {
            request.headers_mut().insert("authorization", format!("Bearer {}", site.token).parse().unwrap());
        }
        let (mut socket, _) = tungstenite::client(request, port.connect().0).unwrap();
        for message in [Message::text("hello"), Message::binary(noise(1, 200_000))] {
            socket.send(message.clone()).unwrap();
            assert!(socket.read().unwrap() == message);
        }
    }
    assert_eq!(site.robot.web.targets(), ["/socket"; 2]);
}

/// Sends all of a large upload before it reads anything, as simple clients do.
fn upload(port: &Port, head: &str) -> String {
    let (client, body) = (port.connect(), noise(1, 16 << 20));
    client.send(format!("{head}\r\nhost: x\r\ncontent-length: {}\r\n\r\n", body.len()));
    client.send(body);
    client.read_through("\r\n")
}

#[test]
fn an_answer_that_comes_during_an_upload_reaches_the_client() {
    let (site, backend) = with_played_backend();
    let head = |token: &str| format!("POST {PLAYED} HTTP/1.1\r\nauthorization: Bearer {token}");
    assert_mentions(&upload(&site.vendor.http, &head("wrong")), &["401"]);
    for _ in 0..3 {
        thread::scope(|scope| {
            let status = scope.spawn(|| upload(&site.vendor.http, &head(&site.token)));
            let server = backend.accept();
            server.read_through("\r\n\r\n");
            server.send("HTTP/1.1 413 Too Large\r\nX-Old : folded\r\n line\r\ncontent-length: 0\r\n\r\n");
            drop(server);
            assert_mentions(&status.join().unwrap(), &["413"]);
        });
    }
}

#[test]
fn clients_that_leave_while_their_flows_open_leave_none_waiting() {
    let mut site = Chain::with("", "--resume-timeout 10m");
    let clients: Vec<_> = (0..20).map(|_| site.vendor.http.connect()).collect();
    site.cloud.signal(SIGSTOP);
    for client in &clients {
        client.send(format!("GET {API} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {}\r\n\r\n", site.token));
    }
    site.vendor.metrics();
    clients.into_iter().for_each(Stream::abort);
    site.vendor.metrics();
    site.cloud.signal(SIGCONT);
    eventually("requests work", || site.desk().reaches(API));
    site.plant.await_metric("flows role=destination", 0);
}
