//! Where a daemon can be dialled.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use crate::Scope;

const SRV_PREFIX: &str = "srv:";

/// `HOST:PORT`, where the host is a DNS name or an IP address, or `srv:SCOPE` for what the scope's SRV records say.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Endpoint {
    host: String,
    /// 0 for `srv:SCOPE`.
    port: u16,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not HOST:PORT or srv:SCOPE, such as hub.example:7401, [2001:db8::1]:7401 or srv:cloud.example")]
pub struct EndpointError(String);

impl Endpoint {
    pub fn of_srv(scope: &Scope) -> Self {
        Self { host: scope.to_string(), port: 0 }
    }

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

    /// The scope of `srv:SCOPE`. Such an endpoint has no host or port of its own.
    pub fn srv(&self) -> Option<Scope> {
        (self.port == 0 && self.ip().is_none()).then(|| self.host.parse().ok()).flatten()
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
        // `srv:7401` is a port of the host `srv`, and an IP address has no SRV records.
        let srv = || {
            let (prefix, scope) = text.split_at_checked(SRV_PREFIX.len())?;
            let scope: Scope = scope.parse().ok().filter(|_| prefix.eq_ignore_ascii_case(SRV_PREFIX))?;
            let numeric = scope.as_str().bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
            (!numeric).then(|| Self::of_srv(&scope))
        };
        endpoint.filter(|endpoint| endpoint.port != 0).or_else(srv).ok_or_else(|| EndpointError(text.into()))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        match self.srv() {
            Some(scope) => write!(f, "{SRV_PREFIX}{scope}"),
            None if host.contains(':') => write!(f, "[{host}]:{port}"),
            None => write!(f, "{host}:{port}"),
        }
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

    #[test]
    fn an_srv_endpoint_is_a_scope() {
        let endpoint: Endpoint = " SRV:Cloud.Example.\r\n".parse().unwrap();
        assert_eq!((endpoint.to_string(), endpoint.srv()), ("srv:cloud.example".into(), "cloud.example".parse().ok()));
        assert_eq!("srv:7401".parse::<Endpoint>().unwrap().srv(), None);
        for text in ["srv:", "srv:0", "srv:70000", "srv:a..b", "srv:hub:7401", "srv:192.0.2.1", "srv:*.a", "sré:a"] {
            assert!(text.parse::<Endpoint>().is_err(), "{text}");
        }
    }
}
