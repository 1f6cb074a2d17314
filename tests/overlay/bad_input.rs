//! A mistake in a flag, file or command names what is wrong, and changes nothing.

use crate::harness::*;

#[test]
fn an_agent_names_a_bad_flag_and_keeps_its_invitation() {
    let (net, taken, free) = (Network::new(), Manual::new(), Port::free());
    let (invitation, taken) = (net.ctl("invite solo.example"), taken.port.to_string());
    net.write("typo.toml", "log-level = 'info'\nhtpp = 'x'\n");
    net.write("value.toml", "forward = ['nowhere']\n");
    for (flags, words) in [
        ("--htpp x", &["--htpp"][..]),
        ("--http nowhere", &["--http", "nowhere"]),
        (&format!("--http {taken}"), &[&taken, "in use"]),
        (&format!("--listen {taken}"), &[&taken, "in use"]),
        ("--expose (solo.example)/x", &["--expose", "="]),
        (&format!("--expose (solo.example/x=tcp://{free}"), &["--expose", "')'"]),
        (&format!("--expose /x=ftp://{free}"), &["--expose", "ftp"]),
        ("--expose /x=tcp://127.0.0.1", &["--expose", "port"]),
        (&format!("--expose /x=https://{free}#ca=absent.pem"), &["absent.pem"]),
        (&format!("--expose /x=https://{free}#pin=sha256:12"), &["pin"]),
        (&format!("--expose /x=https://{free}#cs=file"), &["cs"]),
        (&format!("--expose /x=tcp://{free} --expose /x=tcp://{taken}"), &["/x"]),
        (&format!("--forward {free}=(a..example)/x"), &["--forward", "scope"]),
        (&format!("--https {free} --tls-cert absent.pem --tls-key absent.key"), &["absent."]),
        ("--allow-plaintext 10.0.0.0/33", &["--allow-plaintext"]),
        ("--config absent.toml", &["absent.toml"]),
        ("--config typo.toml", &["typo.toml", "line 2", "htpp"]),
        ("--config value.toml", &["value.toml", "forward", "nowhere"]),
    ] {
        net.program(AGENT).words(format!("--data solo --join {invitation} {flags}")).run().fails(words);
    }
    net.join("solo", &invitation).await_ready();
}

#[test]
fn a_controller_names_a_bad_start() {
    let (net, free) = (Network::new(), Port::free());
    net.write("typo.toml", "lisen = 'x'");
    for (flags, words) in [
        (format!("--data empty --listen {free}"), &["empty", "--init"][..]),
        (format!("--data ctl --listen {free} --init"), &["ctl", "another process"]),
        (format!("--data other --listen {} --init", net.listen), &["in use"]),
        ("--data other --listen nowhere --init".into(), &["--listen", "nowhere"]),
        (format!("--data other --listen {free} --init --config typo.toml"), &["line 1", "lisen"]),
    ] {
        net.program(CONTROLLER).words(flags).run().fails(words);
    }
    net.ctl("status");
}

#[test]
fn two_agents_cannot_share_a_data_folder() {
    let net = Network::new();
    let agent = net.agent("solo.example").start();
    net.join("solo.example", &agent.invitation).wait().fails(&["solo.example", "another process"]);
    assert!(agent.is_ready());
}

#[test]
fn a_bad_command_names_its_mistake_and_changes_nothing() {
    let Chain { net, .. } = &Chain::new();
    let state = || (["grant list", "token list", "route list"].map(|list| net.json(list)), net.json("status"));
    net.await_link("vendor.example", "cloud.example", "up");
    let before = state();
    for (command, words) in [
        ("invite bad..name", &["bad..name"][..]),
        ("invite *.example", &["*.example"]),
        ("invite new.example --via absent.example", &["absent.example"]),
        ("invite new.example --expires soon", &["--expires", "soon"]),
        ("agent show absent.example", &["absent.example"]),
        ("agent revoke absent.example", &["absent.example"]),
        ("link add vendor.example absent.example", &["absent.example"]),
        ("link add vendor.example vendor.example", &["itself"]),
        ("link add vendor.example plant.example --cost cheap", &["--cost", "cheap"]),
        ("link add vendor.example plant.example --endpoint nowhere", &["nowhere", "HOST:PORT"]),
        ("link set vendor.example plant.example --cost 2", &["vendor.example", "plant.example"]),
        ("route add a.*.example --on vendor.example --via cloud.example", &["a.*.example"]),
        ("route add x.example --on vendor.example --via plant.example", &["link", "plant.example"]),
        ("grant add vendor.example (plant.example/x --allow connect", &["')'"]),
        ("grant add vendor.example (plant.example)/#/x --allow connect", &["'#'"]),
        ("grant add vendor.example /x --allow connect", &["scope"]),
        ("grant add vendor.example (plant.example)/x --allow fly", &["fly", "connect"]),
        ("grant remove absent", &["absent"]),
        ("token revoke absent.example", &["absent.example"]),
        ("trace (plant.example --from vendor.example", &["')'"]),
        ("trace (plant.example) --from absent.example", &["absent.example"]),
        ("status --profile absent.toml --timeout 500ms", &["absent.toml"]),
    ] {
        assert_eq!(net.try_ctl(command).fails(words).stdout, b"", "{command}");
    }
    assert_eq!(state(), before);
}

#[test]
fn a_command_says_when_it_has_no_profile_or_no_controller() {
    let mut net = Network::new();
    net.program(CTL).env("HOME", net.path("")).words("status").run().fails(&["OVERLAY_PROFILE"]);
    net.controller.stop();
    promptly("the failure", || _ = net.try_ctl("status --timeout 500ms").fails(&[&net.listen.to_string()]));
}
