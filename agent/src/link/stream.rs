//! One stream on a link.

use std::{
    io,
    ops::{Deref, DerefMut},
    pin::Pin,
    task::{Context, Poll},
};

use quinn::{RecvStream, SendStream, VarInt};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::handle::Use;

/// Resets the stream when dropped unfinished. quinn would finish it, which makes a cut look like an end.
pub struct SendHalf {
    stream: SendStream,
    finished: bool,
}

impl SendHalf {
    pub fn finish(&mut self) {
        self.finished = true;
        _ = self.stream.finish();
    }
}

impl Drop for SendHalf {
    fn drop(&mut self) {
        if !self.finished {
            _ = self.stream.reset(VarInt::from_u32(0));
        }
    }
}

impl Deref for SendHalf {
    type Target = SendStream;

    fn deref(&self) -> &SendStream {
        &self.stream
    }
}

impl DerefMut for SendHalf {
    fn deref_mut(&mut self) -> &mut SendStream {
        &mut self.stream
    }
}

pub struct Stream {
    pub send: SendHalf,
    pub recv: RecvStream,
    /// Absent when the peer is a stranger that may only enrol.
    pub link: Option<Use>,
}

impl Stream {
    pub fn new(stream: SendStream, recv: RecvStream, link: Option<Use>) -> Self {
        Self { send: SendHalf { stream, finished: false }, recv, link }
    }
}

impl AsyncRead for Stream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        AsyncRead::poll_read(Pin::new(&mut self.recv), cx, buf)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        AsyncWrite::poll_write(Pin::new(&mut *self.send), cx, buf)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.send.finish();
        Poll::Ready(Ok(()))
    }
}
