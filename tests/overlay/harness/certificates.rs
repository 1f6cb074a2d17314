//! Certificates from outside the network, for backends and onramps.

use std::sync::Arc;

use overlay_transport::tls::server_builder;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::TlsAcceptor;

use super::checksum;

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// For one host name or IP address.
    pub fn issue(&self, host: &str) -> Certificate {
        let key = KeyPair::generate().unwrap();
        Certificate { signed: CertificateParams::new([host.into()]).unwrap().signed_by(&key, &self.0).unwrap(), key }
    }
}

pub struct Certificate {
    signed: rcgen::Certificate,
    key: KeyPair,
}

impl Certificate {
    /// Marked as a CA's, as `openssl req -x509` makes them.
    pub fn self_signed(host: &str) -> Self {
        let (mut params, key) = (CertificateParams::new([host.into()]).unwrap(), KeyPair::generate().unwrap());
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self { signed: params.self_signed(&key).unwrap(), key }
    }

    pub fn pem(&self) -> String {
        self.signed.pem()
    }

    pub fn key_pem(&self) -> String {
        self.key.serialize_pem()
    }

    /// SHA-256, in hex.
    pub fn fingerprint(&self) -> String {
        checksum(self.signed.der())
    }

    pub(super) fn acceptor(&self) -> TlsAcceptor {
        let (chain, key) = (vec![self.signed.der().clone()], PrivatePkcs8KeyDer::from(self.key.serialize_der()));
        Arc::new(server_builder().with_no_client_auth().with_single_cert(chain, key.into()).unwrap()).into()
    }
}
