//! A queue of bytes whose memory stays in proportion to its length.

use std::{collections::VecDeque, io::IoSlice};

use bytes::{Buf, Bytes, BytesMut};

/// A smaller chunk is copied: it may be a slice that keeps a whole batch of packets alive.
const WORTH_KEEPING: usize = 4096;
/// The largest block that small chunks are gathered in.
const MAX_BLOCK: usize = 128 << 10;

#[derive(Debug, Default)]
pub struct ByteQueue {
    chunks: VecDeque<Bytes>,
    /// Comes after `chunks`.
    tail: BytesMut,
    len: usize,
}

impl ByteQueue {
    pub fn push(&mut self, chunk: Bytes) {
        if chunk.is_empty() {
            return;
        }
        let keep = self.len == 0 || chunk.len() >= WORTH_KEEPING;
        self.len += chunk.len();
        if !self.tail.is_empty() && (keep || self.tail.capacity() - self.tail.len() < chunk.len()) {
            self.chunks.push_back(std::mem::take(&mut self.tail).freeze());
        }
        if keep {
            return self.chunks.push_back(chunk);
        }
        if self.tail.is_empty() {
            self.tail = BytesMut::with_capacity((self.len * 2).min(MAX_BLOCK));
        }
        self.tail.extend_from_slice(&chunk);
    }

    pub fn slices(&self) -> impl Iterator<Item = &[u8]> {
        self.chunks.iter().map(|chunk| &chunk[..]).chain([&self.tail[..]]).filter(|chunk| !chunk.is_empty())
    }

    /// Everything in order, sharing the queue's memory.
    pub fn share(&mut self) -> impl Iterator<Item = Bytes> {
        if !self.tail.is_empty() {
            self.chunks.push_back(std::mem::take(&mut self.tail).freeze());
        }
        self.chunks.iter().cloned()
    }
}

impl Buf for ByteQueue {
    fn remaining(&self) -> usize {
        self.len
    }

    fn chunk(&self) -> &[u8] {
        self.chunks.front().map_or(&self.tail, |chunk| chunk)
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        slices.iter_mut().zip(self.slices()).map(|(slice, chunk)| *slice = IoSlice::new(chunk)).count()
    }

    fn advance(&mut self, mut count: usize) {
        self.len -= count;
        while let Some(whole) = self.chunks.pop_front_if(|front| front.len() <= count) {
            count -= whole.len();
        }
        match self.chunks.front_mut() {
            Some(front) => front.advance(count),
            None if self.len == 0 => self.tail = BytesMut::new(),
            None => self.tail.advance(count),
        }
    }
}
