//! `--expose ADDRESS=URL`, parsed.

use std::{fmt, path::PathBuf, str::FromStr, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use overlay_proto::{Address, Endpoint};
use percent_encoding::percent_decode_str;
use url::Url;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Expose {
    pub address: Address,
    pub endpoint: Endpoint,
    /// Absent for a TCP service.
    pub http: Option<Http>,
    pub tls: Option<Tls>,
    pub timeout: Option<Duration>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Http {
    /// What the backend gets as `Host`.
    pub authority: String,
    /// The URL's path, which starts with '/'.
    pub base: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tls {
    pub name: String,
    pub trust: Trust,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Trust {
    System,
    Authority(PathBuf),
    Pin([u8; 32]),
}

impl FromStr for Expose {
    type Err = Flat;

    fn from_str(text: &str) -> Result<Self, Flat> {
        parse(text).map_err(Flat)
    }
}

/// An error that prints its causes, since clap shows only the outermost.
#[derive(Debug)]
pub struct Flat(pub anyhow::Error);

impl fmt::Display for Flat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.0)
    }
}

impl std::error::Error for Flat {}

fn parse(text: &str) -> anyhow::Result<Expose> {
    let shape = "expected ADDRESS=URL, such as '(robot.example)/api=http://127.0.0.1:9000'";
    let (address, url) = text.split_once('=').context(shape)?;
    let address = address.parse().context("bad address")?;
    ensure!(url.contains("://"), "the URL must start with tcp://, http:// or https://");
    let url = Url::parse(url).context("bad URL")?;
    let scheme = url.scheme();
    ensure!(matches!(scheme, "tcp" | "http" | "https"), "the URL's scheme is {scheme}, not tcp, http or https");
    ensure!(url.username().is_empty() && url.password().is_none(), "the URL may not hold a user or password");
    ensure!(url.query().is_none(), "the URL may not have a query: options follow '#'");
    ensure!(scheme != "tcp" || matches!(url.path(), "" | "/"), "a tcp:// URL has no path");
    let (host, port) = (url.host_str().context("the URL has no host")?, url.port_or_known_default());
    let endpoint: Endpoint = format!("{host}:{}", port.context("a tcp:// URL needs a port")?).parse()?;
    let http = (scheme != "tcp").then(|| Http { authority: url.authority().into(), base: url.path().into() });
    let mut tls = (scheme == "https").then(|| Tls { name: endpoint.host().into(), trust: Trust::System });
    let mut timeout = None;
    for option in url.fragment().unwrap_or_default().split_terminator('&') {
        let (key, value) = option.split_once('=').unwrap_or((option, ""));
        let value = percent_decode_str(value).decode_utf8()?;
        match (key.to_ascii_lowercase().as_str(), &mut tls) {
            ("timeout", _) => timeout = Some(humantime::parse_duration(&value).context("bad timeout")?),
            ("name", Some(tls)) => tls.name = value.into(),
            ("ca" | "pin", Some(tls)) if tls.trust != Trust::System => bail!("give one of ca and pin, once"),
            ("ca", Some(tls)) => tls.trust = Trust::Authority(value.as_ref().into()),
            ("pin", Some(tls)) => tls.trust = Trust::Pin(parse_pin(&value)?),
            ("name" | "ca" | "pin", None) => bail!("the option {key} needs an https:// URL"),
            _ => bail!("unknown option {key:?}: the options are ca, pin, name and timeout"),
        }
    }
    Ok(Expose { address, endpoint, http, tls, timeout })
}

/// Takes the colons and capitals that `openssl x509 -fingerprint -sha256` prints.
fn parse_pin(text: &str) -> anyhow::Result<[u8; 32]> {
    let text = text.to_ascii_lowercase();
    let digits = text.strip_prefix("sha256:").unwrap_or(&text).replace(':', "");
    hex::FromHex::from_hex(digits)
        .map_err(|_| anyhow!("a pin is sha256: and the certificate's fingerprint in 64 hex digits"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_gives_the_endpoint_the_host_header_and_the_trust() {
        let expose = parse("(A.example)/api=HTTPS://Device.lan/base#ca=/etc/my ca.pem&name=robot").unwrap();
        assert_eq!(expose.endpoint.to_string(), "device.lan:443");
        assert_eq!(expose.http, Some(Http { authority: "device.lan".into(), base: "/base".into() }));
        assert_eq!(expose.tls, Some(Tls { name: "robot".into(), trust: Trust::Authority("/etc/my ca.pem".into()) }));
        let pinned = parse(&format!("/x=https://[::1]:8443#pin=SHA256:{}", ["AB"; 32].join(":"))).unwrap();
        assert_eq!(pinned.tls, Some(Tls { name: "::1".into(), trust: Trust::Pin([0xab; 32]) }));
    }

    #[test]
    fn a_mistake_is_named() {
        for (typed, cause) in [
            ("(a)/x", "expected ADDRESS=URL"),
            ("(a/x=tcp://h:1", "no closing"),
            ("(a)/x=127.0.0.1:22", "must start with tcp://"),
            ("(a)/x=udp://h:1", "scheme is udp"),
            ("(a)/x=tcp://h", "needs a port"),
            ("(a)/x=http://h#ca=f", "needs an https"),
            ("(a)/x=https://h#pin=12", "64 hex digits"),
            ("(a)/x=https://h#insecure", "unknown option"),
        ] {
            let error = typed.parse::<Expose>().unwrap_err().to_string();
            assert!(error.contains(cause), "{typed}: {error}");
        }
    }
}
