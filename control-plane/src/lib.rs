//! Overlay's controller: replicated intent, the CA and route distribution.
//!
//! `api` turns calls into commands, `raft` commits them to `intent`, `routing` turns intent into each agent's view,
//! and `distribution` gets the views to the agents.

mod api;
mod authority;
mod backup;
mod controller;
mod distribution;
mod explain;
mod folder;
mod intent;
mod limits;
mod metrics;
mod network;
mod origin;
mod raft;
mod routing;
mod srv;
#[cfg(test)]
mod tests;

pub use backup::{Cipher, Passphrase};
pub use controller::{Controller, Options};
