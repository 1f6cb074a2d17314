//! `overlayctl onramp`: what DNS says of a scope, and what it should say.

mod zone;

use anyhow::{anyhow, ensure};
use futures_util::future::join_all;
use overlay_proto::{Address, Endpoint, Scope};
use overlay_transport::srv::{Answer, Resolver, Service, Target};
use serde_json::{Value, json};

use crate::{
    Global,
    change::texts,
    output::{self, Listed},
};

/// Look up and publish the SRV records that lead to onramps, links and controllers
#[derive(clap::Subcommand)]
#[command(after_help = "Examples:
  overlayctl onramp resolve robot.plant.example
  overlayctl onramp zone > overlay.zone")]
pub enum Command {
    /// Show a scope's SRV records, best first. It needs no profile
    #[command(after_help = "Examples:
  overlayctl onramp resolve robot.plant.example
  overlayctl onramp resolve cloud.example --service link --dns 192.0.2.53 --json

For onramps it tries parent names in turn, as a client does. It fails if it finds nothing.")]
    Resolve {
        /// A scope, or an address in it
        #[arg(value_parser = scope)]
        scope: Scope,
        /// The records to look up
        #[arg(long, value_delimiter = ',', ignore_case = true, default_value = "onramp,link,controller")]
        service: Vec<Kind>,
    },
    Zone(zone::Zone),
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Kind {
    /// _overlay._tcp
    Onramp,
    /// _overlay._udp
    Link,
    /// _overlay-ctl._tcp
    Controller,
}

fn scope(text: &str) -> anyhow::Result<Scope> {
    let in_address = text.parse::<Address>().ok().and_then(|address| address.scope);
    let in_endpoint = || text.parse::<Endpoint>().ok()?.srv();
    Ok(in_address.or_else(in_endpoint).map_or_else(|| text.parse(), Ok)?)
}

impl Command {
    pub async fn run(self, global: &Global) -> anyhow::Result<()> {
        match self {
            Self::Resolve { scope, service } => resolve(&scope, &service, global).await,
            Self::Zone(zone) => zone.run(global).await,
        }
    }
}

async fn resolve(scope: &Scope, kinds: &[Kind], global: &Global) -> anyhow::Result<()> {
    let late = |_| anyhow!("DNS gave no answer within {}", humantime::format_duration(global.timeout));
    let lookups = join_all(kinds.iter().map(|kind| look_up(*kind, scope)));
    let (mut rows, mut faults) = (Vec::new(), Vec::new());
    for (found, fault) in tokio::time::timeout(global.timeout, lookups).await.map_err(late)? {
        rows.extend(found);
        faults.extend(fault);
    }
    ensure!(!rows.is_empty(), "found nothing for {scope}: {}", faults.join("; "));
    faults.iter().for_each(output::note);
    output::list(&rows, global.json)
}

async fn look_up(kind: Kind, scope: &Scope) -> (Vec<Row>, Option<String>) {
    let (resolver, (label, service)) = (Resolver::shared(), kind.parts());
    let (scope, Answer { targets, fault, ttl }) = match kind {
        Kind::Onramp => match resolver.nearest_onramp(scope).await {
            Ok(nearest) => nearest,
            Err(why) => return (Vec::new(), Some(why)),
        },
        _ => (scope.clone(), resolver.resolve(service, scope).await),
    };
    let name = service.name(&scope);
    let row = |target: &Target| Row { service: label, name: name.clone(), target: target.clone(), ttl: ttl.as_secs() };
    (targets.iter().map(row).collect(), fault.map(|fault| format!("{name} {fault}")))
}

impl Kind {
    fn parts(self) -> (&'static str, Service) {
        match self {
            Self::Onramp => ("onramp", Service::Onramp),
            Self::Link => ("link", Service::Link),
            Self::Controller => ("controller", Service::Controller),
        }
    }
}

struct Row {
    service: &'static str,
    name: String,
    target: Target,
    /// In seconds.
    ttl: u64,
}

impl Listed for Row {
    const PLURAL: &str = "records";
    const COLUMNS: &[&str] = &["SERVICE", "NAME", "PRIORITY", "WEIGHT", "TARGET", "ENDPOINTS", "TTL"];

    fn cells(&self) -> Vec<String> {
        let Target { priority, weight, host, port, .. } = &self.target;
        let endpoints = texts(&self.target.sockets().collect::<Vec<_>>()).join(", ");
        let (target, ttl) = (format!("{host}:{port}"), format!("{}s", self.ttl));
        vec![self.service.into(), self.name.clone(), priority.to_string(), weight.to_string(), target, endpoints, ttl]
    }

    fn json(&self) -> Value {
        let Self { service, name, target: Target { priority, weight, host, port, addresses }, ttl } = self;
        json!({
            "service": service,
            "name": name,
            "priority": priority,
            "weight": weight,
            "target": host,
            "port": port,
            "addresses": addresses,
            "ttl": ttl,
        })
    }
}
