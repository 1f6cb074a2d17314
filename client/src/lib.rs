//! The Rust client for Overlay.
//!
//! A [`Client`] enters the network at an onramp, which is any agent's `--listen` port, and reaches services by their
//! logical address. Its [`Token`] names the network, so it verifies the agent with no CA file.
//!
//! ```no_run
//! use overlay_client::Client;
//! use tokio::io::{AsyncReadExt, AsyncWriteExt};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::new(["127.0.0.1:7401".parse()?], std::env::var("OVERLAY_TOKEN")?.parse()?);
//! let mut robot = client.connect(&"(robot.plant.example)/console".parse()?).await?;
//! robot.write_all(b"status\n").await?;
//! robot.shutdown().await?;
//! let mut reply = String::new();
//! robot.read_to_string(&mut reply).await?;
//! # Ok(())
//! # }
//! ```

#![warn(missing_docs)]

mod client;
mod connection;

pub use client::{Client, Error};
pub use connection::Connection;
pub use overlay_proto::{Address, Cause, Endpoint, Refusal, Token};

#[cfg(test)]
mod tests;
