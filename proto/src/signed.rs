//! Keys, and the one envelope for signed statements.

use std::{fmt, sync::Arc};

use prost::Message;
use ring::{
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_ASN1, ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, KeyPair, UnparsedPublicKey},
};

use crate::wire::{Announcement, Application, Signed};

/// A message that can be signed. Its domain keeps one kind's signature from passing for another's.
pub trait Statement: Message + Default {
    const DOMAIN: &'static str;
}

impl Statement for Application {
    const DOMAIN: &'static str = "overlay application 1";
}

impl Statement for Announcement {
    const DOMAIN: &'static str = "overlay announcement 1";
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SignatureError {
    #[error("the private key is not a P-256 key in PKCS #8")]
    Key,
    #[error("the signature does not match the key")]
    Mismatch,
    #[error("the signed statement is malformed")]
    Malformed,
}

/// A P-256 private key: the curve that browsers and old TLS clients accept too.
#[derive(Clone)]
pub struct Key {
    pair: Arc<EcdsaKeyPair>,
    pkcs8: Arc<[u8]>,
}

impl Key {
    pub fn generate() -> Self {
        let pkcs8 = EcdsaKeyPair::generate_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, &SystemRandom::new());
        Self::from_pkcs8(pkcs8.expect("the system has randomness").as_ref()).expect("a new key is well-formed")
    }

    pub fn from_pkcs8(der: &[u8]) -> Result<Self, SignatureError> {
        let pair = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, der, &SystemRandom::new())
            .map_err(|_| SignatureError::Key)?;
        Ok(Self { pair: Arc::new(pair), pkcs8: der.into() })
    }

    pub fn pkcs8(&self) -> &[u8] {
        &self.pkcs8
    }

    /// The uncompressed point. Its SHA-256 is the key's id.
    pub fn public(&self) -> &[u8] {
        self.pair.public_key().as_ref()
    }

    pub fn sign<S: Statement>(&self, statement: &S) -> Signed {
        let payload = statement.encode_to_vec();
        let signature = self.pair.sign(&SystemRandom::new(), &in_domain::<S>(&payload));
        Signed { payload, signature: signature.expect("the system has randomness").as_ref().to_vec() }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").finish_non_exhaustive()
    }
}

impl Signed {
    pub fn verify<S: Statement>(&self, public_key: &[u8]) -> Result<S, SignatureError> {
        UnparsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, public_key)
            .verify(&in_domain::<S>(&self.payload), &self.signature)
            .map_err(|_| SignatureError::Mismatch)?;
        S::decode(self.payload.as_slice()).map_err(|_| SignatureError::Malformed)
    }
}

fn in_domain<S: Statement>(payload: &[u8]) -> Vec<u8> {
    [S::DOMAIN.as_bytes(), &[0], payload].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_holds_only_for_its_key_kind_and_content() {
        let key = Key::generate();
        let statement = Announcement { agent: "a".into(), ..Default::default() };
        let mut signed = key.sign(&statement);
        assert_eq!(signed.verify(key.public()), Ok(statement));
        assert_eq!(signed.verify::<Application>(key.public()), Err(SignatureError::Mismatch));
        assert_eq!(signed.verify::<Announcement>(Key::generate().public()), Err(SignatureError::Mismatch));
        signed.payload[2] ^= 1;
        assert_eq!(signed.verify::<Announcement>(key.public()), Err(SignatureError::Mismatch));
    }
}
