//! A daemon's folder: private, held by one process, and written a whole file at a time.

use std::{
    fs::{DirBuilder, File, TryLockError},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use atomic_write_file::{AtomicWriteFile, unix::OpenOptionsExt as _};

#[derive(Debug)]
pub struct DataDir {
    path: PathBuf,
    _lock: File,
}

impl DataDir {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let open = || {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            let lock = File::open(path)?;
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) => bail!("another process is using it"),
                locked => locked?,
            }
            Ok(Self { path: path.to_owned(), _lock: lock })
        };
        open().with_context(|| format!("cannot use the data folder {}", path.display()))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn read(&self, name: &str) -> anyhow::Result<Option<Vec<u8>>> {
        let path = self.path.join(name);
        match std::fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => read.map(Some).with_context(|| format!("cannot read {}", path.display())),
        }
    }

    pub fn write(&self, name: &str, contents: &[u8]) -> anyhow::Result<()> {
        write_private(&self.path.join(name), contents)
    }
}

/// Replaces a file with one that only its owner can read. After a crash it is whole, old or new.
pub fn write_private(path: &Path, contents: &[u8]) -> anyhow::Result<()> {
    let write = || {
        let mut file = AtomicWriteFile::options().preserve_mode(false).mode(0o600).open(path)?;
        file.write_all(contents)?;
        file.commit()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
