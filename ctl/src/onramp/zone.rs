//! `overlayctl onramp zone`: the DNS records that lead to the network's listeners, as a zone-file fragment.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use overlay_proto::{
    Endpoint, Pattern, Scope,
    wire::{AgentInfo, AgentState, LinkInfo},
};
use overlay_transport::srv::Service;
use serde_json::{Value, json};

use crate::{Global, admin::Admin, duration, output};

/// RFC 2181's limit, in seconds.
const MAX_TTL: u64 = i32::MAX as u64;
/// The same for every record, so that listeners share the load. It leaves room to add better and worse ones by hand.
const PRIORITY: u16 = 10;
const WEIGHT: u16 = 10;

/// Print the DNS records to publish, as a zone-file fragment
#[derive(clap::Args)]
#[command(after_help = "Examples:
  overlayctl onramp zone > overlay.zone
  overlayctl onramp zone plant.example --ttl 5m
  overlayctl onramp zone --controllers net.example --json")]
pub struct Zone {
    /// Only the records at or below this name
    domain: Option<Scope>,
    /// Also publish the controllers, for srv:SCOPE
    #[arg(long, value_name = "SCOPE")]
    controllers: Option<Scope>,
    /// How long others may keep an answer
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = duration::parse)]
    ttl: Duration,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Data {
    Srv { target: Scope, port: u16 },
    Address(IpAddr),
}

#[derive(Default)]
struct Records {
    /// By owner name.
    records: BTreeSet<(Scope, Data)>,
    /// What the operator has to add, by the name that it concerns.
    gaps: BTreeSet<(Scope, String)>,
}

impl Zone {
    pub async fn run(self, global: &Global) -> anyhow::Result<()> {
        let mut admin = Admin::connect(global).await?;
        let mut zone = Records::of(&admin.agents(None).await?, &admin.links(None).await?)?;
        if let Some(scope) = &self.controllers {
            zone.publish(Service::Controller, scope, scope, &admin.status().await?.controllers)?;
        }
        let wanted = |name: &Scope| self.domain.as_ref().is_none_or(|domain| name == domain || name.is_below(domain));
        zone.gaps.iter().filter(|(name, _)| wanted(name)).for_each(|(_, gap)| output::note(gap));
        let records: Vec<_> = zone.records.iter().filter(|(name, _)| wanted(name)).collect();
        let ttl = self.ttl.as_secs().clamp(1, MAX_TTL);
        if global.json {
            return output::json(&records.iter().map(|(name, data)| json(name, ttl, data)).collect());
        }
        if records.is_empty() {
            output::note("there are no records to publish");
            return Ok(());
        }
        let line = |(name, data): &(Scope, Data)| {
            vec![format!("{name}."), ttl.to_string(), "IN".into(), data.kind().into(), data.text()]
        };
        output::print(output::table(records.into_iter().map(line)))
    }
}

impl Records {
    fn of(agents: &[AgentInfo], links: &[LinkInfo]) -> anyhow::Result<Self> {
        let mut zone = Self::default();
        let names: BTreeSet<_> = agents.iter().map(|agent| agent.name.as_str()).collect();
        for agent in agents.iter().filter(|agent| agent.state() != AgentState::Revoked && !agent.endpoints.is_empty()) {
            let name: Scope = agent.name.parse()?;
            let dialled = links.iter().filter(|link| link.to == agent.name).flat_map(|link| &link.endpoints);
            let aliases = dialled.filter_map(|endpoint| endpoint.parse::<Endpoint>().ok()?.srv());
            for scope in aliases.chain([name.clone()]).collect::<BTreeSet<_>>() {
                zone.publish(Service::Link, &scope, &name, &agent.endpoints)?;
            }
            zone.publish(Service::Onramp, &name, &name, &agent.endpoints)?;
            for pattern in &agent.owns {
                if let Pattern::Exact(scope) | Pattern::Below(scope) = pattern.parse()?
                    && !names.contains(scope.as_str())
                {
                    zone.publish(Service::Onramp, &scope, &name, &agent.endpoints)?;
                }
            }
        }
        Ok(zone)
    }

    /// A target must be a host's name, so an IP address or a scope gets one below `home`.
    fn publish(&mut self, service: Service, scope: &Scope, home: &Scope, endpoints: &[String]) -> anyhow::Result<()> {
        let endpoints = endpoints.iter().map(|text| text.parse()).collect::<Result<Vec<Endpoint>, _>>()?;
        let name = service.name(scope);
        if endpoints.iter().all(|endpoint| endpoint.srv().is_some()) {
            self.gaps.insert((scope.clone(), format!("add {name} by hand: {home} advertises no HOST:PORT")));
        }
        for endpoint in endpoints.iter().filter(|endpoint| endpoint.srv().is_none()) {
            let is_scope = |host: &Scope| host == scope || host == home;
            let host = endpoint.host().parse::<Scope>().ok().filter(|host| endpoint.ip().is_none() && !is_scope(host));
            let coined = host.is_none();
            let target = host.map_or_else(|| format!("overlay-{}.{home}", endpoint.port()).parse(), Ok);
            let (Ok(name), Ok(target)) = (name.parse(), target) else {
                self.gaps.insert((scope.clone(), format!("{scope} is too long a name to have SRV records")));
                continue;
            };
            if let Some(ip) = endpoint.ip() {
                self.records.insert((target.clone(), Data::Address(ip)));
            } else if coined {
                let gap = format!("add the address of {} as {target}: a scope cannot be a target", endpoint.host());
                self.gaps.insert((target.clone(), gap));
            }
            self.records.insert((name, Data::Srv { target, port: endpoint.port() }));
        }
        Ok(())
    }
}

impl Data {
    fn kind(&self) -> &'static str {
        match self {
            Self::Srv { .. } => "SRV",
            Self::Address(IpAddr::V4(_)) => "A",
            Self::Address(IpAddr::V6(_)) => "AAAA",
        }
    }

    fn text(&self) -> String {
        match self {
            Self::Srv { target, port } => format!("{PRIORITY} {WEIGHT} {port} {target}."),
            Self::Address(ip) => ip.to_string(),
        }
    }
}

fn json(name: &Scope, ttl: u64, data: &Data) -> Value {
    json!({"name": format!("{name}."), "ttl": ttl, "type": data.kind(), "data": data.text()})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_srv_target_is_never_an_ip_address_or_the_scope() {
        let (mut zone, scope) = (Records::default(), "hub.example".parse().unwrap());
        let endpoints = ["192.0.2.1:1", "[2001:db8::1]:1", "Hub.Example.:2", "gate.example:3", "srv:hub.example"];
        zone.publish(Service::Link, &scope, &scope, &endpoints.map(String::from)).unwrap();
        let lines: Vec<_> =
            zone.records.iter().map(|(name, data)| format!("{name} {} {}", data.kind(), data.text())).collect();
        let expected = [
            "_overlay._udp.hub.example SRV 10 10 3 gate.example.",
            "_overlay._udp.hub.example SRV 10 10 1 overlay-1.hub.example.",
            "_overlay._udp.hub.example SRV 10 10 2 overlay-2.hub.example.",
            "overlay-1.hub.example A 192.0.2.1",
            "overlay-1.hub.example AAAA 2001:db8::1",
        ];
        assert_eq!(lines, expected);
        assert_eq!(zone.gaps.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>(), ["overlay-2.hub.example"]);
    }
}
