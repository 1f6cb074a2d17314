//! What a certificate says about its holder, and the holder's own side of it.
//!
//! The role is the subject's organisational unit, and the name is the first DNS name.

use anyhow::{Context, bail};
use overlay_proto::{Key, NetworkId, Scope, sha256};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Controller,
    Operator,
    Agent,
    /// An agent's face to ordinary TLS clients. It opens no link or control stream.
    Onramp,
}

impl Role {
    pub fn unit(self) -> &'static str {
        match self {
            Self::Controller => "controller",
            Self::Operator => "operator",
            Self::Agent => "agent",
            Self::Onramp => "onramp",
        }
    }
}

/// The holder of a certificate.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Peer {
    pub role: Role,
    pub name: Scope,
    pub public_key: Vec<u8>,
    /// In milliseconds since 1970.
    pub expires_at: u64,
}

impl Peer {
    /// Reads a certificate without verifying it.
    pub fn of(certificate: &[u8]) -> anyhow::Result<Self> {
        let (_, certificate) = X509Certificate::from_der(certificate).context("the certificate is malformed")?;
        let unit = certificate.subject().iter_organizational_unit().next().and_then(|unit| unit.as_str().ok());
        let roles = [Role::Controller, Role::Operator, Role::Agent, Role::Onramp];
        let role = roles.into_iter().find(|role| Some(role.unit()) == unit).context("the certificate has no role")?;
        let names = certificate.subject_alternative_name()?;
        let Some(GeneralName::DNSName(name)) = names.and_then(|names| names.value.general_names.first()) else {
            bail!("the certificate has no name");
        };
        Ok(Self {
            role,
            name: name.parse()?,
            public_key: certificate.public_key().subject_public_key.data.to_vec(),
            expires_at: u64::try_from(certificate.validity().not_after.timestamp())? * 1000,
        })
    }

    pub fn key_id(&self) -> [u8; 32] {
        sha256(&self.public_key)
    }
}

/// A key, its certificate, and the CA that issued it.
#[derive(Debug, Clone)]
pub struct Identity {
    pub key: Key,
    pub certificate: CertificateDer<'static>,
    pub authority: CertificateDer<'static>,
}

impl Identity {
    pub fn network(&self) -> NetworkId {
        NetworkId::of(&self.authority)
    }

    /// Includes the CA, for peers that know only its fingerprint.
    pub(crate) fn chain(&self) -> Vec<CertificateDer<'static>> {
        vec![self.certificate.clone(), self.authority.clone()]
    }

    pub(crate) fn private_key(&self) -> PrivateKeyDer<'static> {
        PrivatePkcs8KeyDer::from(self.key.pkcs8().to_vec()).into()
    }
}

/// Writes DER as PEM, with a label such as `CERTIFICATE`.
pub fn pem(label: &str, der: &[u8]) -> String {
    ::pem::encode_config(
        &::pem::Pem::new(label, der),
        ::pem::EncodeConfig::new().set_line_ending(::pem::LineEnding::LF),
    )
}
