//! How the demo looks: headings, commands and what came of them, in colour and at reading pace on a terminal.

use std::{
    fmt::Display,
    io::{IsTerminal, Write, stdout},
    time::Duration,
};

use clap::builder::styling::{AnsiColor, Style};

use crate::output::{printable, write_error};

/// Lets the eye catch up before the next chapter, and keeps the whole tour short.
const BEAT: Duration = Duration::from_millis(600);

fn line(lead: &str, style: Style, text: impl Display) -> anyhow::Result<()> {
    writeln!(anstream::stdout(), "{lead}{style}{}{style:#}", printable(text)).map_err(write_error)
}

pub fn title(text: &str) -> anyhow::Result<()> {
    line("", Style::new().bold(), text)
}

pub async fn heading(text: &str) -> anyhow::Result<()> {
    if stdout().is_terminal() {
        tokio::time::sleep(BEAT).await;
    }
    line("\n", Style::new().bold(), text)
}

pub fn say(text: impl Display) -> anyhow::Result<()> {
    line("   ", Style::new(), text)
}

pub fn comment(text: &str) -> anyhow::Result<()> {
    line("\n   ", Style::new().dimmed(), format_args!("# {text}"))
}

/// A command that the demo runs.
pub fn action(text: impl Display) -> anyhow::Result<()> {
    line("   $ ", AnsiColor::Cyan.on_default(), text)
}

/// A command for the reader to paste.
pub fn suggestion(text: impl Display) -> anyhow::Result<()> {
    line("   ", AnsiColor::Cyan.on_default(), text)
}

/// Something that the network was seen to do.
pub fn seen(text: impl Display) -> anyhow::Result<()> {
    line("     ", AnsiColor::Green.on_default(), text)
}
