//! Configuration, logs, metrics and shutdown for Overlay's daemons.

mod config;
mod data;
mod log;
mod memory;
mod process;
mod status;

pub use config::{Common, secret};
pub use data::{DataDir, write_private};
pub use process::{Daemon, Signals, main, runtime};
pub use status::Status;
