//! A UDP relay for a link to go through. It delays datagrams, and forgets an idle mapping as a NAT does.

use std::{
    collections::VecDeque,
    fmt,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use socket2::SockRef;
use tokio::{
    net::UdpSocket,
    task::JoinHandle,
    time::{Instant, sleep_until},
};

use super::{Port, block_on, wait::RUNTIME};

/// As on Ethernet.
const MAX_DATAGRAM: usize = 1472;

#[derive(Default)]
struct Dials {
    delay_ms: AtomicU64,
    peak: AtomicUsize,
    forgotten: AtomicUsize,
}

/// It displays as the endpoint to dial.
pub struct Relay {
    port: Port,
    dials: Arc<Dials>,
    task: JoinHandle<()>,
}

impl Relay {
    pub fn to(server: &Port) -> Self {
        Self::forgetting(server, Duration::MAX)
    }

    /// After `memory` with nothing from the client, the server's datagrams are lost, and the client gets a new port.
    pub fn forgetting(server: &Port, memory: Duration) -> Self {
        let (port, dials) = (Port::free(), Arc::<Dials>::default());
        let task = RUNTIME.spawn(run(block_on(bind(port.address)), server.address, memory, dials.clone()));
        Self { port, dials, task }
    }

    /// For each direction.
    pub fn set_delay(&self, delay_ms: u64) {
        self.dials.delay_ms.store(delay_ms, Relaxed);
    }

    /// The most bytes that have been on their way at once.
    pub fn peak(&self) -> usize {
        self.dials.peak.load(Relaxed)
    }

    /// How often it has forgotten the client.
    pub fn forgotten(&self) -> usize {
        self.dials.forgotten.load(Relaxed)
    }
}

async fn bind(address: SocketAddr) -> UdpSocket {
    let socket = UdpSocket::bind(address).await.unwrap();
    SockRef::from(&socket).set_recv_buffer_size(4 << 20).unwrap();
    socket
}

async fn run(front: UdpSocket, server: SocketAddr, memory: Duration, dials: Arc<Dials>) {
    let any_port = SocketAddr::new(server.ip(), 0);
    let (mut back, mut client, mut heard) = (bind(any_port).await, server, Instant::now());
    let (mut line, mut held) = (VecDeque::<(Instant, SocketAddr, Vec<u8>)>::new(), 0);
    let (mut up, mut down) = ([0; MAX_DATAGRAM + 1], [0; MAX_DATAGRAM + 1]);
    loop {
        while let Some((_, to, datagram)) = line.pop_front_if(|(due, ..)| *due <= Instant::now()) {
            held -= datagram.len();
            _ = if to == server { &back } else { &front }.send_to(&datagram, to).await;
        }
        let due = line.front().map(|(due, ..)| *due);
        let (to, datagram) = tokio::select! {
            Ok((length, from)) = front.recv_from(&mut up) => {
                if std::mem::replace(&mut heard, Instant::now()).elapsed() > memory {
                    dials.forgotten.fetch_add(1, Relaxed);
                    back = bind(any_port).await;
                }
                client = from;
                (server, &up[..length])
            }
            Ok(length) = back.recv(&mut down) => (client, &down[..length]),
            () = async { sleep_until(due.unwrap()).await }, if due.is_some() => continue,
        };
        if datagram.len() <= MAX_DATAGRAM && heard.elapsed() <= memory {
            held += datagram.len();
            dials.peak.fetch_max(held, Relaxed);
            line.push_back((Instant::now() + Duration::from_millis(dials.delay_ms.load(Relaxed)), to, datagram.into()));
        }
    }
}

impl fmt::Display for Relay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.port.fmt(f)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.task.abort();
    }
}
