//! The controllers of one network, each a process that a test can start and stop.

use std::{
    fs,
    ops::{Index, IndexMut},
};

use serde_json::Value;

use crate::harness::*;

pub struct Members {
    daemons: Vec<Daemon>,
    pub addresses: Vec<String>,
}

/// The data folder of a member, by its number.
pub fn folder(number: usize) -> String {
    if number == 0 { "ctl".into() } else { format!("ctl{number}") }
}

pub fn controller(net: &Network, number: usize, address: &str, flags: &str) -> Program {
    net.program(CONTROLLER).words(format!("--data {} --listen {address} {flags}", folder(number)))
}

/// The members' roles, sorted and separated by spaces.
pub fn roles(status: &Value) -> String {
    let mut roles: Vec<_> = status["members"].as_array().unwrap().iter().map(|m| m["role"].as_str().unwrap()).collect();
    roles.sort();
    roles.join(" ")
}

#[track_caller]
pub fn await_roles(net: &Network, expected: &str) {
    eventually(&format!("the roles are {expected}"), || roles(&net.json("cluster status")) == expected);
}

impl Members {
    /// Takes over the network's controller as member 0, and adds more.
    pub fn grow(net: &mut Network, count: usize) -> Self {
        let mut members = Self::take_over(net, net.listen.to_string());
        (1..count).for_each(|_| members.join(net, Port::free().to_string(), ""));
        members
    }

    /// Runs the network's controller on the current host.
    pub fn take_over(net: &mut Network, address: String) -> Self {
        net.controller.stop();
        let mut founder = Daemon::spawn(controller(net, 0, &address, "--init"));
        founder.await_ready();
        Self { daemons: vec![founder], addresses: vec![address] }
    }

    /// Returns once the new member votes.
    #[track_caller]
    pub fn join(&mut self, net: &Network, address: String, flags: &str) {
        let flags = format!("--join {} {flags}", net.ctl("cluster invite"));
        let mut daemon = Daemon::spawn(controller(net, self.daemons.len(), &address, &flags));
        daemon.await_ready();
        self.daemons.push(daemon);
        self.addresses.push(address);
    }

    /// Starts a member again with other flags, and doesn't wait.
    pub fn start_with(&mut self, net: &Network, number: usize, flags: &str) {
        self[number].kill();
        self[number] = Daemon::spawn(controller(net, number, &self.addresses[number], flags));
    }

    pub fn destroy(&mut self, net: &Network, number: usize) {
        self[number].kill();
        fs::remove_dir_all(net.path(&folder(number))).unwrap();
    }

    /// Every member that runs must be able to answer.
    #[track_caller]
    pub fn leader(&mut self) -> usize {
        let mut leader = None;
        eventually("a member leads", || {
            let leads =
                |daemon: &mut Daemon| daemon.is_running() && daemon.is_ready() && daemon.metric("raft_leader") == 1;
            leader = self.daemons.iter_mut().position(leads);
            leader.is_some()
        });
        leader.unwrap()
    }
}

impl Index<usize> for Members {
    type Output = Daemon;

    fn index(&self, number: usize) -> &Daemon {
        &self.daemons[number]
    }
}

impl IndexMut<usize> for Members {
    fn index_mut(&mut self, number: usize) -> &mut Daemon {
        &mut self.daemons[number]
    }
}
