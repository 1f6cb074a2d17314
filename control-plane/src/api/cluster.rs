//! The services about the cluster itself: finding its leader, joining it, and an operator's calls.

use std::sync::Arc;

use futures_util::stream::{self, BoxStream, StreamExt};
use overlay_proto::{
    Endpoint,
    wire::{
        BackupPart, BackupRequest, JoinReply, JoinRequest, LocateReply, LocateRequest, MemberInfo, MemberRemoved,
        MembersReply, MembersRequest, RemoveMember, cluster_server::Cluster, joining_server::Joining,
        leadership_server::Leadership,
    },
};
use tonic::{Request, Response, Status};

use super::enrolment;
use crate::{
    intent::{Change, Enrolment},
    network::Network,
    raft::{Member, PIECE_BYTES, envelope, member_id},
};

type Reply<T> = Result<Response<T>, Status>;

#[derive(Clone)]
pub struct Members(pub Arc<Network>);

#[tonic::async_trait]
impl Leadership for Members {
    async fn locate(&self, request: Request<LocateRequest>) -> Reply<LocateReply> {
        let replica = &self.0.replica;
        if let Some(old) = request.get_ref().succeeding {
            replica.until(|roster| roster.leading.is_some() && old != replica.id()).await;
            // A leader that has been asleep must not lure agents away from the one that took its place.
            replica.read().await?;
        }
        replica.lead()?;
        Ok(Response::new(LocateReply { id: replica.id(), controllers: self.0.controllers() }))
    }
}

#[tonic::async_trait]
impl Joining for Members {
    async fn join(&self, request: Request<JoinRequest>) -> Reply<JoinReply> {
        let JoinRequest { applicant, endpoints } = request.into_inner();
        let (_, Enrolment { digest, public_key, .. }) = enrolment::read(applicant.unwrap_or_default())?;
        let (id, member, replica) = (member_id(&public_key.0), Member::parse(&endpoints)?, &self.0.replica);
        let change = Change::AdmitController { digest, public_key };
        // Whoever has no invitation learns nothing of the members, and holds up no change of them.
        self.0.rehearse(change.clone()).await??;
        replica.add(id, member, async { Ok(self.0.write(change).await?.map(drop)) }).await??;
        let root = replica.applied().root.ok_or_else(|| Status::internal("the store has lost its network"))?;
        let describe = |(id, member): (&u64, &Member)| MemberInfo {
            id: *id,
            endpoints: member.endpoints.iter().map(Endpoint::to_string).collect(),
            ..MemberInfo::default()
        };
        let members = replica.roster().borrow().members.iter().map(describe).collect();
        Ok(Response::new(JoinReply {
            authority: root.certificate.0.clone(),
            authority_key: root.key.0.clone(),
            members,
        }))
    }
}

#[tonic::async_trait]
impl Cluster for Members {
    async fn members(&self, _: Request<MembersRequest>) -> Reply<MembersReply> {
        Ok(Response::new(MembersReply { members: self.0.replica.roll_call().await, id: self.0.replica.id() }))
    }

    async fn remove(&self, request: Request<RemoveMember>) -> Reply<MemberRemoved> {
        self.0.replica.remove(request.get_ref().id).await??;
        Ok(Response::new(MemberRemoved {}))
    }

    type BackupStream = BoxStream<'static, Result<BackupPart, Status>>;

    async fn backup(&self, _: Request<BackupRequest>) -> Reply<Self::BackupStream> {
        let mut intent = self.0.read().await?;
        // The cluster that is restored from it has none of today's members.
        let members = self.0.replica.roster().borrow().members.clone();
        intent.cluster.removed.extend(members.keys().copied());
        let sealed = tokio::task::spawn_blocking(move || envelope::seal(&(intent, members))).await;
        let bytes = sealed.map_err(|error| Status::internal(error.to_string()))??;
        let parts: Vec<_> = bytes.chunks(PIECE_BYTES).map(|part| BackupPart { bytes: part.to_vec() }).collect();
        tracing::info!(bytes = bytes.len(), "an operator took a backup");
        Ok(Response::new(stream::iter(parts).map(Ok).boxed()))
    }
}
