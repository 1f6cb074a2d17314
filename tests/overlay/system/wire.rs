//! What crosses a network between two hosts, and what doesn't.

use std::{thread, time::Duration};

use crate::harness::*;

/// Longer than the time between a connection's keep-alives.
const SILENCE: Duration = Duration::from_secs(3);

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn an_unused_link_sends_no_packets() {
    Host::isolated().run(|| {
        let site = Diamond::new();
        let Diamond { net, left, right, robot, vendor, plant, .. } = &site;
        let count = |agent: &Agent| {
            let port = agent.listen.number();
            vendor.host.filter("output", &format!("th dport {port} counter\nth sport {port} counter"));
        };
        let assert_silent = || {
            let before = vendor.host.packets();
            thread::sleep(SILENCE);
            assert_eq!(vendor.host.packets(), before);
        };
        let await_idle = |side: &Agent| {
            for (end, other) in [(vendor, side), (plant, side), (side, vendor), (side, plant)] {
                end.await_metric(&format!("link_state neighbour={} state=idle", other.name), 1);
            }
        };
        count(right);
        for end in [vendor, plant] {
            net.ctl(format!("link set {} left.example --idle 300ms", end.name));
        }
        let stream = robot.to_echo.connect();
        stream.ping();
        assert_silent();
        assert_eq!(vendor.host.packets(), 0, "the dear side has never been used");

        count(left);
        stream.ping();
        assert!(vendor.host.packets() > 0, "the counter sees a link in use");
        drop(stream);
        await_idle(left);
        eventually("the last packets of the close have gone", || {
            let before = vendor.host.packets();
            thread::sleep(SILENCE);
            vendor.host.packets() == before
        });
        await_idle(left);
    });
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_token_crosses_a_network_in_the_clear_only_where_allowed() {
    let [server, trusted, untrusted] = [(); 3].map(|()| Host::isolated());
    let ((near_trusted, client), (near_untrusted, _)) = (server.wire(&trusted, "a"), server.wire(&untrusted, "b"));
    let https = server.run(Port::free);
    let flags = format!("--allow-plaintext {client}/32 --https 0.0.0.0:{}", https.number());
    let site = server.run(|| Chain::with(&flags, ""));
    let from = |host, ip, port: &Port| Http::new(&port.seen_from(host, ip)).bearer(&site.token);

    let refusal = from(&untrusted, near_untrusted, &site.vendor.http).refused(API, 403, "denied");
    assert_mentions(&refusal, &["--allow-plaintext"]);
    from(&untrusted, near_untrusted, &https).tls(&site.net.ca(), "vendor.example").get(API).ok();
    from(&trusted, near_trusted, &site.vendor.http).get(API).ok();
}
