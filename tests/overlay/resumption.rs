//! An open connection moves to another path with no byte lost, or else ends in a reset.

use crate::harness::*;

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
