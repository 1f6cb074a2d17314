//! Numbered records on sled, each write atomic and synced. Every call blocks.
//!
//! On Linux sled's `flush` only starts the disk's writes, so a real sync of its file follows. A tree node larger than
//! a segment goes to a blob file that sled never syncs, so records are cut into pieces that keep every node small.

use std::{
    fs::{self, File},
    io,
    ops::RangeInclusive,
    os::unix::fs::DirBuilderExt,
    path::Path,
};

/// A leaf splits past 16 entries, so it stays far below the segment's 512 KiB.
const PIECE: usize = 4096;
/// The log is read once, soon after it is written.
const CACHE: u64 = 8 << 20;

#[derive(Debug, Clone, Copy)]
pub enum Shelf {
    Marks = 0,
    Log = 1,
}

pub enum Edit {
    Put(Shelf, u64, Vec<u8>),
    Remove(Shelf, RangeInclusive<u64>),
}

pub struct Disk {
    db: sled::Db,
    file: File,
}

impl Disk {
    pub fn open(folder: &Path) -> io::Result<Self> {
        // It holds the CA's key, in files that sled leaves readable, and the folder above may be public.
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let db = sled::Config::new().path(folder).cache_capacity(CACHE).flush_every_ms(None).open()?;
        // sled syncs neither its settings nor the names of its files.
        for entry in fs::read_dir(folder)? {
            File::open(entry?.path())?.sync_all()?;
        }
        for folder in [folder, &folder.join("..")] {
            File::open(folder)?.sync_all()?;
        }
        Ok(Self { db, file: File::open(folder.join("db"))? })
    }

    pub fn write(&self, edits: Vec<Edit>) -> io::Result<()> {
        let mut batch = sled::Batch::default();
        for edit in edits {
            let (shelf, numbers, record) = match edit {
                Edit::Put(shelf, number, record) => (shelf, number..=number, record),
                Edit::Remove(shelf, numbers) => (shelf, numbers, Vec::new()),
            };
            for old in self.pieces(shelf, &numbers).keys() {
                batch.remove(old?);
            }
            for (part, piece) in (0..).zip(record.chunks(PIECE)) {
                batch.insert(key(shelf, *numbers.start(), part), piece);
            }
        }
        self.db.apply_batch(batch)?;
        self.db.flush()?;
        self.file.sync_data()
    }

    pub fn read(&self, shelf: Shelf, numbers: RangeInclusive<u64>) -> io::Result<Vec<Vec<u8>>> {
        let mut records: Vec<Vec<u8>> = Vec::new();
        for piece in self.pieces(shelf, &numbers) {
            let (key, piece) = piece?;
            match records.last_mut() {
                Some(record) if !key.ends_with(&[0; 4]) => record.extend_from_slice(&piece),
                _ => records.push(piece.to_vec()),
            }
        }
        Ok(records)
    }

    pub fn last(&self, shelf: Shelf) -> io::Result<Option<Vec<u8>>> {
        let Some(key) = self.pieces(shelf, &(0..=u64::MAX)).keys().next_back().transpose()? else { return Ok(None) };
        let number = key.get(1..).and_then(<[u8]>::first_chunk).ok_or(io::ErrorKind::InvalidData)?;
        let number = u64::from_be_bytes(*number);
        Ok(self.read(shelf, number..=number)?.pop())
    }

    fn pieces(&self, shelf: Shelf, numbers: &RangeInclusive<u64>) -> sled::Iter {
        self.db.range(key(shelf, *numbers.start(), 0)..=key(shelf, *numbers.end(), u32::MAX))
    }
}

fn key(shelf: Shelf, number: u64, part: u32) -> Vec<u8> {
    [&[shelf as u8][..], &number.to_be_bytes(), &part.to_be_bytes()].concat()
}
