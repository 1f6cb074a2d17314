//! TLS settings, on one crypto provider.

use std::{
    io,
    net::Ipv4Addr,
    sync::{Arc, LazyLock},
};

use rustls::{
    CipherSuite, ClientConfig, ConfigBuilder, NamedGroup, RootCertStore, ServerConfig, WantsVerifier,
    client::{Resumption, WebPkiServerVerifier},
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, ServerName},
    server::NoServerSessionStorage,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::{
    Expect, Identity,
    trust::{Listed, Members},
};

/// The protocols that peers name in their handshake.
pub mod alpn {
    pub const GRPC: &[u8] = b"h2";
    pub const LINK: &[u8] = b"overlay-link/1";
    pub const NATIVE: &[u8] = b"overlay-client/1";
}

/// AES-128-GCM and X25519 come first, as the fastest.
pub(crate) static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but the faster AES-GCM with AVX2")]
    let mut provider = ring::default_provider();
    provider.cipher_suites.sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
    provider.kx_groups.sort_by_key(|group| group.name() != NamedGroup::X25519);
    Arc::new(provider)
});

pub fn client_builder() -> ConfigBuilder<ClientConfig, WantsVerifier> {
    let builder = ClientConfig::builder_with_provider(PROVIDER.clone());
    builder.with_safe_default_protocol_versions().expect("the provider has suites for every version")
}

pub fn server_builder() -> ConfigBuilder<ServerConfig, WantsVerifier> {
    let builder = ServerConfig::builder_with_provider(PROVIDER.clone());
    builder.with_safe_default_protocol_versions().expect("the provider has suites for every version")
}

/// A client that accepts only the expected server, and proves `identity` if it has one.
pub fn client(expect: Expect, identity: Option<&Identity>, alpn: &[u8]) -> Result<ClientConfig, rustls::Error> {
    let builder = client_builder().dangerous().with_custom_certificate_verifier(Arc::new(expect));
    let mut config = match identity {
        Some(identity) => builder.with_client_auth_cert(identity.chain(), identity.private_key())?,
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![alpn.to_vec()];
    config.resumption = Resumption::disabled();
    Ok(config)
}

/// A client of servers outside the network, which it verifies by name against `certificates`.
pub fn trusting(certificates: Vec<CertificateDer<'static>>, alpn: &[u8]) -> anyhow::Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates.iter().cloned());
    anyhow::ensure!(!roots.is_empty(), "no certificate found");
    let chains = WebPkiServerVerifier::builder_with_provider(roots.into(), PROVIDER.clone()).build()?;
    let builder =
        client_builder().dangerous().with_custom_certificate_verifier(Arc::new(Listed { certificates, chains }));
    let mut config = builder.with_no_client_auth();
    config.alpn_protocols = vec![alpn.to_vec()];
    Ok(config)
}

/// A server that verifies any certificate a client brings. Every handshake is a full one, so none outlives it.
pub fn server(identity: &Identity, alpn: &[u8]) -> Result<ServerConfig, rustls::Error> {
    let builder = server_builder().with_client_cert_verifier(Arc::new(Members(identity.network())));
    let mut config = builder.with_single_cert(identity.chain(), identity.private_key())?;
    config.alpn_protocols = vec![alpn.to_vec()];
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(config)
}

/// A server for ordinary clients, which bring no certificate.
pub fn onramp(identity: &Identity) -> Result<ServerConfig, rustls::Error> {
    server_builder().with_no_client_auth().with_single_cert(identity.chain(), identity.private_key())
}

/// Shakes hands with a member of the network, sending no name in the clear.
pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(config: ClientConfig, stream: S) -> io::Result<TlsStream<S>> {
    TlsConnector::from(Arc::new(config)).connect(ServerName::from(Ipv4Addr::UNSPECIFIED), stream).await
}
