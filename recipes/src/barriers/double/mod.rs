//! The double barrier, which its members enter together and leave together.
//!
//! Each member has a node named by a UUID. Waiters do not watch the other members, so the member
//! whose entry increases the number of members to `member_count` must create the `ready` node,
//! which opens the barrier. Leaving members delete the `ready` node.

mod listing;
mod member;
mod ready_node;

use std::time::Duration;

use futures::future::try_join;
use uuid::Uuid;
use zk_curator::clock::sleep;
use zk_curator::session::{OwnedNode, Session};
use zk_curator::{Curator, Error, ErrorKind, Result, WatchEvent, path};

use self::listing::{MemberListing, OpenOutcome, READY_NODE_NAME, list_members};
pub use self::member::BarrierMember;
use self::ready_node::{ReadyNodeGuard, delete_stale_ready_node};
use crate::common::{self, AttemptError, AttemptResult, Deadline, RecipeContext, RetryLimit};
use crate::lock_queue::WATCH_DELAY;

/// A barrier at which a group of processes starts a computation together, and continues only when
/// all members have finished it.
///
/// ```no_run
/// use zk_curator_recipes::{Curator, DistributedDoubleBarrier, Result};
///
/// # async fn run(client: Curator) -> Result<()> {
/// let barrier = DistributedDoubleBarrier::new(&client, "/barriers/step-7", 3)?;
/// let member = barrier.enter().await?;
/// // ... all three members do their work ...
/// member.leave().await?;
/// # Ok(())
/// # }
/// ```
///
/// `member_count` is a threshold: additional members may enter while the barrier is open. A member
/// whose session expires after it has entered counts as having left. A waiting member that loses
/// its node can miss the opening, and then waits for the next opening. If Java Curator members
/// participate, use a new path for each use of the barrier.
#[derive(Clone, Debug)]
pub struct DistributedDoubleBarrier {
    context: RecipeContext,
    ready_path: String,
    member_count: usize,
}

impl DistributedDoubleBarrier {
    /// Creates a barrier at `path` that opens when `member_count` members have entered. All members
    /// must use the same `member_count`. This function does no I/O.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] if `path` is invalid or `member_count` is zero.
    pub fn new(client: &Curator, path: impl AsRef<str>, member_count: usize) -> Result<Self> {
        let context = RecipeContext::new(client, path.as_ref())?;
        if member_count == 0 {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "create a barrier at",
                &context.path,
                "member_count is 0, but must be at least 1",
            ));
        }
        Ok(Self {
            ready_path: path::join(&context.path, READY_NODE_NAME),
            context,
            member_count,
        })
    }

    /// Enters the barrier, and waits until `member_count` members have entered.
    ///
    /// # Errors
    /// [`ErrorKind::ConnectionLoss`] once the retry policy is exhausted, or [`ErrorKind::Closed`].
    ///
    /// # Cancel safety
    /// Dropping the future deletes the member's node, and the member is not counted.
    pub async fn enter(&self) -> Result<BarrierMember> {
        self.enter_with_deadline(Deadline::Unbounded).await
    }

    /// Like [`enter`](Self::enter), but waits for at most `timeout`. A zero `timeout` does not wait
    /// for other members.
    ///
    /// # Errors
    /// [`ErrorKind::TimedOut`], or [`ErrorKind::ConnectionLoss`] if the servers are not responding.
    pub async fn enter_timeout(&self, timeout: Duration) -> Result<BarrierMember> {
        self.enter_with_deadline(Deadline::from_timeout(Some(timeout)))
            .await
    }

    async fn enter_with_deadline(&self, deadline: Deadline) -> Result<BarrierMember> {
        let attempts =
            common::retry_across_sessions(&self.context, RetryLimit::Policy, async |session| {
                // A stale `ready` node remains if all members crashed. Once this member's node
                // exists, a stale node cannot be distinguished from the `ready` node of a group
                // that is waiting for this member to leave.
                delete_stale_ready_node(&session, &self.context).await?;
                let node_path = path::join(&self.context.path, &Uuid::new_v4().to_string());
                let ready_node_guard = ReadyNodeGuard::new(&self.context, &node_path);
                let node = self
                    .create_node_and_wait_until_open(&session, &node_path, deadline)
                    .await?;
                Ok(BarrierMember::new(
                    self.context.clone(),
                    node,
                    ready_node_guard,
                ))
            });
        deadline
            .run_operation(&self.context, "enter the barrier", attempts)
            .await
    }

    async fn create_node_and_wait_until_open(
        &self,
        session: &Session,
        node_path: &str,
        deadline: Deadline,
    ) -> AttemptResult<OwnedNode> {
        let creation = session.create_unique(node_path, self.context.data.clone());
        let read_state = || {
            try_join(
                session.watch_exists(&self.ready_path),
                list_members(session, &self.context),
            )
        };
        let initial_state_read = read_state();
        let node = creation.await.map_err(AttemptError::from_create_error)?;
        let is_own_node_listed = |listing: &MemberListing| listing.names.contains(node.name());
        let mut prefetched_state = initial_state_read
            .await
            .ok()
            .filter(|(_, listing)| is_own_node_listed(listing));
        loop {
            let ((ready_stat, watch), listing) = match prefetched_state.take() {
                Some(prefetched_state) => prefetched_state,
                None => session.persist(read_state).await?,
            };
            if !is_own_node_listed(&listing) {
                return Err(AttemptError::Restart);
            }
            if ready_stat.is_some() {
                return Ok(node);
            }
            let is_open = match listing
                .try_open_barrier(session, &self.context, self.member_count)
                .await?
            {
                OpenOutcome::Open => true,
                OpenOutcome::Outdated => false,
                OpenOutcome::Incomplete { present_count } if deadline == Deadline::NoWait => {
                    let cause = format!(
                        "{present_count} of {} members are present, and the timeout is 0s",
                        self.member_count
                    );
                    let path = &self.context.path;
                    return Err(
                        Error::new(ErrorKind::TimedOut, "enter the barrier", path, cause).into(),
                    );
                }
                OpenOutcome::Incomplete { .. } => tokio::select! {
                    biased;
                    event = watch => event == WatchEvent::Created,
                    // The barrier would never open, because no listing counts the deleted node.
                    Ok(()) = Box::pin(wait_for_deletion(session, &node)) => {
                        return Err(AttemptError::Restart);
                    }
                },
            };
            if is_open {
                return Ok(node);
            }
        }
    }
}

/// Waits until `node` is deleted. The watch is set after `WATCH_DELAY`, so that a shorter wait
/// sends no request.
async fn wait_for_deletion(session: &Session, node: &OwnedNode) -> Result<()> {
    sleep(WATCH_DELAY).await;
    common::wait_until_deleted(session.clone(), node.path().into()).await
}
