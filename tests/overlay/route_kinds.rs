//! Equal costs, anycast, default routes, and routes that end by themselves.

use std::{thread, time::Duration};

use crate::harness::*;

#[test]
fn equal_paths_share_flows() {
    let site = Diamond::new();
    for end in ["vendor.example", "plant.example"] {
        site.net.ctl(format!("link set {end} right.example --cost 1"));
    }
    let streams: Vec<_> = (0..64).map(|_| site.robot.to_echo.connect()).collect();
    streams.iter().for_each(|stream| _ = stream.ping());
    let shares = [&site.left, &site.right].map(|side| side.metric("flows role=transit"));
    assert!(shares.iter().all(|share| *share >= 8), "{shares:?}");
}

#[test]
fn the_cheapest_live_owner_serves_and_open_connections_stay_with_theirs() {
    const SERVICE: &str = "(time.example)/now";
    let (net, port) = (Network::new(), Port::free());
    let (near_backend, far_backend) = (Manual::new(), Manual::new());
    let hub = net.agent("hub").start();
    let owner =
        |name, backend| net.agent(name).via(&hub).invite("--owns time.example").expose(SERVICE, backend).start();
    let (mut near, _far) = (owner("near", &near_backend), owner("far", &far_backend));
    let _desk = net.agent("desk").via(&hub).forward(&port, SERVICE).start();
    net.allow("desk", SERVICE);
    net.ctl("link set far hub --cost 5");
    let (client, server) = near_backend.pair(&port);

    net.ctl("link set near hub --cost 9");
    far_backend.pair(&port);
    client.send("still here");
    server.expect("still here");

    net.ctl("link set near hub --cost 1");
    near.kill();
    promptly("reaching the other owner", || far_backend.pair(&port));

    near.restart();
    eventually("the near owner serves again", || net.trace("desk", SERVICE).ends_with("near"));
    client.assert_reset();
    drop(near_backend);
    far_backend.pair(&port);
}

#[test]
fn a_default_owner_gets_only_what_nobody_else_owns() {
    let site = Chain::new();
    let _gateway = site.net.agent("gateway.example").via(&site.cloud).invite("--owns *").start();
    assert_eq!(site.net.trace("vendor.example", "(elsewhere.test)"), "vendor.example cloud.example gateway.example");
    assert_eq!(site.net.trace("vendor.example", ECHO), "vendor.example cloud.example plant.example");
    assert_eq!(site.net.trace("gateway.example", ECHO), "gateway.example cloud.example plant.example");
}

#[test]
fn a_leafs_table_does_not_grow_with_the_network() {
    let site = Chain::new();
    let (leaf, hub) = (site.vendor.metric("routes"), site.cloud.metric("routes"));
    site.net.ctl("agent set plant.example --own a.test --own *.b.test");
    assert_eq!((site.vendor.metric("routes"), site.cloud.metric("routes")), (leaf, hub + 2));
}

const DETOUR: &str = "route add *.plant.example --on vendor.example --via right.example";

fn takes_the_detour(site: &Diamond) -> bool {
    let before = site.right.transits();
    site.robot.to_echo.connect().ping();
    site.right.transits() > before
}

fn has_static_route(site: &Diamond) -> bool {
    !row(&site.net.json("route list --on vendor.example"), &[("kind", "static")]).is_null()
}

#[test]
fn a_static_route_ends_on_time_with_no_controller() {
    let mut site = Diamond::new();
    site.net.ctl(format!("{DETOUR} --expires 4s"));
    assert!(takes_the_detour(&site));
    site.net.controller.kill();
    eventually("the route has ended", || !takes_the_detour(&site));
    site.net.controller.restart();
    assert!(!has_static_route(&site));
}

#[test]
fn a_static_route_ends_when_unused_but_not_under_an_open_flow() {
    const IDLE: Duration = Duration::from_secs(2);
    let mut site = Diamond::new();
    site.net.ctl(format!("{DETOUR} --idle {}s", IDLE.as_secs()));
    let stream = site.robot.to_echo.connect();
    stream.ping();
    thread::sleep(IDLE * 3 / 2);
    assert!(has_static_route(&site) && takes_the_detour(&site));

    site.net.controller.kill();
    drop(stream);
    site.vendor.await_metric("flows role=origin", 0);
    thread::sleep(IDLE * 2);
    assert!(!takes_the_detour(&site), "the agent ends it alone");
    site.net.controller.restart();
    eventually("the controller removes it", || !has_static_route(&site));
}
