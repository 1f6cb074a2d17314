//! Verifies peers by fingerprint: that of a network's CA, which arrives in the peer's chain, or of one certificate.

use std::{fmt, sync::Arc};

use overlay_proto::{NetworkId, Scope, sha256};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    crypto::{verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::danger::{ClientCertVerified, ClientCertVerifier},
};
use webpki::{EndEntityCert, KeyUsage};

use crate::{Peer, Role, tls::PROVIDER};

/// The server that a client means to reach. Host names play no part in it.
#[derive(Debug, Clone)]
pub enum Expect {
    Controller(NetworkId),
    AnyAgent(NetworkId),
    Agent(NetworkId, Scope),
    /// A server outside the network, by the SHA-256 of its certificate.
    Pinned([u8; 32]),
}

/// Admits clients of one network, and those with no certificate. The server decides what each may do.
#[derive(Debug)]
pub(crate) struct Members(pub(crate) NetworkId);

/// rustls prints its own errors with `Debug`, so this one's is a sentence too.
struct Untrusted(String);

impl fmt::Display for Untrusted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for Untrusted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Untrusted {}

fn untrusted(why: impl fmt::Display) -> Error {
    CertificateError::Other(OtherError(Arc::new(Untrusted(why.to_string())))).into()
}

fn verify_member(
    network: NetworkId,
    certificate: &CertificateDer<'_>,
    chain: &[CertificateDer<'_>],
    now: UnixTime,
    usage: KeyUsage,
) -> Result<Peer, Error> {
    let authority = chain.iter().find(|candidate| NetworkId::of(candidate) == network);
    let authority = authority.ok_or_else(|| untrusted(format_args!("the peer is not part of network {network}")))?;
    let anchors = [webpki::anchor_from_trusted_cert(authority).map_err(untrusted)?];
    let algorithms = PROVIDER.signature_verification_algorithms.all;
    let leaf = EndEntityCert::try_from(certificate).map_err(untrusted)?;
    leaf.verify_for_usage(algorithms, &anchors, &[], now, usage, None, None).map_err(|error| match error {
        webpki::Error::CertNotValidYet { .. } => untrusted("the certificate is not valid yet: check this host's clock"),
        webpki::Error::CertExpired { .. } => untrusted("the certificate has expired, by this host's clock"),
        other => untrusted(other),
    })?;
    Peer::of(certificate).map_err(untrusted)
}

/// The part that rustls asks of both kinds of verifier.
macro_rules! verify_handshake_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls12_signature(message, certificate, signature, &PROVIDER.signature_verification_algorithms)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature(message, certificate, signature, &PROVIDER.signature_verification_algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            PROVIDER.signature_verification_algorithms.supported_schemes()
        }
    };
}

impl ServerCertVerifier for Expect {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        _host: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let (network, role, name) = match self {
            Self::Controller(network) => (network, Role::Controller, None),
            Self::AnyAgent(network) => (network, Role::Agent, None),
            Self::Agent(network, name) => (network, Role::Agent, Some(name)),
            Self::Pinned(pin) if *pin == sha256(certificate) => return Ok(ServerCertVerified::assertion()),
            Self::Pinned(_) => {
                let found = hex::encode(sha256(certificate));
                return Err(untrusted(format_args!("the certificate is sha256:{found}, not the pinned one")));
            }
        };
        let peer = verify_member(*network, certificate, chain, now, KeyUsage::server_auth())?;
        if peer.role != role || name.is_some_and(|name| *name != peer.name) {
            let wanted = name.map_or_else(|| format!("any {}", role.unit()), Scope::to_string);
            return Err(untrusted(format_args!("the peer is the {} {}, not {wanted}", peer.role.unit(), peer.name)));
        }
        Ok(ServerCertVerified::assertion())
    }

    verify_handshake_signatures!();
}

/// Trusts servers under some CAs, or with one of those very certificates. `openssl req -x509` marks a server's own
/// self-signed certificate as a CA's, which webpki refuses and curl accepts.
#[derive(Debug)]
pub(crate) struct Listed {
    pub(crate) certificates: Vec<CertificateDer<'static>>,
    pub(crate) chains: Arc<WebPkiServerVerifier>,
}

impl ServerCertVerifier for Listed {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.chains.verify_server_cert(certificate, chain, host, ocsp, now) {
            // webpki has checked the dates by then.
            Err(Error::InvalidCertificate(CertificateError::Other(why)))
                if why.0.downcast_ref() == Some(&webpki::Error::CaUsedAsEndEntity) =>
            {
                if !self.certificates.contains(certificate) {
                    return Err(untrusted("the certificate is self-signed: name it with ca= or pin="));
                }
                verify_server_name(&certificate.try_into()?, host).map(|()| ServerCertVerified::assertion())
            }
            verified => verified,
        }
    }

    verify_handshake_signatures!();
}

impl ClientCertVerifier for Members {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        verify_member(self.0, certificate, chain, now, KeyUsage::client_auth()).map(|_| ClientCertVerified::assertion())
    }

    verify_handshake_signatures!();
}
