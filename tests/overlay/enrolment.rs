//! Invitations, and joining directly or through a parent.

use std::os::unix::fs::PermissionsExt;

use crate::harness::*;

#[test]
fn an_agent_enrols_through_parents_at_any_depth() {
    let (net, web) = (Network::new(), Web::new());
    let mut agents = vec![net.agent("example").start()];
    for name in ["plant.example", "line.plant.example", "cell.line.plant.example", "arm.cell.line.plant.example"] {
        agents.push(net.agent(name).via(agents.last().unwrap()).expose("/api", &web).start());
    }
    for pair in agents.windows(2) {
        assert_eq!(row(&net.json("link list"), &[("from", &pair[1].name), ("to", &pair[0].name)])["cost"], 1);
        net.await_link(&pair[1].name, &pair[0].name, "up");
        net.await_agent(&pair[1].name, "online");
    }
    net.allow("example", "(*.example)/api");
    agents[0].client(&net.token("example")).get("/(arm.cell.line.plant.example)/api").ok();
    let names: Vec<_> = agents.iter().rev().map(|agent| &*agent.name).collect();
    assert_eq!(net.trace(names[0], "(example)"), names.join(" "));
}

#[test]
fn an_invitation_works_once() {
    let net = Network::new();
    let invitation = net.ctl("invite first.example");
    net.await_agent("first.example", "invited");
    let mut first = net.join("first", &invitation);
    first.await_ready();
    net.join("second", &invitation).wait().fails(&["invitation", "used"]);
    net.await_agent("first.example", "online");
    assert_eq!(first.metric("controller_connected"), 1);
}

#[test]
fn an_invitation_may_come_from_a_file_with_any_line_ending() {
    let net = Network::new();
    net.write("invitation", format!("\u{feff}{}\r\n", net.ctl("invite Filed.Example.")));
    let _agent = Daemon::spawn(net.program(AGENT).words("--data filed --join-file invitation"));
    net.await_agent("filed.example", "online");
}

#[test]
fn a_bad_invitation_says_what_is_wrong() {
    let net = Network::new();
    let expired = net.ctl("invite late.example --expires 1ms");
    let good = net.ctl("invite good.example");
    for (invitation, words) in [
        ("nonsense", "not an Overlay invitation"),
        ("", "empty"),
        (&good[..good.len() - 5], "cut short"),
        (&expired, "expired"),
    ] {
        let output = net.join("agent", invitation).wait();
        assert!(!output.fails(&["invitation", words]).stderr.contains(&good[..good.len() - 5]));
    }
    net.program(AGENT).words("--data agent").run().fails(&["--join"]);
    net.join("agent", &good).await_ready();
}

#[test]
fn an_agent_waits_for_its_parent_and_is_not_ready_until_then() {
    let net = Network::new();
    let mut parent = net.agent("parent.example").start();
    parent.stop();
    let mut child = net.agent("child.example").via(&parent).spawn();
    eventually("the child serves its status", || child.status.is_open());
    assert_eq!(Http::new(&child.status).get("/healthz").status, 200);
    assert_eq!(Http::new(&child.status).get("/readyz").status, 503);
    parent.restart();
    child.await_ready();
}

#[test]
fn a_name_is_taken_from_an_agent_only_with_replace() {
    let (site, web) = (Chain::new(), Web::new());
    let Chain { net, cloud, .. } = &site;
    net.try_ctl("invite plant.example --via cloud.example").fails(&["plant.example", "--replace"]);
    let invitation = net.ctl(format!("invite plant.example --via {} --replace", cloud.name));
    let flags = format!("--data successor --join {invitation} --expose {API}={web}");
    let mut successor = Daemon::spawn(net.program(AGENT).words(flags));
    successor.await_ready();
    site.desk().get(API).ok();
    assert_eq!((web.targets().len(), site.robot.web.targets().len()), (1, 0));
}

#[test]
fn a_fresh_invitation_enrols_a_revoked_agent_again() {
    let net = Network::new();
    let mut agent = net.agent("back.example").start();
    net.ctl("agent revoke back.example");
    agent.kill();
    let mut again = net.join("back.example", &net.ctl("invite back.example --replace"));
    again.await_ready();
    net.await_agent("back.example", "online");
}

#[test]
fn a_change_that_would_strand_an_agent_needs_force() {
    let site = Chain::new();
    for change in ["link remove plant.example cloud.example", "agent revoke cloud.example"] {
        site.net.try_ctl(change).fails(&["plant.example", "--force"]);
    }
    site.desk().get(API).ok();
    site.net.ctl("link remove plant.example cloud.example --force");
    site.desk().refused(API, 404, "no_route");
}

#[test]
fn keys_and_profiles_are_private() {
    let net = Network::new();
    let _agent = net.agent("solo.example").start();
    net.ctl("token create solo.example --profile-out solo.toml");
    for name in ["ctl", "ctl/admin.toml", "solo.example", "solo.toml"] {
        assert_eq!(net.path(name).metadata().unwrap().permissions().mode() & 0o077, 0, "{name}");
    }
}
