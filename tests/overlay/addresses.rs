//! Every spelling of an address names the same service.

use crate::harness::*;

#[test]
fn every_form_of_an_address_reaches_the_service() {
    let site = Chain::new();
    let onramp = Manual::new();
    for form in [
        "(robot.plant.example)/echo",
        "/(robot.plant.example)/echo",
        "target:(robot.plant.example)/echo",
        "source:(robot.plant.example)/echo",
        "scope:(robot.plant.example)/echo",
        "amqp:(robot.plant.example)/echo",
        &format!("amqps://{}/(robot.plant.example)/echo", onramp.port),
        &format!("https://{}/%28robot.plant.example%29/echo", onramp.port),
        "(Robot.PLANT.example.)/echo/",
    ] {
        assert_eq!(site.vendor.connect(&site.token, form).input("hello").run().ok(), "hello", "{form}");
        assert_eq!(site.net.trace("vendor.example", form), "vendor.example cloud.example plant.example", "{form}");
    }
    assert!(onramp.try_accept().is_none(), "the authority in an address is never dialled");
}

#[test]
fn a_request_may_escape_its_scope_or_change_its_case() {
    let site = Chain::new();
    for path in ["/%28robot.plant.example%29/api/x", "/(ROBOT.Plant.Example.)/api/x", "/(robot.plant.example)/%61pi/x"]
    {
        assert_eq!(site.desk().get(path).seen()["target"], "/x", "{path}");
    }
}

#[test]
fn the_host_in_a_request_never_affects_dispatch() {
    let (site, elsewhere) = (Chain::new(), Manual::new());
    let url = format!("http://{}{API}/x", elsewhere.port);
    assert_eq!(site.desk().get(&url).seen()["target"], "/x");
    assert!(elsewhere.try_accept().is_none());
}

#[test]
fn an_empty_or_absent_scope_is_the_agents_own() {
    let (net, web, echo, port) = (Network::new(), Web::new(), Backend::echo(), Port::free());
    let agent = net.agent("solo.example").expose("/api", &web).expose("()/echo", &echo).forward(&port, "/echo").start();
    net.allow("solo.example", "(solo.example)/#");
    let client = agent.client(&net.token("solo.example"));
    for path in ["/api/x", "/()/api/x", "/(solo.example)/api/x"] {
        assert_eq!(client.get(path).seen()["target"], "/x", "{path}");
    }
    port.connect().ping();
}
