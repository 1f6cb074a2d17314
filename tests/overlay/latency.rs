//! Links with a long round trip.

use std::time::Instant;

use crate::harness::*;

/// Sends the vendor's link to the cheap side through a relay.
fn relayed(site: &Diamond, delay_ms: u64) -> Relay {
    let relay = Relay::to(&site.left.listen);
    relay.set_delay(delay_ms);
    site.net.ctl(format!("link set vendor.example left.example --endpoint {relay}"));
    relay
}

#[test]
fn bulk_at_100_ms_is_not_held_down_by_the_first_window() {
    /// Twice what a flow starts with, in the half of the round trip that data spends in the relay.
    const GROWN: usize = 512 << 10;
    let site = Diamond::new();
    site.net.ctl("link remove vendor.example right.example");
    let relay = relayed(&site, 50);
    let (client, server) = site.robot.manual.pair(&site.robot.to_manual);
    let start = Instant::now();
    std::thread::scope(|scope| {
        let received = scope.spawn(|| server.drain());
        assert_eq!(client.pour(1, |_| relay.peak() < GROWN && start.elapsed() < PATIENCE), received.join().unwrap());
    });
    assert!(relay.peak() >= GROWN, "at most {} bytes were in flight", relay.peak());
}

#[test]
fn a_cost_that_follows_latency_moves_the_path() {
    let site = Diamond::new();
    let relay = relayed(&site, 0);
    site.net.ctl("link set vendor.example right.example --cost 50");
    site.net.ctl("link set vendor.example left.example --follow-latency");
    site.net.await_link("vendor.example", "left.example", "up");
    let path = || site.net.trace("vendor.example", ECHO);
    assert_mentions(&path(), &["left.example"]);

    relay.set_delay(150);
    // The jump in delay makes the link suspect for a moment, which moves the path too.
    let link = || row(&site.net.json("link list"), &[("from", "vendor.example"), ("to", "left.example")]);
    eventually("the slow side is the dearer", || link()["latency_cost"].as_u64().unwrap() > 60);
    eventually("the path has moved", || path().contains("right.example"));
    assert_eq!(link()["cost"], 1);

    site.net.ctl("link set vendor.example left.example --follow-latency=false");
    eventually("the declared cost holds again", || path().contains("left.example"));
}
