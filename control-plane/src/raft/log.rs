//! Raft's log and vote.

use std::{
    fmt::Debug,
    io,
    ops::{Bound, RangeBounds},
    path::Path,
    sync::Arc,
};

use openraft::{
    LogState, OptionalSend, RaftLogReader,
    storage::{IOFlushed, RaftLogStorage},
    type_config::alias::{EntryOf, LogIdOf, VoteOf},
};
use serde::de::DeserializeOwned;

use super::{
    Types, blocking,
    disk::{Disk, Edit, Shelf},
    envelope,
};

const VOTE: u64 = 0;
const PURGED: u64 = 1;
const ENTRY: &str = "an entry of the Raft log";
/// Ends a batch for another member, so that it fits in a message and holds up a slow link only briefly.
const BATCH_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub struct Log(Arc<Disk>);

impl Log {
    pub async fn open(folder: &Path) -> io::Result<Self> {
        let folder = folder.to_owned();
        Ok(Self(Arc::new(blocking(move || Disk::open(&folder)).await?)))
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Disk) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let disk = self.0.clone();
        blocking(move || work(&disk)).await
    }
}

fn mark<T: DeserializeOwned>(disk: &Disk, number: u64) -> io::Result<Option<T>> {
    disk.read(Shelf::Marks, number..=number)?.pop().map(|bytes| envelope::open("Raft's state", &bytes)).transpose()
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + OptionalSend>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<EntryOf<Types>>> {
        let first = match range.start_bound() {
            Bound::Included(index) => Some(*index),
            Bound::Excluded(index) => index.checked_add(1),
            Bound::Unbounded => Some(0),
        };
        let last = match range.end_bound() {
            Bound::Included(index) => Some(*index),
            Bound::Excluded(index) => index.checked_sub(1),
            Bound::Unbounded => Some(u64::MAX),
        };
        let Some((first, last)) = first.zip(last).filter(|(first, last)| first <= last) else { return Ok(Vec::new()) };
        self.on_disk(move |disk| {
            disk.read(Shelf::Log, first..=last)?.iter().map(|e| envelope::open(ENTRY, e)).collect()
        })
        .await
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<EntryOf<Types>>> {
        self.on_disk(move |disk| {
            let (mut entries, mut size) = (Vec::new(), 0);
            for index in start..end {
                let Some(entry) = disk.read(Shelf::Log, index..=index)?.pop() else { break };
                entries.push(envelope::open(ENTRY, &entry)?);
                size += entry.len();
                if size >= BATCH_BYTES {
                    break;
                }
            }
            Ok(entries)
        })
        .await
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        self.on_disk(|disk| mark(disk, VOTE)).await
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        self.on_disk(|disk| {
            let last_purged_log_id = mark(disk, PURGED)?;
            let last = disk.last(Shelf::Log)?.map(|e| envelope::open::<EntryOf<Types>>(ENTRY, &e)).transpose()?;
            Ok(LogState { last_purged_log_id, last_log_id: last.map(|entry| entry.log_id).or(last_purged_log_id) })
        })
        .await
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        let vote = Edit::Put(Shelf::Marks, VOTE, envelope::seal(vote)?);
        self.on_disk(|disk| disk.write(vec![vote])).await
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = EntryOf<Types>> + OptionalSend,
    {
        let entries: Vec<_> = entries.into_iter().collect();
        let put = |entry: &EntryOf<Types>| Ok(Edit::Put(Shelf::Log, entry.log_id.index, envelope::seal(entry)?));
        self.on_disk(move |disk| disk.write(entries.iter().map(put).collect::<io::Result<_>>()?)).await?;
        callback.io_completed(Ok(()));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        let first = last.map_or(0, |last| last.index + 1);
        self.on_disk(move |disk| disk.write(vec![Edit::Remove(Shelf::Log, first..=u64::MAX)])).await
    }

    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        let edits =
            vec![Edit::Put(Shelf::Marks, PURGED, envelope::seal(&last)?), Edit::Remove(Shelf::Log, 0..=last.index)];
        self.on_disk(|disk| disk.write(edits)).await
    }
}
