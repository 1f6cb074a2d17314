//! A controller of a new network, and its operator's `overlayctl`.

use std::path::PathBuf;

use serde_json::Value;
use tempfile::TempDir;

use super::{AGENT, AgentPlan, CONTROLLER, CTL, Daemon, Host, Output, Port, Program, eventually};

pub struct Network {
    pub controller: Daemon,
    /// The controller's `--listen`.
    pub listen: Port,
    host: Host,
    folder: TempDir,
}

impl Network {
    pub fn new() -> Self {
        Self::with("")
    }

    /// With more flags for the controller.
    pub fn with(flags: &str) -> Self {
        let (folder, listen) = (TempDir::with_prefix("overlay-").unwrap(), Port::free());
        let program = Program::new(CONTROLLER).words(format!("--data ctl --listen {listen} --init {flags}"));
        let mut controller = Daemon::spawn(program.folder(folder.path()));
        controller.await_ready();
        Self { controller, listen, host: Host::current(), folder }
    }

    /// A program on the current host, which runs in the network's folder.
    pub fn program(&self, program: &str) -> Program {
        Program::new(program).folder(self.folder.path())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    /// The CA's certificate, as PEM.
    pub fn ca(&self) -> String {
        std::fs::read_to_string(self.path("ctl/ca.pem")).unwrap()
    }

    pub fn agent(&self, name: &str) -> AgentPlan<'_> {
        AgentPlan::new(self, name)
    }

    /// An agent with only a data folder and an invitation, which may not be ready yet.
    pub fn join(&self, data: &str, invitation: &str) -> Daemon {
        Daemon::spawn(self.program(AGENT).words(format!("--data {data} --join")).arg(invitation))
    }

    #[track_caller]
    pub fn try_ctl(&self, words: impl AsRef<str>) -> Output {
        self.host.run(|| self.program(CTL)).env("OVERLAY_PROFILE", "ctl/admin.toml").words(words).run()
    }

    /// Asserts success, and gives the result.
    #[track_caller]
    pub fn ctl(&self, words: impl AsRef<str>) -> String {
        self.try_ctl(words).ok()
    }

    #[track_caller]
    pub fn json(&self, words: impl AsRef<str>) -> Value {
        self.try_ctl(format!("{} --json", words.as_ref())).json()
    }

    /// Grants `connect`, and gives the grant's id.
    #[track_caller]
    pub fn allow(&self, from: &str, address: &str) -> String {
        self.ctl(format!("grant add {from} {address} --allow connect"))
    }

    #[track_caller]
    pub fn token(&self, name: &str) -> String {
        self.ctl(format!("token create {name}"))
    }

    /// The agents that a probe crosses, separated by spaces.
    #[track_caller]
    pub fn trace(&self, from: &str, address: &str) -> String {
        let trace = self.json(format!("trace {address} --from {from}"));
        let agents = trace["hops"].as_array().unwrap().iter().map(|hop| hop["agent"].as_str().unwrap());
        agents.collect::<Vec<_>>().join(" ")
    }

    /// The `error` of a probe that must fail.
    #[track_caller]
    pub fn trace_error(&self, from: &str, address: &str) -> Value {
        let output = self.try_ctl(format!("trace {address} --from {from} --json"));
        serde_json::from_slice::<Value>(&output.fails(&[]).stdout).expect("a failed trace is JSON too")["error"].take()
    }

    #[track_caller]
    pub fn await_agent(&self, name: &str, state: &str) {
        let has_state = || row(&self.json("agent list"), &[("name", name)])["state"] == state;
        eventually(&format!("{name} is {state}"), has_state);
    }

    #[track_caller]
    pub fn await_link(&self, from: &str, to: &str, state: &str) {
        let has_state = || row(&self.json("link list"), &[("from", from), ("to", to)])["state"] == state;
        eventually(&format!("the link from {from} to {to} is {state}"), has_state);
    }
}

/// The first element of a JSON array that has these fields, or null.
pub fn row(list: &Value, fields: &[(&str, &str)]) -> Value {
    let rows = list.as_array().expect("a list is an array");
    rows.iter().find(|row| fields.iter().all(|(key, value)| row[key] == *value)).cloned().unwrap_or_default()
}
