use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use openraft::{
    EntryPayload, LogId, RaftLogReader, StorageError,
    impls::leader_id_adv::LeaderId,
    testing::log::{StoreBuilder, Suite},
    type_config::alias::EntryOf,
};
use overlay_proto::Key;
use tempfile::{TempDir, tempdir};

use super::{
    disk::{Disk, Edit, Shelf},
    log::Log,
    *,
};
use crate::{
    authority::Authority,
    intent::{
        Change,
        script::{grant, invite},
    },
};

struct Fresh;

impl StoreBuilder<Types, Log, Machine, TempDir> for Fresh {
    async fn build(&self) -> Result<(TempDir, Log, Machine), StorageError<Types>> {
        let folder = tempdir().unwrap();
        let log = Log::open(&folder.path().join("raft")).await.unwrap();
        let machine = Machine::open(&folder.path().join("snapshot")).await.unwrap();
        Ok((folder, log, machine))
    }
}

#[tokio::test]
async fn the_store_passes_openrafts_suite() {
    Suite::test_all(Fresh).await.unwrap();
}

#[test]
fn large_records_come_back_whole_and_stay_out_of_unsynced_blobs() {
    let folder = tempdir().unwrap();
    let store = folder.path().join("raft");
    let disk = Disk::open(&store).unwrap();
    let record = |number: u64| (0..(number % 3) * 1_500_000 + 1).map(|i| (i / 7 + number) as u8).collect::<Vec<_>>();
    for number in 0..6 {
        disk.write(vec![Edit::Put(Shelf::Log, number, record(number))]).unwrap();
    }
    disk.write(vec![Edit::Put(Shelf::Log, 5, record(3)), Edit::Remove(Shelf::Log, 0..=1)]).unwrap();
    assert!(disk.read(Shelf::Log, 0..=9).unwrap() == [2, 3, 4, 3].map(record));
    assert_eq!(fs::read_dir(store.join("blobs")).unwrap().count(), 0);
    assert_eq!(fs::metadata(store).unwrap().permissions().mode() & 0o777, 0o700);
}

async fn open(store: &Path) -> anyhow::Result<Replica> {
    Replica::start(Store::open(store).await?, &Seat::load(store)?, Member::default()).await
}

#[tokio::test]
async fn a_batch_for_another_member_is_bounded_and_never_empty() {
    let folder = tempdir().unwrap();
    let disk = Disk::open(folder.path()).unwrap();
    for index in 0..8 {
        let change = Change::RemoveGrant("x".repeat(if index == 0 { 1 << 20 } else { 100 << 10 }));
        let payload = EntryPayload::Normal(Command { now: 1, change });
        let entry = EntryOf::<Types> { log_id: LogId::new(LeaderId { term: 1, node_id: 1 }, index), payload };
        disk.write(vec![Edit::Put(Shelf::Log, index, envelope::seal(&entry).unwrap())]).unwrap();
    }
    let copy = copy(folder.path());
    let mut log = Log::open(copy.path()).await.unwrap();
    for (start, count) in [(0, 1), (1, 3), (6, 2)] {
        assert_eq!(log.limited_get_log_entries(start, 8).await.unwrap().len(), count);
    }
}

/// A copy is what a kill leaves behind.
fn copy(store: &Path) -> TempDir {
    let copy = tempdir().unwrap();
    for file in fs::read_dir(store).unwrap().map(Result::unwrap).filter(|entry| entry.path().is_file()) {
        fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    copy
}

#[tokio::test]
async fn writes_survive_compaction_and_a_kill_and_a_corrupt_snapshot_is_refused() {
    let folder = tempdir().unwrap();
    let store = folder.path().join("raft");
    let seat = Seat::new(&Key::generate(), Authority::generate().unwrap());
    seat.create(&store, Some(Default::default())).unwrap();
    let replica = open(&store).await.unwrap();
    let write = async |change| replica.write(Command { now: 1, change }).await.unwrap().unwrap();
    let names: Vec<_> = (0..SNAPSHOT_EVERY).map(|number| format!("a{number}")).collect();
    futures_util::future::join_all(names.iter().map(|name| write(invite(name, None, name, 0)))).await;
    replica
        .raft
        .wait(Some(PATIENCE))
        .metrics(|metrics| metrics.purged.is_some_and(|last| last.index > 1), "compaction")
        .await
        .unwrap();
    write(grant("after", "snapshot", 0)).await;

    let (sound, corrupt) = (copy(&store), copy(&store));
    let revived = open(sound.path()).await.unwrap().applied();
    assert_eq!((revived.agents.len(), revived.grants.len()), (names.len(), 1));
    assert_eq!(revived, replica.applied());

    let mut bytes = fs::read(corrupt.path().join("snapshot")).unwrap();
    bytes[5000] ^= 1;
    fs::write(corrupt.path().join("snapshot"), bytes).unwrap();
    let error = open(corrupt.path()).await.err().unwrap();
    assert!(error.to_string().contains("is corrupt"), "{error}");
}

#[test]
fn another_format_is_refused_by_its_version() {
    let mut bytes = envelope::seal(&7).unwrap();
    bytes[3] = 9;
    assert!(envelope::open::<u8>("it", &bytes).unwrap_err().to_string().contains("format version 9"));
}
