//! Connections to the other members, and where each one is.
//!
//! Each has two, so that heartbeats and votes never queue behind entries or a snapshot.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use futures_util::future::{join_all, select_ok};
use openraft::raft::{AppendEntriesRequest, TransferLeaderRequest, VoteRequest};
use openraft::type_config::alias::LogIdOf;
use overlay_proto::{
    Endpoint, WIRE_VERSION,
    wire::{RaftCall, RaftReply, raft_client::RaftClient},
};
use overlay_transport::{Identity, grpc, tcp};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{sync::Notify, time::timeout};
use tokio_util::sync::CancellationToken;
use tonic::{Response, Status, transport::Channel};

use super::{Member, Types, member_id};

/// The metadata that tells a caller that it is no longer a member.
pub const REMOVED: &str = "overlay-removed";
/// For a small call, with the four round trips of a new connection between continents.
const QUICK: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub enum Message {
    Ping,
    Append(AppendEntriesRequest<Types>),
    Vote(VoteRequest<Types>),
    PreVote(VoteRequest<Types>),
    Transfer(TransferLeaderRequest<Types>),
}

#[derive(Serialize, Deserialize)]
pub struct Pong {
    pub leads: bool,
    pub applied: u64,
    pub(super) last_log: Option<LogIdOf<super::Types>>,
    pub release: String,
}

type Client = RaftClient<Channel>;
type Lane = tokio::sync::Mutex<Option<Client>>;

#[derive(Default)]
struct Line {
    quick: Lane,
    bulk: Lane,
    /// A bulk call has no time limit, and ends when a quick one fails.
    broken: Notify,
}

pub struct Peers {
    pub id: u64,
    pub(super) identity: Identity,
    /// Where the log says that each member is.
    recorded: Mutex<BTreeMap<u64, Member>>,
    /// Where each has said that it is, which wins: a move may have to work before the log can record it.
    heard: Mutex<HashMap<u64, Member>>,
    lines: Mutex<HashMap<u64, Arc<Line>>>,
    /// Set once another member says that this one was removed.
    pub removed: CancellationToken,
}

impl Peers {
    pub fn new(identity: Identity, me: Member, members: BTreeMap<u64, Member>) -> Self {
        let id = member_id(identity.key.public());
        let (recorded, heard) = (Mutex::new(members), Mutex::new([(id, me)].into()));
        Self { id, identity, recorded, heard, lines: Mutex::default(), removed: CancellationToken::new() }
    }

    pub(super) fn record(&self, members: BTreeMap<u64, Member>) {
        self.lines.lock().retain(|id, _| members.contains_key(id));
        *self.recorded.lock() = members;
    }

    /// Raft may call a new member before `record` has heard of it.
    pub(super) fn introduce(&self, id: u64, member: &Member) {
        self.recorded.lock().entry(id).or_insert_with(|| member.clone());
    }

    pub(super) fn hear(&self, id: u64, member: Member) {
        self.heard.lock().insert(id, member);
    }

    pub(super) fn members(&self) -> BTreeMap<u64, Member> {
        let recorded = self.recorded.lock().clone();
        let heard = self.heard.lock();
        recorded.into_iter().map(|(id, member)| (id, heard.get(&id).cloned().unwrap_or(member))).collect()
    }

    fn endpoints(&self, id: u64) -> Vec<Endpoint> {
        let heard = self.heard.lock().get(&id).cloned();
        heard.or_else(|| self.recorded.lock().get(&id).cloned()).unwrap_or_default().endpoints
    }

    /// The answers of the other members that give one within `patience`.
    pub async fn ping(&self, patience: Duration) -> BTreeMap<u64, Pong> {
        let others = self.members().into_keys().filter(|id| *id != self.id);
        let ping = async |id| Some((id, timeout(patience, self.quick(id, &Message::Ping)).await.ok()?.ok()?));
        join_all(others.map(ping)).await.into_iter().flatten().collect()
    }

    pub(super) fn wrap(&self, to: u64, body: &impl Serialize) -> anyhow::Result<RaftCall> {
        let endpoints = self.endpoints(self.id).iter().map(Endpoint::to_string).collect();
        Ok(RaftCall { version: WIRE_VERSION, to, endpoints, body: serde_json::to_vec(body)? })
    }

    pub(super) async fn quick<T: DeserializeOwned>(&self, to: u64, message: &Message) -> anyhow::Result<T> {
        let (line, call) = (self.line(to), self.wrap(to, message)?);
        let exchange = async { self.unwrap(self.client(to, &line.quick).await?.call(call).await) };
        let result = timeout(QUICK, exchange).await.unwrap_or_else(|_| Err(anyhow!("no answer in {QUICK:?}")));
        if result.is_err() {
            hang_up(&line.quick);
            hang_up(&line.bulk);
            line.broken.notify_waiters();
        }
        result
    }

    pub(super) async fn bulk<T: DeserializeOwned, F: Future<Output = Result<Response<RaftReply>, Status>>>(
        &self,
        to: u64,
        call: impl FnOnce(Client) -> F,
    ) -> anyhow::Result<T> {
        let line = self.line(to);
        let exchange = async {
            let client = timeout(QUICK, self.client(to, &line.bulk)).await??;
            self.unwrap(call(client).await)
        };
        let result = tokio::select! {
            result = exchange => result,
            () = line.broken.notified() => Err(anyhow!("it stopped answering")),
        };
        result.inspect_err(|_| hang_up(&line.bulk))
    }

    fn line(&self, to: u64) -> Arc<Line> {
        self.lines.lock().entry(to).or_default().clone()
    }

    async fn client(&self, to: u64, lane: &Lane) -> anyhow::Result<Client> {
        let mut lane = lane.lock().await;
        if let Some(client) = &*lane {
            return Ok(client.clone());
        }
        let dials: Vec<_> = self.endpoints(to).into_iter().map(|endpoint| Box::pin(self.dial(to, endpoint))).collect();
        ensure!(!dials.is_empty(), "it has no address");
        Ok(lane.insert(select_ok(dials).await?.0).clone())
    }

    /// Hosts may share an address, such as that of a container bridge, so only an answer shows who is there.
    async fn dial(&self, to: u64, endpoint: Endpoint) -> anyhow::Result<Client> {
        let stream = tcp::connect(&[endpoint]).await?;
        let mut client = RaftClient::new(grpc::channel(stream, self.identity.network(), Some(&self.identity)).await?);
        self.unwrap::<Pong>(client.call(self.wrap(to, &Message::Ping)?).await)?;
        Ok(client)
    }

    fn unwrap<T: DeserializeOwned>(&self, reply: Result<Response<RaftReply>, Status>) -> anyhow::Result<T> {
        let reply = reply.map_err(|status| {
            if status.metadata().contains_key(REMOVED) {
                self.removed.cancel();
            }
            anyhow!("{}", status.message())
        })?;
        serde_json::from_slice(&reply.get_ref().body).context("its answer is malformed")
    }
}

/// A lane that is locked is being dialled afresh.
fn hang_up(lane: &Lane) {
    if let Ok(mut lane) = lane.try_lock() {
        *lane = None;
    }
}
