//! A UDP socket that sends as much in one system call as the kernel takes.
//!
//! quinn hands over ten datagrams at a time, whatever their size. The kernel's segmentation offload takes 64 KiB, and
//! charges mostly by the call: so short runs are joined here, and long ones are split.

use std::{
    future::poll_fn,
    io::{self, IoSliceMut},
    net::{IpAddr, SocketAddr},
    pin::Pin,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use quinn::{
    AsyncUdpSocket, UdpPoller,
    udp::{EcnCodepoint, RecvMeta, Transmit},
};
use tokio_util::task::AbortOnDropHandle;

/// The most payload in one UDP send over IPv4.
const MAX_SEND: usize = 65_507;
/// The most payload in one UDP receive.
pub const MAX_RECEIVE: u16 = 65_527;
/// More buffers in one receive gain no speed, and stay resident for good.
const RECEIVE_BATCH: usize = 4;
/// quinn's runs are this long when it has more to send.
const FULL_RUN: usize = 10;
/// Datagrams over this size cross only loopback. Each connection keeps a buffer for its longest run of them, so once
/// one has arrived, runs are cut to `SHORT_RUN`. Those of other peers are joined again here.
const HUGE: usize = 16 << 10;
const SHORT_RUN: usize = 2;

/// What the datagrams of one send have in common.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Run {
    destination: SocketAddr,
    ecn: Option<EcnCodepoint>,
    src_ip: Option<IpAddr>,
    segment: usize,
}

/// Datagrams that are taken but not yet sent.
#[derive(Debug, Default)]
struct Held {
    run: Option<Run>,
    bytes: Vec<u8>,
    /// More has come since the flusher last looked.
    growing: bool,
}

#[derive(Debug)]
pub struct Batching {
    socket: Arc<dyn AsyncUdpSocket>,
    held: Mutex<Held>,
    flusher: AtomicWaker,
    full_run: AtomicUsize,
    _task: AbortOnDropHandle<()>,
}

impl Batching {
    pub fn over(socket: Arc<dyn AsyncUdpSocket>) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| {
            let (this, mut poller) = (this.clone(), socket.clone().create_io_poller());
            let flush = poll_fn(move |cx| match this.upgrade() {
                Some(this) => this.poll_flush(poller.as_mut(), cx),
                // On another thread, this may run before the socket is built.
                None => {
                    cx.waker().wake_by_ref();
                    Poll::Pending
                }
            });
            let task = AbortOnDropHandle::new(tokio::spawn(flush));
            Self { socket, held: Mutex::default(), flusher: AtomicWaker::new(), full_run: FULL_RUN.into(), _task: task }
        })
    }

    /// Sends what is held once the other ready tasks have had a turn and added nothing. It never waits for a timer.
    fn poll_flush(&self, mut poller: Pin<&mut dyn UdpPoller>, cx: &mut Context<'_>) -> Poll<()> {
        self.flusher.register(cx.waker());
        let mut held = self.held.lock();
        if std::mem::take(&mut held.growing) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        while self.flush(&mut held).is_err() {
            _ = ready!(poller.as_mut().poll_writable(cx));
        }
        Poll::Pending
    }

    fn flush(&self, held: &mut Held) -> io::Result<()> {
        if let Some(run) = held.run {
            let sent = self.send(run, &held.bytes);
            held.bytes.drain(..sent);
            if !held.bytes.is_empty() {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            (held.run, held.growing) = (None, false);
        }
        Ok(())
    }

    /// Returns how much went before the socket was full.
    fn send(&self, Run { destination, ecn, src_ip, segment }: Run, bytes: &[u8]) -> usize {
        let sends = bytes.chunks(self.per_send(segment)).take_while(|contents| {
            let segment_size = (contents.len() > segment).then_some(segment);
            let sent = self.socket.try_send(&Transmit { destination, ecn, contents, segment_size, src_ip });
            !sent.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        });
        sends.map(<[u8]>::len).sum()
    }

    fn per_send(&self, segment: usize) -> usize {
        (MAX_SEND / segment).clamp(1, self.socket.max_transmit_segments()) * segment
    }
}

impl AsyncUdpSocket for Batching {
    fn try_send(&self, transmit: &Transmit) -> io::Result<()> {
        let Transmit { destination, ecn, src_ip, mut contents, segment_size } = *transmit;
        let run = Run { destination, ecn, src_ip, segment: segment_size.unwrap_or(contents.len()).max(1) };
        let room = self.per_send(run.segment);
        let more_to_come = contents.len() == run.segment * self.full_run.load(Relaxed);
        let mut held = self.held.lock();
        match held.run {
            Some(open) if open.destination != destination && segment_size.is_none() => {
                return self.socket.try_send(transmit);
            }
            Some(open)
                if open == run
                    && held.bytes.len().is_multiple_of(run.segment)
                    && held.bytes.len() + contents.len() <= room => {}
            _ => {
                self.flush(&mut held)?;
                if !more_to_come || contents.len() * 2 > room {
                    contents = &contents[self.send(run, contents)..];
                    if contents.is_empty() {
                        return Ok(());
                    }
                }
            }
        }
        held.bytes.extend_from_slice(contents);
        (held.run, held.growing) = (Some(run), true);
        if more_to_come && held.bytes.len() + contents.len() <= room || self.flush(&mut held).is_err() {
            self.flusher.wake();
        }
        Ok(())
    }

    fn poll_recv(
        &self,
        cx: &mut Context,
        bufs: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let count = bufs.len().min(RECEIVE_BATCH);
        let received = ready!(self.socket.poll_recv(cx, &mut bufs[..count], meta))?;
        if meta[..received].iter().any(|meta| meta.stride > HUGE) {
            self.full_run.store(SHORT_RUN, Relaxed);
        }
        Poll::Ready(Ok(received))
    }

    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        self.socket.clone().create_io_poller()
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.socket.max_transmit_segments().min(self.full_run.load(Relaxed))
    }

    /// quinn multiplies its buffers' size by this, and one of `MAX_RECEIVE` holds whatever the kernel has joined.
    fn max_receive_segments(&self) -> usize {
        1
    }

    fn may_fragment(&self) -> bool {
        self.socket.may_fragment()
    }
}
