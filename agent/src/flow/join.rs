//! Joins a flow to a socket, in the caller's task, with half-close in both directions.

use std::{
    cell::RefCell,
    future::poll_fn,
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, BufMut, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::io::poll_read_buf;

use super::Flow;

/// The most that one read takes.
const BLOCK: usize = 256 << 10;
/// A shorter read is copied out, so that it doesn't keep the block alive.
const WORTH_KEEPING: usize = BLOCK / 8;
const SLICES: usize = 64;

thread_local! {
    /// Shared, so that a connection with nothing to read holds no buffer.
    static SCRATCH: RefCell<BytesMut> = RefCell::default();
}

/// Returns when both directions have ended. After an error, dropping the socket must reset it.
pub async fn join(flow: Flow, mut socket: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
    let (mut up, mut down, mut unflushed) = (None, None, false);
    poll_fn(|cx| {
        if down.is_none() {
            down = settled(poll_down(&flow, Pin::new(&mut socket), &mut unflushed, cx));
        }
        if up.is_none() {
            up = settled(poll_up(&flow, Pin::new(&mut socket), cx));
        }
        match (&mut up, &mut down) {
            // After the flow has failed, what the far end said first, often the reason, still reaches the socket.
            (Some(Err(Fault::Socket(_))), _) | (_, Some(Err(_))) | (Some(_), Some(_)) => Poll::Ready(()),
            _ => Poll::Pending,
        }
    })
    .await;
    let fault = down.and_then(Result::err).or(up.and_then(Result::err));
    fault.map_or(Ok(()), |(Fault::Socket(error) | Fault::Flow(error))| Err(error))
}

enum Fault {
    Socket(io::Error),
    Flow(io::Error),
}

fn settled<T>(poll: Poll<T>) -> Option<T> {
    if let Poll::Ready(outcome) = poll { Some(outcome) } else { None }
}

/// From the socket to the flow.
fn poll_up(flow: &Flow, mut socket: Pin<&mut impl AsyncRead>, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
    SCRATCH.with_borrow_mut(|scratch| {
        let mut credit = 0;
        loop {
            if credit == 0 {
                credit = ready!(flow.poll_credit(cx)).map_err(Fault::Flow)?;
            }
            if scratch.capacity() < WORTH_KEEPING && !scratch.try_reclaim(BLOCK) {
                *scratch = BytesMut::with_capacity(BLOCK);
            }
            let room = credit.min(scratch.capacity());
            match ready!(poll_read_buf(socket.as_mut(), cx, &mut scratch.limit(room))).map_err(Fault::Socket)? {
                0 => {
                    flow.end();
                    return Poll::Ready(Ok(()));
                }
                count @ ..WORTH_KEEPING => {
                    flow.write_copy(scratch);
                    scratch.clear();
                    credit -= count;
                }
                _ => {
                    flow.write(scratch.split().freeze());
                    credit = 0;
                }
            }
        }
    })
}

/// From the flow to the socket.
fn poll_down(
    flow: &Flow,
    mut socket: Pin<&mut impl AsyncWrite>,
    unflushed: &mut bool,
    cx: &mut Context<'_>,
) -> Poll<Result<(), Fault>> {
    loop {
        let mut writing = false;
        let delivered = flow.poll_deliver(cx, |cx, inbound| {
            writing = true;
            let mut slices = [IoSlice::new(&[]); SLICES];
            let count = inbound.chunks_vectored(&mut slices);
            socket.as_mut().poll_write_vectored(cx, &slices[..count])
        });
        match delivered {
            Poll::Ready(Ok(0)) if writing => return Poll::Ready(Err(Fault::Socket(io::ErrorKind::WriteZero.into()))),
            Poll::Ready(Ok(0)) => return socket.poll_shutdown(cx).map_err(Fault::Socket),
            Poll::Ready(Ok(_)) => *unflushed = true,
            Poll::Ready(Err(error)) => {
                return Poll::Ready(Err(if writing { Fault::Socket } else { Fault::Flow }(error)));
            }
            Poll::Pending => {
                if *unflushed {
                    ready!(socket.poll_flush(cx)).map_err(Fault::Socket)?;
                    *unflushed = false;
                }
                return Poll::Pending;
            }
        }
    }
}
