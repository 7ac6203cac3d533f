//! Aggregates the state of a guard with several members, so that the guard's queries take constant
//! time.

use std::collections::HashMap;
use std::sync::Arc;

use arcstr::Substr;

use super::FencingToken;
use super::grant::Grant;
use crate::lock_queue::ContenderNode;

pub(super) struct MemberSummary {
    /// Receives the first loss and the first revocation request of any member.
    pub signal_observer: Arc<ContenderNode>,
    /// One member's grant for each distinct session lease. The expiry of a session lease is
    /// detected by reading a clock, so that expiry cannot be forwarded to `signal_observer`.
    pub lease_grants: Vec<Arc<Grant>>,
    /// The fencing token of the first member with each path.
    pub tokens_by_path: HashMap<Substr, FencingToken>,
}

impl MemberSummary {
    pub fn new<'a>(grants: impl Iterator<Item = &'a Arc<Grant>>) -> Self {
        let signal_observer = ContenderNode::without_node();
        let mut lease_grants: Vec<Arc<Grant>> = Vec::new();
        let mut tokens_by_path = HashMap::new();
        for grant in grants {
            if let Some(context) = grant.context() {
                tokens_by_path
                    .entry(context.path.clone())
                    .or_insert(grant.token);
            }
            grant.contender_node().forward_signals_to(&signal_observer);
            if lease_grants
                .iter()
                .all(|lease_grant| lease_grant.lease() != grant.lease())
            {
                lease_grants.push(grant.clone());
            }
        }
        Self {
            signal_observer,
            lease_grants,
            tokens_by_path,
        }
    }
}
