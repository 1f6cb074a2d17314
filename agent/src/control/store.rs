//! The agent's files: who it is, and its last view.
//!
//! Each is a format version and records: a length, its complement, a protobuf message and a checksum. The first record
//! is written with the file. Later ones are appended, and merge into the first when the file is read.

use std::{fs::File, io::Write, sync::Arc};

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
    /// What has changed since, in order.
    #[prost(message, repeated, tag = "40")]
    pub later: Vec<Changes>,
}

impl Stored for Snapshot {
    const FILE: &'static str = "view";
}

pub fn load<T: Stored>(data: &DataDir) -> anyhow::Result<Option<T>> {
    let path = data.path().join(T::FILE);
    data.read(T::FILE)?.map(|file| decode(&file)).transpose().with_context(|| format!("cannot use {}", path.display()))
}

fn decode<T: Stored>(file: &[u8]) -> anyhow::Result<T> {
    let (version, rest) = file.split_first_chunk().context("it is cut short")?;
    check_version("it", u32::from_be_bytes(*version), FORMAT)?;
    let (first, mut rest) = unseal(rest).context("it is damaged or cut short")?;
    let mut stored = T::decode(first)?;
    while let Some((body, after)) = unseal(rest) {
        stored.merge(body)?;
        rest = after;
    }
    // A crash can tear only the last record, which was never acknowledged.
    ensure!((1..rest.len()).all(|start| unseal(&rest[start..]).is_none()), "it is damaged");
    Ok(stored)
}

fn seal(message: &impl Message) -> anyhow::Result<Vec<u8>> {
    let body = message.encode_to_vec();
    let length = u32::try_from(body.len())?;
    Ok([&length.to_be_bytes()[..], &(!length).to_be_bytes(), &body, &sha256(&body)].concat())
}

/// The body of the record that `bytes` start with, if it is whole, and what follows it.
fn unseal(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    let length = u32::from_be_bytes(*length);
    let (body, rest) = rest.strip_prefix(&(!length).to_be_bytes())?.split_at_checked(length as usize)?;
    Some((body, rest.strip_prefix(&sha256(body))?))
}

/// Builds, writes and syncs the file away from the tasks that carry traffic. Gives its size.
pub async fn save<T: Stored>(data: &Arc<DataDir>, build: impl FnOnce() -> T + Send + 'static) -> anyhow::Result<usize> {
    let data = data.clone();
    let write = move || {
        let file = [&FORMAT.to_be_bytes()[..], &seal(&build())?].concat();
        data.write(T::FILE, &file).map(|()| file.len())
    };
    tokio::task::spawn_blocking(write).await?
}

/// Adds a record, syncs it, and gives its size. Only for a file that this process has saved, and whose writes have all
/// succeeded since: any other may end in a torn record.
pub async fn append<T: Stored + 'static>(data: &DataDir, more: T) -> anyhow::Result<usize> {
    let path = data.path().join(T::FILE);
    let write = move || {
        let record = seal(&more)?;
        let written = File::options().append(true).open(&path).and_then(|mut file| {
            file.write_all(&record)?;
            file.sync_data()
        });
        written.map(|()| record.len()).with_context(|| format!("cannot write {}", path.display()))
    };
    tokio::task::spawn_blocking(write).await?
}

#[cfg(test)]
mod tests {
    use super::*;

    fn withdrawing(routes: &[&str]) -> Snapshot {
        let changes = |route: &&str| Changes { withdrawn_routes: vec![route.to_string()], ..Changes::default() };
        Snapshot { later: routes.iter().map(changes).collect(), ..Snapshot::default() }
    }

    #[tokio::test]
    async fn a_torn_last_record_is_dropped_whole_and_damage_before_it_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let data = Arc::new(DataDir::open(folder.path()).unwrap());
        let first = save(&data, || withdrawing(&["a"])).await.unwrap();
        let second = first + append(&data, withdrawing(&["b"])).await.unwrap();
        append(&data, withdrawing(&["c", "d"])).await.unwrap();
        assert_eq!(load(&data).unwrap(), Some(withdrawing(&["a", "b", "c", "d"])));

        let file = data.read(Snapshot::FILE).unwrap().unwrap();
        for place in 0..file.len() {
            let kept = (place >= first).then(|| withdrawing(if place < second { &["a"] } else { &["a", "b"] }));
            assert_eq!(decode(&file[..place]).ok(), kept, "cut at {place}");
            let mut flipped = file.clone();
            flipped[place] ^= 1;
            assert_eq!(decode(&flipped).ok(), kept.filter(|_| place >= second), "flipped at {place}");
        }
        // Some file systems lengthen a file before its bytes arrive.
        assert_eq!(decode(&[&file[..second], &[0; 99]].concat()).ok(), Some(withdrawing(&["a", "b"])));
    }
}
