//! A backup file: intent as Raft stores it, encrypted in the age format with a passphrase.

use std::{fs, path::PathBuf};

use age::{DecryptError, scrypt, secrecy::SecretString};
use anyhow::{Context, anyhow, ensure};

const VARIABLE: &str = "OVERLAY_PASSPHRASE";
/// scrypt's cost, as a power of two: about a second and 256 MiB. It is fixed, so that a small host can restore
/// what a large one made.
const WORK: u8 = 18;
/// Allows for a file that was encrypted again with `age`.
const MOST_WORK: u8 = 22;

/// Where a backup's passphrase comes from.
#[derive(Debug, Clone, clap::Args)]
pub struct Passphrase {
    /// Read the backup's passphrase from a file, not from OVERLAY_PASSPHRASE
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
}

pub struct Cipher(SecretString);

impl Passphrase {
    pub fn read(&self) -> anyhow::Result<Cipher> {
        let text = match &self.passphrase_file {
            Some(file) => fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?,
            None => std::env::var(VARIABLE)
                .map_err(|_| anyhow!("a backup needs a passphrase: give --passphrase-file or {VARIABLE}"))?,
        };
        let text = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
        ensure!(!text.is_empty(), "the passphrase is empty");
        Ok(Cipher(text.into()))
    }
}

impl Cipher {
    pub fn encrypt(self, backup: &[u8]) -> anyhow::Result<Vec<u8>> {
        let mut recipient = scrypt::Recipient::new(self.0);
        recipient.set_work_factor(WORK);
        Ok(age::encrypt(&recipient, backup)?)
    }

    pub(crate) fn decrypt(self, file: &[u8]) -> anyhow::Result<Vec<u8>> {
        let mut identity = scrypt::Identity::new(self.0);
        identity.set_max_work_factor(MOST_WORK);
        age::decrypt(&identity, file).map_err(|error| match error {
            DecryptError::DecryptionFailed | DecryptError::KeyDecryptionFailed => anyhow!("the passphrase is wrong"),
            other => anyhow!("it is damaged, or is not a backup: {other}"),
        })
    }
}
