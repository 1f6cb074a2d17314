//! An open connection moves to another path with no byte lost, or else ends in a reset.

use std::{
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread,
};

use crate::harness::*;

/// Echoes noise through a port from before `disturb` until well after it, and asserts that all of it comes back.
fn assert_survives(port: &Port, disturb: impl FnOnce()) {
    /// More than the buffers on the way hold, so that progress means that the path works.
    const STRETCH: usize = 24 << 20;
    let (stream, sent, done) = (port.connect(), AtomicUsize::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        let receiver = scope.spawn(|| stream.drain());
        let sender = scope.spawn(|| {
            stream.pour(1, |so_far| {
                sent.store(so_far, Relaxed);
                !done.load(Relaxed)
            })
        });
        let finish = OnDrop(|| done.store(true, Relaxed));
        let advance = |length| {
            let goal = sent.load(Relaxed) + length;
            eventually("the transfer goes on", || sent.load(Relaxed) >= goal || sender.is_finished());
        };
        advance(STRETCH);
        disturb();
        advance(STRETCH);
        drop(finish);
        assert_eq!(sender.join().unwrap(), receiver.join().unwrap());
    });
}

struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

#[test]
fn a_transfer_survives_the_death_of_a_transit_agent() {
    let mut site = Diamond::new();
    assert_survives(&site.robot.to_echo, || site.left.kill());
    assert!(site.right.transits() > 0);
}

#[test]
fn a_transfer_survives_a_transit_agent_that_freezes_and_thaws() {
    let mut site = Diamond::new();
    assert_survives(&site.robot.to_echo, || {
        site.left.signal(SIGSTOP);
        site.right.await_metric("flows role=transit", 1);
        site.left.signal(SIGCONT);
    });
}

#[test]
fn a_transfer_moves_to_a_cheaper_path_and_back() {
    let site = Diamond::new();
    assert_survives(&site.robot.to_echo, || {
        for (cost, onto, off) in [(20, &site.right, &site.left), (1, &site.left, &site.right)] {
            site.net.ctl(format!("link set plant.example left.example --cost {cost}"));
            onto.await_metric("flows role=transit", 1);
            off.await_metric("flows role=transit", 0);
        }
    });
}

#[test]
fn a_transfer_waits_for_the_only_transit_agent_to_restart() {
    let mut site = Chain::new();
    assert_survives(&site.robot.to_echo, || site.cloud.restart());
}

#[test]
fn a_half_closed_connection_gets_its_reply_over_another_path() {
    let mut site = Diamond::new();
    let (client, server) = site.robot.manual.pair(&site.robot.to_manual);
    client.finish();
    assert_eq!(server.rest(), b"");
    site.left.kill();
    server.send("reply");
    server.finish();
    assert_eq!(client.rest(), b"reply");
}

#[test]
fn with_no_path_left_both_ends_are_reset() {
    let mut site = Chain::with("--resume-timeout 500ms", "--resume-timeout 500ms");
    let (client, server) = site.robot.manual.pair(&site.robot.to_manual);
    site.cloud.kill();
    client.assert_reset();
    server.assert_reset();
}

#[test]
fn when_the_agent_at_one_end_is_killed_both_ends_are_reset() {
    let Chain { vendor, plant, robot, .. } = &mut Chain::with("--resume-timeout 1s", "--resume-timeout 1s");
    for agent in [vendor, plant] {
        let (client, server) = robot.manual.pair(&robot.to_manual);
        agent.kill();
        client.assert_reset();
        server.assert_reset();
        agent.restart();
    }
}

#[test]
fn a_restarted_destination_resets_the_connection_without_reopening_it() {
    let mut site = Chain::with("--resume-timeout 10m", "");
    let (client, _server) = site.robot.manual.pair(&site.robot.to_manual);
    site.plant.restart();
    client.assert_reset();
    assert!(site.robot.manual.try_accept().is_none());
}

#[test]
fn an_agent_that_stops_resets_the_flows_that_end_there() {
    let Chain { vendor, plant, robot, .. } = &mut Chain::new();
    for agent in [vendor, plant] {
        let (client, server) = robot.manual.pair(&robot.to_manual);
        promptly("stopping and resetting", || {
            agent.stop();
            client.assert_reset();
            server.assert_reset();
        });
        agent.restart();
    }
}
