//! What agents do with no controller, or with no parent.

use crate::harness::*;

#[test]
fn with_no_controller_a_restarted_agent_outlives_its_best_path() {
    let mut site = Diamond::new();
    site.net.controller.kill();
    site.vendor.restart();
    let desk = site.desk();
    eventually("the cheap side carries them", || desk.reaches(API) && site.left.transits() > 0);
    assert_survives(&site.robot.to_echo, || site.left.kill());
    desk.get(API).ok();
    assert!(site.right.transits() > 0);
}

#[test]
fn with_no_controller_restarted_agents_open_a_lazy_link_from_both_ends() {
    let (mut net, echo) = (Network::new(), Backend::echo());
    let ports = [Port::free(), Port::free()];
    let mut agents = [("a", "b", &ports[0]), ("b", "a", &ports[1])].map(|(name, other, port)| {
        net.allow(name, "(*)/echo");
        net.agent(name).expose("/echo", &echo).forward(port, &format!("({other})/echo")).start()
    });
    net.ctl("link add a b --idle 100ms");
    net.controller.kill();
    agents.iter_mut().for_each(|agent| agent.kill());
    agents.iter_mut().rev().for_each(|agent| agent.restart());
    ports.iter().rev().for_each(|port| _ = port.connect().ping());
}

#[test]
fn a_control_stream_moves_when_the_parent_dies_and_returns_with_it() {
    let net = Network::new();
    let [mut parent, _uncle] = ["parent", "uncle"].map(|name| net.agent(name).start());
    let child = net.agent("child").via(&parent).start();
    net.ctl("link add child uncle --idle 200ms");
    let through = || net.json("agent show child")["through"].clone();
    assert_eq!(through(), "parent");

    parent.kill();
    eventually("the stream goes through the uncle", || through() == "uncle");
    let token = net.token("child");
    child.client(&token).refused("/(uncle)/x", 403, "denied");

    parent.restart();
    eventually("the stream is back with the parent", || through() == "parent");
    net.await_link("child", "uncle", "idle");
}
