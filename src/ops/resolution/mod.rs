//! Infers the outcome of an unacknowledged write from the state of a node. This module does no I/O.

#[cfg(test)]
mod tests;

use crate::{Acl, Stat};

/// The evidence that the state of a node provides about an unacknowledged write whose output is
/// `T`.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Evidence<T> {
    Applied(T),
    /// Repeating the write is harmless, even if the server commits the first attempt later.
    SafeToResend,
    /// Repeating the write is harmless, unless a node at the write's path has been deleted since
    /// the write was sent.
    SafeToResendUnlessDeleted,
    /// The write has not been applied yet.
    NotApplied,
    /// The write has not been applied yet, unless a node at the write's path has been deleted since
    /// the write was sent.
    NotAppliedUnlessDeleted,
    Inconclusive,
}

/// Returns the evidence of a node whose `stat` shows no effect of the write.
fn assess_unchanged_node<T>(stat: &Stat, zxid_before_send: i64) -> Evidence<T> {
    // A node that was deleted and created again would also appear unchanged.
    if stat.czxid <= zxid_before_send {
        Evidence::NotApplied
    } else {
        Evidence::NotAppliedUnlessDeleted
    }
}

/// Returns whether `stat`, of the ancestor at `server_path`, proves that no node on the path to the
/// written node has been deleted after `zxid_before_send`. Returns `None` if the ancestor is newer
/// than `zxid_before_send`, and may therefore have replaced an ancestor that was deleted.
pub(super) fn prove_no_delete(
    server_path: &str,
    stat: &Stat,
    zxid_before_send: i64,
) -> Option<bool> {
    // `cversion` counts creates and deletes, so `cversion` equals `num_children` until the first
    // delete. For `/`, `cversion` is 2 lower, because `/zookeeper` was never created.
    let cversion_without_deletes = stat.num_children - if server_path == "/" { 2 } else { 0 };
    let has_no_deletes =
        stat.pzxid <= zxid_before_send || stat.cversion == cversion_without_deletes;
    (!has_no_deletes || stat.czxid <= zxid_before_send).then_some(has_no_deletes)
}

/// The state of a node immediately after its creation.
pub(super) struct InitialState<'a> {
    pub data: &'a [u8],
    /// The id of the creating session, or 0 for a node that is not ephemeral.
    pub ephemeral_owner: i64,
}

impl InitialState<'_> {
    pub fn matches_node(&self, data: &[u8], stat: &Stat) -> bool {
        stat.version == 0 && stat.ephemeral_owner == self.ephemeral_owner && data == self.data
    }
}

pub(super) struct UnacknowledgedCreate<'a> {
    /// The state that the create produces on the session that sent the create.
    pub initial_state: InitialState<'a>,
    pub is_idempotent: bool,
    pub is_from_current_session: bool,
    pub sender_session_id: i64,
    pub zxid_before_send: i64,
}

/// The session that owns an ephemeral node which an unacknowledged create may have created.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum NodeOwner {
    CurrentSession,
    PreviousSession,
}

impl UnacknowledgedCreate<'_> {
    fn is_ephemeral(&self) -> bool {
        self.initial_state.ephemeral_owner != 0
    }

    /// Returns the owner of the node with `data` and `stat`, if the owner identifies the node as
    /// the result of the create.
    pub fn find_owner(&self, data: &[u8], stat: &Stat) -> Option<NodeOwner> {
        if stat.czxid <= self.zxid_before_send || stat.ephemeral_owner != self.sender_session_id {
            None
        } else if self.is_from_current_session {
            let is_match = self.initial_state.matches_node(data, stat);
            is_match.then_some(NodeOwner::CurrentSession)
        } else {
            Some(NodeOwner::PreviousSession)
        }
    }

    /// Assesses the node with `data` and `stat`, for which `find_owner` has returned `None`.
    pub fn assess_existing_node<T>(&self, data: &[u8], stat: &Stat) -> Evidence<T> {
        let is_modified = stat.version != 0;
        let is_modified_own_node = is_modified && stat.ephemeral_owner == self.sender_session_id;
        if stat.czxid <= self.zxid_before_send
            || (!is_modified && self.is_idempotent)
            || (self.is_ephemeral() && !is_modified_own_node)
        {
            self.allow_safe_resend(Evidence::NotApplied)
        } else if is_modified || self.initial_state.matches_node(data, stat) {
            // Another client may have created an identical node.
            Evidence::Inconclusive
        } else {
            self.assess_missing_node()
        }
    }

    pub fn assess_missing_node<T>(&self) -> Evidence<T> {
        // Another client, such as a queue's consumer, may have deleted the node after its creation.
        self.allow_safe_resend(Evidence::NotAppliedUnlessDeleted)
    }

    /// Returns `SafeToResend` if repeating the create is harmless, and otherwise `evidence`.
    pub fn allow_safe_resend<T>(&self, evidence: Evidence<T>) -> Evidence<T> {
        let ends_with_previous_session = self.is_ephemeral() && !self.is_from_current_session;
        if self.is_idempotent || ends_with_previous_session {
            Evidence::SafeToResend
        } else {
            evidence
        }
    }
}

