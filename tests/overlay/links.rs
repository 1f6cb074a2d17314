//! A link has a connection only while something uses it.

use crate::harness::*;

/// `near.example` dials `far.example`, and each has a forwarded port to the other's echo service.
struct Pair {
    near: Agent,
    far: Agent,
    net: Network,
    outward: Port,
    inward: Port,
    _echo: Backend,
}

impl Pair {
    fn new(link_flags: &str) -> Self {
        let (net, echo, outward, inward) = (Network::new(), Backend::echo(), Port::free(), Port::free());
        let near = net.agent("near.example").expose("/echo", &echo).forward(&outward, "(far.example)/echo").start();
        let far = net.agent("far.example").expose("/echo", &echo).forward(&inward, "(near.example)/echo").start();
        net.allow("*", "(*)/echo");
        net.ctl(format!("link add near.example far.example {link_flags}"));
        Self { near, far, net, outward, inward, _echo: echo }
    }

    #[track_caller]
    fn await_state(&self, state: &str) {
        self.near.await_metric(&format!("link_state neighbour=far.example state={state}"), 1);
        self.far.await_metric(&format!("link_state neighbour=near.example state={state}"), 1);
        self.net.await_link("near.example", "far.example", state);
    }

    fn dials(&self) -> [u64; 2] {
        [
            self.near.metric("link_dials_total neighbour=far.example"),
            self.far.metric("link_dials_total neighbour=near.example"),
        ]
    }
}

#[test]
fn a_link_dials_on_the_first_flow_from_either_side_and_closes_when_idle() {
    let pair = Pair::new("--idle 300ms");
    pair.await_state("idle");
    assert_eq!(pair.dials(), [0, 0]);
    for (dials, port) in (1..).zip([&pair.outward, &pair.inward, &pair.outward]) {
        let stream = port.connect();
        promptly("waking the link", || _ = stream.ping());
        pair.await_state("up");
        drop(stream);
        pair.await_state("idle");
        assert_eq!(pair.dials(), [dials, 0], "only the declared side dials");
    }
}

#[test]
fn flows_that_arrive_together_from_both_sides_share_one_dial() {
    let pair = Pair::new("");
    let streams: Vec<_> = (0..20).flat_map(|_| [pair.outward.connect(), pair.inward.connect()]).collect();
    streams.iter().for_each(|stream| _ = stream.ping());
    assert_eq!(pair.dials(), [1, 0]);
}

#[test]
fn a_silent_flow_keeps_its_link_open() {
    let pair = Pair::new("--idle 100ms");
    let stream = pair.outward.connect();
    stream.ping();
    // Another link with a far longer idle time is the clock.
    let _third = pair.net.agent("third.example").start();
    pair.net.ctl("link add near.example third.example --idle 1s");
    pair.net.trace("near.example", "(third.example)");
    pair.near.await_metric("link_state neighbour=third.example state=idle", 1);
    stream.ping();
    assert_eq!(pair.dials(), [1, 0]);
}

#[test]
fn a_flow_that_races_the_idle_close_still_gets_through() {
    let mut pair = Pair::new("--idle 200ms");
    for _ in 0..5 {
        pair.inward.connect().ping();
        pair.far.await_metric("flows role=origin", 0);
        // On thawing, the far side finds a new client and the link's close at the same moment.
        pair.far.signal(SIGSTOP);
        pair.near.await_metric("link_state neighbour=far.example state=up", 0);
        let stream = pair.inward.connect();
        pair.far.signal(SIGCONT);
        stream.ping();
    }
}

#[test]
fn http_requests_let_a_link_go_idle() {
    let site = Diamond::new();
    site.net.ctl("link set vendor.example left.example --idle 200ms");
    let mut connection = site.desk().open().unwrap();
    connection.get(API).ok();
    site.vendor.await_metric("link_state neighbour=left.example state=idle", 1);
    site.plant.await_metric("flows role=destination", 0);
    connection.get(API).ok();
    assert_eq!(site.vendor.metric("link_dials_total neighbour=left.example"), 2);
}

#[test]
fn a_one_way_link_opens_flows_only_from_its_first_agent() {
    let pair = Pair::new("--one-way");
    let stream = pair.outward.connect();
    stream.ping();
    pair.inward.assert_resets();
    pair.net.ctl("link remove near.example far.example");
    pair.outward.assert_resets();
}

#[test]
fn with_no_controller_the_dialling_side_holds_the_link_open() {
    let mut pair = Pair::new("--idle 200ms");
    pair.net.controller.kill();
    pair.far.await_metric("link_state neighbour=near.example state=up", 1);
    pair.inward.connect().ping();
    pair.net.controller.restart();
    pair.await_state("idle");
    pair.inward.connect().ping();
}

#[test]
fn a_link_that_reaches_the_wrong_agent_carries_nothing() {
    let pair = Pair::new("");
    let backend = Manual::new();
    let other = Network::new();
    let namesake = other.agent("far.example").expose("/echo", &backend).start();
    let sibling = pair.net.agent("sibling.example").expose("/echo", &backend).start();
    pair.net.ctl("link add near.example sibling.example");
    for wrong in [namesake, sibling] {
        pair.net.ctl(format!("link set near.example far.example --endpoint {}", wrong.listen));
        pair.outward.assert_resets();
        pair.net.await_link("near.example", "far.example", "down");
    }
    assert!(backend.try_accept().is_none());
}
