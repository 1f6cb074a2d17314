//! Inviting and starting agents.

use std::{
    fmt::Display,
    ops::{Deref, DerefMut},
};

use super::{AGENT, CTL, Daemon, Host, Http, Network, Port, Program};

/// An agent yet to start, on the host in which the plan was made. Its data folder has its name.
pub struct AgentPlan<'a> {
    network: &'a Network,
    name: String,
    invite: String,
    program: Program,
    host: Host,
}

impl<'a> AgentPlan<'a> {
    pub(super) fn new(network: &'a Network, name: &str) -> Self {
        let (program, invite) = (network.program(AGENT).arg("--data").arg(name), format!("invite {name}"));
        Self { network, name: name.into(), invite, program, host: Host::current() }
    }

    /// More flags for `overlayctl invite`.
    pub fn invite(self, flags: &str) -> Self {
        Self { invite: format!("{} {flags}", self.invite), ..self }
    }

    pub fn via(self, parent: &Agent) -> Self {
        self.invite(&format!("--via {}", parent.name))
    }

    /// More flags for the agent. File names are relative to the network's folder.
    pub fn flags(self, flags: impl AsRef<str>) -> Self {
        Self { program: self.program.words(flags), ..self }
    }

    pub fn env(self, name: &str, value: &str) -> Self {
        Self { program: self.program.env(name, value), ..self }
    }

    /// A backend displays as its URL.
    pub fn expose(self, address: &str, url: impl Display) -> Self {
        self.flags(format!("--expose {address}={url}"))
    }

    pub fn forward(self, port: &Port, address: &str) -> Self {
        self.flags(format!("--forward {port}={address}"))
    }

    /// Returns once it is ready.
    #[track_caller]
    pub fn start(self) -> Agent {
        let mut agent = self.spawn();
        agent.await_ready();
        agent
    }

    /// Returns at once. In a namespace it listens on every interface.
    #[track_caller]
    pub fn spawn(self) -> Agent {
        let invitation = self.network.ctl(&self.invite);
        self.host.run(|| {
            let (listen, http) = (Port::free(), Port::free());
            let ip = if self.host.is_isolated() { "0.0.0.0" } else { "127.0.0.1" };
            let flags = format!("--join {invitation} --listen {ip}:{} --http {ip}:{}", listen.number(), http.number());
            let daemon = Daemon::spawn(self.program.words(flags));
            Agent { daemon, name: self.name, invitation, listen, http, host: self.host.clone() }
        })
    }
}

pub struct Agent {
    daemon: Daemon,
    pub name: String,
    pub invitation: String,
    pub listen: Port,
    pub http: Port,
    pub host: Host,
}

impl Agent {
    /// A client of its HTTP onramp.
    pub fn client(&self, token: &str) -> Http {
        Http::new(&self.http).bearer(token)
    }

    /// `overlayctl connect` through it, with no profile.
    pub fn connect(&self, token: &str, address: &str) -> Program {
        let ctl = self.host.run(|| Program::new(CTL));
        ctl.arg("connect").arg(address).words(format!("--onramp {} --token {token}", self.listen))
    }

    #[track_caller]
    pub fn await_controller(&self, connected: bool) {
        self.await_metric("controller_connected", connected.into());
    }

    /// How many flows it has passed on.
    pub fn transits(&self) -> u64 {
        self.metric("flows_total role=transit")
    }
}

impl Deref for Agent {
    type Target = Daemon;

    fn deref(&self) -> &Daemon {
        &self.daemon
    }
}

impl DerefMut for Agent {
    fn deref_mut(&mut self) -> &mut Daemon {
        &mut self.daemon
    }
}
