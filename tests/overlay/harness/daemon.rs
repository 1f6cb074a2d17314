//! A running controller or agent, watched through its status endpoints.

use std::ops::{Deref, DerefMut};

use super::{Http, Port, Process, Program, eventually};

pub struct Daemon {
    process: Process,
    /// Its `--metrics`.
    pub status: Port,
}

impl Daemon {
    /// Doesn't wait until it is ready.
    pub fn spawn(program: Program) -> Self {
        let status = Port::free();
        Self { process: program.words(format!("--metrics {status}")).start(), status }
    }

    pub fn is_ready(&self) -> bool {
        Http::new(&self.status).try_get("/readyz").is_ok_and(|reply| reply.status == 200)
    }

    #[track_caller]
    pub fn await_ready(&mut self) {
        eventually("the daemon is ready", || {
            assert!(self.is_running(), "the daemon has exited");
            self.is_ready()
        });
    }

    /// Kills it if it still runs, starts the same command line, and waits until it is ready.
    #[track_caller]
    pub fn restart(&mut self) {
        self.respawn();
        self.await_ready();
    }

    pub fn metrics(&self) -> String {
        Http::new(&self.status).get("/metrics").ok()
    }

    /// The sum of the series that have all of these labels, as in `metric("flows role=origin")`.
    /// A labelled series that has never been touched is absent, and counts as 0.
    #[track_caller]
    pub fn metric(&self, query: &str) -> u64 {
        let mut words = query.split_whitespace();
        let name = words.next().unwrap();
        let labels: Vec<_> = words.map(|label| format!("{}\"", label.replace('=', "=\""))).collect();
        let metrics = self.metrics();
        let values = metrics.lines().filter_map(|line| {
            let (series, value) = line.rsplit_once(' ')?;
            let mut parts = series.split(['{', ',', '}']);
            let full = parts.next()?;
            let short = full.trim_start_matches("overlay_agent_").trim_start_matches("overlay_controller_");
            let matches = short == name && labels.iter().all(|label| parts.clone().any(|part| part == label));
            matches.then(|| value.parse::<f64>().unwrap() as u64)
        });
        let sum = values.reduce(|a, b| a + b);
        assert!(sum.is_some() || !labels.is_empty(), "there is no metric {name} in:\n{metrics}");
        sum.unwrap_or(0)
    }

    #[track_caller]
    pub fn await_metric(&self, query: &str, value: u64) {
        eventually(&format!("{query} is {value}"), || self.metric(query) == value);
    }
}

impl Deref for Daemon {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Daemon {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
