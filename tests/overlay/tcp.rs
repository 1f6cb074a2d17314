//! A forwarded port behaves like a direct TCP connection.

use std::{io::Write, thread, time::Duration};

use crate::harness::*;

#[test]
fn bytes_cross_both_ways_at_once() {
    let site = Chain::new();
    let stream = site.robot.to_echo.connect();
    let (sent, received) = thread::scope(|scope| {
        let received = scope.spawn(|| stream.drain());
        (stream.pour(1, |sent| sent < 32 << 20), received.join().unwrap())
    });
    assert_eq!(sent, received);
}

#[test]
fn the_server_may_speak_first() {
    let site = Chain::new();
    let client = site.robot.to_manual.connect();
    let server = site.robot.manual.accept();
    server.send("220 ready\r\n");
    client.expect("220 ready\r\n");
}

#[test]
fn either_end_can_half_close_and_still_read_the_reply() {
    let site = Chain::new();
    let pair = || site.robot.manual.pair(&site.robot.to_manual);
    let ((client, server), (other_client, other_server)) = (pair(), pair());
    for (first, second) in [(client, server), (other_server, other_client)] {
        first.send("question");
        first.finish();
        assert_eq!(second.rest(), b"question");
        let (sent, received) = thread::scope(|scope| {
            let received = scope.spawn(|| first.drain());
            (second.pour(2, |sent| sent < 1 << 20), received.join().unwrap())
        });
        assert_eq!(sent, received);
    }
}

#[test]
fn a_reset_at_one_end_is_a_reset_at_the_other() {
    let site = Chain::new();
    let pair = || site.robot.manual.pair(&site.robot.to_manual);
    let ((client, server), (other_client, other_server)) = (pair(), pair());
    for (aborting, other) in [(client, server), (other_server, other_client)] {
        aborting.send("half of a");
        aborting.abort();
        assert!(b"half of a".starts_with(&other.assert_reset()));
    }
}

#[test]
fn a_thousand_connections_share_a_link_at_once() {
    let site = Chain::new();
    let streams: Vec<_> = (0..1000).map(|_| site.robot.to_echo.connect()).collect();
    for (seed, stream) in (0..).zip(&streams) {
        stream.send(noise(seed, 1000));
    }
    for (seed, stream) in (0..).zip(&streams) {
        stream.expect(noise(seed, 1000));
    }
    assert_eq!(site.cloud.metric("flows role=transit"), 1000);
    streams.iter().for_each(Stream::finish);
    streams.iter().for_each(|stream| assert_eq!(stream.rest(), b""));
    site.cloud.await_metric("flows role=transit", 0);
}

#[test]
fn a_thousand_aborted_connections_leave_nothing_behind() {
    let site = Chain::new();
    let agents = [(&site.vendor, "origin"), (&site.cloud, "transit"), (&site.plant, "destination")];
    site.robot.to_echo.connect().ping();
    let baselines = agents.map(|(agent, _)| agent.metric("process_open_fds"));
    for number in 0..1000 {
        let stream = site.robot.to_echo.connect();
        match number % 3 {
            0 => {}
            1 => stream.send("never read back"),
            _ => _ = stream.ping(),
        }
        stream.abort();
    }
    for ((agent, role), baseline) in agents.into_iter().zip(baselines) {
        agent.await_metric(&format!("flows role={role}"), 0);
        eventually("the descriptors are back to their baseline", || agent.metric("process_open_fds") <= baseline);
    }
    site.robot.to_echo.connect().ping();
}

#[test]
fn a_reader_that_stalls_holds_up_only_its_own_sender() {
    const BUFFERED_AT_MOST: usize = 128 << 20;
    /// A write that waits this long counts as blocked. A slow machine only ends the filling early.
    const BLOCKED: Duration = Duration::from_millis(500);
    let site = Chain::new();
    let (client, server) = site.robot.manual.pair(&site.robot.to_manual);
    server.0.set_write_timeout(Some(BLOCKED)).unwrap();
    let (payload, mut sent) = (noise(3, BUFFERED_AT_MOST), 0);
    while let Ok(length) = (&server.0).write(&payload[sent..]) {
        sent += length;
        assert!(sent < BUFFERED_AT_MOST, "the agents buffer without bound");
    }
    site.robot.to_echo.connect().ping();
    site.desk().get(API).ok();
    server.finish();
    assert_eq!(client.drain(), (sent, checksum(&payload[..sent])));
}

#[test]
fn traffic_flows_while_the_controller_is_frozen() {
    let mut site = Chain::new();
    site.net.controller.signal(SIGSTOP);
    promptly("a new connection", || _ = site.robot.to_echo.connect().ping());
    promptly("a new request", || site.desk().get(API).ok());
}

#[test]
fn a_client_that_dies_with_every_buffer_full_leaves_no_flow() {
    let site = Chain::new();
    let client = site.robot.to_echo.connect();
    client.0.set_write_timeout(Some(std::time::Duration::from_millis(500))).unwrap();
    let block = noise(1, 1 << 16);
    while std::io::Write::write(&mut &client.0, &block).is_ok() {}
    client.abort();
    site.vendor.await_metric("flows role=origin", 0);
    site.plant.await_metric("flows role=destination", 0);
}
