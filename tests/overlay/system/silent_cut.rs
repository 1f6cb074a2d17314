//! The active side of a diamond goes dark, with no reset and no ICMP. `bench/run failover` times it.

use crate::harness::*;

fn assert_fails_over(with_controller: bool) {
    Host::isolated().run(|| {
        let mut site = Diamond::new();
        if !with_controller {
            site.net.controller.kill();
        }
        let (port, bystander) = (site.left.listen.number(), site.robot.to_echo.connect());
        assert_survives(&site.robot.to_echo, || {
            site.left.await_metric("flows role=transit", 2);
            site.left.host.filter("input", &format!("udp dport {port} drop\nudp sport {port} drop"));
            promptly("a round trip after the cut", || _ = bystander.ping());
        });
        assert!(site.right.transits() >= 2);
    });
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_transfer_moves_off_a_path_that_is_silently_dropped() {
    assert_fails_over(true);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_transfer_does_the_same_with_no_controller() {
    assert_fails_over(false);
}
