//! The single barrier, which one process removes to unblock all waiters.

use std::time::Duration;

use zk_curator::{Curator, Error, ErrorKind, Result};

use crate::common::{self, Deadline, RecipeContext, RetryLimit};

/// A barrier that blocks all waiters while its node exists.
///
/// ```no_run
/// use zk_curator_recipes::{Curator, DistributedBarrier, Result};
///
/// # async fn run(client: Curator) -> Result<()> {
/// let migration_barrier = DistributedBarrier::new(&client, "/barriers/migration")?;
/// migration_barrier.set_barrier().await?;
/// // ... meanwhile other processes call `wait_on_barrier` ...
/// migration_barrier.remove_barrier().await?;
/// # Ok(())
/// # }
/// ```
///
/// The node is persistent, so the barrier remains set if the process that set it exits.
#[derive(Clone, Debug)]
pub struct DistributedBarrier {
    context: RecipeContext,
}

impl DistributedBarrier {
    /// Creates a handle to the barrier at `path`. This function does no I/O.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] if `path` is invalid.
    pub fn new(client: &Curator, path: impl AsRef<str>) -> Result<Self> {
        Ok(Self {
            context: RecipeContext::new(client, path.as_ref())?,
        })
    }

    /// Sets the barrier by creating its node. Succeeds if the barrier is already set.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidData`] if the node exists only as the parent of other nodes, because the
    /// deletion of that container would open the barrier.
    pub async fn set_barrier(&self) -> Result<()> {
        let client = &self.context.client;
        let path = &self.context.path;
        match client
            .create(path)
            .idempotent()
            .creating_parent_containers_if_needed()
            .await
        {
            Err(error) if error.kind() == ErrorKind::NodeExists => {}
            result => return result.map(drop),
        }
        // If `context.data`, the client's default data, is empty, a barrier node with children
        // cannot be distinguished from a parent-only node, so the `is_parent_only` check is
        // skipped.
        if !self.context.data.is_empty()
            && client
                .check_exists(path)
                .await?
                .is_some_and(|stat| common::is_parent_only(&stat))
        {
            let cause = "the node is only a parent of other nodes, so the server may delete it as \
                         an empty container; use a dedicated path";
            return Err(Error::new(
                ErrorKind::InvalidData,
                "set the barrier",
                path,
                cause,
            ));
        }
        Ok(())
    }

    /// Removes the barrier by deleting its node. Succeeds if the barrier is not set.
    pub async fn remove_barrier(&self) -> Result<()> {
        self.context
            .client
            .delete(&self.context.path)
            .quietly()
            .await
    }

    /// Waits until the barrier is removed, even if it is set again immediately. No other event
    /// makes the call succeed.
    ///
    /// # Errors
    /// [`ErrorKind::ConnectionLoss`] once the retry policy is exhausted, or [`ErrorKind::Closed`].
    pub async fn wait_on_barrier(&self) -> Result<()> {
        self.wait_with_deadline(Deadline::Unbounded).await
    }

    /// Like [`wait_on_barrier`](Self::wait_on_barrier), but waits for at most `timeout`. A zero
    /// `timeout` checks the barrier once.
    ///
    /// # Errors
    /// [`ErrorKind::TimedOut`], or [`ErrorKind::ConnectionLoss`] if the servers are not responding.
    pub async fn wait_on_barrier_timeout(&self, timeout: Duration) -> Result<()> {
        self.wait_with_deadline(Deadline::from_timeout(Some(timeout)))
            .await
    }

    async fn wait_with_deadline(&self, deadline: Deadline) -> Result<()> {
        const OPERATION: &str = "wait on the barrier";
        let path = &*self.context.path;
        let attempts =
            common::retry_across_sessions(&self.context, RetryLimit::Policy, async |session| {
                // Without the sync, a lagging server could report that the node is missing.
                let sync_request = session.sync(path);
                let exists_request = session.check_exists(path);
                sync_request.await?;
                match exists_request.await? {
                    None => Ok(()),
                    Some(_) if deadline == Deadline::NoWait => Err(Error::new(
                        ErrorKind::TimedOut,
                        OPERATION,
                        path,
                        "the barrier is set, and the timeout is 0s",
                    )
                    .into()),
                    Some(_) => Ok(common::wait_until_deleted(session, path.into()).await?),
                }
            });
        deadline
            .run_operation(&self.context, OPERATION, attempts)
            .await
    }
}
