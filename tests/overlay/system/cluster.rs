//! A seeded run of kills and silent partitions of three controllers, under writers, a reader and traffic.
//!
//! Each controller has a namespace, wired to the other two and to an office that holds the agents and the operator.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicUsize, Ordering},
    time::Instant,
};

use parking_lot::Mutex;
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};

use crate::{
    cluster::{
        beside,
        members::{Members, await_roles},
        under_traffic,
    },
    harness::*,
};

const SEED: u64 = 1;
const LISTEN: &str = "0.0.0.0:7400";

#[derive(Debug, Clone, Copy)]
enum Fault {
    Kill,
    /// From everyone.
    Isolate,
    /// From the other members, while agents and the operator still reach it.
    Split,
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn every_acknowledged_write_survives_kills_and_partitions() {
    let (office, hosts) = (Host::isolated(), [(); 3].map(|()| Host::isolated()));
    for (number, host) in hosts.iter().enumerate() {
        host.wire(&office, &format!("office{number}"));
        host.wire(&hosts[(number + 1) % 3], &format!("peer{number}"));
    }
    let mut net = office.run(Network::new);
    let mut members = hosts[0].run(|| Members::take_over(&mut net, LISTEN.into()));
    hosts[1..].iter().for_each(|host| host.run(|| members.join(&net, LISTEN.into(), "")));
    let site = office.run(|| Chain::on(net, "", ""));
    let net = &site.net;

    let (sent, acknowledged) = (AtomicUsize::new(0), Mutex::new(BTreeSet::new()));
    let write = || {
        let name = format!("w{}.vendor.example", sent.fetch_add(1, Ordering::Relaxed));
        net.ctl(format!("token create {name} --timeout 40s"));
        acknowledged.lock().insert(name);
    };
    let read = || {
        let due = acknowledged.lock().clone();
        let tokens = net.json("token list --timeout 40s");
        let names: Vec<_> = tokens.as_array().unwrap().iter().map(|t| t["name"].as_str().unwrap().to_owned()).collect();
        let distinct = BTreeSet::from_iter(names.clone());
        assert_eq!(distinct.len(), names.len(), "a write was applied twice");
        assert_eq!(due.difference(&distinct).next(), None, "an acknowledged write is missing");
    };
    let mut rng = StdRng::seed_from_u64(SEED);
    let mut faults = [0, 0, 1].map(|step| [Fault::Kill, Fault::Isolate, Fault::Split].map(|f| (f, step))).concat();
    faults.shuffle(&mut rng);
    let mut suffer = |(fault, step): (Fault, usize)| {
        let victim = (members.leader() + step) % 3;
        match fault {
            Fault::Kill => members[victim].kill(),
            Fault::Isolate => hosts[victim].filter("input", "iifname != lo drop"),
            Fault::Split => hosts[victim].filter("input", "iifname \"peer*\" drop"),
        }
        let began = Instant::now();
        write();
        println!("{fault:?} of {}: a write took {:.2?}", ["the leader", "a follower"][step], began.elapsed());
        read();
        match fault {
            Fault::Kill => members[victim].respawn(),
            _ => drop(hosts[victim].run(|| Program::new("nft")).words("flush ruleset").run().ok()),
        }
        members[victim].await_ready();
    };
    under_traffic(&site, || beside(&[&write, &write, &read], || faults.into_iter().for_each(&mut suffer)));
    await_roles(net, "follower follower leader");
    read();
    println!("{} writes", acknowledged.lock().len());
}
