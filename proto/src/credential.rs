//! Invitations and client tokens, as people copy them.
//!
//! Both name their network by its CA's fingerprint, so the holder can verify a server with no other file.

use std::{fmt, str::FromStr};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use prost::Message;
use ring::{
    digest,
    rand::{SecureRandom, SystemRandom},
};

use crate::{Invitation, UnknownVersion, WIRE_VERSION, check_version};

const INVITATION: Kind = Kind { name: "invitation", prefix: "ovi_" };
const TOKEN: Kind = Kind { name: "token", prefix: "ovt_" };
/// Tells a copying mistake from a credential that the network doesn't know.
const CHECKSUM: usize = 4;

pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    digest::digest(&digest::SHA256, bytes).as_ref().try_into().expect("SHA-256 gives 32 bytes")
}

/// The first half of the SHA-256 of a network's CA certificate.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct NetworkId(pub [u8; 16]);

impl NetworkId {
    pub fn of(authority_der: &[u8]) -> Self {
        Self(*sha256(authority_der).first_chunk().expect("16 of 32 bytes"))
    }
}

impl fmt::Display for NetworkId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

/// The random part of a credential. Only its SHA-256 is stored or sent to agents.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub [u8; 16]);

impl Secret {
    pub fn generate() -> Self {
        let mut bytes = [0; 16];
        SystemRandom::new().fill(&mut bytes).expect("the system has randomness");
        Self(bytes)
    }

    pub fn digest(&self) -> [u8; 32] {
        sha256(&self.0)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// None of these quotes the text, which may be a secret.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum CredentialError {
    #[error("the {0} is empty")]
    Empty(&'static str),
    #[error("this is not an Overlay {0}: one starts with {1}")]
    Prefix(&'static str, &'static str),
    #[error("the {0} is damaged or cut short: copy it again")]
    Damaged(&'static str),
    #[error(transparent)]
    Version(#[from] UnknownVersion),
}

struct Kind {
    name: &'static str,
    prefix: &'static str,
}

impl Kind {
    fn print(&self, body: &[u8]) -> String {
        format!("{}{}", self.prefix, URL_SAFE_NO_PAD.encode([body, &sha256(body)[..CHECKSUM]].concat()))
    }

    fn read(&self, text: &str) -> Result<Vec<u8>, CredentialError> {
        // Mail and terminals wrap long lines.
        let text: String = crate::tidy(text).split_whitespace().collect();
        if text.is_empty() {
            return Err(CredentialError::Empty(self.name));
        }
        let encoded = text.strip_prefix(self.prefix).ok_or(CredentialError::Prefix(self.name, self.prefix))?;
        let mut body = URL_SAFE_NO_PAD.decode(encoded).map_err(|_| self.damaged())?;
        let checksum = body.split_off(body.len().saturating_sub(CHECKSUM));
        if checksum == sha256(&body)[..CHECKSUM] { Ok(body) } else { Err(self.damaged()) }
    }

    fn damaged(&self) -> CredentialError {
        CredentialError::Damaged(self.name)
    }
}

/// A client's credential.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Token {
    pub network: NetworkId,
    pub secret: Secret,
}

impl Token {
    /// The text to hand to the client.
    pub fn reveal(&self) -> String {
        TOKEN.print(&[&[WIRE_VERSION as u8][..], &self.network.0, &self.secret.0].concat())
    }
}

impl FromStr for Token {
    type Err = CredentialError;

    fn from_str(text: &str) -> Result<Self, CredentialError> {
        let body = TOKEN.read(text)?;
        let (version, rest) = body.split_first().ok_or(TOKEN.damaged())?;
        check_version("the token", (*version).into(), WIRE_VERSION)?;
        match rest.as_chunks() {
            ([network, secret], []) => Ok(Self { network: NetworkId(*network), secret: Secret(*secret) }),
            _ => Err(TOKEN.damaged()),
        }
    }
}

impl Invitation {
    /// The text to hand to the host's owner.
    pub fn reveal(&self) -> String {
        INVITATION.print(&self.encode_to_vec())
    }

    pub fn network_id(&self) -> Result<NetworkId, CredentialError> {
        self.network.as_slice().try_into().map(NetworkId).map_err(|_| INVITATION.damaged())
    }
}

impl FromStr for Invitation {
    type Err = CredentialError;

    fn from_str(text: &str) -> Result<Self, CredentialError> {
        let invitation = Self::decode(INVITATION.read(text)?.as_slice()).map_err(|_| INVITATION.damaged())?;
        check_version("the invitation", invitation.version, WIRE_VERSION)?;
        Ok(invitation)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_survives_wrapping_but_not_damage() {
        let token = Token { network: NetworkId([1; 16]), secret: Secret([2; 16]) };
        let text = token.reveal();
        assert_eq!(format!("\u{feff}{}\r\n{}\r\n", &text[..20], &text[20..]).parse(), Ok(token));
        for end in TOKEN.prefix.len()..text.len() {
            assert_eq!(text[..end].parse::<Token>(), Err(TOKEN.damaged()));
        }
        assert_eq!(text.parse::<Invitation>(), Err(CredentialError::Prefix("invitation", "ovi_")));
    }

    #[test]
    fn an_invitation_from_another_version_is_refused_by_name() {
        let error = Invitation { version: 9, ..Default::default() }.reveal().parse::<Invitation>().unwrap_err();
        assert!(error.to_string().contains("format version 9"), "{error}");
    }
}
