//! What the cluster keeps about itself: invitations for controllers, former members, and receipts for changes.

use imbl::{OrdMap, OrdSet, Vector};
use overlay_proto::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Change, Command, Hex, Intent, Outcome, Rejection, expiry::REMEMBER_MS, pairs, remove_where};

/// Twice as long as `overlayctl` sends a change again.
const RECEIPT_MS: u64 = 10 * 60 * 1000;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Cluster {
    /// By digest.
    #[serde(with = "pairs")]
    invitations: OrdMap<Hex, Invitation>,
    /// The ids of those that were members. None comes back.
    pub removed: OrdSet<u64>,
    #[serde(with = "pairs")]
    receipts: OrdMap<Hex, Outcome>,
    /// When each receipt is forgotten, oldest first.
    ages: Vector<(u64, Hex)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Invitation {
    expires_at: u64,
    /// The public key that used it.
    holder: Option<Hex>,
}

impl Cluster {
    pub fn has_receipt(&self, request: &Hex) -> bool {
        self.receipts.contains_key(request)
    }

    pub(super) fn invite(&mut self, digest: Hex, expires_at: u64, now: u64) {
        let long_ago = Timestamp(now.saturating_sub(REMEMBER_MS));
        remove_where(&mut self.invitations, |_, old| long_ago.is_past(old.expires_at));
        self.invitations.insert(digest, Invitation { expires_at, holder: None });
    }

    pub(super) fn admit(&mut self, digest: &Hex, public_key: Hex, now: u64) -> Result<(), Rejection> {
        let why = match self.invitations.get_mut(digest) {
            None => "is unknown to this network",
            Some(Invitation { holder: Some(holder), .. }) if *holder == public_key => return Ok(()),
            Some(Invitation { holder: Some(_), .. }) => "was already used",
            Some(open) if Timestamp(now).is_past(open.expires_at) => "has expired",
            Some(open) => {
                open.holder = Some(public_key);
                return Ok(());
            }
        };
        Err(Rejection::Denied(format!("the invitation {why}: get a new one from `overlayctl cluster invite`")))
    }
}

impl Intent {
    pub(super) fn once(&mut self, request: Hex, change: Change, now: u64) -> Result<Outcome, Rejection> {
        if let Some(outcome) = self.cluster.receipts.get(&request) {
            return Ok(outcome.clone());
        }
        let outcome = self.change(Command { now, change })?;
        let Cluster { receipts, ages, .. } = &mut self.cluster;
        while let Some((_, old)) = ages.front().filter(|(forget_at, _)| Timestamp(now).is_past(*forget_at)) {
            receipts.remove(old);
            ages.pop_front();
        }
        ages.push_back((Timestamp(now).expiry(RECEIPT_MS), request.clone()));
        receipts.insert(request, outcome.clone());
        Ok(outcome)
    }
}

#[cfg(test)]
mod tests {
    use super::{super::script::grant, *};

    #[test]
    fn a_repeated_request_gets_its_first_outcome_until_the_receipt_is_old() {
        let mut intent = Intent::default();
        let mut send = |now, request, change| {
            intent
                .apply(Command { now, change: Change::Once { request: Hex(vec![request]), change: Box::new(change) } })
        };
        let added = send(1, 1, grant("a", "b", 0)).unwrap();
        let remove = || Change::RemoveGrant(added.ids[0].clone());
        assert_eq!(send(2, 2, remove()).unwrap(), added);
        assert_eq!(send(3, 2, remove()).unwrap(), added);
        assert_eq!(send(4, 1, grant("a", "b", 0)).unwrap(), added);
        assert!(send(5, 3, remove()).is_err(), "the grant came back");
        send(2 * RECEIPT_MS, 4, Change::Expire).unwrap();
        assert_eq!((intent.cluster.receipts.len(), intent.cluster.ages.len()), (1, 1));
    }
}
