//! A blocking TCP connection that tells a clean end from a reset, and payloads to send through it.

use std::{
    io::{ErrorKind, Read, Write},
    net::{Shutdown, TcpStream},
    time::Duration,
};

use rand::{Rng, SeedableRng, rngs::StdRng};
use ring::digest::{self, Context, SHA256};

use super::PATIENCE;

/// Bulk data repeats one block of noise, each time with its number, since unoptimised tests make noise slowly.
const BLOCK: usize = 1 << 16;

/// The same bytes for the same seed.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut block = vec![0; length.min(BLOCK)];
    StdRng::seed_from_u64(seed).fill_bytes(&mut block);
    let mut bytes = block.repeat(length.div_ceil(BLOCK));
    bytes.chunks_exact_mut(BLOCK).enumerate().skip(1).for_each(|(number, block)| stamp(block, number));
    bytes.truncate(length);
    bytes
}

fn stamp(block: &mut [u8], number: usize) {
    block[..size_of::<usize>()].copy_from_slice(&number.to_le_bytes());
}

pub fn checksum(bytes: &[u8]) -> String {
    hex::encode(digest::digest(&SHA256, bytes))
}

pub struct Stream(pub TcpStream);

impl From<TcpStream> for Stream {
    fn from(stream: TcpStream) -> Self {
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        Self(stream)
    }
}

impl Stream {
    #[track_caller]
    pub fn send(&self, bytes: impl AsRef<[u8]>) {
        (&self.0).write_all(bytes.as_ref()).expect("the peer takes the bytes");
    }

    /// Asserts that exactly these bytes come next.
    #[track_caller]
    pub fn expect(&self, bytes: impl AsRef<[u8]>) {
        let mut received = vec![0; bytes.as_ref().len()];
        (&self.0).read_exact(&mut received).expect("the bytes arrive");
        assert!(received == bytes.as_ref(), "received {:.200}", received.escape_ascii().to_string());
    }

    /// One round trip to an echo backend.
    #[track_caller]
    pub fn ping(&self) -> &Self {
        self.send("ping");
        self.expect("ping");
        self
    }

    /// Reads up to and including `end`.
    #[track_caller]
    pub fn read_through(&self, end: &str) -> String {
        let (mut received, mut byte) = (Vec::new(), [0]);
        while !received.ends_with(end.as_bytes()) {
            (&self.0).read_exact(&mut byte).expect("the bytes arrive");
            received.extend(byte);
        }
        String::from_utf8_lossy(&received).into()
    }

    /// Half-closes.
    pub fn finish(&self) {
        self.0.shutdown(Shutdown::Write).unwrap();
    }

    /// Closes with a reset.
    pub fn abort(self) {
        socket2::SockRef::from(&self.0).set_linger(Some(Duration::ZERO)).unwrap();
    }

    /// Asserts a clean end, and gives what came before it.
    #[track_caller]
    pub fn rest(&self) -> Vec<u8> {
        let mut received = Vec::new();
        (&self.0).read_to_end(&mut received).expect("the stream ends cleanly");
        received
    }

    /// Asserts a reset, and gives what came before it.
    #[track_caller]
    pub fn assert_reset(&self) -> Vec<u8> {
        let mut received = Vec::new();
        let end = (&self.0).read_to_end(&mut received).map_err(|error| error.kind());
        assert_eq!(end, Err(ErrorKind::ConnectionReset), "the stream should end in a reset");
        received
    }

    /// Asserts that the peer closes in either way, and gives what came before.
    #[track_caller]
    pub fn until_closed(&self) -> Vec<u8> {
        let mut received = Vec::new();
        let end = (&self.0).read_to_end(&mut received).map_err(|error| error.kind());
        assert!(matches!(end, Ok(_) | Err(ErrorKind::ConnectionReset)), "the peer should close: {end:?}");
        received
    }

    /// Sends blocks of noise while `more` holds for the bytes sent so far, half-closes, and gives length and checksum.
    pub fn pour(&self, seed: u64, mut more: impl FnMut(usize) -> bool) -> (usize, String) {
        let (mut block, mut sum, mut sent) = (noise(seed, BLOCK), Context::new(&SHA256), 0);
        while more(sent) {
            stamp(&mut block, sent);
            sum.update(&block);
            self.send(&block);
            sent += BLOCK;
        }
        self.finish();
        (sent, hex::encode(sum.finish()))
    }

    /// Reads to a clean end, and gives length and checksum.
    pub fn drain(&self) -> (usize, String) {
        let (mut block, mut sum, mut received) = (vec![0; BLOCK], Context::new(&SHA256), 0);
        loop {
            match (&self.0).read(&mut block).expect("the stream ends cleanly") {
                0 => return (received, hex::encode(sum.finish())),
                length => {
                    sum.update(&block[..length]);
                    received += length;
                }
            }
        }
    }
}
