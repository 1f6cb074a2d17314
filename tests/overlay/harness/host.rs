//! Network namespaces. They have no name, so each vanishes with its last handle, even if the tests are killed.

use std::{
    cell::RefCell,
    fs::File,
    net::Ipv4Addr,
    os::fd::AsRawFd,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering},
    },
    thread,
};

use nix::sched::{CloneFlags, setns, unshare};
use serde_json::Value;

use super::{Program, eventually};

const OWN_NAMESPACE: &str = "/proc/thread-self/ns/net";

thread_local!(static CURRENT: RefCell<Host> = RefCell::default());

/// The machine itself, or a namespace. A port or program belongs to the host in which it was made.
#[derive(Clone, Default)]
pub struct Host(Option<Arc<File>>);

impl Host {
    /// A new namespace with only a loopback interface.
    pub fn isolated() -> Self {
        let create = || {
            unshare(CloneFlags::CLONE_NEWNET).expect("the system tests need root, to make network namespaces");
            File::open(OWN_NAMESPACE).unwrap()
        };
        let host = Self(Some(Arc::new(thread::spawn(create).join().unwrap())));
        host.ip("link set lo up");
        host
    }

    pub(super) fn current() -> Self {
        CURRENT.with_borrow(Self::clone)
    }

    pub(super) fn is_isolated(&self) -> bool {
        self.0.is_some()
    }

    /// Runs `work` on this thread, inside the host.
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Return(File, Host);
        impl Drop for Return {
            fn drop(&mut self) {
                setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
                CURRENT.set(self.1.clone());
            }
        }
        let Some(namespace) = &self.0 else {
            assert!(!Self::current().is_isolated(), "something of the machine's is used inside a namespace");
            return work();
        };
        let _return = Return(File::open(OWN_NAMESPACE).unwrap(), CURRENT.replace(self.clone()));
        setns(namespace, CloneFlags::CLONE_NEWNET).unwrap();
        work()
    }

    /// Joins two namespaces by a veth pair, with `name` at both ends, and gives their addresses. Nothing is forwarded.
    pub fn wire(&self, other: &Self, name: &str) -> (Ipv4Addr, Ipv4Addr) {
        static NEXT_SUBNET: AtomicU8 = AtomicU8::new(0);
        let subnet = NEXT_SUBNET.fetch_add(1, Ordering::Relaxed);
        let peer = format!("/proc/{}/fd/{}", std::process::id(), other.0.as_ref().unwrap().as_raw_fd());
        self.ip(&format!("link add name {name} type veth peer name {name} netns {peer}"));
        let addresses = [(self, 1), (other, 2)].map(|(host, number)| {
            let address = Ipv4Addr::new(10, 77, subnet, number);
            host.ip(&format!("address add {address}/24 dev {name}"));
            host.ip(&format!("link set dev {name} up"));
            address
        });
        for host in [self, other] {
            eventually("the wire has a carrier", || host.ip(&format!("link show dev {name}")).contains("state UP"));
        }
        addresses.into()
    }

    /// Adds nftables rules to a hook, such as `input` or `output`.
    pub fn filter(&self, hook: &str, rules: &str) {
        let table = format!("table ip test {{\nchain {hook} {{\ntype filter hook {hook} priority 0\n{rules}\n}}\n}}\n");
        self.tool("nft").words("-f -").input(table).run().ok();
    }

    /// The packets that the `counter` statements of all rules have seen.
    pub fn packets(&self) -> u64 {
        let ruleset = self.tool("nft").words("--json list ruleset").run().json();
        let statements = ruleset["nftables"].as_array().unwrap().iter().filter_map(|o| o["rule"]["expr"].as_array());
        let counts = statements.flatten().filter_map(|statement: &Value| statement["counter"]["packets"].as_u64());
        counts.reduce(|a, b| a + b).expect("some rule has a counter")
    }

    fn ip(&self, words: &str) -> String {
        self.tool("ip").words(words).run().ok()
    }

    fn tool(&self, name: &str) -> Program {
        assert!(self.is_isolated(), "tests never change the machine's own network");
        self.run(|| Program::new(name))
    }
}
