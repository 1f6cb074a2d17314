//! Where a daemon can be dialled.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use crate::Scope;

/// `HOST:PORT`, where the host is a DNS name or an IP address.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Endpoint {
    host: String,
    port: u16,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not HOST:PORT, such as hub.example:7401, 192.0.2.1:7401 or [2001:db8::1]:7401")]
pub struct EndpointError(String);

impl Endpoint {
    /// Without the brackets of an IPv6 address.
    pub fn host(&self) -> &str {
        &self.host
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_string(), port: address.port() }
    }
}

impl FromStr for Endpoint {
    type Err = EndpointError;

    fn from_str(text: &str) -> Result<Self, EndpointError> {
        let text = crate::tidy(text);
        let named = || {
            let (host, port) = text.rsplit_once(':')?;
            host.parse::<Scope>().ok()?;
            Some(Self { host: host.to_ascii_lowercase(), port: port.parse().ok()? })
        };
        let endpoint = text.parse::<SocketAddr>().ok().map(Self::from).or_else(named);
        endpoint.filter(|endpoint| endpoint.port != 0).ok_or_else(|| EndpointError(text.into()))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

crate::serde_as_text!(Endpoint);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_is_a_host_and_a_port() {
        for text in ["hub.example:7401", "127.0.0.1:1", "[::1]:7401"] {
            assert_eq!(text.parse::<Endpoint>().unwrap().to_string(), text);
        }
        for text in ["hub.example", ":7401", "hub:0", "hub:70000", "::1:7401", "http://hub:80"] {
            assert!(text.parse::<Endpoint>().is_err(), "{text}");
        }
    }
}
