//! Format versions.

/// The release of these programs.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// The version of every message that programs exchange.
pub const WIRE_VERSION: u32 = 1;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{what} has format version {found}, and release {RELEASE} reads only version {known}")]
pub struct UnknownVersion {
    what: String,
    found: u32,
    known: u32,
}

/// Refuses `what` by name unless its version is the known one.
pub fn check_version(what: &str, found: u32, known: u32) -> Result<(), UnknownVersion> {
    if found == known { Ok(()) } else { Err(UnknownVersion { what: what.to_owned(), found, known }) }
}
