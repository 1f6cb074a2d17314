//! `overlayctl demo`: the life of a throw-away network, from its folder's creation to its removal.

mod narrator;
mod network;
mod robot;
mod story;

use std::{path::Path, time::Duration};

use anyhow::{Context, ensure};
use overlay_daemon::Signals;
use tokio::signal::unix::{SignalKind, signal};

use crate::Global;
use network::Network;

/// How long to wait for disk writes that an interruption left running, so that none outlives the folder.
const EXIT_GRACE: Duration = Duration::from_secs(2);

/// Run a small network on this machine, and watch it work
#[derive(clap::Args)]
#[command(after_help = "Examples:
  overlayctl demo
  overlayctl demo --once

It listens only on loopback, and removes its files when it ends.")]
pub struct Demo {
    /// Exit after the tour, instead of leaving the network up to try things on
    #[arg(long)]
    once: bool,
}

impl Demo {
    pub fn run(self, global: &Global) -> anyhow::Result<()> {
        ensure!(!global.json, "the demo has no JSON form");
        let runtime = overlay_daemon::runtime().context("cannot start the runtime")?;
        let stop_requested = {
            let _context = runtime.enter();
            let (mut signals, mut hangup) = (Signals::listen()?, signal(SignalKind::hangup())?);
            async move {
                tokio::select! {
                    () = signals.stop_requested() => {}
                    _ = hangup.recv() => {}
                }
            }
        };
        let folder = tempfile::Builder::new().prefix("overlay-demo-").tempdir();
        let folder = folder.context("cannot make a folder for the demo")?;
        let outcome = runtime.block_on(self.play(folder.path(), global.timeout, stop_requested));
        runtime.shutdown_timeout(EXIT_GRACE);
        outcome.and(folder.close().context("cannot remove the demo's folder"))
    }

    async fn play(&self, folder: &Path, timeout: Duration, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let mut network = Network::new(folder, timeout);
        let tour = async {
            let desk = story::tell(&mut network).await?;
            if self.once {
                return narrator::heading("That was the tour. Without --once, the network stays up to try things on.")
                    .await;
            }
            story::suggest(&network, &desk).await?;
            Err(network.failed().await)
        };
        let outcome = tokio::select! {
            outcome = tour => outcome,
            () = stop => if self.once { Err(anyhow::anyhow!("the demo was interrupted")) } else { Ok(()) },
        };
        network.stop().await;
        outcome
    }
}
