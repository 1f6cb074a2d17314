//! A request stays inside its grant and its exposed prefix, however its path is spelled.

use crate::harness::*;

const CLIMBS: [&str; 14] = [
    "..",
    ".",
    "%2e%2e",
    "%2E.",
    "%252e%252e",
    "..;x",
    "..%00",
    "..%20",
    "a%2f..%2f..",
    "a\\..\\..",
    "a%5c..%5c..",
    "%EF%BC%8E%EF%BC%8E",
    "%c0%ae%c0%ae",
    "%u002e%u002e",
];

#[test]
fn the_rest_of_the_path_is_appended_to_the_longest_prefix_as_it_was_spelled() {
    let inner = Web::new();
    let site = Chain::with("", &format!("--expose (robot.plant.example)/api/v2={inner}/base"));
    let rests = ["", "/", "?q", "/a/", "/caf%C3%A9%20x", "/a%2Fb", "/a//b", "/a;v=1", "/v2x", "/v2", "/v2/x?q"];
    rests.iter().for_each(|rest| _ = site.desk().get(&format!("{API}{rest}")).ok());
    let outer = ["/", "/", "/?q", "/a/", "/caf%C3%A9%20x", "/a%2Fb", "/a//b", "/a;v=1", "/v2x"];
    assert_eq!(site.robot.web.targets(), outer);
    assert_eq!(inner.targets(), ["/base", "/base/x?q"]);
    site.desk().refused(&format!("{API}x"), 404, "no_receiver");
}

#[test]
fn a_path_that_could_climb_is_refused_at_every_way_in() {
    let site = Chain::new();
    for (client, prefix) in [(site.desk(), API), (site.desk().http2(), API), (Http::new(&site.robot.to_web), "")] {
        for climb in CLIMBS {
            client.get(&format!("{prefix}/a/{climb}/secret")).refusal(400, "bad_request");
        }
    }
    assert_eq!(site.robot.web.targets(), [""; 0]);
}

#[test]
fn a_deny_holds_for_every_spelling_at_every_way_in() {
    let site = Chain::new();
    site.net.ctl("grant deny * (robot.plant.example)/api/admin/#");
    for (client, prefix) in [(site.desk(), API), (Http::new(&site.robot.to_web), "")] {
        for rest in ["admin", "admin/x", "ADMIN", "/admin", "%61dmin", "%2561dmin", "admin;x", "admin%2Fx", "admin."] {
            client.get(&format!("{prefix}/{rest}")).refusal(403, "denied");
        }
        client.get(&format!("{prefix}/administration")).ok();
    }
    assert_eq!(site.robot.web.targets(), ["/administration"; 2]);
}

#[test]
fn each_request_on_a_connection_is_checked_against_the_grants() {
    let site = Chain::new();
    site.net.allow("narrow.vendor.example", "(robot.plant.example)/api/+/status");
    site.net.ctl("grant deny vendor.example (robot.plant.example)/api/arm/stop/#");
    let narrow = site.vendor.client(&site.net.token("narrow.vendor.example"));
    for (client, prefix) in [(narrow.clone(), API), (Http::new(&site.robot.to_web), "")] {
        let mut connection = client.open().unwrap();
        connection.get(&format!("{prefix}/arm/status")).ok();
        connection.get(&format!("{prefix}/arm/stop")).refusal(403, "denied");
    }
    for rest in ["arm/status/x", "arm%2Fstop/status", "arm/stop?/status"] {
        narrow.get(&format!("{API}/{rest}")).refusal(403, "denied");
    }
    assert_eq!(site.robot.web.targets(), ["/arm/status"; 2]);
}

#[test]
fn an_upgrade_that_the_backend_declines_opens_no_tunnel() {
    let site = Chain::new();
    site.net.ctl("grant deny * (robot.plant.example)/api/admin/#");
    let client = Http::new(&site.robot.to_web).header("connection", "upgrade").header("upgrade", "unknown");
    let mut connection = client.open().unwrap();
    connection.get("/open").ok();
    connection.get("/admin").refusal(403, "denied");
    assert_eq!(site.robot.web.targets(), ["/open"]);
}
