//! Finding a service through DNS SRV records (RFC 2782). A scope's own A and AAAA records are never asked for.
//!
//! `query` asks DNS, `target` orders what it finds, and `Resolver` keeps each answer for its TTL.

mod query;
mod target;

use std::{
    collections::HashMap,
    fmt, iter,
    net::{IpAddr, SocketAddr},
    sync::{Arc, OnceLock},
    time::Duration,
};

use overlay_proto::Scope;
use parking_lot::Mutex;
pub use query::{Answer, Fault};
pub use target::{Target, draw};
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};
use tokio_util::task::AbortOnDropHandle;

const DNS_PORT: u16 = 53;
/// How long a caller waits for DNS while there is an expired answer to use. A flow waits for this and a handshake.
const STALE_AFTER: Duration = Duration::from_millis(200);
/// The names that a resolver remembers.
const REMEMBERED: usize = 1024;

static SHARED: OnceLock<Resolver> = OnceLock::new();

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Service {
    Link,
    Onramp,
    Controller,
}

impl Service {
    /// The name of its SRV records, without the final dot.
    pub fn name(self, scope: &Scope) -> String {
        let labels = match self {
            Self::Link => "_overlay._udp",
            Self::Onramp => "_overlay._tcp",
            Self::Controller => "_overlay-ctl._tcp",
        };
        format!("{labels}.{scope}")
    }
}

/// Reads the value of `--dns`.
pub fn server(text: &str) -> Result<SocketAddr, &'static str> {
    let text = text.trim();
    let server = text.parse().or(text.parse::<IpAddr>().map(|ip| SocketAddr::new(ip, DNS_PORT)));
    server.ok().filter(|server| server.port() != 0).ok_or("expected IP or IP:PORT, such as 192.0.2.53 or [::1]:5353")
}

/// Cheap to clone, and copies share their answers. It holds no DNS client between lookups.
#[derive(Clone, Default)]
pub struct Resolver {
    /// Absent for the system's.
    server: Option<SocketAddr>,
    on_failure: Option<Arc<dyn Fn() + Send + Sync>>,
    lookups: Arc<Mutex<HashMap<(Service, Scope), Lookup>>>,
}

/// The latest lookup of one name, which all its callers share. It goes on when they stop waiting.
struct Lookup {
    began: Instant,
    previous: Option<Answer>,
    outcome: watch::Receiver<Option<(Answer, Instant)>>,
    task: AbortOnDropHandle<()>,
}

impl Lookup {
    fn is_over(&self) -> bool {
        self.task.is_finished() && self.outcome.borrow().as_ref().is_none_or(|(_, until)| *until <= Instant::now())
    }

    fn last_good(&self) -> Option<Answer> {
        let latest = self.outcome.borrow().clone().map(|(answer, _)| answer);
        latest.or_else(|| self.previous.clone()).filter(|answer| !answer.targets.is_empty())
    }
}

impl Resolver {
    pub fn new(server: Option<SocketAddr>) -> Self {
        Self { server, ..Self::default() }
    }

    #[must_use]
    pub fn on_failure(self, count: impl Fn() + Send + Sync + 'static) -> Self {
        Self { on_failure: Some(Arc::new(count)), ..self }
    }

    /// Makes this the process's resolver. A program does so as it starts, before any use.
    pub fn share(self) {
        assert!(SHARED.set(self).is_ok(), "a process has one shared resolver");
    }

    pub fn shared() -> &'static Self {
        SHARED.get_or_init(Self::default)
    }

    /// Asks DNS now. What it fails to find is taken from `last`.
    pub async fn ask(&self, service: Service, scope: &Scope, last: &[Target]) -> Answer {
        let answer = query::ask(self.server, service, scope, last).await;
        if let Some(count) = self.on_failure.as_ref().filter(|_| answer.fault.is_some()) {
            count();
        }
        answer
    }

    /// The current answer, or else the last good one.
    pub async fn resolve(&self, service: Service, scope: &Scope) -> Answer {
        loop {
            let (mut outcome, stale) = self.look_up(service, scope);
            let fresh = async { outcome.wait_for(Option::is_some).await.ok()?.clone().map(|(answer, _)| answer) };
            let answer = match stale {
                Some(stale) => timeout(STALE_AFTER, fresh).await.unwrap_or(Some(stale)),
                None => fresh.await,
            };
            // A lookup ends with no answer when it is forgotten, or when the runtime that began it stops.
            match answer {
                Some(answer) => return answer,
                None => tokio::time::sleep(STALE_AFTER).await,
            }
        }
    }

    fn look_up(&self, service: Service, scope: &Scope) -> (watch::Receiver<Option<(Answer, Instant)>>, Option<Answer>) {
        let (key, mut lookups) = ((service, scope.clone()), self.lookups.lock());
        let known = lookups.remove(&key);
        if lookups.len() >= REMEMBERED {
            let oldest = lookups.iter().min_by_key(|(_, lookup)| lookup.began).map(|(key, _)| key.clone());
            oldest.map(|key| lookups.remove(&key));
        }
        let lookup = match known {
            Some(current) if !current.is_over() => current,
            expired => self.begin(service, scope.clone(), expired.and_then(|lookup| lookup.last_good())),
        };
        let shared = (lookup.outcome.clone(), lookup.previous.clone());
        lookups.insert(key, lookup);
        shared
    }

    fn begin(&self, service: Service, scope: Scope, previous: Option<Answer>) -> Lookup {
        let (report, outcome) = watch::channel(None);
        let last = previous.as_ref().map(|answer| answer.targets.clone()).unwrap_or_default();
        // The task must not keep alive the map that owns it.
        let asker = Self { lookups: Arc::default(), ..self.clone() };
        let task = tokio::spawn(async move {
            let answer = asker.ask(service, &scope, &last).await;
            let until = Instant::now() + answer.ttl;
            report.send_replace(Some((answer, until)));
        });
        Lookup { began: Instant::now(), previous, outcome, task: AbortOnDropHandle::new(task) }
    }

    /// The scope or its nearest parent that has onramps, or why there is none. A target of `.` ends the search.
    pub async fn nearest_onramp(&self, scope: &Scope) -> Result<(Scope, Answer), String> {
        let (mut faults, mut withdrawn) = (Vec::new(), None);
        for name in iter::successors(Some(scope.clone()), Scope::parent) {
            let answer = self.resolve(Service::Onramp, &name).await;
            match &answer.fault {
                Some(fault) if answer.targets.is_empty() => {
                    faults.push(format!("{} {fault}", Service::Onramp.name(&name)));
                    if *fault == Fault::NoService {
                        return Err(faults.join("; "));
                    }
                }
                // A name whose records are gone gives way to a parent, and its last good answer serves if none has any.
                Some(Fault::NoRecords) => withdrawn = withdrawn.or(Some((name, answer))),
                _ => return Ok((name, answer)),
            }
        }
        withdrawn.ok_or_else(|| faults.join("; "))
    }
}

impl fmt::Debug for Resolver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Resolver").field("server", &self.server).finish_non_exhaustive()
    }
}
