//! Which way a flow goes: longest suffix, then static before learned, then lowest cost.

use crate::harness::*;

/// Opens a few connections, and asserts that all of them cross `through` and none crosses `not`.
#[track_caller]
fn assert_flows_cross(site: &Diamond, through: &Agent, not: &Agent) {
    let before = [through.transits(), not.transits()];
    for _ in 0..5 {
        let stream = site.robot.to_echo.connect();
        stream.ping().finish();
        stream.rest();
    }
    assert_eq!([through.transits(), not.transits()], [before[0] + 5, before[1]]);
    let path = format!("vendor.example {} plant.example", through.name);
    assert_eq!(site.net.trace("vendor.example", ECHO), path);
}

#[test]
fn new_flows_take_the_cheaper_side_as_soon_as_a_cost_is_set() {
    let site = Diamond::new();
    assert_flows_cross(&site, &site.left, &site.right);
    site.net.await_link("vendor.example", "right.example", "idle");
    assert_eq!(site.vendor.metric("link_dials_total neighbour=right.example"), 0);
    for end in ["vendor.example", "plant.example"] {
        site.net.ctl(format!("link set {end} left.example --cost 20"));
        assert_flows_cross(&site, &site.right, &site.left);
        site.net.ctl(format!("link set {end} left.example --cost 1"));
        assert_flows_cross(&site, &site.left, &site.right);
    }
}

#[test]
fn requests_on_an_open_connection_follow_a_change_of_cost() {
    const BODY: u64 = 1 << 20;
    let site = Diamond::new();
    let mut connection = site.desk().open().unwrap();
    connection.get(API).ok();
    site.net.ctl("link set vendor.example left.example --cost 20");
    connection.send("POST", API, noise(1, BODY as usize)).unwrap().ok();
    let sent = |neighbour| site.vendor.metric(&format!("link_sent_bytes_total neighbour={neighbour}"));
    eventually("the body is counted", || sent("left.example") + sent("right.example") >= BODY);
    assert!(sent("right.example") >= BODY, "{} bytes went the dear way", sent("left.example"));
}

#[test]
fn a_trace_sums_the_cost_of_each_direction() {
    let Diamond { net, .. } = &Diamond::new();
    net.ctl("link set vendor.example left.example --cost 2 --reverse-cost 30");
    let trace = net.json(format!("trace {ECHO} --from vendor.example"));
    let hops = trace["hops"].as_array().unwrap();
    assert_eq!(hops.iter().map(|hop| hop["cost"].as_u64().unwrap()).collect::<Vec<_>>(), [0, 2, 3]);
    assert!(hops[2]["rtt_ms"].as_f64().unwrap() > 0.0, "{trace}");
    assert_eq!(net.trace("plant.example", "(vendor.example)"), "plant.example right.example vendor.example");
}

#[test]
fn a_static_route_beats_a_cheaper_learned_one_until_it_is_removed() {
    let site = Diamond::new();
    site.net.ctl("route add robot.plant.example --on vendor.example --via right.example --cost 100");
    assert_flows_cross(&site, &site.right, &site.left);
    assert_eq!(site.net.trace("vendor.example", "(plant.example)"), "vendor.example left.example plant.example");
    site.net.ctl("route remove robot.plant.example --on vendor.example");
    assert_flows_cross(&site, &site.left, &site.right);
}

#[test]
fn new_flows_take_the_other_side_when_one_is_gone() {
    let mut site = Diamond::new();
    site.net.ctl("link remove plant.example left.example");
    assert_flows_cross(&site, &site.right, &site.left);
    site.net.ctl("link add plant.example left.example");
    assert_flows_cross(&site, &site.left, &site.right);
    site.left.kill();
    site.desk().get(API).ok();
    assert_eq!(site.net.trace("vendor.example", ECHO), "vendor.example right.example plant.example");
}

#[test]
fn the_longest_suffix_wins_and_never_drains_to_a_broader_owner() {
    let (parents, childs) = (Web::new(), Web::new());
    let site = Chain::with("", &format!("--expose (arm.cell.plant.example)/api={parents}"));
    let Chain { net, cloud, .. } = &site;
    let (path, desk) = ("/(arm.cell.plant.example)/api", site.desk());
    net.allow("desk.vendor.example", "(*.plant.example)/#");
    desk.get(&format!("{path}/before")).ok();

    let mut cell = net.agent("cell.plant.example").via(cloud).expose(path, &childs).start();
    net.ctl("link set cell.plant.example cloud.example --cost 50");
    desk.get(&format!("{path}/after")).ok();
    assert_eq!(net.trace("vendor.example", "(a.b.plant.example)"), "vendor.example cloud.example plant.example");
    cell.stop();
    net.await_agent("cell.plant.example", "offline");
    desk.refused(path, 503, "unreachable");
    net.ctl("agent revoke cell.plant.example");
    assert!(desk.get(path).header("overlay-refusal").is_some());
    assert_eq!([parents.targets(), childs.targets()], [["/before"], ["/after"]]);
}

#[test]
fn an_agent_serves_only_the_scopes_that_it_owns() {
    let (site, web) = (Chain::new(), Web::new());
    let Chain { net, cloud, .. } = &site;
    net.allow("desk.vendor.example", "(*)/#");
    let plan = net.agent("depot.example").via(cloud).invite("--owns *.fleet.example");
    let depot = plan.expose("(van.fleet.example)/api", &web).expose("(robot.plant.example)/api", &web).spawn();
    depot.await_log("robot.plant.example");
    eventually("the owned scope is served", || site.desk().reaches("/(van.fleet.example)/api/van"));
    site.desk().get(&format!("{API}/robot")).ok();
    site.desk().refused("/(fleet.example)/api", 404, "no_route");
    assert_eq!([web.targets(), site.robot.web.targets()], [["/van"], ["/robot"]]);
}

#[test]
fn a_loop_of_static_routes_ends_in_a_refusal() {
    let Diamond { net, .. } = &Diamond::new();
    let ring = ["vendor", "left", "plant", "right", "vendor"];
    for pair in ring.windows(2) {
        net.ctl(format!("route add *.lost.example --on {}.example --via {}.example", pair[0], pair[1]));
    }
    assert_eq!(net.trace_error("vendor.example", "(x.lost.example)")["at"], "right.example");
}
