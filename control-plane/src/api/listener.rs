//! Accepts connections, finds out who is calling, and serves each only what its role allows.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Context;
use futures_util::TryFutureExt;
use hyper::{HeaderMap, header::HeaderName, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use overlay_proto::{
    Endpoint,
    wire::{
        admin_server::AdminServer, cluster_server::ClusterServer, control_server::ControlServer,
        enrolment_server::EnrolmentServer, joining_server::JoiningServer, leadership_server::LeadershipServer,
        raft_server::RaftServer,
    },
};
use overlay_transport::{
    Peer, Role,
    grpc::{ENROLMENT_PREFACE, HEARTBEAT},
    leader, tcp,
};
use parking_lot::Mutex;
use tokio::{
    io::AsyncReadExt,
    net::{TcpListener, TcpStream},
    sync::watch,
    task::{AbortHandle, JoinSet},
    time::timeout,
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tonic::{
    Code, Request, Status,
    service::{Interceptor, Routes, interceptor::InterceptedService},
};
use tower::ServiceExt;

use super::{admin::Administration, cluster::Members, control::ControlStreams, enrolment::Enrolments};
use crate::{network::Network, raft::Roster};

/// Room for a handshake relayed over several slow links.
const HANDSHAKE: Duration = Duration::from_secs(20);
/// A caller with no certificate makes one call.
const ENROLMENT_VISIT: Duration = Duration::from_secs(30);
/// Connections that have shown no certificate. One more closes the oldest, so idle ones can't keep members out.
const STRANGERS: usize = 2048;
const MEMBER_STREAMS: u32 = 128;
const STRANGER_STREAMS: u32 = 4;
const STRANGER_WINDOW: u32 = 65_535;
const HEADER_BYTES: u32 = 16 << 10;
/// Holds the largest announcement.
const CONTROL_BYTES: usize = 4 << 20;
/// Holds a batch of entries that ends with the largest announcement, as JSON.
const RAFT_BYTES: usize = 16 << 20;
/// Holds the most endpoints that a controller may have.
const JOIN_BYTES: usize = 16 << 10;
const ADMIN_BYTES: usize = 1 << 20;
const ENROLMENT_BYTES: usize = 4 << 10;

type Strangers = Arc<Mutex<BTreeMap<u64, AbortHandle>>>;

#[derive(Clone)]
struct Services {
    all: Routes,
    /// For a peer that an agent relays before it has enrolled.
    enrolment: Routes,
    roster: watch::Receiver<Roster>,
}

impl Services {
    fn new(network: Arc<Network>) -> Self {
        let members = Members(network.clone());
        let admin = AdminServer::new(Administration(network.clone())).max_decoding_message_size(ADMIN_BYTES);
        let control = ControlServer::new(ControlStreams(network.clone())).max_decoding_message_size(CONTROL_BYTES);
        let raft = RaftServer::new(network.replica.clone()).max_decoding_message_size(RAFT_BYTES);
        let leadership = LeadershipServer::new(members.clone()).max_decoding_message_size(ENROLMENT_BYTES);
        let roster = network.replica.roster();
        let enrolment = EnrolmentServer::new(Enrolments(network)).max_decoding_message_size(ENROLMENT_BYTES);
        let guarded = Routes::new(enrolment)
            .add_service(InterceptedService::new(admin, Only(&[Role::Operator])))
            .add_service(InterceptedService::new(ClusterServer::new(members.clone()), Only(&[Role::Operator])))
            .add_service(InterceptedService::new(control, Only(&[Role::Agent])))
            .add_service(InterceptedService::new(leadership, Only(&[Role::Agent, Role::Operator])))
            .add_service(InterceptedService::new(raft, Only(&[Role::Controller])));
        let all = guarded.clone().add_service(JoiningServer::new(members).max_decoding_message_size(JOIN_BYTES));
        Self { all: all.prepare(), enrolment: guarded.prepare(), roster }
    }
}

/// Never returns. Dropping it closes every connection.
pub async fn serve(listener: TcpListener, tls: TlsAcceptor, network: Arc<Network>) -> anyhow::Error {
    let services = Services::new(network);
    let (mut connections, strangers) = (JoinSet::new(), Strangers::default());
    let mut number = 0;
    loop {
        let (stream, address) = tokio::select! {
            accepted = tcp::accept(&listener) => accepted,
            Some(_) = connections.join_next() => continue,
        };
        number += 1;
        let (tls, services, roll) = (tls.clone(), services.clone(), strangers.clone());
        let mut strangers = strangers.lock();
        let connection = connections.spawn(async move {
            let strike_off = || drop(roll.lock().remove(&number));
            if let Err(error) = converse(stream, tls, services, strike_off).await {
                tracing::debug!(%address, error = format!("{error:#}"), "a connection failed");
            }
            strike_off();
        });
        strangers.insert(number, connection);
        if strangers.len() > STRANGERS
            && let Some((_, oldest)) = strangers.pop_first()
        {
            oldest.abort();
        }
    }
}

async fn converse(stream: TcpStream, tls: TlsAcceptor, services: Services, on_member: impl Fn()) -> anyhow::Result<()> {
    let (stream, peer, relayed) = timeout(HANDSHAKE, shake_hands(stream, tls)).await.context("the handshake")??;
    let is_member = peer.is_some();
    let routes = if relayed { services.enrolment } else { services.all };
    let service = service_fn(move |mut request: hyper::Request<_>| {
        if let Some(peer) = &peer {
            request.extensions_mut().insert(peer.clone());
        }
        let roster = services.roster.clone();
        let redirect = move |mut response: hyper::Response<_>| {
            if !relayed {
                point_to_leader(response.headers_mut(), &roster);
            }
            response
        };
        routes.clone().oneshot(request).map_ok(redirect)
    });
    let mut http = http2::Builder::new(TokioExecutor::new());
    http.timer(TokioTimer::new()).keep_alive_interval(HEARTBEAT).keep_alive_timeout(HEARTBEAT);
    http.max_header_list_size(HEADER_BYTES);
    if is_member {
        on_member();
        return Ok(http.max_concurrent_streams(MEMBER_STREAMS).serve_connection(TokioIo::new(stream), service).await?);
    }
    http.max_concurrent_streams(STRANGER_STREAMS).initial_connection_window_size(STRANGER_WINDOW);
    Ok(timeout(ENROLMENT_VISIT, http.serve_connection(TokioIo::new(stream), service)).await??)
}

/// A call that fails before any reply has its status among the headers.
fn point_to_leader(headers: &mut HeaderMap, roster: &watch::Receiver<Roster>) {
    if headers.get(Status::GRPC_STATUS).is_some_and(|code| Code::from_bytes(code.as_bytes()) == Code::Unavailable) {
        let roster = roster.borrow();
        for (key, endpoints) in [(leader::LEADER, roster.leader_endpoints()), (leader::MEMBERS, &roster.endpoints())] {
            let list = endpoints.iter().map(Endpoint::to_string).collect::<Vec<_>>().join(",");
            headers.extend(list.parse().ok().map(|list| (HeaderName::from_static(key), list)));
        }
    }
}

/// Also says whether the connection may only enrol.
async fn shake_hands(
    mut stream: TcpStream,
    tls: TlsAcceptor,
) -> anyhow::Result<(TlsStream<TcpStream>, Option<Arc<Peer>>, bool)> {
    let mut first = [0];
    stream.peek(&mut first).await?;
    let only_enrols = first == [ENROLMENT_PREFACE];
    if only_enrols {
        stream.read_u8().await?;
    }
    let stream = tls.accept(stream).await?;
    let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).filter(|_| !only_enrols);
    let peer = certificate.map(|certificate| Peer::of(certificate)).transpose()?;
    Ok((stream, peer.map(Arc::new), only_enrols))
}

/// Refuses other callers before their request is read.
#[derive(Clone)]
struct Only(&'static [Role]);

impl Interceptor for Only {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        match request.extensions().get::<Arc<Peer>>() {
            Some(peer) if self.0.contains(&peer.role) => Ok(request),
            Some(_) => Err(Status::permission_denied(format!(
                "this call needs a certificate with the role {}",
                self.0[0].unit()
            ))),
            None => Err(Status::permission_denied("this connection may only enrol")),
        }
    }
}
