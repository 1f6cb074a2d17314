//! Flags, and the TOML file in which each flag is also a key.
//!
//! The file's entries become flags, so both have one parser and one set of names.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    net::SocketAddr,
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::{Context, anyhow, bail};
use clap::{ArgAction, ArgMatches, Command, Parser, error::ErrorKind, parser::ValueSource};
use toml::{Spanned, Value};
use tracing::level_filters::LevelFilter;

use crate::log::Format;

/// The flags of every daemon.
#[derive(Debug, Clone, PartialEq, clap::Args)]
#[command(next_display_order = 100)]
pub struct Common {
    /// Read more flags from a TOML file. The command line wins, and SIGHUP reloads the file
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Serve /metrics, /healthz and /readyz here
    #[arg(long, value_name = "ADDR")]
    pub metrics: Option<SocketAddr>,
    /// Ask this DNS server about srv: endpoints [default: the system's resolver]
    #[arg(long, value_name = "ADDR", value_parser = overlay_transport::srv::server)]
    pub dns: Option<SocketAddr>,
    /// Log this much: off, error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "info", env = "OVERLAY_LOG")]
    pub log_level: LevelFilter,
    /// The form of log lines on standard error
    #[arg(long, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    pub log_format: Format,
}

/// Reads a secret from its flag or from its file. No error quotes it.
pub fn secret<T>(value: Option<&str>, file: Option<&Path>) -> anyhow::Result<Option<T>>
where
    T: FromStr<Err: std::error::Error + Send + Sync + 'static>,
{
    match file {
        Some(file) => {
            let read = || anyhow::Ok(std::fs::read_to_string(file)?.parse()?);
            read().map(Some).with_context(|| format!("cannot use {}", file.display()))
        }
        None => Ok(value.map(str::parse).transpose()?),
    }
}

/// A mistake on the command line comes back as a `clap::Error`.
pub(crate) fn load<T: Parser>(mut arguments: Vec<OsString>) -> anyhow::Result<T> {
    let lenient = T::command().mut_args(|arg| arg.required(false));
    let typed = lenient.clone().try_get_matches_from(&arguments)?;
    if let Some(path) = typed.get_one::<PathBuf>("config") {
        let read = || flags_in(&std::fs::read_to_string(path)?, &lenient, &typed);
        arguments.extend(read().with_context(|| format!("cannot use the configuration {}", path.display()))?);
    }
    Ok(T::try_parse_from(arguments)?)
}

fn flags_in(text: &str, command: &Command, typed: &ArgMatches) -> anyhow::Result<Vec<OsString>> {
    let line = |offset: usize| text[..offset].matches('\n').count() + 1;
    // toml's own message quotes the line, which may hold an invitation.
    let table: BTreeMap<Spanned<String>, Value> = toml::from_str(text)
        .map_err(|error| anyhow!("line {}: {}", line(error.span().unwrap_or_default().start), error.message()))?;
    let mut flags = Vec::new();
    for (key, value) in table {
        let entry = flags_for(key.get_ref(), value, command, typed);
        flags.extend(entry.with_context(|| format!("line {}, key {:?}", line(key.span().start), key.get_ref()))?);
    }
    Ok(flags.into_iter().map(Into::into).collect())
}

fn flags_for(key: &str, value: Value, command: &Command, typed: &ArgMatches) -> anyhow::Result<Vec<String>> {
    let name = key.to_ascii_lowercase().replace('_', "-");
    let keys = || command.get_arguments().filter_map(|arg| Some((arg.get_long()?, arg))).filter(|k| k.0 != "config");
    let Some((_, arg)) = keys().find(|(long, _)| *long == name) else {
        bail!("unknown key; the keys are {}", keys().map(|(long, _)| long).collect::<Vec<_>>().join(", "));
    };
    let repeats = matches!(arg.get_action(), ArgAction::Append);
    let values = match value {
        Value::Array(values) if repeats => values,
        value => vec![value],
    };
    let mut flags = Vec::new();
    for value in values {
        let flag = match (arg.get_action().takes_values(), value) {
            (false, Value::Boolean(false)) => continue,
            (false, Value::Boolean(true)) => format!("--{name}"),
            (false, other) => bail!("expected true or false, found {}", other.type_str()),
            (true, Value::String(text)) => format!("--{name}={text}"),
            (true, Value::Integer(number)) => format!("--{name}={number}"),
            (true, other) => bail!("expected a string, found {}", other.type_str()),
        };
        if let Err(error) = command.clone().try_get_matches_from([command.get_name(), &flag])
            && matches!(error.kind(), ErrorKind::ValueValidation | ErrorKind::InvalidValue)
        {
            bail!("{}", error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: "));
        }
        flags.push(flag);
    }
    let overridden = !repeats && typed.value_source(arg.get_id().as_str()) > Some(ValueSource::DefaultValue);
    Ok(if overridden { Vec::new() } else { flags })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Parser)]
    struct Options {
        #[arg(long)]
        data: PathBuf,
        #[arg(long)]
        http: Vec<SocketAddr>,
        #[arg(long)]
        init: bool,
        #[command(flatten)]
        common: Common,
    }

    fn load_with(file: &str, flags: &[&str]) -> anyhow::Result<Options> {
        let config = tempfile::NamedTempFile::new()?;
        std::fs::write(&config, file)?;
        let arguments = ["daemon", "--config", config.path().to_str().unwrap()];
        load(arguments.iter().chain(flags).map(Into::into).collect())
    }

    #[test]
    fn the_command_line_overrides_values_and_adds_to_lists() {
        let file = "\u{feff}data = 'file'\r\ninit = true\r\nhttp = ['127.0.0.1:1']\r\nLog_Level = 'debug'\r\n";
        assert_eq!(load_with(file, &[]).unwrap().data, Path::new("file"));
        let options = load_with(file, &["--data", "typed", "--http", "127.0.0.1:2"]).unwrap();
        assert_eq!((options.data.as_path(), options.http.len(), options.init), (Path::new("typed"), 2, true));
        assert_eq!(options.common.log_level, LevelFilter::DEBUG);
    }

    #[test]
    fn a_mistake_names_its_line_and_key() {
        for (file, expected) in [
            ("data = 'd'\nhtpp = 'x'", "line 2, key \"htpp\": unknown key"),
            ("\n\nhttp = ['nowhere']", "line 3, key \"http\": invalid value 'nowhere'"),
            ("init = 'yes'", "line 1, key \"init\": expected true or false"),
            ("data = ['a', 'b']", "line 1, key \"data\": expected a string, found array"),
            ("data = 'd'\ndata = 'e'", "line 2: duplicate key"),
        ] {
            let error = format!("{:#}", load_with(file, &[]).unwrap_err());
            assert!(error.contains(expected), "{error}");
        }
    }
}
