//! An agent's life: invitation, enrolment, announcements and revocation.

use std::{collections::BTreeSet, sync::Arc};

use overlay_proto::{Endpoint, Pattern, Scope};

use super::{Agent, Announcement, Ending, Enrolment, Hex, Intent, Invited, Link, Outcome, Rejection};
use crate::limits;

impl Intent {
    pub(super) fn invite(
        &mut self,
        name: Scope,
        mut invited: Invited,
        owns: BTreeSet<Pattern>,
        replace: bool,
        endpoint: Option<Endpoint>,
        now: u64,
    ) -> Result<Outcome, Rejection> {
        let mut agent = self.agents.get(&name).map(|agent| Agent::clone(agent)).unwrap_or_default();
        if agent.enrolment.is_some() && !replace {
            return Err(Rejection::Exists(format!("{name} is already enrolled: use --replace to give it a new key")));
        }
        if let Some(earlier) = agent.invited.take() {
            self.close(earlier.digest, Ending::Superseded, now);
            // An invitation that was never used is being corrected, so what it declared goes with it.
            if agent.enrolment.is_none() && !agent.revoked {
                agent.owns.clear();
                if let Some(parent) = earlier.via.filter(|parent| Some(parent) != invited.via.as_ref()) {
                    self.unlink(&name, &parent);
                }
            }
        }
        let still_serves = |parent: &Scope| self.is_enrolled(parent) && self.link_between(&name, parent).is_some();
        invited.via = invited.via.or_else(|| agent.via.clone().filter(still_serves));
        if invited.tls_names.is_empty() {
            invited.tls_names.clone_from(&agent.tls_names);
        }
        let endpoints = match &invited.via {
            Some(parent) => self.adopt(&name, parent, endpoint)?,
            None if endpoint.is_some() => {
                return Err(Rejection::Invalid("--endpoint says where to reach the parent, so it needs --via".into()));
            }
            None => Vec::new(),
        };
        agent.owns.extend(owns);
        check_owns(&name, &agent)?;
        self.note_expiry(invited.expires_at);
        let via = invited.via.clone();
        agent.invited = Some(invited);
        self.agents.insert(name, Arc::new(agent));
        Ok(Outcome { via, endpoints, ..Outcome::default() })
    }

    /// Links a child to its parent unless they are linked, and gives the endpoints to enrol through.
    fn adopt(&mut self, child: &Scope, parent: &Scope, endpoint: Option<Endpoint>) -> Result<Vec<Endpoint>, Rejection> {
        if child == parent {
            return Err(Rejection::Invalid(format!("{child} cannot enrol through itself")));
        }
        let host = self.unbarred(parent)?.clone();
        let ends = (child.clone(), parent.clone());
        let mut link = self.links.get(&ends).cloned().unwrap_or_else(Link::standard);
        link.endpoint = endpoint.or(link.endpoint);
        let endpoints = link.endpoints(&host).to_vec();
        if endpoints.is_empty() {
            let why = if host.enrolment.is_some() { "has announced no endpoint" } else { "has not enrolled" };
            return Err(Rejection::Precondition(format!(
                "{parent} {why}, so nothing can enrol through it: start it with --listen, or give --endpoint"
            )));
        }
        if !self.links.contains_key(&(parent.clone(), child.clone())) {
            self.links.insert(ends, link);
        }
        Ok(endpoints)
    }

    pub(super) fn enrol(&mut self, name: &Scope, enrolment: Enrolment, now: u64) -> Result<(), Rejection> {
        let agent = self.agents.get(name);
        let current = agent.and_then(|agent| agent.enrolment.as_ref()).filter(|used| used.digest == enrolment.digest);
        match current {
            Some(used) if used.public_key == enrolment.public_key => return Ok(()),
            Some(_) => return Err(refusal(name, Some(Ending::Used))),
            None => {}
        }
        let Some(invited) = agent.and_then(|agent| agent.invited.clone()).filter(|i| i.digest == enrolment.digest)
        else {
            return Err(refusal(name, self.closed.get(&enrolment.digest).map(|closed| closed.ending)));
        };
        let agent = self.agent_mut(name)?;
        (agent.via, agent.tls_names) = (invited.via, invited.tls_names);
        (agent.invited, agent.announcement, agent.revoked) = (None, None, false);
        if let Some(replaced) = agent.enrolment.replace(enrolment) {
            self.close(replaced.digest, Ending::Used, now);
        }
        Ok(())
    }

    /// The agent, if `public_key` is the one enrolled under its name.
    pub fn authenticate(&self, name: &Scope, public_key: &[u8]) -> Result<&Agent, Rejection> {
        let why = match self.agents.get(name) {
            Some(agent) if agent.holds(public_key) => return Ok(agent),
            Some(agent) if agent.revoked => "is revoked",
            Some(agent) if agent.enrolment.is_some() => "was replaced: another key is enrolled under its name",
            _ => "is not enrolled",
        };
        Err(Rejection::Denied(format!("{name} {why}")))
    }

    pub(super) fn announce(&mut self, name: &Scope, key: &Hex, what: Arc<Announcement>) -> Result<(), Rejection> {
        self.authenticate(name, &key.0)?;
        self.agent_mut(name)?.announcement = Some(what);
        Ok(())
    }

    pub(super) fn set_agent(
        &mut self,
        name: &Scope,
        own: BTreeSet<Pattern>,
        disown: BTreeSet<Pattern>,
        description: Option<String>,
    ) -> Result<(), Rejection> {
        let agent = self.agent_mut(name)?;
        for pattern in disown {
            if !agent.owns.remove(&pattern) {
                return Err(if agent.claims(name).any(|claim| claim == pattern) {
                    Rejection::Invalid(format!("{name} cannot disown {pattern}, which comes with its name"))
                } else {
                    Rejection::NotFound(format!("{name} does not own the pattern {pattern}"))
                });
            }
        }
        agent.owns.extend(own);
        if let Some(description) = description {
            agent.description = description;
        }
        check_owns(name, agent)
    }

    pub(super) fn revoke(&mut self, name: &Scope, now: u64) -> Result<(), Rejection> {
        let agent = self.agent_mut(name)?;
        (agent.revoked, agent.announcement) = (true, None);
        let digests = [agent.invited.take().map(|i| i.digest), agent.enrolment.take().map(|e| e.digest)];
        for digest in digests.into_iter().flatten() {
            self.close(digest, Ending::Revoked, now);
        }
        Ok(())
    }

    pub(super) fn unbarred(&self, name: &Scope) -> Result<&Arc<Agent>, Rejection> {
        let agent = self.agent(name)?;
        if agent.is_barred() { Err(Rejection::Precondition(format!("{name} is revoked"))) } else { Ok(agent) }
    }
}

fn check_owns(name: &Scope, agent: &Agent) -> Result<(), Rejection> {
    if agent.owns.len() > limits::OWNS {
        return Err(Rejection::Invalid(format!("{name} would own more than {} patterns", limits::OWNS)));
    }
    Ok(())
}

fn refusal(name: &Scope, ending: Option<Ending>) -> Rejection {
    let why = match ending {
        None => "is unknown to this network",
        Some(Ending::Expired) => "has expired",
        Some(Ending::Used) => "was already used",
        Some(Ending::Revoked) => "was revoked",
        Some(Ending::Superseded) => "was revoked by a newer invitation",
    };
    Rejection::Invitation(ending, format!("the invitation for {name} {why}: ask an operator for a new one"))
}
