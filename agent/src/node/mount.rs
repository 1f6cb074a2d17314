//! Turns the paths in a backend's response into those that the client must use.

use http::{HeaderMap, HeaderValue, header};

/// Where one tree of paths stands at the backend, and where the client sees it. Neither ends in '/'.
pub struct Mount<'a> {
    pub backend: &'a str,
    pub public: &'a str,
    /// The backend's own scheme and name.
    pub tls: bool,
    pub host: &'a str,
    /// The name that the client used, which the backend may take up.
    pub client_host: &'a str,
}

impl Mount<'_> {
    pub fn concerns(headers: &HeaderMap) -> bool {
        headers.keys().any(|name| [header::LOCATION, header::CONTENT_LOCATION, header::SET_COOKIE].contains(name))
    }

    pub fn rewrite(&self, headers: &mut HeaderMap) {
        for (name, value) in headers.iter_mut() {
            let Ok(text) = str::from_utf8(value.as_bytes()) else { continue };
            let rewritten = match *name {
                header::LOCATION | header::CONTENT_LOCATION => self.location(text),
                header::SET_COOKIE => Some(self.cookie(text)),
                _ => None,
            };
            if let Some(Ok(rewritten)) = rewritten.map(HeaderValue::try_from) {
                *value = rewritten;
            }
        }
    }

    /// Gives nothing for a relative reference, or one that leads outside the service.
    fn location(&self, url: &str) -> Option<String> {
        let scheme =
            url.split_once(':').filter(|(s, _)| s.eq_ignore_ascii_case("http") || s.eq_ignore_ascii_case("https"));
        let path = match scheme.map_or(url, |(_, rest)| rest).strip_prefix("//") {
            Some(rest) => {
                let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
                // A redirect from HTTP to HTTPS leads to another server, and rewriting it would make a loop.
                let (own, port) = if self.tls { ("https", ":443") } else { ("http", ":80") };
                let is_backend = scheme.is_none_or(|(scheme, _)| scheme.eq_ignore_ascii_case(own))
                    && authority.strip_suffix(port).unwrap_or(authority).eq_ignore_ascii_case(self.host);
                (is_backend || authority.eq_ignore_ascii_case(self.client_host)).then_some(path)?
            }
            None => url.starts_with('/').then_some(url)?,
        };
        let path = self.path(path)?;
        // A browser would take what follows two slashes for a host.
        Some(if path.starts_with("//") || path.starts_with("/\\") { format!("/.{path}") } else { path })
    }

    fn path(&self, path: &str) -> Option<String> {
        let below = |prefix: &str| {
            path.strip_prefix(prefix).filter(|rest| rest.is_empty() || rest.starts_with(['/', '?', '#']))
        };
        // A backend that honours X-Forwarded-Prefix has done the work.
        let rest = below(self.public).filter(|_| !self.public.is_empty()).or_else(|| below(self.backend))?;
        let root = if self.public.is_empty() && !rest.starts_with('/') { "/" } else { self.public };
        Some(format!("{root}{rest}"))
    }

    /// Keeps a cookie to this service, since every service shares the onramp's host.
    fn cookie(&self, cookie: &str) -> String {
        let mut parts = cookie.split(';');
        let mut rewritten = parts.next().unwrap_or_default().to_owned();
        for attribute in parts {
            match attribute.split_once('=').map(|(key, value)| (key.trim().to_ascii_lowercase(), value.trim())) {
                Some((key, _)) if key == "domain" => {}
                Some((key, path)) if key == "path" => {
                    let path = self.path(path.trim_end_matches('/')).or_else(|| self.path(self.backend));
                    rewritten.extend(["; Path=", &path.unwrap_or_default()]);
                }
                _ => rewritten.extend([";", attribute]),
            }
        }
        rewritten
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONRAMP: Mount =
        Mount { backend: "/v1", public: "/(robot)/api", tls: false, host: "device", client_host: "desk:8080" };
    const FORWARDED: Mount = Mount { backend: "", public: "", ..ONRAMP };

    #[test]
    fn a_redirect_into_the_service_follows_the_clients_path() {
        for url in
            ["/v1/a?b", "http://device/v1/a?b", "HTTP://Device:80/v1/a?b", "//desk:8080/v1/a?b", "/(robot)/api/a?b"]
        {
            assert_eq!(ONRAMP.location(url).unwrap(), "/(robot)/api/a?b", "{url}");
        }
        assert_eq!(FORWARDED.location("http://device?x").unwrap(), "/?x");
        assert_eq!(FORWARDED.location("http://device//elsewhere").unwrap(), "/.//elsewhere");
    }

    #[test]
    fn any_other_redirect_is_left_alone() {
        for url in ["a/b", "/v10", "https://device/v1", "https://elsewhere/v1", "//elsewhere/v1", "mailto:a@b"] {
            assert_eq!(ONRAMP.location(url), None, "{url}");
        }
    }

    #[test]
    fn a_cookie_stays_within_the_service() {
        assert_eq!(ONRAMP.cookie("a=b; path=/; Domain=device; HttpOnly"), "a=b; Path=/(robot)/api; HttpOnly");
        assert_eq!(ONRAMP.cookie("a=b; Path=/v1/x"), "a=b; Path=/(robot)/api/x");
        assert_eq!(FORWARDED.cookie("a=b; Path=/"), "a=b; Path=/");
    }
}
