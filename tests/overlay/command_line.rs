//! What `overlayctl` prints: help, tables, JSON and the demo.

use crate::harness::*;

#[test]
fn every_command_has_help_with_an_example() {
    for command in ["demo", "invite", "agent", "link", "route", "grant", "token", "trace", "status", "connect"] {
        let help = Program::new(CTL).arg(command).arg("--help").run().ok();
        let examples = help.split_once("Example").unwrap_or_default().1;
        assert_mentions(examples, &[&format!("overlayctl {command}")]);
    }
    for program in [CTL, AGENT, CONTROLLER] {
        assert_mentions(&Program::new(program).arg("--version").run().ok(), &[env!("CARGO_PKG_VERSION")]);
        assert_mentions(&Program::new(program).arg("--help").run().ok(), &["Example"]);
    }
}

#[test]
fn every_view_is_a_table_and_json() {
    let Chain { net, .. } = &Chain::new();
    net.ctl("agent set plant.example --description Bremen");
    for (view, words) in [
        ("agent list", &["cloud.example", "plant.example", "vendor.example", "online"][..]),
        ("agent show plant.example", &["Bremen", "robot.plant.example", "cloud.example"]),
        ("link list", &["plant.example", "cloud.example", "cost", "up"]),
        ("route list", &["*.plant.example"]),
        ("route list --on cloud.example", &["*.plant.example", "vendor.example"]),
        ("grant list", &["desk.vendor.example", "(robot.plant.example)/#", "connect"]),
        ("token list", &["desk.vendor.example"]),
        ("trace (robot.plant.example) --from vendor.example", &["vendor.example", "cloud.example", "cost"]),
        ("status", &["agents", "links", &net.listen.to_string()]),
    ] {
        let table = net.ctl(view);
        assert!(!table.contains(['\x1b', '{']), "{table}");
        assert_mentions(&table, words);
        assert_mentions(&net.json(view).to_string(), words);
    }
}

#[test]
fn an_empty_list_is_an_empty_array() {
    let net = Network::new();
    for list in ["agent", "link", "route", "grant", "token"] {
        assert_eq!(net.json(format!("{list} list")), serde_json::json!([]), "{list}");
    }
}

#[test]
fn a_change_names_the_agent_that_has_not_applied_it() {
    let mut site = Chain::new();
    site.plant.signal(SIGSTOP);
    let output = site.net.try_ctl(format!("grant add late.vendor.example {ECHO} --allow connect --timeout 3s"));
    assert_mentions(&output.stderr, &["plant.example"]);
    site.plant.signal(SIGCONT);
    let token = site.net.token("late.vendor.example");
    eventually("the grant is in force", || site.vendor.connect(&token, ECHO).run().status.success());
}

#[test]
fn the_demo_runs_once_and_leaves_nothing_behind() {
    let folder = tempfile::tempdir().unwrap();
    let output = Program::new(CTL).words("demo --once").folder(folder.path()).env("TMPDIR", folder.path()).run();
    assert_mentions(&output.ok(), &["plant.example", "idle", "cost"]);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}
