//! Grants and tokens: nothing is allowed by default, and what is taken away closes open flows.

use crate::harness::*;

#[test]
fn nothing_connects_without_a_grant_even_in_its_own_scope() {
    let (net, web, backend, port) = (Network::new(), Web::new(), Manual::new(), Port::free());
    let agent = net.agent("solo.example").expose("/api", &web).expose("/raw", &backend).forward(&port, "/raw").start();
    let client = agent.client(&net.token("solo.example"));
    for _ in 0..2 {
        client.refused("/api", 403, "denied");
        port.assert_resets();
        net.ctl("grant add solo.example (solo.example)/# --allow send,receive");
    }
    assert!(web.targets().is_empty() && backend.try_accept().is_none());
    net.allow("solo.example", "(solo.example)/#");
    client.get("/api").ok();
    backend.pair(&port);
}

#[test]
fn a_grant_matches_names_and_paths_by_pattern() {
    let Chain { net, vendor, .. } = &Chain::new();
    let client = vendor.client(&net.token("a.b.lab.vendor.example"));
    for (from, address, allowed) in [
        ("lab.vendor.example", "(robot.plant.example)/api/#", false),
        ("*.a.b.lab.vendor.example", "(robot.plant.example)/api/#", false),
        ("*.lab.vendor.example", "(plant.example)/api/#", false),
        ("*.lab.vendor.example", "(robot.plant.example)/api", false),
        ("*.lab.vendor.example", "(*.example)/+/status", true),
        ("A.B.Lab.Vendor.Example", "(robot.plant.example)/api/status/#", true),
        ("*", "(*)/#", true),
    ] {
        let id = net.allow(from, address);
        let status = client.get(&format!("{API}/status")).status;
        assert_eq!(status, if allowed { 200 } else { 403 }, "{from} {address}");
        net.ctl(format!("grant remove {id}"));
    }
    client.refused(API, 403, "denied");
}

#[test]
fn removing_a_grant_resets_its_flows_and_no_others() {
    let Chain { net, robot, vendor, token, .. } = &Chain::new();
    let mut other = vendor.connect(token, MANUAL).start();
    let other_server = robot.manual.accept();
    let (client, server) = robot.manual.pair(&robot.to_manual);
    net.ctl("grant remove vendor.example (robot.plant.example)/#");
    robot.to_manual.assert_resets();
    client.assert_reset();
    server.assert_reset();
    other.type_in("still open");
    other_server.expect("still open");
}

#[test]
fn a_deny_wins_and_resets_the_flows_that_it_covers() {
    let Chain { net, robot, .. } = &Chain::new();
    let (covered, other) = (robot.manual.pair(&robot.to_manual), robot.to_echo.connect());
    other.ping();
    let id = net.ctl(format!("grant deny *.example {MANUAL}"));
    covered.0.assert_reset();
    covered.1.assert_reset();
    robot.to_manual.assert_resets();
    other.ping();
    net.ctl(format!("grant remove {id}"));
    robot.manual.pair(&robot.to_manual);
}

#[test]
fn the_destination_enforces_policy_when_the_origin_has_not_heard() {
    let mut site = Chain::new();
    let (_client, server) = site.robot.manual.pair(&site.robot.to_manual);
    site.vendor.signal(SIGSTOP);
    let output = site.net.try_ctl("grant remove vendor.example (robot.plant.example)/# --timeout 3s");
    assert_mentions(&output.stderr, &["vendor.example"]);
    promptly("the reset", || server.assert_reset());
}

#[test]
fn revoking_a_token_closes_what_it_opened() {
    let site = Chain::new();
    let mut native = site.vendor.connect(&site.token, MANUAL).start();
    let server = site.robot.manual.accept();
    let (mut idle, mut busy) = (site.desk().open().unwrap(), site.desk().open().unwrap());
    idle.get(API).ok();
    let (_request, reply) = busy.stream(&format!("{API}/mirror"), "1");
    let forwarded = site.robot.to_echo.connect();
    forwarded.ping();

    site.net.ctl("token revoke desk.vendor.example");
    site.desk().refused(API, 401, "bad_token");
    assert!(!idle.send("GET", API, Vec::new()).is_ok_and(|reply| reply.status != 401));
    assert!(block_on(http_body_util::BodyExt::collect(reply)).is_err());
    server.assert_reset();
    native.wait().fails(&[]);
    forwarded.ping();
}

#[test]
fn a_change_of_policy_cuts_a_reply_that_is_streaming() {
    let site = Chain::new();
    let mut connections = [site.desk(), Http::new(&site.robot.to_web)].map(|client| client.open().unwrap());
    let streams = [connections[0].stream(&format!("{API}/mirror"), "1"), connections[1].stream("/mirror", "1")];
    site.net.ctl("grant deny * (robot.plant.example)/api/mirror");
    for (_request, reply) in streams {
        assert!(block_on(http_body_util::BodyExt::collect(reply)).is_err());
    }
    site.desk().get(API).ok();
}

#[test]
fn grants_and_tokens_expire_with_no_controller_and_close_their_flows() {
    let Chain { net, robot, vendor, .. } = &mut Chain::new();
    net.ctl("grant remove vendor.example (robot.plant.example)/#");
    let token = net.ctl("token create desk.vendor.example --expires 6s");
    let mut native = vendor.connect(&token, MANUAL).start();
    let native_server = robot.manual.accept();
    net.ctl(format!("grant add vendor.example {MANUAL} --allow connect --expires 5s"));
    let (client, server) = robot.manual.pair(&robot.to_manual);
    net.controller.kill();
    for stream in [client, server, native_server] {
        stream.assert_reset();
    }
    native.wait().fails(&[]);
    robot.to_manual.assert_resets();
    vendor.client(&token).refused(API, 401, "bad_token");
}

#[test]
fn revoking_an_agent_closes_its_flows_for_good() {
    let Chain { net, robot, vendor, cloud, plant, token } =
        &mut Chain::with("--resume-timeout 1s", "--resume-timeout 1s");
    let (client, server) = robot.manual.pair(&robot.to_manual);
    net.ctl("agent revoke plant.example");
    client.assert_reset();
    server.assert_reset();
    net.await_agent("plant.example", "revoked");
    net.controller.restart();
    cloud.restart();
    plant.respawn();
    plant.await_log("revoked");
    vendor.await_controller(true);
    let reply = vendor.client(token).get(API);
    assert!(reply.header("overlay-refusal").is_some() && robot.web.targets().is_empty(), "{}", reply.status);
    assert_eq!(net.trace("vendor.example", "(cloud.example)"), "vendor.example cloud.example");
}

#[test]
fn a_clients_profile_cannot_change_the_network() {
    let Chain { net, .. } = &Chain::new();
    net.ctl("token create desk.vendor.example --profile-out desk.toml");
    let before = net.json("grant list");
    net.try_ctl("grant add * (*)/# --allow connect --profile desk.toml").fails(&["operator"]);
    assert_eq!(net.json("grant list"), before);
}

#[test]
fn a_short_deny_does_not_end_a_standing_one() {
    let site = Chain::new();
    site.net.ctl("grant deny * (robot.plant.example)/api/#");
    let short = site.net.ctl("grant deny * (robot.plant.example)/api/# --expires 300ms");
    eventually("the short one has gone", || row(&site.net.json("grant list"), &[("id", &short)]).is_null());
    site.desk().refused(API, 403, "denied");
}