/// An unacknowledged write of a node's data or ACL.
pub(super) struct UnacknowledgedSet<'a, T> {
    pub value: &'a [T],
    pub version: Option<i32>,
    pub is_idempotent: bool,
    pub zxid_before_send: i64,
}

impl UnacknowledgedSet<'_, u8> {
    /// Returns whether the write is resent without a read of the node. Equal data may result from
    /// an earlier write, and the purpose of an idempotent write may be to trigger watches or to
    /// renew a TTL.
    pub fn is_resent_unconditionally(&self) -> bool {
        self.is_idempotent && self.version.is_none()
    }

    /// Returns the evidence that `node` provides about the data write. `node` is the node's data
    /// and stat, or `None` if the node is missing.
    pub fn assess_data(&self, node: Option<(&[u8], Stat)>) -> Evidence<Stat> {
        let Some((data, stat)) = node else {
            return if self.is_idempotent {
                Evidence::SafeToResend
            } else {
                Evidence::Inconclusive
            };
        };
        let has_same_data = data == self.value;
        let is_unchanged = match self.version {
            _ if stat.mzxid <= self.zxid_before_send => true,
            // The node has the requested data, and the caller specified no version, so the write
            // counts as applied regardless of which client wrote the data.
            None if has_same_data => return Evidence::Applied(stat),
            None => stat.version == 0,
            Some(expected_version) => match stat.version.wrapping_sub(expected_version) {
                1 if has_same_data && self.is_idempotent => return Evidence::Applied(stat),
                1 => !has_same_data,
                version_difference => version_difference <= 0,
            },
        };
        if !is_unchanged {
            Evidence::Inconclusive
        } else if self.is_idempotent {
            Evidence::SafeToResend
        } else {
            assess_unchanged_node(&stat, self.zxid_before_send)
        }
    }
}

impl UnacknowledgedSet<'_, Acl> {
    pub fn assess_acl(&self, acl: &[Acl], stat: Stat) -> Evidence<Stat> {
        let is_next_version =
            |version: i32| self.is_idempotent && stat.aversion == version.wrapping_add(1);
        if self.version.is_none_or(is_next_version) && acl == self.value {
            Evidence::Applied(stat)
        } else if self.is_idempotent && self.version.is_none_or(|version| version == stat.aversion)
        {
            Evidence::SafeToResend
        } else if stat.aversion == self.version.unwrap_or(0) {
            assess_unchanged_node(&stat, self.zxid_before_send)
        } else {
            Evidence::Inconclusive
        }
    }
}

pub(super) struct UnacknowledgedDelete {
    pub is_quiet: bool,
    pub is_guaranteed: bool,
    /// An upper bound on the node's czxid, if the node is an ephemeral node of the sending session.
    /// Only a later node at the path has a czxid greater than `max_own_czxid`.
    pub max_own_czxid: Option<i64>,
    pub zxid_before_send: i64,
}

impl UnacknowledgedDelete {
    /// Returns the evidence that `stat` provides about the delete. `stat` is `None` if the node is
    /// missing.
    pub fn assess_node(&self, stat: Option<&Stat>) -> Evidence<()> {
        match stat {
            None if self.is_quiet || self.is_guaranteed || self.max_own_czxid.is_some() => {
                Evidence::Applied(())
            }
            // Another client may have deleted the node, and some callers treat a successful delete
            // as exclusive ownership.
            None => Evidence::Inconclusive,
            Some(_) if self.is_guaranteed => Evidence::SafeToResend,
            Some(stat) if self.max_own_czxid.is_some_and(|czxid| stat.czxid > czxid) => {
                Evidence::Applied(())
            }
            Some(stat) if !self.is_quiet => assess_unchanged_node(stat, self.zxid_before_send),
            Some(stat) if stat.czxid <= self.zxid_before_send => Evidence::SafeToResend,
            Some(_) => Evidence::SafeToResendUnlessDeleted,
        }
    }
}
