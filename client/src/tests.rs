//! The client against a scripted onramp, over real TCP and TLS.

use std::{io, sync::Arc, time::Duration};

use overlay_proto::{
    Key, NetworkId, Secret,
    wire::{Answer, ClientHello},
};
use overlay_transport::{Identity, Role, frame, tls};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use super::*;

struct Onramp {
    listener: TcpListener,
    identity: Identity,
}

impl Onramp {
    async fn start() -> Self {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let (mut agent, key) = (
            CertificateParams::new(["hub".into()]).unwrap(),
            KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap(),
        );
        agent.distinguished_name.push(DnType::OrganizationalUnitName, Role::Agent.unit());
        let identity = Identity {
            certificate: agent.signed_by(&key, &authority).unwrap().der().clone(),
            key: Key::from_pkcs8(&key.serialize_der()).unwrap(),
            authority: authority.der().clone(),
        };
        Self { listener: TcpListener::bind("127.0.0.1:0").await.unwrap(), identity }
    }

    fn client(&self, network: NetworkId) -> Client {
        Client::new([self.listener.local_addr().unwrap().into()], Token { network, secret: Secret::generate() })
    }

    async fn answer(&self, refusal: Option<Refusal>) -> io::Result<TlsStream<TcpStream>> {
        let acceptor = TlsAcceptor::from(Arc::new(tls::server(&self.identity, tls::alpn::NATIVE).unwrap()));
        let mut stream = acceptor.accept(self.listener.accept().await?.0).await?;
        assert_eq!(frame::read::<ClientHello>(&mut stream).await?.connect, address().to_string());
        frame::write(&mut stream, &Answer { refusal, ..Answer::default() }).await?;
        Ok(stream)
    }
}

fn address() -> Address {
    "(robot.example)/console".parse().unwrap()
}

async fn open(refusal: Option<Refusal>) -> (Result<Connection, Error>, TlsStream<TcpStream>) {
    let onramp = Onramp::start().await;
    let (client, address) = (onramp.client(onramp.identity.network()), address());
    let (connection, service) = tokio::join!(client.connect(&address), onramp.answer(refusal));
    (connection, service.unwrap())
}

#[tokio::test]
async fn each_direction_ends_on_its_own() {
    let (connection, mut service) = open(None).await;
    let (mut connection, mut heard) = (connection.unwrap(), String::new());
    connection.write_all(b"ping ").await.unwrap();
    connection.shutdown().await.unwrap();
    service.read_to_string(&mut heard).await.unwrap();
    service.write_all(b"pong").await.unwrap();
    service.shutdown().await.unwrap();
    connection.read_to_string(&mut heard).await.unwrap();
    assert_eq!(heard, "ping pong");
}

#[tokio::test]
async fn an_end_without_close_notify_is_a_cut_after_the_bytes_that_arrived() {
    let (connection, mut service) = open(None).await;
    service.write_all(b"half").await.unwrap();
    service.flush().await.unwrap();
    drop(service);
    let mut heard = Vec::new();
    let error = connection.unwrap().read_to_end(&mut heard).await.unwrap_err();
    assert_eq!((error.kind(), heard.as_slice()), (io::ErrorKind::ConnectionReset, &b"half"[..]));
}

#[tokio::test]
async fn a_refusal_keeps_its_cause_and_place() {
    let refusal = Cause::Denied.at(&"hub".parse().unwrap(), "no grant");
    assert!(matches!(open(Some(refusal.clone())).await.0, Err(Error::Refused(given)) if given == refusal));
}

#[tokio::test]
async fn a_token_is_not_sent_to_another_network() {
    let onramp = Onramp::start().await;
    let (client, address) = (onramp.client(NetworkId([0; 16])), address());
    let (connection, service) = tokio::join!(client.connect(&address), onramp.answer(None));
    assert!(connection.unwrap_err().to_string().contains("another network"));
    assert!(service.is_err());
}

#[tokio::test]
async fn a_silent_onramp_times_out() {
    let onramp = Onramp::start().await;
    let client = onramp.client(onramp.identity.network()).with_timeout(Duration::from_millis(20));
    assert!(matches!(client.connect(&address()).await, Err(Error::Timeout(_))));
}
