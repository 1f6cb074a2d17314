//! The agent's files: who it is, and its last view. Each is a format version, a protobuf message and a checksum.

use std::sync::Arc;

use anyhow::{Context, ensure};
use overlay_daemon::DataDir;
use overlay_proto::{
    check_version, sha256,
    wire::{Changes, EnrolReply},
};
use prost::Message;

const FORMAT: u32 = 1;

pub trait Stored: Message + Default {
    const FILE: &'static str;
}

#[derive(Clone, PartialEq, Message)]
pub struct Credentials {
    #[prost(message, optional, tag = "1")]
    pub enrolled: Option<Enrolled>,
    /// The key made for an invitation that may have been used, though no reply was stored.
    #[prost(message, optional, tag = "2")]
    pub pending: Option<Pending>,
    /// The SHA-256 of the secret of each invitation used here.
    #[prost(bytes = "vec", repeated, tag = "3")]
    pub used: Vec<Vec<u8>>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Enrolled {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    #[prost(message, required, tag = "2")]
    pub reply: EnrolReply,
    /// Empty for an agent that enrolled through a parent, and so never dials a controller.
    #[prost(string, repeated, tag = "3")]
    pub controllers: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Pending {
    #[prost(bytes = "vec", tag = "1")]
    pub invitation: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub key: Vec<u8>,
}

impl Stored for Credentials {
    const FILE: &'static str = "identity";
}

#[derive(Clone, PartialEq, Message)]
pub struct Snapshot {
    /// The public key that the view was sent to. A view from an earlier enrolment is void.
    #[prost(bytes = "vec", tag = "1")]
    pub holder: Vec<u8>,
    #[prost(message, required, tag = "2")]
    pub view: Changes,
    #[prost(string, repeated, tag = "3")]
    pub controllers: Vec<String>,
}

impl Stored for Snapshot {
    const FILE: &'static str = "view";
}

pub fn load<T: Stored>(data: &DataDir) -> anyhow::Result<Option<T>> {
    let decode = |bytes: Vec<u8>| {
        let (version, rest) = bytes.split_first_chunk().context("it is cut short")?;
        check_version("it", u32::from_be_bytes(*version), FORMAT)?;
        let (body, checksum) = rest.split_last_chunk().context("it is cut short")?;
        ensure!(*checksum == sha256(body), "it is damaged");
        Ok(T::decode(body)?)
    };
    let path = data.path().join(T::FILE);
    data.read(T::FILE)?.map(decode).transpose().with_context(|| format!("cannot use {}", path.display()))
}

/// Builds, writes and syncs the file away from the tasks that carry traffic.
pub async fn save<T: Stored>(data: &Arc<DataDir>, build: impl FnOnce() -> T + Send + 'static) -> anyhow::Result<()> {
    let data = data.clone();
    let write = move || {
        let body = build().encode_to_vec();
        data.write(T::FILE, &[&FORMAT.to_be_bytes()[..], &body, &sha256(&body)].concat())
    };
    tokio::task::spawn_blocking(write).await?
}
