//! The Rust client for Overlay.
