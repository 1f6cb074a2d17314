//! Each failure comes promptly, with its own status, and names its cause and place.

use crate::harness::*;

#[test]
fn each_cause_has_its_own_status_message_and_count() {
    let site = Chain::with("", &format!("--expose (robot.plant.example)/dead=http://{}", Port::free()));
    site.net.allow("desk.vendor.example", "(nowhere.example)/#");
    for (path, status, cause, words) in [
        ("/(nowhere.example)/api", 404, "no_route", &["nowhere.example"][..]),
        ("/(cloud.example)/api", 403, "denied", &["at vendor.example", "desk.vendor.example", "cloud.example"]),
        ("/(robot.plant.example)/absent", 404, "no_receiver", &["at plant.example", "/absent"]),
        ("/(robot.plant.example)/echo", 404, "no_receiver", &["at plant.example", "TCP"]),
        ("/(robot.plant.example)/dead", 502, "backend_refused", &["at plant.example", "refused"]),
        ("/(robot.plant.example/api", 400, "bad_request", &["at vendor.example", "')'"]),
        ("/(robot..example)/api", 400, "bad_request", &["at vendor.example", "scope"]),
    ] {
        let count =
            || [&site.vendor, &site.cloud, &site.plant].map(|a| a.metric(&format!("refusals_total cause={cause}")));
        let before = count();
        assert_mentions(&site.desk().refused(path, status, cause), words);
        assert_ne!(count(), before, "{cause} is counted");
    }
    assert_mentions(&site.vendor.client("wrong").refused(API, 401, "bad_token"), &["at vendor.example"]);
}

#[test]
fn a_refused_forwarded_connection_is_reset() {
    let targets = ["(nowhere.example)/x", "(cloud.example)/x", "(robot.plant.example)/x", "(robot.plant.example)/dead"];
    let ports = targets.map(|_| Port::free());
    let forwards: String = ports.iter().zip(targets).map(|(port, to)| format!("--forward {port}={to} ")).collect();
    let site = Chain::with(&forwards, &format!("--expose (robot.plant.example)/dead=tcp://{}", Port::free()));
    site.net.allow("vendor.example", "(nowhere.example)/#");
    for (port, target) in ports.iter().zip(targets) {
        promptly(&format!("the reset for {target}"), || port.assert_resets());
    }
    site.vendor.await_log("backend refused at plant.example");
}

#[test]
fn an_agent_that_has_stopped_is_unreachable() {
    let mut site = Chain::new();
    site.desk().get(API).ok();
    site.plant.stop();
    site.net.await_agent("plant.example", "offline");
    assert_mentions(&site.desk().refused(API, 503, "unreachable"), &["plant.example"]);
    promptly("the reset", || site.robot.to_echo.assert_resets());
    assert_eq!(site.net.trace_error("vendor.example", API)["cause"], "unreachable");
}

#[test]
fn an_agent_that_was_killed_is_unreachable() {
    let mut site = Chain::new();
    site.plant.kill();
    assert_mentions(&site.desk().refused(API, 503, "unreachable"), &["plant.example"]);
}

#[test]
fn a_link_that_nothing_answers_is_unreachable_and_down() {
    let (net, web) = (Network::new(), Web::new());
    let (near, far) = (net.agent("near.example").start(), net.agent("far.example").expose("/api", &web).start());
    net.allow("near.example", "(far.example)/#");
    let client = near.client(&net.token("near.example"));
    assert_mentions(&client.refused("/(far.example)/api", 404, "no_route"), &["at near.example", "no link"]);

    net.ctl(format!("link add near.example far.example --endpoint {}", Port::free()));
    assert_mentions(&client.refused("/(far.example)/api", 503, "unreachable"), &["at near.example", "far.example"]);
    net.await_link("near.example", "far.example", "down");
    net.ctl(format!("link set near.example far.example --endpoint {}", far.listen));
    client.get("/(far.example)/api").ok();
}

#[test]
fn a_failed_trace_says_why_and_where() {
    let Chain { net, .. } = &Chain::new();
    let error = promptly("the trace", || net.trace_error("cloud.example", "(nowhere.example)"));
    assert_eq!([&error["cause"], &error["at"]], ["no_route", "cloud.example"]);
    assert_mentions(error["detail"].as_str().unwrap(), &["nowhere.example"]);
    net.try_ctl("trace (nowhere.example) --from cloud.example").fails(&["no route at cloud.example"]);
}

#[test]
fn a_flow_crosses_sixteen_links_and_no_more() {
    let (net, web) = (Network::new(), Web::new());
    let agents: Vec<_> = (0..=17).map(|n| net.agent(&format!("n{n}.example")).expose("/api", &web).start()).collect();
    for pair in agents.windows(2) {
        net.ctl(format!("link add {} {}", pair[0].name, pair[1].name));
    }
    net.allow("n0.example", "(*)/#");
    let client = agents[0].client(&net.token("n0.example"));
    client.get("/(n16.example)/api").ok();
    client.refused("/(n17.example)/api", 508, "hop_limit");
}
