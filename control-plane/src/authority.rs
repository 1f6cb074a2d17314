//! The network's CA. A certificate takes only the public key from whoever applies for it.

use std::time::Duration;

use anyhow::Context;
use overlay_proto::{Key, NetworkId, Scope, Secret, Timestamp};
use overlay_transport::{Identity, Role};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, PublicKeyData, SerialNumber, SignatureAlgorithm,
};
use rustls::pki_types::CertificateDer;
use time::OffsetDateTime;

use crate::intent::{Hex, Root};

const DAY: Duration = Duration::from_secs(24 * 3600);
/// Nothing renews a certificate, so they last as long as the equipment.
const MEMBER_LIFETIME: Duration = DAY.saturating_mul(5 * 365);
const AUTHORITY_LIFETIME: Duration = DAY.saturating_mul(20 * 365);
/// Allows for a host whose clock is behind, or set to local time.
const BACKDATING: Duration = DAY;
/// RFC 5280's `ub-common-name`. A longer name is only among the alternative names.
const MAX_COMMON_NAME: usize = 64;
/// How clients on an agent's own host reach its onramps.
const LOOPBACK: [&str; 3] = ["localhost", "127.0.0.1", "::1"];

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pub certificate: CertificateDer<'static>,
}

/// An uncompressed P-256 point.
struct PublicKey<'a>(&'a [u8]);

impl PublicKeyData for PublicKey<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &PKCS_ECDSA_P256_SHA256
    }
}

impl Authority {
    pub fn generate() -> anyhow::Result<Root> {
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let mut params = params(Vec::new(), expiry(AUTHORITY_LIFETIME))?;
        // A host may trust several networks, and looks their CAs up by name.
        let name = format!("Overlay CA {}", hex::encode(&Secret::generate().0[..4]));
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(Root { certificate: Hex(params.self_signed(&key)?.der().to_vec()), key: Hex(key.serialize_der()) })
    }

    pub fn load(root: &Root) -> anyhow::Result<Self> {
        let certificate = CertificateDer::from(root.certificate.0.clone());
        let key = KeyPair::from_pkcs8_der_and_sign_algo(&root.key.0.as_slice().into(), &PKCS_ECDSA_P256_SHA256)?;
        Ok(Self { issuer: Issuer::from_ca_cert_der(&certificate, key)?, certificate })
    }

    pub fn network(&self) -> NetworkId {
        NetworkId::of(&self.certificate)
    }

    /// When a certificate issued now ends.
    pub fn member_expiry() -> u64 {
        expiry(MEMBER_LIFETIME)
    }

    /// A new key, and a certificate for it.
    pub fn identity(&self, role: Role, name: &str) -> anyhow::Result<Identity> {
        self.certify(Key::generate(), role, name)
    }

    pub fn certify(&self, key: Key, role: Role, name: &str) -> anyhow::Result<Identity> {
        let certificate = self.issue(role, &name.parse()?, &[], key.public(), Self::member_expiry())?;
        Ok(Identity { key, certificate: certificate.into(), authority: self.certificate.clone() })
    }

    /// Only an onramp's certificate carries `tls_names`.
    pub fn issue(
        &self,
        role: Role,
        name: &Scope,
        tls_names: &[String],
        public_key: &[u8],
        expires_at: u64,
    ) -> anyhow::Result<Vec<u8>> {
        use ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
        let others = LOOPBACK.into_iter().map(str::to_owned).chain(tls_names.iter().cloned());
        let mut params = params(others.filter(|_| role == Role::Onramp).collect(), expires_at)?;
        params.subject_alt_names.insert(0, rcgen::SanType::DnsName(name.as_str().try_into()?));
        params.distinguished_name.push(DnType::OrganizationalUnitName, role.unit());
        if name.as_str().len() <= MAX_COMMON_NAME {
            params.distinguished_name.push(DnType::CommonName, name.as_str());
        }
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = match role {
            Role::Agent | Role::Controller => vec![ServerAuth, ClientAuth],
            Role::Operator => vec![ClientAuth],
            Role::Onramp => vec![ServerAuth],
        };
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(&PublicKey(public_key), &self.issuer).context("cannot sign a certificate")?.der().to_vec())
    }
}

/// In whole seconds, as a certificate holds it.
fn expiry(lifetime: Duration) -> u64 {
    (Timestamp::now().0 / 1000 + lifetime.as_secs()) * 1000
}

fn params(names: Vec<String>, expires_at: u64) -> anyhow::Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name = DistinguishedName::new();
    // rcgen derives its default from the key, which an agent's two certificates share.
    params.serial_number = Some(SerialNumber::from_slice(&Secret::generate().0));
    params.not_before = OffsetDateTime::now_utc() - BACKDATING;
    params.not_after = OffsetDateTime::UNIX_EPOCH + Duration::from_millis(expires_at);
    Ok(params)
}
