//! Answers the other members' calls, and refuses those that were removed.

use std::sync::Arc;

use openraft::{Snapshot, raft::StreamAppendResult};
use overlay_proto::{
    WIRE_VERSION, check_version,
    wire::{RaftCall, RaftReply, raft_server},
};
use overlay_transport::Peer;
use serde::{Serialize, de::DeserializeOwned};
use tonic::{Extensions, Request, Response, Status, Streaming, metadata::MetadataValue};

use super::{
    Member, Replica, Types, blocking, envelope,
    machine::State,
    member_id,
    peers::{Message, REMOVED},
};

/// Far above the intent of the largest network.
const SNAPSHOT_BYTES: usize = 1 << 30;

type Reply = Result<Response<RaftReply>, Status>;

impl Replica {
    /// A member that lags may never have heard of today's leader, so it refuses those that it knows to be gone.
    /// Only a controller that has joined has a certificate, and knows the id to call.
    fn admit<T: DeserializeOwned>(&self, extensions: &Extensions, call: &RaftCall) -> Result<T, Status> {
        let peer = extensions.get::<Arc<Peer>>().ok_or_else(|| Status::permission_denied("no certificate"))?;
        check_version("the call", call.version, WIRE_VERSION)
            .map_err(|e| Status::failed_precondition(e.to_string()))?;
        let from = member_id(&peer.public_key);
        if self.intent.borrow().cluster.removed.contains(&from) {
            let mut refusal = Status::permission_denied("the caller was removed from the cluster");
            refusal.metadata_mut().insert(REMOVED, MetadataValue::from_static("1"));
            return Err(refusal);
        }
        if call.to != self.peers.id || from == self.peers.id {
            return Err(Status::failed_precondition("another controller has that address"));
        }
        self.peers.hear(from, Member::parse(&call.endpoints)?);
        // serde's own message may quote the value, which may be a key.
        serde_json::from_slice(&call.body).map_err(|_| Status::invalid_argument("the call is malformed"))
    }
}

impl Member {
    pub fn parse(texts: &[String]) -> Result<Self, Status> {
        let limit = crate::limits::ENDPOINTS;
        if !(1..=limit).contains(&texts.len()) {
            return Err(Status::invalid_argument(format!("a controller has 1 to {limit} endpoints: use --advertise")));
        }
        let endpoints = texts.iter().map(|text| text.parse()).collect::<Result<_, _>>();
        Ok(Self { endpoints: endpoints.map_err(|_| Status::invalid_argument("an endpoint is not HOST:PORT"))? })
    }
}

fn reply(result: Result<impl Serialize, impl ToString>) -> Reply {
    let body = serde_json::to_vec(&result.map_err(|error| Status::unavailable(error.to_string()))?);
    Ok(Response::new(RaftReply { body: body.map_err(|error| Status::internal(error.to_string()))? }))
}

#[tonic::async_trait]
impl raft_server::Raft for Replica {
    async fn call(&self, request: Request<RaftCall>) -> Reply {
        match self.admit(request.extensions(), request.get_ref())? {
            Message::Ping => reply(Ok::<_, String>(self.pong())),
            Message::Append(rpc) => {
                let result = self.raft.append_entries(rpc).await;
                reply(result.map(|result| -> StreamAppendResult<Types> { result.map_err(Into::into) }))
            }
            Message::Vote(rpc) => reply(self.raft.vote(rpc).await),
            Message::PreVote(rpc) => reply(self.raft.pre_vote(rpc).await),
            Message::Transfer(rpc) => reply(self.raft.handle_transfer_leader(rpc).await),
        }
    }

    async fn install(&self, request: Request<Streaming<RaftCall>>) -> Reply {
        let (_, extensions, mut calls) = request.into_parts();
        let vote = self.admit(&extensions, &calls.message().await?.unwrap_or_default())?;
        let (mut bytes, mut pieces) = (Vec::new(), 0);
        while let Some(piece) = calls.message().await? {
            if bytes.len() + piece.body.len() > SNAPSHOT_BYTES {
                return Err(Status::resource_exhausted(format!("a snapshot is at most {SNAPSHOT_BYTES} bytes")));
            }
            bytes.extend(piece.body);
            pieces += 1;
        }
        // Raft stops for good if its state machine refuses a snapshot, so a bad one must not get that far.
        let check = move || {
            Ok(Snapshot { meta: envelope::open::<State>("the leader's snapshot", &bytes)?.meta, snapshot: bytes })
        };
        let snapshot = blocking(check).await.map_err(|error| {
            tracing::warn!(%error, "refused a snapshot");
            Status::invalid_argument(error.to_string())
        })?;
        tracing::info!(bytes = snapshot.snapshot.len(), pieces, "received a snapshot");
        reply(self.raft.install_full_snapshot(vote, snapshot).await)
    }
}
