//! The controller's Prometheus metrics.

use std::sync::{Arc, Weak};

use overlay_daemon::Status;
use prometheus::{
    Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGaugeVec, Opts,
    core::{Collector, Desc},
    proto::MetricFamily,
};

use crate::network::Network;

/// In seconds: from a fast disk's sync to a stalled one.
const BUCKETS: [f64; 12] = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5, 10.0];

pub struct Metrics {
    pub writes: IntCounterVec,
    pub write_time: Histogram,
    pub route_time: Histogram,
    pub updates: IntCounter,
    pub enrolments: IntCounterVec,
}

fn opts(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("overlay").subsystem("controller")
}

impl Metrics {
    pub fn register(status: &Status) -> Self {
        let timer = |name, help| {
            status.register(Histogram::with_opts(HistogramOpts::from(opts(name, help)).buckets(BUCKETS.to_vec())))
        };
        let by_outcome = |name, help, outcomes: &[&str]| {
            let counters = status.register(IntCounterVec::new(opts(name, help), &["outcome"]));
            outcomes.iter().for_each(|outcome| counters.with_label_values(&[outcome]).reset());
            counters
        };
        Self {
            writes: by_outcome("writes_total", "Changes of intent", &["applied", "rejected", "failed"]),
            write_time: timer("write_duration_seconds", "Time to commit a change through Raft"),
            route_time: timer("route_computation_seconds", "Time to bring every agent's view up to date"),
            updates: status.register(IntCounter::with_opts(opts("updates_sent_total", "Updates sent to agents"))),
            enrolments: by_outcome(
                "enrolments_total",
                "Attempts to enrol",
                &["enrolled", "repeated", "unknown", "expired", "used", "revoked", "malformed", "failed"],
            ),
        }
    }
}

/// Gauges that are counted when they are scraped.
#[derive(Clone)]
pub struct Census {
    network: Weak<Network>,
    gauges: [IntGaugeVec; 9],
}

impl Census {
    pub fn register(status: &Status, network: &Arc<Network>) {
        let gauge = |name, help, labels: &[&str]| IntGaugeVec::new(opts(name, help), labels);
        let census = || {
            let gauges = [
                gauge("agents", "Agents by state", &["state"])?,
                gauge("links", "Links by state", &["state"])?,
                gauge("patterns", "Claimed and announced patterns", &[])?,
                gauge("static_routes", "Static routes", &[])?,
                gauge("grants", "Grants", &[])?,
                gauge("tokens", "Client tokens", &[])?,
                gauge("raft_leader", "1 if this member leads", &[])?,
                gauge("raft_term", "Raft's current term", &[])?,
                gauge("raft_applied_index", "The last log entry that this member applied", &[])?,
            ];
            Ok(Self { network: Arc::downgrade(network), gauges })
        };
        status.register(census());
    }
}

impl Collector for Census {
    fn desc(&self) -> Vec<&Desc> {
        self.gauges.iter().flat_map(Collector::desc).collect()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let Some(network) = self.network.upgrade() else { return Vec::new() };
        let (now, raft) = (network.census(&network.replica.applied()), network.replica.standing());
        let [agents, links, unlabelled @ ..] = &self.gauges;
        let by_state = [
            (agents, "online", now.agents_online),
            (agents, "offline", now.agents_offline),
            (agents, "invited", now.agents_invited),
            (agents, "revoked", now.agents_revoked),
            (links, "up", now.links_up),
            (links, "idle", now.links_idle),
            (links, "suspect", now.links_suspect),
            (links, "down", now.links_down),
        ];
        for (gauge, state, count) in by_state {
            gauge.with_label_values(&[state]).set(count as i64);
        }
        let values =
            [now.patterns, now.static_routes, now.grants, now.tokens, raft.is_leader.into(), raft.term, raft.applied];
        for (gauge, value) in unlabelled.iter().zip(values) {
            gauge.with_label_values::<&str>(&[]).set(value as i64);
        }
        self.gauges.iter().flat_map(Collector::collect).collect()
    }
}
