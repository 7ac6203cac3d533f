//! The counting semaphore.

mod attempt;
mod demand;
mod load;
mod permit_nodes;

use std::time::Instant;

use futures::FutureExt;
use futures::future::BoxFuture;
use tracing::{Instrument, debug_span};
use zk_curator::{Curator, Error, ErrorKind, LockKind, Result};

use self::attempt::Attempt;
use super::interface::{impl_lock_methods, impl_lock_trait};
use super::participants::{self, Participant};
use crate::common::{self, Deadline, RecipeContext, RetryLimit};
use crate::guard::{GrantRef, scope};
use crate::lock_queue::QueueFamily;
use crate::{Guard, SharedCount};

/// An upper bound on the bytes that a session's ephemeral index needs for one permit node, besides
/// the path of its parent.
const PERMIT_PATH_OVERHEAD: usize = 64;
/// The bytes of `max_request_size` that are not available for permit paths: a transaction header,
/// and the node of the inner mutex.
const RESERVED_BYTES: usize = 512;

/// A fair semaphore that grants a limited number of leases (permits) across all processes.
///
/// ```no_run
/// use zk_curator_recipes::{Curator, InterProcessSemaphore, Result};
///
/// # async fn run_example(client: Curator) -> Result<()> {
/// let connections = InterProcessSemaphore::new(&client, "/limits/database", 4)?;
/// let one_lease = connections.acquire().await?;
/// let two_leases = connections.leases(2)?.acquire().await?;
/// # Ok(())
/// # }
/// ```
///
/// A lease is an ordinary [`Guard`]. The `limit` argument of [`new`](Self::new) is not stored in
/// ZooKeeper, so all processes must use the same `limit`; each process is granted a lease only
/// while fewer leases than its own `limit` precede that lease. A `try_acquire` can fail although a
/// lease is available, if other contenders request a lease at the same instant.
#[derive(Clone, Debug)]
#[doc(alias = "InterProcessSemaphoreV2")]
pub struct InterProcessSemaphore {
    context: RecipeContext,
    pub(super) permits_context: RecipeContext,
    limit: Limit,
    permit_count: usize,
}

#[derive(Clone, Debug)]
enum Limit {
    Fixed(usize),
    Shared(SharedCount),
}

impl Limit {
    fn get(&self) -> Result<usize> {
        match self {
            Self::Fixed(limit) => Ok(*limit),
            Self::Shared(shared_count) => shared_count
                .get()
                .map(|limit| limit.try_into().unwrap_or(0)),
        }
    }

    /// Returns the limit. A shared limit is read from the server, because its local copy may have
    /// missed the changes during an outage.
    async fn refresh_value(&self) -> Result<usize> {
        if let Self::Shared(shared_count) = self {
            common::ignore_no_node(shared_count.refresh_local_copy().await)?;
        }
        self.get()
    }

    /// Resolves at the first change of the limit after this call.
    fn wait_for_change(&self) -> BoxFuture<'static, ()> {
        match self {
            Self::Fixed(_) => std::future::pending().boxed(),
            Self::Shared(shared_count) => shared_count.wait_for_change().boxed(),
        }
    }
}

impl InterProcessSemaphore {
    /// Creates a semaphore of `limit` leases at `path`. This does no I/O.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] for an invalid path or a `limit` of zero.
    pub fn new(client: &Curator, path: impl AsRef<str>, limit: usize) -> Result<Self> {
        Self::with_limit(client, path.as_ref(), Limit::Fixed(limit))
    }

    /// Creates a semaphore whose limit is the current value of `limit`. Increasing the limit grants
    /// leases to waiters, and decreasing it revokes no lease.
    ///
    /// A request for more leases than the current limit waits for the limit to increase, and blocks
    /// the requests behind it. Each grant reads the limit from the server, which costs a round
    /// trip.
    #[doc(alias = "SharedCountReader")]
    pub fn with_shared_limit(
        client: &Curator,
        path: impl AsRef<str>,
        limit: &SharedCount,
    ) -> Result<Self> {
        Self::with_limit(client, path.as_ref(), Limit::Shared(limit.clone()))
    }

    fn with_limit(client: &Curator, path: &str, limit: Limit) -> Result<Self> {
        let context = RecipeContext::new(client, path)?;
        Self {
            permits_context: context.create_child_context("leases"),
            context,
            limit,
            permit_count: 1,
        }
        .leases(1)
    }

    fn max_permit_count(&self) -> usize {
        if let Limit::Fixed(limit) = self.limit {
            limit
        } else {
            usize::MAX
        }
    }

