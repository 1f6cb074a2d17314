//! Restarting any daemon with the same command line loses nothing.

use crate::harness::*;

#[test]
fn a_killed_controller_keeps_every_acknowledged_change() {
    let Chain { net, cloud, vendor, token, .. } = &mut Chain::new();
    let intent = |net: &Network| ["grant list", "token list"].map(|list| net.json(list));
    let invitation = net.ctl("invite late.example");
    net.ctl("link set vendor.example cloud.example --cost 7");
    net.ctl("route add *.elsewhere.example --on vendor.example --via cloud.example");
    let revoked = net.token("gone.vendor.example");
    net.ctl("token revoke gone.vendor.example");
    let (before, ca, profile) = (intent(net), net.ca(), std::fs::read(net.path("ctl/admin.toml")).unwrap());
    for round in 0..3 {
        let id = net.allow(&format!("round{round}.example"), "(robot.plant.example)/#");
        net.controller.restart();
        net.ctl(format!("grant remove {id}"));
    }
    net.controller.stop();
    net.controller.restart();
    net.write("ctl/admin.toml", profile);

    assert_eq!((intent(net), net.ca()), (before, ca));
    assert_eq!(row(&net.json("link list"), &[("from", "vendor.example"), ("to", &cloud.name)])["cost"], 7);
    assert_mentions(&net.ctl("route list --on vendor.example"), &["*.elsewhere.example", "static"]);
    for name in ["cloud.example", "plant.example", "vendor.example"] {
        net.await_agent(name, "online");
    }
    vendor.client(token).get(API).ok();
    vendor.client(&revoked).refused(API, 401, "bad_token");
    net.join("late", &invitation).await_ready();
}

#[test]
fn traffic_sees_nothing_of_a_controllers_restart() {
    let mut site = Chain::new();
    let (stream, desk) = (site.robot.to_echo.connect(), site.desk());
    site.net.controller.respawn();
    eventually("every agent is back", || {
        stream.ping();
        desk.get(API).ok();
        let is_back = |agent: &serde_json::Value| agent["state"] == "online";
        site.net.controller.is_ready() && site.net.json("agent list").as_array().unwrap().iter().all(is_back)
    });
    site.net.ctl("token revoke desk.vendor.example");
    desk.refused(API, 401, "bad_token");
}

#[test]
fn an_agent_that_redials_replaces_its_old_connection_at_once() {
    let mut site = Chain::new();
    site.robot.to_echo.connect().ping();
    site.plant.restart();
    promptly("the first connection", || _ = site.robot.to_echo.connect().ping());
}

#[test]
fn agents_restart_from_disk_with_no_controller() {
    let mut site = Chain::new();
    let desk = site.desk();
    site.net.controller.kill();
    let mut agents = [&mut site.vendor, &mut site.plant, &mut site.cloud];
    agents.iter_mut().for_each(|agent| agent.respawn());
    agents.iter_mut().for_each(|agent| agent.await_ready());
    eventually("requests work again", || desk.reaches(API));
    desk.refused("/(plant.example)/api", 403, "denied");
}

#[test]
fn an_agent_catches_up_on_what_changed_while_it_was_down() {
    let mut site = Chain::new();
    site.vendor.stop();
    site.net.await_agent("vendor.example", "offline");
    let revoke = site.net.try_ctl("token revoke desk.vendor.example");
    revoke.ok();
    assert_mentions(&revoke.stderr, &["vendor.example"]);
    let token = site.net.token("desk.vendor.example");
    site.vendor.restart();
    site.desk().refused(API, 401, "bad_token");
    site.vendor.client(&token).get(API).ok();
}

#[test]
fn an_enrolled_agent_starts_when_its_invitation_is_empty() {
    let net = Network::new();
    net.agent("plant.example").start().stop();
    let mut agent = net.join("plant.example", "");
    agent.await_ready();
    agent.await_log("keeping the stored identity");
}

#[test]
fn a_wrong_endpoint_for_the_parent_can_be_corrected() {
    let mut site = Chain::new();
    site.net.ctl(format!("link set plant.example cloud.example --endpoint {}", Port::free()));
    site.plant.restart();
    site.plant.await_controller(true);
    site.net.ctl(format!("link set plant.example cloud.example --endpoint {}", site.cloud.listen));
    site.desk().get(API).ok();
}
