//! The one way to a controller: connecting, and every call, all within `--timeout`.

use std::{cell::RefCell, io, path::Path, time::Duration};

use anyhow::{Context, anyhow, ensure};
use backon::{ConstantBuilder, Retryable};
use overlay_proto::{
    Address, Cause, Scope,
    wire::{self, admin_client::AdminClient, change_request::Change},
};
use overlay_transport::{Profile, grpc, tcp};
use tokio::time::{Instant, timeout_at};
use tokio_stream::StreamExt;
use tonic::{Code, Response, Status, Streaming, transport::Channel};

use crate::{Global, duration::millis, output};

/// A script that has just started the controller loses no time, and a host that is down is not flooded.
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// After this long, the user wonders what is happening.
const PATIENCE: Duration = Duration::from_secs(1);
/// The most of the time that is kept back from the controller, so that its reply arrives before the deadline.
const REPLY_MARGIN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
struct Deadline {
    at: Instant,
    timeout: humantime::Duration,
}

impl Deadline {
    async fn answer<T>(self, call: impl Future<Output = Result<T, Status>>) -> anyhow::Result<T> {
        let late = |_| anyhow!("the controller did not answer within {}", self.timeout);
        timeout_at(self.at, call).await.map_err(late)?.map_err(sentence)
    }

    async fn reply<T>(self, call: impl Future<Output = Result<Response<T>, Status>>) -> anyhow::Result<T> {
        self.answer(call).await.map(Response::into_inner)
    }

    async fn list<T>(
        self,
        call: impl Future<Output = Result<Response<Streaming<T>>, Status>>,
    ) -> anyhow::Result<Vec<T>> {
        self.answer(self.reply(call).await?.collect()).await
    }

    /// How long the controller may wait for agents.
    fn budget_ms(self) -> u64 {
        let left = self.at.saturating_duration_since(Instant::now());
        millis(left - REPLY_MARGIN.min(left / 4)).max(1)
    }
}

fn sentence(status: Status) -> anyhow::Error {
    let message = status.message();
    match status.code() {
        Code::InvalidArgument | Code::NotFound | Code::AlreadyExists | Code::FailedPrecondition => anyhow!("{message}"),
        Code::PermissionDenied | Code::Unauthenticated => anyhow!("the controller refused this profile: {message}"),
        Code::Unimplemented => anyhow!("the controller does not know this call: is it an older release?"),
        _ => anyhow!("the call to the controller failed: {message}"),
    }
}

pub struct Admin {
    client: AdminClient<Channel>,
    deadline: Deadline,
}

impl Admin {
    /// Waits for a controller that is still starting, and for the profile that it has yet to write.
    pub async fn connect(global: &Global) -> anyhow::Result<Self> {
        let deadline = Deadline { at: Instant::now() + global.timeout, timeout: global.timeout.into() };
        let path = global.profile.as_deref();
        let path = path
            .context("no profile: give --profile or OVERLAY_PROFILE the admin.toml in the controller's data folder")?;
        let waiting_for = RefCell::new(None);
        let attempts = (|| dial(path))
            .retry(ConstantBuilder::new().with_delay(RETRY_PAUSE).without_max_times())
            .when(|error| error.is::<NotYet>())
            .notify(|error, _| {
                if waiting_for.replace(Some(format!("{error:#}"))).is_none() {
                    output::note(format_args!("waiting up to {}: {error:#}", deadline.timeout));
                }
            });
        let silence = async {
            tokio::time::sleep(PATIENCE).await;
            if waiting_for.borrow().is_none() {
                output::note(format_args!("waiting up to {} for the controller to answer", deadline.timeout));
            }
            std::future::pending().await
        };
        let outcome = tokio::select! {
            outcome = timeout_at(deadline.at, attempts) => outcome,
            never = silence => never,
        };
        let channel = outcome.map_err(|_| {
            let why = waiting_for.take().unwrap_or_else(|| format!("the controller in {} is silent", path.display()));
            anyhow!("gave up after {}: {why}", deadline.timeout)
        })??;
        Ok(Self { client: AdminClient::new(channel), deadline })
    }

