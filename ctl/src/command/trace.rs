//! `overlayctl trace`.

use overlay_proto::{
    Address, Scope,
    wire::{Answer, Hop},
};
use serde_json::{Value, json};

use crate::{Global, admin::Admin, output};

/// Probe the real path from an agent to an address
#[derive(clap::Args)]
#[command(after_help = "Examples:
  overlayctl trace '(robot.plant.example)' --from vendor.example
  overlayctl trace '(robot.plant.example)/api' --from vendor.example --json

Cost and round trip add up from the first agent. A probe wakes the links that it crosses.")]
pub struct Trace {
    /// Where to, as '(scope)' or '(scope)/path'
    #[arg(value_parser = target)]
    address: Address,
    /// The agent that sends the probe
    #[arg(long, value_name = "AGENT")]
    from: Scope,
}

/// As an address, a bare `plant.example` is a path on the first agent, and its trace would succeed at once.
pub(super) fn target(text: &str) -> anyhow::Result<Address> {
    let address: Address = text.parse()?;
    let bare_name = address.scope.is_none() && text.parse::<Scope>().is_ok();
    anyhow::ensure!(!bare_name, "a scope goes in parentheses: write '({})'", text.trim());
    Ok(address)
}

impl Trace {
    pub async fn run(self, global: &Global) -> anyhow::Result<()> {
        let answer = Admin::connect(global).await?.trace(&self.from, &self.address).await?;
        if global.json {
            output::json(&json(&answer))?;
        } else if !answer.trail.is_empty() {
            let rows = reached(&answer.trail).zip(0..).map(|((agent, cost, rtt_us), hop)| {
                vec![hop.to_string(), agent.into(), cost.to_string(), output::rtt(rtt_us)]
            });
            output::print(output::titled_table(&["HOP", "AGENT", "COST", "RTT"], rows))?;
        }
        answer.refusal.map_or(Ok(()), |refusal| Err(refusal.into()))
    }
}

/// Each agent, with the cost and round trip from the first one. A `Hop` has those of the link that leaves it.
fn reached(trail: &[Hop]) -> impl Iterator<Item = (&str, u64, u64)> {
    trail.iter().scan((0, 0), |(cost, rtt_us), hop| {
        let here = (hop.agent.as_str(), *cost, *rtt_us);
        *cost += u64::from(hop.cost);
        *rtt_us += u64::from(hop.rtt_us);
        Some(here)
    })
}

fn json(answer: &Answer) -> Value {
    let hop = |(agent, cost, rtt_us)| json!({"agent": agent, "cost": cost, "rtt_ms": output::rtt_ms(rtt_us)});
    let mut trace = json!({"hops": reached(&answer.trail).map(hop).collect::<Value>()});
    if let Some(refusal) = &answer.refusal {
        trace["error"] = json!({"cause": refusal.cause().label(), "at": refusal.at, "detail": refusal.detail});
    }
    trace
}

#[cfg(test)]
mod tests {
    use overlay_proto::Cause;

    use super::*;

    #[test]
    fn a_failed_trace_has_its_error_and_the_sums_so_far() {
        let hop = |agent: &str, cost, rtt_us| Hop { agent: agent.into(), cost, rtt_us };
        let answer = Answer {
            trail: vec![hop("a", 2, 500), hop("b", 3, 1000), hop("c", 0, 0)],
            refusal: Some(Cause::NoRoute.at(&"c".parse().unwrap(), "why")),
            ..Answer::default()
        };
        let hops = json!([
            {"agent": "a", "cost": 0, "rtt_ms": 0.0},
            {"agent": "b", "cost": 2, "rtt_ms": 0.5},
            {"agent": "c", "cost": 5, "rtt_ms": 1.5},
        ]);
        assert_eq!(json(&answer), json!({"hops": hops, "error": {"cause": "no_route", "at": "c", "detail": "why"}}));
    }

    #[test]
    fn a_name_without_parentheses_is_not_traced_as_a_local_path() {
        assert!(target("plant.example").unwrap_err().to_string().contains("'(plant.example)'"));
        assert!(target("/api").unwrap().scope.is_none());
    }
}