    /// Returns a handle to this semaphore on which each acquire takes `count` leases, all or none.
    /// [`Guard::split`] separates the leases.
    ///
    /// A waiting request blocks later requests, so two requests cannot deadlock.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] if `count` is zero or above a fixed limit.
    /// [`ErrorKind::LimitExceeded`] if one session cannot own `count` lease nodes: their paths must
    /// fit in `max_request_size`, which by default allows about 12,000 with a short path.
    pub fn leases(&self, count: usize) -> Result<Self> {
        if count == 0 || count > self.max_permit_count() {
            let cause = match self.limit {
                Limit::Fixed(0) => "limit is 0, but must be at least 1".into(),
                Limit::Fixed(limit) => format!(
                    "the lease count is {count}, but must be at least 1 \
                     and at most the limit ({limit})"
                ),
                Limit::Shared(_) => format!("the lease count is {count}, but must be at least 1"),
            };
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "use the semaphore",
                &self.context.path,
                cause,
            ));
        }
        let max_request_size = self.context.client.max_request_size();
        let node_size = self.permits_context.server_path.len() + PERMIT_PATH_OVERHEAD;
        let max_node_count = max_request_size
            .saturating_sub(RESERVED_BYTES + self.context.server_path.len())
            / node_size;
        if count > max_node_count.max(1) {
            let cause = format!(
                "the lease count is {count}, but max_request_size ({max_request_size}) allows a \
                 session at most {max_node_count} lease nodes at this path"
            );
            return Err(Error::new(
                ErrorKind::LimitExceeded,
                "use the semaphore",
                &self.context.path,
                cause,
            ));
        }
        Ok(Self {
            permit_count: count,
            ..self.clone()
        })
    }

    /// Sets the data of this semaphore's lease nodes, which [`participants`](Self::participants)
    /// returns.
    #[must_use]
    #[doc(alias = "setNodeData")]
    pub fn with_data(self, data: impl AsRef<[u8]>) -> Self {
        Self {
            permits_context: self.permits_context.with_data(data),
            ..self
        }
    }

    /// The lease nodes, oldest first. The nodes after the first `limit` are requested but not
    /// granted, and belong to the first waiters. Later waiters have no lease node yet, and are not
    /// listed.
    #[doc(alias = "getParticipantNodes")]
    pub async fn participants(&self) -> Result<Vec<Participant>> {
        let mut permits =
            participants::list_participants(&self.permits_context, QueueFamily::Permit).await?;
        permits
            .iter_mut()
            .skip(self.limit.get()?)
            .for_each(|permit| permit.is_holder = false);
        Ok(permits)
    }

    #[expect(
        clippy::manual_async_fn,
        reason = "an `async fn` would store its arguments twice"
    )]
    pub(super) fn acquire_with_deadline(
        &self,
        deadline: Deadline,
    ) -> impl Future<Output = Result<Guard>> {
        async move {
            let context = &self.context;
            let requested_at = Instant::now();
            if scope::count_held_permits(context).saturating_add(self.permit_count)
                > self.max_permit_count()
            {
                let cause = format!(
                    "enclosing scopes hold {} leases, so {} more would exceed the limit ({}); \
                     acquire all leases in one call",
                    scope::count_held_permits(context),
                    self.permit_count,
                    self.max_permit_count()
                );
                return Err(context.create_acquire_error(ErrorKind::WouldDeadlock, cause));
            }
            // A reference avoids a copy of `deadline` in the boxed future.
            let deadline = &deadline;
            let acquisition =
                common::retry_across_sessions(context, RetryLimit::Policy, move |session| {
                    let attempt = Attempt {
                        session: session.clone(),
                        semaphore: self.clone(),
                        deadline: *deadline,
                    };
                    common::run_on_session_thread(session, &self.context, attempt.acquire_grants())
                });
            let span = debug_span!("acquire", path = ?context, leases = self.permit_count);
            let permits = deadline
                .run_operation(context, "acquire", Box::pin(acquisition))
                .instrument(span)
                .await?;
            let to_grant_ref =
                |permit| GrantRef::from_queue_grant(context, LockKind::Lease, requested_at, permit);
            // `collect` would keep the larger allocation of `permits`.
            let mut grant_refs = Vec::with_capacity(permits.len());
            grant_refs.extend(permits.into_iter().map(to_grant_ref));
            Ok(Guard::new(grant_refs, None))
        }
    }

    impl_lock_methods!(acquire_with_deadline);
}

impl_lock_trait!(InterProcessSemaphore, permits_context);
