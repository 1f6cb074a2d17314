//! Garbage on any port harms nothing else.

use std::{io::Write, net::UdpSocket};

use crate::harness::*;

/// The starts of protocols that the ports speak, to get the noise behind them past the first check.
const OPENINGS: [&[u8]; 6] = [
    b"",
    b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03",
    b"\xff\xff\xff\xff\xff\xff\xff\xff",
    b"GET /(",
    b"POST /(robot.plant.example)/api HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n",
    b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
];

#[test]
fn garbage_on_every_port_harms_no_other_traffic() {
    let https = Port::free();
    let site = Chain::with(&format!("--https {https}"), "");
    let Chain { net, vendor, cloud, plant, robot, .. } = &site;
    let links = [&vendor.listen, &cloud.listen, &plant.listen];
    let others = [&net.listen, &net.controller.status, &vendor.http, &vendor.status, &https, &robot.to_web];
    let stream = robot.to_echo.connect();
    stream.ping();

    let mut silent = Vec::new();
    for port in links.into_iter().chain(others) {
        for opening in OPENINGS {
            for (seed, length) in (0..).zip([0, 1, 200, 100_000]) {
                let client = port.connect();
                // The daemon may close first.
                _ = (&client.0).write_all(&[opening, &noise(seed, length)].concat());
                if length < 200 {
                    silent.push(client);
                }
            }
        }
    }
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    for (port, seed) in links.into_iter().flat_map(|port| (0..200).map(move |seed| (port, seed))) {
        let quic_initial = b"\xc3\x00\x00\x00\x01\x08";
        let opening = &quic_initial[..seed as usize % 2 * quic_initial.len()];
        socket.send_to(&[opening, &noise(seed, seed as usize * 7)].concat(), port.address).unwrap();
    }

    stream.ping();
    site.desk().get(API).ok();
    Http::new(&https).bearer(&site.token).tls(&net.ca(), "localhost").get(API).ok();
    assert_eq!(vendor.connect(&site.token, ECHO).input("hello").run().ok(), "hello");
    let _newcomer = net.agent("new.example").via(cloud).start();
    assert!([&net.controller, vendor, cloud, plant].iter().all(|daemon| daemon.is_ready()));
}

#[test]
fn an_oversized_request_is_refused() {
    let site = Chain::new();
    let client = site.vendor.http.connect();
    let header = format!("authorization: Bearer {}\r\nx-large: {}", site.token, "a".repeat(2 << 20));
    _ = (&client.0).write_all(format!("GET {API} HTTP/1.1\r\nhost: x\r\n{header}\r\n\r\n").as_bytes());
    let reply = client.until_closed();
    assert!(reply.is_empty() || reply.starts_with(b"HTTP/1.1 431"), "{}", reply.escape_ascii());
    site.desk().refused(&format!("/({}.example)/api", "a".repeat(5000)), 400, "bad_request");
    assert_eq!(site.robot.web.targets(), [""; 0]);
    site.desk().get(API).ok();
}
