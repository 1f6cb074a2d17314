//! The file that tells `overlayctl` where a network is and who is asking.

use std::path::Path;

use anyhow::{Context, anyhow};
use overlay_proto::{Endpoint, Key, check_version};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, pem::PemObject};
use serde::{Deserialize, Serialize};

use crate::{Identity, pem};

const FORMAT: u32 = 1;

/// An operator's profile has controllers and a certificate. A client's has onramps and a token.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    version: u32,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub controllers: Vec<Endpoint>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub onramps: Vec<Endpoint>,
    pub token: Option<String>,
    ca: Option<String>,
    certificate: Option<String>,
    key: Option<String>,
}

impl Profile {
    pub fn operator(controllers: Vec<Endpoint>, identity: &Identity) -> Self {
        Self {
            version: FORMAT,
            controllers,
            ca: Some(pem("CERTIFICATE", &identity.authority)),
            certificate: Some(pem("CERTIFICATE", &identity.certificate)),
            key: Some(pem("PRIVATE KEY", identity.key.pkcs8())),
            ..Self::default()
        }
    }

    pub fn client(onramps: Vec<Endpoint>, token: String) -> Self {
        Self { version: FORMAT, onramps, token: Some(token), ..Self::default() }
    }

    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let read = || {
            let text = std::fs::read_to_string(path)?;
            // toml's own message quotes the line, which may hold a secret.
            let profile: Self = toml::from_str(&text).map_err(|error| {
                let line = error.span().map_or(1, |span| text[..span.start].matches('\n').count() + 1);
                anyhow!("line {line}: {}", error.message())
            })?;
            check_version("it", profile.version, FORMAT)?;
            anyhow::Ok(profile)
        };
        read().with_context(|| format!("cannot read the profile {}", path.display()))
    }

    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("a profile is a table of strings")
    }

    /// The operator's identity.
    pub fn identity(&self) -> anyhow::Result<Identity> {
        fn field<T: PemObject>(name: &str, value: &Option<String>) -> anyhow::Result<T> {
            let value =
                value.as_ref().with_context(|| format!("the profile is not an operator's: it has no `{name}`"))?;
            T::from_pem_slice(value.as_bytes()).with_context(|| format!("the profile's `{name}` is not valid PEM"))
        }
        Ok(Identity {
            certificate: field::<CertificateDer>("certificate", &self.certificate)?,
            authority: field("ca", &self.ca)?,
            key: Key::from_pkcs8(field::<PrivatePkcs8KeyDer>("key", &self.key)?.secret_pkcs8_der())?,
        })
    }
}
