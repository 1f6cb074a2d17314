//! The calls that Raft makes to another member.

use std::{io, sync::Arc};

use futures_util::stream;
use openraft::{
    OptionalSend, RaftNetworkFactory, RaftNetworkV2,
    errors::{RPCError, ReplicationClosed, StreamingError, Unreachable},
    network::RPCOption,
    raft::{
        AppendEntriesRequest, AppendResult, SnapshotResponse, StreamAppendResult, TransferLeaderRequest,
        TransferLeaderResponse, VoteRequest, VoteResponse,
    },
    type_config::alias::{SnapshotOf, VoteOf},
};
use overlay_proto::wire::RaftCall;

use super::{
    Member, PIECE_BYTES, Types,
    peers::{Message, Peers},
};

pub struct Callers(pub Arc<Peers>);

pub struct Caller {
    peers: Arc<Peers>,
    to: u64,
}

type Called<T> = Result<T, RPCError<Types>>;

fn unreachable(error: anyhow::Error) -> Unreachable<Types> {
    Unreachable::new(&io::Error::other(format!("{error:#}")))
}

impl RaftNetworkFactory<Types> for Callers {
    type Network = Caller;

    async fn new_client(&mut self, to: u64, member: &Member) -> Caller {
        self.0.introduce(to, member);
        Caller { peers: self.0.clone(), to }
    }
}

impl RaftNetworkV2<Types> for Caller {
    type SnapshotData = Vec<u8>;

    async fn append_entries(&mut self, rpc: AppendEntriesRequest<Types>, _: RPCOption) -> Called<AppendResult<Types>> {
        let result: anyhow::Result<StreamAppendResult<Types>> = if rpc.entries.is_empty() {
            self.peers.quick(self.to, &Message::Append(rpc)).await
        } else {
            let call = self.peers.wrap(self.to, &Message::Append(rpc)).map_err(unreachable)?;
            self.peers.bulk(self.to, |mut client| async move { client.call(call).await }).await
        };
        Ok(result.map_err(unreachable)?.map_err(Into::into))
    }

    async fn vote(&mut self, rpc: VoteRequest<Types>, _: RPCOption) -> Called<VoteResponse<Types>> {
        Ok(self.peers.quick(self.to, &Message::Vote(rpc)).await.map_err(unreachable)?)
    }

    /// The default grants the vote without asking.
    async fn pre_vote(&mut self, rpc: VoteRequest<Types>, _: RPCOption) -> Called<VoteResponse<Types>> {
        Ok(self.peers.quick(self.to, &Message::PreVote(rpc)).await.map_err(unreachable)?)
    }

    async fn transfer_leader(
        &mut self,
        rpc: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Called<TransferLeaderResponse<Types>> {
        Ok(self.peers.quick(self.to, &Message::Transfer(rpc)).await.map_err(unreachable)?)
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, Vec<u8>>,
        cancel: impl Future<Output = ReplicationClosed> + OptionalSend + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let mut calls = vec![self.peers.wrap(self.to, &vote).map_err(unreachable)?];
        let piece = |piece: &[u8]| RaftCall { body: piece.to_vec(), ..RaftCall::default() };
        calls.extend(snapshot.snapshot.chunks(PIECE_BYTES).map(piece));
        drop(snapshot);
        let install = self.peers.bulk(self.to, |mut client| async move { client.install(stream::iter(calls)).await });
        tokio::select! {
            installed = install => Ok(installed.map_err(unreachable)?),
            closed = cancel => Err(closed.into()),
        }
    }
}
