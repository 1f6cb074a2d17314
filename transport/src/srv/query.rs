//! One lookup: a name's SRV records, then their targets' addresses from the same server.

use std::{
    cmp::Reverse,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures_util::future::{join, join_all};
use hickory_resolver::{
    TokioResolver,
    config::{NameServerConfig, ResolveHosts, ResolverConfig},
    net::{DnsError, NetError, runtime::TokioRuntimeProvider},
    proto::rr::{Name, RData, Record, RecordType, rdata::SRV},
};
use overlay_proto::Scope;
use tokio::time::timeout;

use super::{Service, Target};

/// For one query with its repeats: enough for a satellite link, and short enough to leave a dial some time.
const QUERY_TIMEOUT: Duration = Duration::from_secs(3);
/// A TTL of 0, or a failure, must not cause a stream of queries.
const MIN_TTL: Duration = Duration::from_secs(1);
/// A wrong answer with a TTL of days must not outlast its correction for long.
const MAX_TTL: Duration = Duration::from_secs(300);
/// The best records that are used, and the addresses of each family for each. They bound what is stored and dialled.
const MAX_TARGETS: usize = 16;
const MAX_ADDRESSES: usize = 4;

/// It reads on from the name that was asked for.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("has no records")]
    NoRecords,
    #[error("has the target \".\", which says that there is no such service")]
    NoService,
    #[error("cannot be looked up: {0}")]
    Failed(String),
    #[error("has the target {0}, which {1}")]
    Target(String, Box<Fault>),
    #[error("is the scope itself, whose address is never used: give the host a name of its own")]
    Itself,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Answer {
    /// Each has an address, and the best come first. After a fault they may be the last good ones, or none.
    pub targets: Arc<[Target]>,
    pub fault: Option<Fault>,
    /// When to ask again.
    pub ttl: Duration,
}

pub(super) async fn ask(server: Option<SocketAddr>, service: Service, scope: &Scope, last: &[Target]) -> Answer {
    let mut answer = find(server, service, scope, last).await.unwrap_or_else(|fault| Answer {
        targets: Arc::default(),
        fault: Some(fault),
        ttl: MIN_TTL,
    });
    if answer.targets.is_empty() && answer.fault != Some(Fault::NoService) {
        answer.targets = last.into();
    }
    answer
}

async fn find(server: Option<SocketAddr>, service: Service, scope: &Scope, last: &[Target]) -> Result<Answer, Fault> {
    let client = client(server).map_err(|error| Fault::Failed(format!("there is no resolver: {error}")))?;
    // The final dot keeps the system's search domains out.
    let name = Name::from_ascii(format!("{}.", service.name(scope))).map_err(|e| Fault::Failed(e.to_string()))?;
    let records = query(&client, name, RecordType::SRV).await?;
    let mut services: Vec<_> =
        records.iter().filter_map(|record| if let RData::SRV(srv) = &record.data { Some(srv) } else { None }).collect();
    let none = if services.is_empty() { Fault::NoRecords } else { Fault::NoService };
    services.retain(|srv| !srv.target.is_root());
    if services.is_empty() {
        return Err(none);
    }
    // Servers rotate their records, which must not look like a change.
    services.sort_by_key(|srv| (srv.priority, Reverse(srv.weight), &srv.target, srv.port));
    services.truncate(MAX_TARGETS);
    let located = join_all(services.iter().map(|srv| locate(&client, srv, scope, last))).await;
    let ttl = located.iter().map(|(_, _, ttl)| *ttl).fold(shortest_ttl(&records), Duration::min);
    let fault = located.iter().find_map(|(_, fault, _)| fault.clone());
    let targets = located.into_iter().map(|(target, ..)| target).filter(|target| !target.addresses.is_empty());
    Ok(Answer { targets: targets.collect(), fault, ttl })
}

/// A record's addresses, what went wrong with them, and when to ask again.
async fn locate(
    client: &TokioResolver,
    srv: &SRV,
    scope: &Scope,
    last: &[Target],
) -> (Target, Option<Fault>, Duration) {
    let host = srv.target.to_lowercase().to_ascii().trim_end_matches('.').to_owned();
    let (mut addresses, mut ttl, mut fault) = (Vec::new(), MAX_TTL, Fault::Itself);
    let known = last.iter().find(|target| target.host == host).map_or(&[][..], |target| &target.addresses);
    if host != scope.as_str() {
        let family = |kind| query(client, srv.target.clone(), kind);
        let (v4, v6) = join(family(RecordType::A), family(RecordType::AAAA)).await;
        fault = v4.as_ref().err().cloned().unwrap_or(Fault::NoRecords);
        for (found, is_v4) in [(v4, true), (v6, false)] {
            match found {
                Ok(records) => {
                    let mut found: Vec<IpAddr> = records.iter().filter_map(|record| record.data.ip_addr()).collect();
                    found.sort();
                    addresses.extend(found.into_iter().take(MAX_ADDRESSES));
                    ttl = ttl.min(shortest_ttl(&records));
                }
                Err(Fault::NoRecords) => {}
                Err(failure) => {
                    // Some servers fail every query for a family that the host doesn't have, which is no fault.
                    let kept = known.iter().filter(|ip| ip.is_ipv4() == is_v4);
                    if kept.clone().next().is_some() {
                        (ttl, fault) = (Duration::ZERO, failure);
                    }
                    addresses.extend(kept);
                }
            }
        }
    }
    let failed = addresses.is_empty() || ttl.is_zero();
    if addresses.is_empty() {
        addresses = known.to_vec();
    }
    let fault = failed.then(|| Fault::Target(host.clone(), Box::new(fault)));
    let target = Target { priority: srv.priority, weight: srv.weight, host, port: srv.port, addresses };
    (target, fault, if failed { MIN_TTL } else { ttl })
}

fn shortest_ttl(records: &[Record]) -> Duration {
    let seconds = records.iter().map(|record| record.ttl).min();
    seconds.map_or(MAX_TTL, |seconds| Duration::from_secs(seconds.into())).clamp(MIN_TTL, MAX_TTL)
}

async fn query(client: &TokioResolver, name: Name, kind: RecordType) -> Result<Vec<Record>, Fault> {
    let why = match timeout(QUERY_TIMEOUT, client.lookup(name, kind)).await {
        Ok(Ok(found)) => return Ok(found.answers().to_vec()),
        Ok(Err(error)) if error.is_no_records_found() => return Err(Fault::NoRecords),
        Ok(Err(NetError::Dns(DnsError::ResponseCode(code)))) => {
            format!("the DNS server answers {}", format!("{code:?}").to_uppercase())
        }
        Ok(Err(NetError::Timeout)) | Err(_) => "the DNS server does not answer".into(),
        Ok(Err(error)) => error.to_string(),
    };
    Err(Fault::Failed(why))
}

/// Made anew for each lookup, so that it costs no memory at rest and follows `/etc/resolv.conf`.
fn client(server: Option<SocketAddr>) -> Result<TokioResolver, NetError> {
    let mut builder = match server {
        Some(server) => {
            let mut named = NameServerConfig::udp_and_tcp(server.ip());
            named.connections.iter_mut().for_each(|connection| connection.port = server.port());
            let config = ResolverConfig::from_name_servers(vec![named]);
            TokioResolver::builder_with_config(config, TokioRuntimeProvider::default())
        }
        None => TokioResolver::builder_tokio()?,
    };
    let options = builder.options_mut();
    // All of the three servers that resolv.conf may name are asked, since nothing remembers which are dead.
    (options.cache_size, options.use_hosts_file, options.num_concurrent_reqs) = (0, ResolveHosts::Never, 3);
    builder.build()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shortest_ttl_counts_within_bounds() {
        let record = |ttl| Record::from_rdata(Name::root(), ttl, RData::from(IpAddr::from([192, 0, 2, 1])));
        for (ttls, seconds) in [([60, 30], 30), ([0, 30], 1), ([86_400, u32::MAX], 300)] {
            assert_eq!(shortest_ttl(&ttls.map(record)), Duration::from_secs(seconds));
        }
    }
}
