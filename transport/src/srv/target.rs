//! An SRV record with its addresses, its form on the wire, and the order in which to try several.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use overlay_proto::{Scope, wire::SrvTarget};
use rand::{Rng, RngExt, seq::SliceRandom};
use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    pub priority: u16,
    pub weight: u16,
    pub host: String,
    pub port: u16,
    pub addresses: Vec<IpAddr>,
}

impl Target {
    pub fn sockets(&self) -> impl Iterator<Item = SocketAddr> {
        self.addresses.iter().map(|ip| SocketAddr::new(*ip, self.port))
    }

    pub fn to_wire(&self, scope: &Scope) -> impl Iterator<Item = SrvTarget> {
        self.sockets().map(move |socket| SrvTarget {
            scope: scope.to_string(),
            priority: self.priority.into(),
            weight: self.weight.into(),
            host: self.host.clone(),
            endpoint: socket.to_string(),
        })
    }

    /// The well-formed targets of one scope.
    pub fn from_wire(entries: &[SrvTarget], scope: &Scope) -> Vec<Self> {
        let entries: Vec<_> = entries.iter().filter(|entry| entry.scope == scope.as_str()).collect();
        let socket = |entry: &SrvTarget| entry.endpoint.parse::<SocketAddr>().ok();
        let record = |e: &SrvTarget| (e.priority, e.weight, e.host.clone(), socket(e).map(|socket| socket.port()));
        let target = |addresses: &[&SrvTarget]| {
            let (priority, weight, host, port) = record(addresses[0]);
            let addresses = addresses.iter().filter_map(|entry| Some(socket(entry)?.ip())).collect();
            Some(Self {
                priority: priority.try_into().ok()?,
                weight: weight.try_into().ok()?,
                host,
                port: port?,
                addresses,
            })
        };
        entries.chunk_by(|a, b| record(a) == record(b)).filter_map(target).collect()
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { priority, weight, host, port, addresses } = self;
        write!(f, "{priority} {weight} {port} {host} {addresses:?}")
    }
}

/// RFC 2782's order: the lowest priority first, and within one a draw by weight.
pub fn draw<'a>(targets: &'a [Target], random: &mut impl Rng) -> Vec<&'a Target> {
    let mut waiting: Vec<_> = targets.iter().collect();
    waiting.shuffle(random);
    waiting.sort_by_key(|target| (target.priority, target.weight != 0));
    let mut order = Vec::with_capacity(waiting.len());
    while let Some(first) = waiting.first() {
        let peers = waiting.iter().take_while(|target| target.priority == first.priority);
        let sums = peers.scan(0, |sum, target| {
            *sum += u64::from(target.weight);
            Some(*sum)
        });
        let sums: Vec<_> = sums.collect();
        // The RFC draws from 0 to give a weight of 0 a small chance. With no such weight, that would only skew the rest.
        let drawn = random.random_range(u64::from(first.weight != 0)..=sums[sums.len() - 1]);
        order.push(waiting.remove(sums.partition_point(|sum| *sum < drawn)));
    }
    order
}

#[cfg(test)]
mod tests {
    use rand::{SeedableRng, rngs::StdRng};

    use super::*;

    const DRAWS: usize = 10_000;

    fn targets(records: &[(u16, u16)]) -> Vec<Target> {
        let addresses = vec![[192, 0, 2, 1].into(), std::net::Ipv6Addr::LOCALHOST.into()];
        let target = |(&(priority, weight), port)| Target {
            priority,
            weight,
            host: "h".into(),
            port,
            addresses: addresses.clone(),
        };
        records.iter().zip(0..).map(target).collect()
    }

    /// Checks how often each record comes first, in percent, and that every order is whole and by priority.
    #[track_caller]
    fn assert_shares(records: &[(u16, u16)], expected: &[f64]) {
        let (targets, mut random, mut firsts) = (targets(records), StdRng::seed_from_u64(1), vec![0; records.len()]);
        for _ in 0..DRAWS {
            let order = draw(&targets, &mut random);
            assert!(order.is_sorted_by_key(|target| target.priority));
            assert!(order.len() == targets.len() && targets.iter().all(|target| order.contains(&target)));
            firsts[usize::from(order[0].port)] += 1;
        }
        for (count, expected) in firsts.iter().zip(expected) {
            let share = f64::from(*count) * 100.0 / DRAWS as f64;
            assert!((share - expected).abs() < 2.0 && (share == 0.0) == (*expected == 0.0), "{firsts:?}");
        }
    }

    #[test]
    fn the_srv_draw_follows_weights_within_the_lowest_priority() {
        assert_shares(&[(20, 65_535), (10, 1), (10, 3), (10, 6)], &[0.0, 10.0, 30.0, 60.0]);
        assert_shares(&[(0, 65_535), (0, 65_535)], &[50.0, 50.0]);
    }

    #[test]
    fn an_srv_weight_of_zero_has_a_small_chance_or_an_equal_one() {
        assert_shares(&[(1, 99), (1, 0)], &[99.0, 1.0]);
        assert_shares(&[(1, 0), (1, 0), (2, 0)], &[50.0, 50.0, 0.0]);
    }

    #[test]
    fn srv_targets_cross_the_wire_whole() {
        let (targets, scope) = (targets(&[(1, 2), (1, 2), (3, 0)]), "a".parse().unwrap());
        let wire: Vec<_> = targets.iter().flat_map(|target| target.to_wire(&scope)).collect();
        assert_eq!(Target::from_wire(&wire, &scope), targets);
        assert_eq!(Target::from_wire(&wire, &"b".parse().unwrap()), []);
    }
}
