//! Ports that stay free for one test, for TCP and UDP, however often a daemon lets go of them.

use std::{
    fmt, io,
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    os::{
        linux::net::SocketAddrExt,
        unix::net::{self, UnixDatagram},
    },
    sync::LazyLock,
    time::Duration,
};

use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};

use super::{Host, PATIENCE, Stream, process::SPAWNING};

/// Above the ports that servers usually take.
const FIRST: u16 = 12000;

/// Room for a thousand connections at once.
const BACKLOG: i32 = 2048;

/// Below the range from which the kernel picks, so no outgoing connection takes one while a daemon restarts.
static CANDIDATES: LazyLock<Mutex<Vec<u16>>> = LazyLock::new(|| {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let range = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap();
    let ephemeral: u16 = range.split_whitespace().next().unwrap().parse().unwrap();
    Mutex::new((FIRST..ephemeral).rev().collect())
});

#[derive(Clone)]
pub struct Port {
    pub address: SocketAddr,
    host: Host,
}

impl Port {
    /// A loopback port of the current host.
    pub fn free() -> Self {
        loop {
            let number = CANDIDATES.lock().pop().expect("a port below net.ipv4.ip_local_port_range is free");
            let port = Self::fixed(number);
            if port.host.is_isolated() || port.reserve().is_ok() {
                return port;
            }
        }
    }

    /// A port of a given number, which is only safe in a namespace.
    pub fn fixed(number: u16) -> Self {
        Self { address: (Ipv4Addr::LOCALHOST, number).into(), host: Host::current() }
    }

    /// An abstract socket keeps other test processes away until this one exits, and leaves no file behind.
    fn reserve(&self) -> io::Result<()> {
        let name = net::SocketAddr::from_abstract_name(format!("overlay-test-port-{}", self.number()))?;
        let lease = UnixDatagram::bind_addr(&name)?;
        let _no_child_inherits_the_probes = SPAWNING.lock();
        drop((TcpListener::bind(self.address)?, UdpSocket::bind(self.address)?));
        std::mem::forget(lease);
        Ok(())
    }

    pub fn number(&self) -> u16 {
        self.address.port()
    }

    /// The same port at another address, as `host` sees it.
    pub fn seen_from(&self, host: &Host, ip: Ipv4Addr) -> Self {
        Self { address: (ip, self.number()).into(), host: host.clone() }
    }

    pub fn listen(&self) -> TcpListener {
        let socket = self.host.run(|| Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)).unwrap();
        socket.set_reuse_address(true).unwrap();
        socket.set_tcp_nodelay(true).unwrap();
        socket.bind(&self.address.into()).unwrap();
        socket.listen(BACKLOG).unwrap();
        socket.into()
    }

    pub fn connect_within(&self, limit: Duration) -> io::Result<TcpStream> {
        self.host.run(|| TcpStream::connect_timeout(&self.address, limit))
    }

    #[track_caller]
    pub fn connect(&self) -> Stream {
        self.connect_within(PATIENCE).expect("the port is open").into()
    }

    pub fn is_open(&self) -> bool {
        self.connect_within(PATIENCE).is_ok()
    }

    /// Asserts that a connection is reset before any byte arrives, which may be before `connect` returns.
    #[track_caller]
    pub fn assert_resets(&self) {
        match self.connect_within(PATIENCE) {
            Ok(stream) => assert_eq!(Stream::from(stream).assert_reset(), b""),
            Err(error) => assert_eq!(error.kind(), io::ErrorKind::ConnectionReset),
        }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}
