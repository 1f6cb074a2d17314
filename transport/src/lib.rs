//! Identity, TLS and dialling for Overlay.

pub mod dial;
pub mod frame;
pub mod grpc;
mod identity;
pub mod leader;
mod profile;
pub mod srv;
pub mod tcp;
pub mod tls;
mod trust;

pub use identity::{Identity, Peer, Role, pem};
pub use profile::Profile;
pub use trust::Expect;
