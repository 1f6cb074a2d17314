//! Trades an invitation for certificates.

use std::{sync::Arc, time::Duration};

use overlay_proto::{
    Scope, WIRE_VERSION, check_version, sha256,
    wire::{Application, EnrolReply, EnrolRequest, enrolment_server},
};
use overlay_transport::Role;
use tokio::time::Instant;
use tonic::{Request, Response, Status};

use super::requests::parse;
use crate::{
    authority::Authority,
    intent::{Change, Ending, Enrolment, Hex, Rejection},
    network::Network,
};

/// The new agent dials a neighbour at once, which refuses a key that it doesn't know. A stuck one only delays it.
const NEIGHBOUR_WAIT: Duration = Duration::from_secs(2);

pub struct Enrolments(pub Arc<Network>);

/// A label for the metric, and the error for the caller.
type Failure = (&'static str, Status);

#[tonic::async_trait]
impl enrolment_server::Enrolment for Enrolments {
    async fn enrol(&self, request: Request<EnrolRequest>) -> Result<Response<EnrolReply>, Status> {
        self.0.replica.lead()?;
        let result = self.admit(request.into_inner()).await;
        let (Ok((outcome, _)) | Err((outcome, _))) = &result;
        self.0.metrics.enrolments.with_label_values(&[outcome]).inc();
        if let Err((outcome, status)) = &result {
            tracing::warn!(outcome, why = status.message(), "refused an enrolment");
        }
        result.map(|(_, reply)| Response::new(reply)).map_err(|(_, status)| status)
    }
}

impl Enrolments {
    async fn admit(&self, request: EnrolRequest) -> Result<(&'static str, EnrolReply), Failure> {
        let (name, enrolment) = read(request).map_err(|status| ("malformed", status))?;
        let intent = self.0.read().await.map_err(failed)?;
        let known = intent.agents.get(&name).and_then(|agent| agent.enrolment.as_ref());
        let repeated = known.is_some_and(|e| (&e.digest, &e.public_key) == (&enrolment.digest, &enrolment.public_key));
        let public_key = enrolment.public_key.0.clone();
        if !repeated {
            self.0.write(Change::Enrol { name: name.clone(), enrolment }).await.map_err(failed)?.map_err(refused)?;
        }
        self.0.note_arrival(&name);
        let reply = self.equip(&name, &public_key).await?;
        Ok((if repeated { "repeated" } else { "enrolled" }, reply))
    }

    async fn equip(&self, name: &Scope, public_key: &[u8]) -> Result<EnrolReply, Failure> {
        let Network { authority, reflector, replica, .. } = &*self.0;
        let round = reflector.catch_up().await;
        let links = round.editions.get(name).map(|edition| edition.view.neighbours.clone()).unwrap_or_default();
        let versions =
            links.keys().filter_map(|name| Some((name.clone(), round.editions.get(name)?.version))).collect();
        drop(round);
        reflector.await_versions(versions, Instant::now() + NEIGHBOUR_WAIT).await;
        let intent = replica.applied();
        let agent = intent.authenticate(name, public_key).map_err(refused)?;
        let expires_at = agent.enrolment.as_ref().map_or(0, |enrolment| enrolment.certificate_expires_at);
        let issue = |role| {
            let issued = authority.issue(role, name, &agent.tls_names, public_key, expires_at);
            issued.map_err(|error| failed(Status::unavailable(format!("{error:#}"))))
        };
        Ok(EnrolReply {
            authority: authority.certificate.to_vec(),
            certificate: issue(Role::Agent)?,
            onramp_certificate: issue(Role::Onramp)?,
            neighbours: links.values().cloned().collect(),
        })
    }
}

pub(super) fn read(
    EnrolRequest { version, public_key, application }: EnrolRequest,
) -> Result<(Scope, Enrolment), Status> {
    check_version("the enrolment", version, WIRE_VERSION).map_err(|e| Status::failed_precondition(e.to_string()))?;
    // The verifier takes other encodings too, which a certificate must not carry.
    if public_key.len() != 65 || public_key[0] != 4 {
        return Err(Status::invalid_argument("the public key is not an uncompressed P-256 point"));
    }
    let Application { name, secret } = (application.unwrap_or_default().verify(&public_key))
        .map_err(|error| Status::invalid_argument(format!("bad application: {error}")))?;
    let (digest, certificate_expires_at) = (Hex(sha256(&secret).to_vec()), Authority::member_expiry());
    Ok((parse("name", &name)?, Enrolment { digest, public_key: Hex(public_key), certificate_expires_at }))
}

fn failed(error: impl Into<Status>) -> Failure {
    ("failed", error.into())
}

fn refused(rejection: Rejection) -> Failure {
    let outcome = match rejection {
        Rejection::Invitation(None, _) => "unknown",
        Rejection::Invitation(Some(Ending::Expired), _) => "expired",
        Rejection::Invitation(Some(Ending::Used), _) => "used",
        _ => "revoked",
    };
    (outcome, rejection.into())
}
