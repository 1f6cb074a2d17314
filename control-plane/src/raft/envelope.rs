//! The form of everything that Raft stores: a format version, a SHA-256, then JSON.

use std::io;

use overlay_proto::{check_version, sha256};
use serde::{Serialize, de::DeserializeOwned};

const FORMAT: u32 = 1;

pub fn seal(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let body = serde_json::to_vec(value)?;
    Ok([&FORMAT.to_be_bytes()[..], &sha256(&body), &body].concat())
}

pub fn open<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> io::Result<T> {
    let corrupt = |why: &str| io::Error::new(io::ErrorKind::InvalidData, format!("{what} is corrupt: {why}"));
    let (version, rest) = bytes.split_first_chunk().ok_or_else(|| corrupt("it is cut short"))?;
    check_version(what, u32::from_be_bytes(*version), FORMAT).map_err(io::Error::other)?;
    let (checksum, body) = rest.split_first_chunk().ok_or_else(|| corrupt("it is cut short"))?;
    if *checksum != sha256(body) {
        return Err(corrupt("its checksum is wrong"));
    }
    // serde's own message may quote the value, which may be a key.
    serde_json::from_slice(body).map_err(|_| corrupt("it is malformed"))
}
