//! Real clients reach a robot three isolated networks deep.
//!
//! ```text
//! vendor ──▶ cloud ◀── plant ◀── line ◀── cell
//! ```
//! Each agent has a namespace, wired only to its neighbours', and drops whatever the next one out tries to open.
//! The controller listens on the cloud's loopback, and the robot's services on the cell's.

use std::{fmt::Display, io::ErrorKind, thread, time::Duration};

use super::sshd::Sshd;
use crate::harness::*;

const SERVICE: &str = "(robot.cell.line.plant.example)/service";

/// Unoptimised builds on a loaded machine move a few megabytes a second.
const BULK_PATIENCE: Duration = Duration::from_secs(300);

struct Islands {
    vendor: Agent,
    /// From the cloud to the cell.
    chain: Vec<Agent>,
    net: Network,
    forwarded: Port,
    token: String,
}

impl Islands {
    /// Exposes a backend that is in the `cell` host.
    fn new(cell: &Host, backend: impl Display) -> Self {
        let [outside, cloud, plant, line] = [(); 4].map(|()| Host::isolated());
        let wires = [(&cloud, &outside), (&cloud, &plant), (&plant, &line), (&line, cell)];
        let addresses = [0, 1, 2, 3].map(|number| {
            let (outer, inner) = wires[number];
            let addresses = outer.wire(inner, &format!("wire{number}"));
            inner.filter("input", &format!("iifname wire{number} ct state new counter drop"));
            addresses
        });
        let net = cloud.run(Network::new);
        let plan = |host: &Host, name| host.run(|| net.agent(name)).flags("--resume-timeout 5s");
        let mut chain = vec![plan(&cloud, "cloud.example").start()];
        chain.push(plan(&plant, "plant.example").via(&chain[0]).start());
        chain.push(plan(&line, "line.plant.example").via(&chain[1]).start());
        chain.push(plan(cell, "cell.line.plant.example").via(&chain[2]).expose(SERVICE, backend).start());
        let forwarded = outside.run(Port::free);
        let vendor = plan(&outside, "vendor.example").via(&chain[0]).forward(&forwarded, SERVICE).start();
        net.allow("vendor.example", &format!("{SERVICE}/#"));

        let attempt = |from, to: &Agent, ip| {
            to.listen.seen_from(from, ip).connect_within(Duration::from_millis(100)).unwrap_err().kind()
        };
        assert_eq!(attempt(&line, &chain[3], addresses[3].1), ErrorKind::TimedOut, "the cell only dials out");
        assert_eq!(attempt(cell, &chain[1], addresses[2].0), ErrorKind::NetworkUnreachable, "only neighbours meet");
        Self { token: net.token("vendor.example"), vendor, chain, net, forwarded }
    }

    fn outside(&self, program: &str) -> Program {
        self.vendor.host.run(|| self.net.program(program))
    }
}

#[test]
#[ignore = "needs root, iproute2, nftables and curl"]
fn curl_fetches_through_three_nested_networks() {
    let cell = Host::isolated();
    let web = cell.run(Web::new);
    let site = Islands::new(&cell, &web);
    let path = "vendor.example cloud.example plant.example line.plant.example cell.line.plant.example";
    assert_eq!(site.net.trace("vendor.example", SERVICE), path);

    let body = noise(1, 3 << 20);
    site.net.write("body", &body);
    let url = format!("http://{}/{SERVICE}", site.vendor.http);
    for version in ["--http1.0", "--http1.1", "--http2", "--http2-prior-knowledge"] {
        let curl = site.outside("curl").words(format!("-q --fail-with-body -sS {version} -u :{}", site.token));
        assert_eq!(curl.clone().arg(format!("{url}/status")).run().json()["target"], "/status", "{version}");
        assert_eq!(curl.words(format!("-T body {url}/up")).run().json()["checksum"], checksum(&body), "{version}");
    }
    let browser = site.outside("curl").words(format!("-q --fail-with-body -sS http://{}/page", site.forwarded));
    assert_eq!(browser.run().json()["target"], "/page");
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_gibibyte_crosses_each_way_with_a_half_close_between() {
    const GIB: usize = 1 << 30;
    let cell = Host::isolated();
    let backend = cell.run(Manual::new);
    let site = Islands::new(&cell, &backend);
    let (client, server) = backend.pair(&site.forwarded);
    for (seed, from, to) in [(1, &client, &server), (2, &server, &client)] {
        let (sent, received) = thread::scope(|scope| {
            let sent = scope.spawn(|| from.pour(seed, |sent| sent < GIB));
            let received = to.drain();
            (sent.join().unwrap(), received)
        });
        assert_eq!((received.0, received), (GIB, sent));
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_cut_wire_ends_a_transfer_in_a_reset() {
    let cell = Host::isolated();
    let backend = cell.run(Manual::new);
    let site = Islands::new(&cell, &backend);
    let (client, server) = backend.pair(&site.forwarded);
    server.send("the first half");
    client.expect("the first half");
    site.chain[2].host.filter("input", "iifname != lo drop");
    server.send("the second half");
    server.finish();
    assert_eq!(client.assert_reset(), b"");
    server.assert_reset();
}

#[test]
#[ignore = "needs root, iproute2, nftables and iperf3"]
fn iperf3_runs_both_ways() {
    let cell = Host::isolated();
    let port = cell.run(Port::free);
    let site = Islands::new(&cell, format!("tcp://{port}"));
    for direction in ["", "--reverse"] {
        let server = cell.run(|| Program::new("iperf3"));
        let mut server = server.words(format!("-s -1 --forceflush -B 127.0.0.1 -p {}", port.number())).start();
        eventually("iperf3 listens", || server.stdout().contains("Server listening"));
        let flags = format!("-c 127.0.0.1 -p {} --bytes 64M --parallel 4 --json {direction}", site.forwarded.number());
        let report = site.outside("iperf3").words(flags).run_within(BULK_PATIENCE).json();
        assert!(report["error"].is_null() && report["end"]["sum_received"]["bytes"].as_u64() > Some(0), "{report}");
        server.wait().ok();
    }
}

#[test]
#[ignore = "needs root, iproute2, nftables and OpenSSH"]
fn ssh_works_through_a_forwarded_port_and_as_a_proxy_command() {
    let cell = Host::isolated();
    let sshd = cell.run(|| Sshd::on(Port::free()));
    let Islands { vendor, forwarded, token, .. } = &Islands::new(&cell, format!("tcp://{}", sshd.port));
    vendor.host.run(|| {
        sshd.assert_login(&format!("Port={}", forwarded.number()));
        let connect = format!("overlayctl connect '{SERVICE}' --onramp {} --token {token}", vendor.listen);
        sshd.assert_login(&format!("ProxyCommand={connect}"));
    });
}