    pub async fn change(&mut self, change: Change, force: bool) -> anyhow::Result<wire::ChangeReply> {
        let request = wire::ChangeRequest { timeout_ms: self.deadline.budget_ms(), force, change: Some(change) };
        let call = timeout_at(self.deadline.at, self.client.change(request)).await;
        let unsure = "the change may or may not have been made";
        match call {
            Ok(Ok(reply)) => Ok(reply.into_inner()),
            Ok(Err(status)) if std::error::Error::source(&status).is_some() => Err(sentence(status).context(unsure)),
            Ok(Err(status)) => Err(sentence(status)),
            Err(_) => Err(anyhow!("{unsure}: the controller did not answer within {}", self.deadline.timeout)),
        }
    }

    pub async fn agents(&mut self, agent: Option<&Scope>) -> anyhow::Result<Vec<wire::AgentInfo>> {
        self.deadline.list(self.client.list_agents(limited_to(agent))).await
    }

    pub async fn links(&mut self, agent: Option<&Scope>) -> anyhow::Result<Vec<wire::LinkInfo>> {
        self.deadline.list(self.client.list_links(limited_to(agent))).await
    }

    pub async fn routes(&mut self, agent: Option<&Scope>) -> anyhow::Result<Vec<wire::RouteInfo>> {
        self.deadline.list(self.client.list_routes(limited_to(agent))).await
    }

    pub async fn grants(&mut self) -> anyhow::Result<Vec<wire::Grant>> {
        self.deadline.list(self.client.list_grants(limited_to(None))).await
    }

    pub async fn tokens(&mut self) -> anyhow::Result<Vec<wire::TokenInfo>> {
        self.deadline.list(self.client.list_tokens(limited_to(None))).await
    }

    pub async fn explain(&mut self, request: wire::ExplainRequest) -> anyhow::Result<wire::Explanation> {
        self.deadline.reply(self.client.explain(request)).await
    }

    pub async fn trace(&mut self, from: &Scope, address: &Address) -> anyhow::Result<wire::Answer> {
        let timeout_ms = self.deadline.budget_ms();
        let request = wire::TraceRequest { from: from.to_string(), address: address.to_string(), timeout_ms };
        // A probe that can't start is a failed trace with no hops, so that scripts read one form.
        let unsent = |status: Status| {
            let cause = match status.code() {
                Code::FailedPrecondition | Code::DeadlineExceeded => Cause::Unreachable,
                Code::InvalidArgument | Code::NotFound => Cause::BadRequest,
                _ => return Err(status),
            };
            Ok(Response::new(wire::Answer { refusal: Some(cause.at(from, status.message())), ..Default::default() }))
        };
        self.deadline.reply(async { self.client.trace(request).await.or_else(unsent) }).await
    }

    pub async fn status(&mut self) -> anyhow::Result<wire::NetworkStatus> {
        self.deadline.reply(self.client.status(wire::StatusRequest {})).await
    }
}

fn limited_to(agent: Option<&Scope>) -> wire::ListRequest {
    wire::ListRequest { agent: agent.map(Scope::to_string).unwrap_or_default() }
}

/// Marks a failure that waiting may cure.
#[derive(Debug, thiserror::Error)]
enum NotYet {
    #[error("there is no profile yet")]
    Profile,
    #[error("cannot reach the controller")]
    Controller,
}

fn io_kind(error: &anyhow::Error) -> Option<io::ErrorKind> {
    error.downcast_ref().map(io::Error::kind)
}

async fn dial(path: &Path) -> anyhow::Result<Channel> {
    let profile = Profile::load(path).map_err(|error| match io_kind(&error) {
        Some(io::ErrorKind::NotFound) => error.context(NotYet::Profile),
        _ => error,
    })?;
    let identity = profile.identity().with_context(|| format!("cannot use {}", path.display()))?;
    ensure!(!profile.controllers.is_empty(), "the profile {} names no controllers", path.display());
    let stream = tcp::connect(&profile.controllers).await.context(NotYet::Controller)?;
    // TLS reports a wrong certificate or protocol as invalid data. A connection that just ends is a restart.
    grpc::channel(stream, identity.network(), Some(&identity)).await.map_err(|error| match io_kind(&error) {
        Some(io::ErrorKind::InvalidData) => error,
        _ => error.context(NotYet::Controller),
    })
}
