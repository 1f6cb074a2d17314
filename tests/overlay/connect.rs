//! `overlayctl connect` joins standard input and output to a service.

use crate::harness::*;

#[test]
fn it_copies_every_byte_and_exits_when_the_service_ends() {
    let (site, payload) = (Chain::new(), noise(1, 4 << 20));
    let output = site.vendor.connect(&site.token, ECHO).input(payload.clone()).run();
    output.ok();
    assert_eq!(checksum(&output.stdout), checksum(&payload));
}

#[test]
fn it_takes_its_token_from_a_file_or_a_profile() {
    let Chain { net, vendor, token, .. } = &Chain::new();
    net.write("token", format!("{token}\r\n"));
    net.ctl("token create desk.vendor.example --profile-out desk.toml");
    for flags in [&format!("--onramp {} --token-file token", vendor.listen), "--profile desk.toml"] {
        let output = net.program(CTL).words(format!("connect {ECHO} {flags}")).input("hello").run();
        assert_eq!(output.ok(), "hello", "{flags}");
    }
}

#[test]
fn a_cut_connection_is_a_failure() {
    let site = Chain::new();
    let mut client = site.vendor.connect(&site.token, MANUAL).start();
    let server = site.robot.manual.accept();
    client.type_in("question");
    server.expect("question");
    server.send("half of an");
    eventually("the bytes are on standard output", || client.stdout() == "half of an");
    server.abort();
    client.wait().fails(&["cut"]);
}

#[test]
fn a_killed_client_is_a_reset_at_the_service() {
    let site = Chain::new();
    let mut client = site.vendor.connect(&site.token, MANUAL).start();
    let server = site.robot.manual.accept();
    client.type_in("half of a");
    server.expect("half of a");
    client.kill();
    server.assert_reset();
}

#[test]
fn a_refusal_names_its_cause_and_place() {
    let Chain { net, vendor, token, .. } =
        &Chain::with("", &format!("--expose (robot.plant.example)/dead=tcp://{}", Port::free()));
    net.allow("desk.vendor.example", "(nowhere.example)/#");
    let revoked = net.token("gone.vendor.example");
    net.ctl("token revoke gone.vendor.example");
    for (token, address, message) in [
        (token, "(plant.example)/echo", "denied at vendor.example"),
        (token, "(nowhere.example)/echo", "no route at"),
        (token, "(robot.plant.example)/absent", "no receiver at plant.example"),
        (token, "(robot.plant.example)/dead", "backend refused at plant.example"),
        (&revoked, ECHO, "bad token at vendor.example"),
    ] {
        let output = promptly(message, || vendor.connect(token, address).run());
        assert_eq!(output.fails(&[message]).stdout, b"");
    }
}

#[test]
fn it_refuses_an_onramp_of_another_network() {
    let (site, other) = (Chain::new(), Network::new());
    let stranger = other.agent("vendor.example").start();
    stranger.connect(&site.token, ECHO).run().fails(&["network"]);
    assert_eq!(stranger.metric("refusals_total cause=bad_token"), 0, "the token was sent");
}
