//! What an HTTP backend sees of a request, and what the client sees of the reply.

use hyper::Version;
use serde_json::Value;

use crate::harness::*;

#[test]
fn a_request_and_its_reply_cross_in_both_versions() {
    let site = Chain::new();
    for (client, version) in [(site.desk(), Version::HTTP_11), (site.desk().http2(), Version::HTTP_2)] {
        let mut connection = client.header("x-asked", "1").header("reply-header", "x-answered: 2").open().unwrap();
        for method in ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"] {
            let body = noise(1, if method.starts_with('P') { 300_000 } else { 0 });
            let reply = connection.send(method, &format!("{API}/status?a=%20&b=../c"), body.clone()).unwrap();
            let seen = reply.seen();
            assert_eq!((reply.version, reply.header("x-answered")), (version, Some("2")));
            assert_eq!([&seen["method"], &seen["target"]], [method, "/status?a=%20&b=../c"]);
            assert_eq!([&seen["checksum"], &seen["headers"]["x-asked"]], [&checksum(&body), "1"]);
        }
        let head = connection.send("HEAD", API, Vec::new()).unwrap();
        assert_eq!(head.ok(), "");
        assert_ne!(head.header("content-length").unwrap(), "0");
    }
}

#[test]
fn a_backends_own_status_is_not_a_refusal() {
    let site = Chain::new();
    for status in [201, 204, 304, 401, 404, 503] {
        let reply = site.desk().header("reply-status", status.to_string()).get(API);
        assert_eq!((reply.status, reply.header("overlay-refusal")), (status, None));
    }
}

#[test]
fn the_backend_learns_who_asks_and_the_client_cannot_forge_it() {
    let site = Chain::new();
    let forged = ["overlay-source", "x-forwarded-prefix", "x-forwarded-host", "x-forwarded-proto"];
    let forger = forged.iter().fold(site.desk(), |client, name| client.header(name, "forged"));
    let stripper = site.desk().header("connection", forged.join(", "));
    for client in [site.desk(), forger.clone(), forger.http2(), stripper] {
        let headers = &client.get(API).seen()["headers"];
        assert_eq!(headers["host"], site.robot.web.port.to_string());
        let onramp = site.vendor.http.to_string();
        assert_eq!(forged.map(|name| &headers[name]), ["desk.vendor.example", API, &onramp, "http"]);
    }
}

#[test]
fn hop_by_hop_headers_are_dropped_both_ways() {
    let site = Chain::new();
    let dropped = [("keep-alive", "timeout=5"), ("proxy-connection", "keep-alive"), ("x-hop", "1")];
    let mut client = site.desk();
    for (name, value) in dropped.into_iter().chain([("connection", "X-Hop"), ("x-end", "1")]) {
        client = client.header(name, value).header("reply-header", format!("{name}: {value}"));
    }
    let reply = client.get(API);
    let seen = &reply.seen()["headers"];
    for (name, _) in dropped {
        assert_eq!((&seen[name], reply.header(name)), (&Value::Null, None), "{name}");
    }
    assert_eq!((seen["x-end"].as_str(), reply.header("x-end")), (Some("1"), Some("1")));
}

#[test]
fn cookies_that_http2_splits_reach_the_backend_joined() {
    let site = Chain::new();
    let seen = site.desk().http2().header("cookie", "a=1").header("cookie", "b=2").get(API).seen();
    assert_eq!(seen["headers"]["cookie"], "a=1; b=2");
}

#[test]
fn redirects_and_cookies_that_point_into_the_service_are_rewritten() {
    let web = Web::new();
    let site = Chain::with("", &format!("--expose (robot.plant.example)/app={web}/base"));
    let app = "/(robot.plant.example)/app";
    for (name, sent, expected) in [
        ("location", "/base/login?next=1", format!("{app}/login?next=1")),
        ("location", &format!("{web}/base/login"), format!("{app}/login")),
        ("content-location", "/base/item/1", format!("{app}/item/1")),
        ("location", "sibling", "sibling".into()),
        ("location", "https://login.example/base/x", "https://login.example/base/x".into()),
        ("location", "//login.example/base/x", "//login.example/base/x".into()),
        ("set-cookie", "id=1; Path=/base/x; HttpOnly", format!("id=1; Path={app}/x; HttpOnly")),
    ] {
        let client = site.desk().header("reply-status", "302").header("reply-header", format!("{name}: {sent}"));
        let reply = client.get(&format!("{app}/start"));
        assert_eq!((reply.status, reply.header(name)), (302, Some(&*expected)), "{sent}");
    }
}

#[test]
fn a_forwarded_port_serves_an_http_service_at_its_root() {
    let site = Chain::new();
    let browser = Http::new(&site.robot.to_web).header("authorization", "Basic the-devices-own");
    let seen = browser.get("/status?x=1").seen();
    assert_eq!([&seen["target"], &seen["headers"]["overlay-source"]], ["/status?x=1", "vendor.example"]);
    assert_eq!(seen["headers"]["authorization"], "Basic the-devices-own");
    let redirect =
        browser.header("reply-status", "302").header("reply-header", format!("location: {}/a", site.robot.web));
    assert_eq!(redirect.get("/").header("location"), Some("/a"));
}

#[test]
fn one_connection_carries_requests_for_different_agents() {
    let local = Web::new();
    let site = Chain::with(&format!("--expose /local={local}"), "");
    site.net.allow("desk.vendor.example", "(vendor.example)/local/#");
    let mut connection = site.desk().open().unwrap();
    for _ in 0..2 {
        connection.get("/local/near").ok();
        connection.get(&format!("{API}/far")).ok();
        connection.get("/(plant.example)/api").refusal(403, "denied");
    }
    assert_eq!([local.targets(), site.robot.web.targets()], [["/near"; 2], ["/far"; 2]]);
}

#[test]
fn concurrent_clients_each_get_their_own_replies() {
    let site = Chain::new();
    std::thread::scope(|scope| {
        for number in 0..16 {
            let name = format!("desk{number}.vendor.example");
            site.net.allow(&name, "(robot.plant.example)/api/#");
            let client = site.vendor.client(&site.net.token(&name));
            scope.spawn(move || {
                let mut connection = if number % 2 == 0 { client } else { client.http2() }.open().unwrap();
                for target in (0..50).map(|request| format!("/{number}/{request}")) {
                    let seen = connection.get(&format!("{API}{target}")).seen();
                    assert_eq!([&seen["target"], &seen["headers"]["overlay-source"]], [&target, &name]);
                }
            });
        }
    });
}
