//! Structured logs on standard error.

use std::io::{IsTerminal, stderr};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{
    Layer, Registry, filter::Targets, fmt, layer::SubscriberExt, reload, util::SubscriberInitExt,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

pub(crate) struct Log(reload::Handle<Targets, Registry>);

impl Log {
    pub(crate) fn start(level: LevelFilter, format: Format) -> Self {
        let (filter, handle) = reload::Layer::new(targets(level));
        let lines = fmt::layer().with_writer(stderr).with_target(false).log_internal_errors(false);
        let lines = match format {
            Format::Text => lines.with_ansi(stderr().is_terminal()).boxed(),
            Format::Json => lines.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(filter).with(lines).init();
        Self(handle)
    }

    pub(crate) fn set_level(&self, level: LevelFilter) {
        self.0.reload(targets(level)).expect("the subscriber is global, so it outlives this handle");
    }
}

/// Libraries report what peers do wrong as warnings, and trace secrets: only their errors are shown.
fn targets(level: LevelFilter) -> Targets {
    Targets::new().with_target("overlay", level).with_default(level.min(LevelFilter::ERROR))
}
