//! Implements `BarrierMember`, which leaves a double barrier.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{OptionFuture, try_join, try_join_all};
use parking_lot::Mutex;
use zk_curator::session::{OwnedNode, Session};
use zk_curator::{Error, ErrorKind, Result, WatchEvent, path};

use super::listing::{MemberListing, READY_NODE_NAME, has_ephemeral_child, list_members};
use super::ready_node::ReadyNodeGuard;
use crate::common::{self, Deadline, RecipeContext, RetryLimit, ignore_no_node};

/// A member that has entered a [`DistributedDoubleBarrier`](super::DistributedDoubleBarrier).
/// Dropping the member leaves the barrier without waiting for the other members.
#[derive(Debug)]
#[must_use = "dropping the member leaves the barrier"]
pub struct BarrierMember {
    context: RecipeContext,
    node: OwnedNode,
    ready_node_guard: ReadyNodeGuard,
}

impl BarrierMember {
    pub(super) fn new(
        context: RecipeContext,
        node: OwnedNode,
        ready_node_guard: ReadyNodeGuard,
    ) -> Self {
        Self {
            context,
            node,
            ready_node_guard,
        }
    }

    /// Marks this member as finished, and waits until all other members have finished.
    ///
    /// # Errors
    /// [`ErrorKind::ConnectionLoss`] once the retry policy is exhausted, or [`ErrorKind::Closed`].
    ///
    /// # Cancel safety
    /// The member's node is deleted even if the future is dropped before the wait ends.
    pub async fn leave(self) -> Result<()> {
        self.leave_with_deadline(Deadline::Unbounded).await
    }

    /// Like [`leave`](Self::leave), but waits for at most `timeout`. A zero `timeout` does not wait
    /// for other members.
    ///
    /// # Errors
    /// [`ErrorKind::TimedOut`], or [`ErrorKind::ConnectionLoss`] if the servers are not responding.
    pub async fn leave_timeout(self, timeout: Duration) -> Result<()> {
        self.leave_with_deadline(Deadline::from_timeout(Some(timeout)))
            .await
    }

    async fn leave_with_deadline(mut self, deadline: Deadline) -> Result<()> {
        let previous_members = Mutex::new(None);
        let attempts =
            common::retry_across_sessions(&self.context, RetryLimit::Policy, async |session| {
                Ok(self
                    .wait_for_other_members(&session, &previous_members, deadline)
                    .await?)
            });
        deadline
            .run_operation(&self.context, "leave the barrier", attempts)
            .await?;
        self.ready_node_guard.disarm_cleanup();
        Ok(())
    }

    /// Waits until the other members have left. The member with the lowest name deletes its node
    /// last, and the other members wait for that deletion. Java Curator relies on this order: Java
    /// Curator treats a single remaining node as proof that all members have finished.
    ///
    /// `previous_members` stores the members that were listed while this member's node existed, so
    /// that members of the barrier's next use are not waited for.
    async fn wait_for_other_members(
        &self,
        session: &Session,
        previous_members: &Mutex<Option<Arc<BTreeSet<String>>>>,
        deadline: Deadline,
    ) -> Result<()> {
        let parent = &*self.context.path;
        let ready_path = path::join(parent, READY_NODE_NAME);
        let own_name = self.node.name();
        let mut non_members = BTreeSet::new();
        loop {
            let listing = list_members(session, &self.context);
            let (MemberListing { names, .. }, ready_stat) =
                try_join(listing, session.check_exists(&ready_path)).await?;
            let is_own_node_listed = names.contains(own_name);
            let group_names = match &mut *previous_members.lock() {
                Some(previous_names) if !is_own_node_listed => previous_names.clone(),
                previous_names @ None if !is_own_node_listed && ready_stat.is_none() => {
                    previous_names.insert(Arc::default()).clone()
                }
                previous_names => previous_names.insert(names.clone()).clone(),
            };
            let is_other_member =
                |name: &&String| *name != own_name && !non_members.contains(*name);
            let mut other_members = names
                .intersection(&group_names)
                .filter(is_other_member)
                .peekable();

            let detected_non_members = match other_members.peek() {
                None => {
                    // A member that entered late and has not left deletes the `ready` node itself.
                    let is_last_member = !names.iter().any(|name| is_other_member(&name));
                    let ready_deletion = ready_stat.filter(|_| is_last_member).map(|_| {
                        self.context
                            .client
                            .delete(&ready_path)
                            .quietly()
                            .into_future()
                    });
                    let (ready_result, node_result) = tokio::join!(
                        biased;
                        OptionFuture::from(ready_deletion),
                        async { self.node.delete().await }
                    );
                    return ready_result.unwrap_or(Ok(())).and(node_result);
                }
                Some(_) if deadline == Deadline::NoWait => {
                    if has_ephemeral_child(session, parent, other_members.clone()).await? {
                        let cause = "other members have not left, and the timeout is 0s";
                        return Err(Error::new(
                            ErrorKind::TimedOut,
                            "leave the barrier",
                            parent,
                            cause,
                        ));
                    }
                    other_members.map(|name| Some(name.clone())).collect()
                }
                Some(lowest_name) if is_own_node_listed && own_name < lowest_name.as_str() => {
                    let member_exits: Vec<_> = other_members
                        .map(|name| wait_for_member_exit(session, parent, name))
                        .collect();
                    try_join_all(member_exits).await?
                }
                Some(&lowest_name) => {
                    drop(self.node.delete());
                    vec![wait_for_member_exit(session, parent, lowest_name).await?]
                }
            };
            non_members.extend(detected_non_members.into_iter().flatten());
        }
    }
}

/// Waits until the child `name` of `parent` is deleted, and returns `None`. Returns `name`
/// immediately if the node is not ephemeral, and so is not a member.
async fn wait_for_member_exit(
    session: &Session,
    parent: &str,
    name: &str,
) -> Result<Option<String>> {
    let path = path::join(parent, name);
    while let Some(((_, stat), watch)) =
        ignore_no_node(session.persist(|| session.watch_data(&path)).await)?
    {
        if stat.ephemeral_owner == 0 {
            return Ok(Some(name.into()));
        } else if watch.await == WatchEvent::Deleted {
            break;
        }
    }
    Ok(None)
}
