//! Running the daemons: metrics, logs, reloading and stopping.

use serde_json::Value;

use crate::harness::*;

#[test]
fn metrics_count_flows_and_bytes_where_they_pass() {
    const LENGTH: u64 = 1 << 20;
    let site = Chain::new();
    let roles = [(&site.vendor, "origin"), (&site.cloud, "transit"), (&site.plant, "destination")];
    let (client, server) = site.robot.manual.pair(&site.robot.to_manual);
    for (agent, role) in roles {
        assert_eq!(agent.metric(&format!("flows role={role}")), 1, "{role}");
        assert_eq!(agent.metric("controller_connected"), 1);
    }
    std::thread::scope(|scope| {
        scope.spawn(|| client.pour(1, |sent| sent < LENGTH as usize));
        server.drain();
    });
    drop((client, server));
    for (agent, role) in roles {
        agent.await_metric(&format!("flows role={role}"), 0);
        assert_eq!(agent.metric(&format!("flows_total role={role}")), 1, "{role}");
    }
    let bytes = |way, neighbour| site.cloud.metric(&format!("link_{way}_bytes_total neighbour={neighbour}"));
    eventually("the bytes are counted", || {
        bytes("received", "vendor.example").min(bytes("sent", "plant.example")) >= LENGTH
    });
    assert!(bytes("sent", "vendor.example") < LENGTH);
}

#[test]
fn the_controller_counts_agents_and_commits_each_change_through_raft() {
    let Chain { net, plant, .. } = &mut Chain::new();
    Http::new(&net.controller.status).get("/healthz").ok();
    net.controller.await_metric("agents state=online", 3);
    net.controller.await_metric("links state=up", 2);
    let index = net.controller.metric("raft_applied_index");
    net.allow("other.example", ECHO);
    assert!(net.controller.metric("raft_applied_index") > index);
    plant.kill();
    net.controller.await_metric("agents state=offline", 1);
}

#[test]
fn a_change_is_sent_only_to_the_agents_that_it_affects() {
    let Chain { net, .. } = &Chain::new();
    let updates_for = |change: &str| {
        let before = net.controller.metric("updates_sent_total");
        net.ctl(change);
        net.controller.metric("updates_sent_total") - before
    };
    eventually("a token costs one update", || updates_for("token create desk.vendor.example") == 1);
}

#[test]
fn logs_are_json_lines_and_no_output_holds_a_secret() {
    let flags = "--log-format json --log-level trace";
    let site = Chain::on(Network::with(flags), flags, flags);
    let Chain { net, vendor, plant, token, .. } = &site;
    site.desk().get(API).ok();
    site.desk().refused("/(plant.example)/a%0Ab%22", 403, "denied");
    vendor.client(&token[..token.len() - 1]).refused(API, 401, "bad_token");
    vendor.connect(token, ECHO).run().ok();

    let mut shown =
        ["token list", "agent list", "agent show plant.example"].map(|list| net.json(list).to_string()).concat();
    for daemon in [&net.controller, vendor, plant] {
        let log = daemon.log();
        let (whole_lines, _) = log.rsplit_once('\n').expect("the daemon logs");
        for line in whole_lines.lines() {
            let entry: Value = serde_json::from_str(line).expect(line);
            assert!(entry["timestamp"].is_string() && entry["level"].is_string(), "{line}");
        }
        assert_eq!(daemon.stdout(), "");
        shown += &(log + &daemon.metrics());
    }
    for secret in [&token[..token.len() - 1], &vendor.invitation, &plant.invitation] {
        assert!(!shown.contains(secret));
    }
}

#[test]
fn a_hangup_reloads_services_and_listeners_and_keeps_open_flows() {
    let (net, old, new) = (Network::new(), Web::new(), Web::new());
    let [old_forward, new_forward, new_http] = [(); 3].map(|()| Port::free());
    net.write("plant.toml", format!("expose = ['(old.plant.example)/api={old}']"));
    net.write("vendor.toml", format!("forward = ['{old_forward}={ECHO}']"));
    let mut site = Chain::on(net, "--config vendor.toml", "--config plant.toml");
    site.net.allow("desk.vendor.example", "(*.plant.example)/api");
    site.desk().get("/(old.plant.example)/api").ok();
    old_forward.connect().ping();
    let stream = site.robot.to_echo.connect();
    stream.ping();

    site.net.write("plant.toml", format!("expose = ['(new.plant.example)/api={new}']"));
    site.net.write("vendor.toml", format!("forward = ['{new_forward}={ECHO}']\nhttp = ['{new_http}']"));
    for agent in [&mut site.plant, &mut site.vendor] {
        agent.signal(SIGHUP);
        agent.await_log("reloaded");
    }
    Http::new(&new_http).bearer(&site.token).get("/(new.plant.example)/api").ok();
    site.desk().refused("/(old.plant.example)/api", 404, "no_receiver");
    new_forward.connect().ping();
    eventually("the old port closes", || !old_forward.is_open());
    stream.ping();
}

#[test]
fn a_bad_reload_changes_nothing_and_is_logged() {
    let (net, kept, added, taken) = (Network::new(), Port::free(), Port::free(), Manual::new());
    net.write("vendor.toml", format!("forward = ['{kept}={ECHO}']"));
    let Chain { net, vendor, .. } = &mut Chain::on(net, "--config vendor.toml", "");
    for (file, words) in
        [("foward = []".into(), "foward"), (format!("forward = ['{added}={ECHO}', '{}={ECHO}']", taken.port), "in use")]
    {
        net.write("vendor.toml", file);
        vendor.signal(SIGHUP);
        vendor.await_log(words);
        kept.connect().ping();
        assert!(vendor.is_ready() && !added.is_open());
    }
}

#[test]
fn daemons_stop_promptly_and_cleanly_while_clients_hang_on() {
    let mut site = Chain::new();
    let _idle = [&site.net.listen, &site.cloud.listen, &site.vendor.http, &site.plant.status].map(Port::connect);
    let mut connection = site.desk().open().unwrap();
    let _streaming = connection.stream(&format!("{API}/mirror"), "1");
    for daemon in [&mut site.net.controller, &mut site.cloud, &mut site.vendor] {
        promptly("stopping", || daemon.stop());
    }
    site.plant.signal(SIGINT);
    promptly("stopping", || site.plant.wait().ok());
}

#[test]
fn readiness_follows_the_ownership_of_what_is_exposed() {
    let (net, echo) = (Network::new(), Backend::echo());
    let agent = net.agent("plant.example").invite("--owns lent.example").expose("(lent.example)/echo", &echo).start();
    net.ctl("agent set plant.example --disown lent.example");
    eventually("it is not ready", || !agent.is_ready());
    net.ctl("agent set plant.example --own lent.example");
    eventually("it is ready again", || agent.is_ready());
}
