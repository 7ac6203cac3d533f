//! Acquires a semaphore's permits on one session. The public API and Curator call them leases.
//!
//! In Curator, a permit is granted once a listing of `leases` contains its node and is no longer
//! than the semaphore's `limit`. The lock queue for `leases` uses the part of that rule that
//! enforces `limit`: fewer than `limit` nodes precede the permit's node. The inner mutex in `locks`
//! only prevents later waiters from creating nodes in `leases`, where Java Curator would count them
//! against its own permits. The mutex can therefore be skipped while it has no contenders, and
//! released as soon as this attempt's permit nodes are created.

use std::future::{pending, ready};
use std::iter::repeat_with;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{BoxFuture, Either, Select, join_all, select, try_join, try_join_all};
use zk_curator::clock::sleep;
use zk_curator::session::{OwnedNode, Session};
use zk_curator::{Error, ErrorKind, LockKind, LockName, Result, Watch};

use super::demand::{Demand, Demands, Stage};
use super::load::{Load, RecentLoads};
use super::permit_nodes::{create_permit_node, exchange_mutex_node, list_and_watch_permits};
use super::{InterProcessSemaphore, Limit};
use crate::common::{self, AttemptError, AttemptResult, Deadline, RecipeContext, WaitMode};
use crate::lock_queue::{
    self, ContenderNode, MAX_EAGERLY_WATCHING_QUEUES, QueueGrant, QueueHandle, WATCH_DELAY,
};

/// A client keeps at most this many waiting permit nodes, or `EXCHANGE_CAPACITY_PER_PERMIT` times
/// the semaphore's limit if that product is greater. Those nodes let the client grant several
/// permits per round trip, and the bounds keep `leases` short.
const MIN_EXCHANGE_CAPACITY: usize = 64;
const EXCHANGE_CAPACITY_PER_PERMIT: usize = 4;
/// A request for many permits yields after this many creates, so that the request cannot delay the
/// heartbeat.
const CREATES_PER_YIELD: usize = 64;
/// The maximum time that a `NoWait` attempt waits for the inner mutex, if the servers respond.
const MUTEX_STALL_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Attempt {
    pub session: Session,
    pub semaphore: InterProcessSemaphore,
    pub deadline: Deadline,
}

/// Counts an attempt's permits in the demand for one stage, until the guard is dropped.
struct StageGuard<'a>(&'a Attempt, Stage);

impl Drop for StageGuard<'_> {
    fn drop(&mut self) {
        self.0.update_demand(self.1, u32::wrapping_sub);
    }
}

impl Attempt {
    /// Runs the attempt. The large steps are boxed, so that a waiter's future contains only the
    /// current step.
    #[expect(
        clippy::manual_async_fn,
        reason = "an `async fn` would store its arguments twice"
    )]
    pub fn acquire_grants(self) -> impl Future<Output = AttemptResult<Vec<QueueGrant>>> {
        async move {
            self.session
                .prepare_directory(&self.semaphore.context.path)?;
            let expected_load = self
                .session
                .local::<RecentLoads>()
                .get_load(&self.semaphore.context);
            if expected_load == Load::Uncontended
                && self.fits_fast_path()?
                && let Some(permits) = Box::pin(self.try_fast_path()).await?
            {
                return Ok(permits);
            }
            let stage_guard = self.enter_stage(Stage::Mutex);
            let acquisition = match self.deadline.wait_mode() {
                WaitMode::NoWait => Either::Left(Box::pin(self.try_acquire_mutex())),
                WaitMode::Wait => Either::Right(self.acquire_mutex()),
            };
            Box::pin(self.continue_after_mutex_grant(
                acquisition.await?,
                stage_guard,
                expected_load,
            ))
            .await
        }
    }

    /// Whether all other local attempts are in `Stage::FastPath`, and `self.limit()` has capacity
    /// for their permits and this attempt's permits. The fast path would otherwise fail.
    fn fits_fast_path(&self) -> Result<bool> {
        let demand = self.get_demand();
        let local_permit_count = demand.count_all_permits();
        Ok(local_permit_count == demand.count_permits(Stage::FastPath)
            && local_permit_count + self.semaphore.permit_count <= self.limit()?)
    }

    /// Acquires the permits in one round trip if there is capacity and the inner mutex has no
    /// contenders. Otherwise deletes the permit nodes and returns `None`.
    async fn try_fast_path(&self) -> AttemptResult<Option<Vec<QueueGrant>>> {
        let _stage_guard = self.enter_stage(Stage::FastPath);
        let context = &self.semaphore.permits_context;
        let create_node = || {
            self.session
                .create_contender(&context.path, LockKind::Lease, context.data.clone())
                .boxed()
        };
        let grants = self
            .enqueue_permits(WaitMode::NoWait, repeat_with(create_node))
            .await?;
        let mutex_listing = self.session.get_live_children(&self.mutex_context().path);
        let ensure_no_waiters = mutex_listing.map(|result| match result {
            Ok(names) if names.is_empty() => Ok(()),
            _ => Err(self.create_unavailable_error().into()),
        });
        match try_join(grants, ensure_no_waiters).await {
            Ok((permits, ())) => self.confirm_permits(permits).await.map(Some),
            Err(AttemptError::Failed(error)) if error.kind() == ErrorKind::TimedOut => {
                self.record_load(Load::Saturated);
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn acquire_mutex(&self) -> impl Future<Output = AttemptResult<QueueGrant>> {
        lock_queue::enqueue_contender(
            self.session.clone(),
            &self.mutex_context(),
            LockKind::Lock,
            WaitMode::Wait,
            ContenderNode::new(),
        )
    }

    /// A `NoWait` attempt also queues for the inner mutex. Otherwise two such attempts could make
    /// each other fail although a permit is available.
    async fn try_acquire_mutex(&self) -> AttemptResult<QueueGrant> {
        tokio::select! {
            biased;
            mutex_grant = self.acquire_mutex() => mutex_grant,
            result = self.wait_until_full() => {
                result?;
                Err(self.create_unavailable_error().into())
            }
            () = self.wait_until_stalled() => Err(self.create_unavailable_error().into()),
        }
    }

    /// Continues an attempt that has been granted the inner mutex.
    async fn continue_after_mutex_grant(
        &self,
        mutex_grant: QueueGrant,
        stage_guard: StageGuard<'_>,
        expected_load: Load,
    ) -> AttemptResult<Vec<QueueGrant>> {
        if mutex_grant.has_local_successor && self.deadline.is_nearly_expired() {
            drop((mutex_grant, stage_guard));
            return pending().await;
        }
        let permits = if self.should_exchange(expected_load)? {
            drop(stage_guard);
            Box::pin(self.acquire_by_exchange(mutex_grant.queue_handle)).await?
        } else if self.semaphore.permit_count == 1 {
            self.acquire_permit_under_mutex(mutex_grant.queue_handle)
                .boxed()
                .await?
        } else {
            Box::pin(self.acquire_permits_under_mutex(mutex_grant.queue_handle)).await?
        };
        self.record_load(match permits.iter().any(|permit| permit.has_waited) {
            true => Load::Saturated,
            false if mutex_grant.has_waited => Load::Contended,
            false => Load::Uncontended,
        });
        Box::pin(self.confirm_permits(permits)).await
    }

    /// Whether to release the inner mutex in the write that creates the permit node, for the
    /// benefit of a later waiter. Another client's waiter then creates its permit node one round
    /// trip earlier, and a local waiter creates its node in the same round trip.
    fn should_exchange(&self, expected_load: Load) -> Result<bool> {
        let demand = self.get_demand();
        let capacity = self.limit()?.saturating_mul(EXCHANGE_CAPACITY_PER_PERMIT);
        Ok(self.semaphore.permit_count == 1
            && (expected_load == Load::Contended || demand.count_permits(Stage::Mutex) > 1)
            && demand.count_permits(Stage::Exchanged) < capacity.max(MIN_EXCHANGE_CAPACITY))
    }

    async fn acquire_by_exchange(
        &self,
        mutex_handle: QueueHandle,
    ) -> AttemptResult<Vec<QueueGrant>> {
        let _stage_guard = self.enter_stage(Stage::Exchanged);
        let mutex_node = mutex_handle.into_node().ok_or(AttemptError::Restart)?;
        let context = &self.semaphore.permits_context;
        let creation = exchange_mutex_node(self.session.clone(), context.clone(), mutex_node);
        let grants = self
            .enqueue_permits(self.deadline.wait_mode(), [creation.boxed()])
            .await?;
        grants.await
    }

    // `acquire_permit_under_mutex` and `acquire_permits_under_mutex` drop their permit nodes before
    // `mutex_handle`, so that the nodes of a cancelled attempt are deleted before the next mutex
    // holder counts them.

    async fn acquire_permit_under_mutex(
        &self,
        mutex_handle: QueueHandle,
    ) -> AttemptResult<Vec<QueueGrant>> {
        mutex_handle
            .contender_node()
            .ignores_loss
            .store(true, Relaxed);
        let mut creation = self.create_permit_node().boxed();
        let mut has_waited = false;
        // A session that waits for more than `MAX_EAGERLY_WATCHING_QUEUES` semaphores saves the
        // memory of a queue for each.
        if self.deadline.wait_mode() == WaitMode::Wait
            && self.session.local::<Demands>().count_semaphores() > MAX_EAGERLY_WATCHING_QUEUES
        {
            let node = Box::new(creation.await.map_err(AttemptError::from_create_error)?);
            while let Some(change) = Box::pin(self.check_capacity(&node)).await? {
                has_waited = true;
                change.await;
            }
            creation = ready(Ok(*node)).boxed();
        }
        let grants = Box::pin(self.enqueue_permits(self.deadline.wait_mode(), [creation])).await?;
        let mut permits = grants.await?;
        permits
            .iter_mut()
            .for_each(|permit| permit.has_waited |= has_waited);
        Ok(permits)
    }

    async fn acquire_permits_under_mutex(
        &self,
        mutex_handle: QueueHandle,
    ) -> AttemptResult<Vec<QueueGrant>> {
        let creations = repeat_with(|| self.create_permit_node().boxed());
        let grants = self
            .enqueue_permits(self.deadline.wait_mode(), creations)
            .await?;
        tokio::select! {
            result = grants => result,
            // If the mutex is lost, two multi-permit requests could block each other permanently.
            _ = mutex_handle.contender_node().loss.wait() => Err(AttemptError::Restart),
        }
    }

    /// Returns a future for the next change of the permit nodes or of `self.limit()`, or `None` if
    /// there may be capacity for `node`. Only the queue grants the permit.
    async fn check_capacity(
        &self,
        node: &OwnedNode,
    ) -> AttemptResult<Option<Select<Watch, BoxFuture<'static, ()>>>> {
        let limit_change = self.semaphore.limit.wait_for_change();
        let (names, watch) =
            list_and_watch_permits(&self.session, &self.semaphore.permits_context).await?;
        if !names.iter().any(|name| name == node.name()) {
            return Err(AttemptError::Restart);
        }
        let parse_sequence = |name: &str| LockName::parse(name).map(|name| name.sequence());
        let own_sequence = parse_sequence(node.name());
        let earlier_node_count = names
            .iter()
            .filter(|name| parse_sequence(name) < own_sequence)
            .count();
        Ok((earlier_node_count >= self.limit()?).then(|| select(watch, limit_change)))
    }

    /// Adds one contender per permit to the queue, and returns a future for their grants.
    async fn enqueue_permits(
        &self,
        wait_mode: WaitMode,
        creations: impl IntoIterator<Item = BoxFuture<'static, Result<OwnedNode>>>,
    ) -> Result<BoxFuture<'_, AttemptResult<Vec<QueueGrant>>>> {
        let permit_count = self.semaphore.permit_count;
        let limit = self.limit()?;
        let mut contender_nodes = Vec::with_capacity(permit_count);
        let mut grants = Vec::with_capacity(permit_count);
        for (permit_number, creation) in (1..=permit_count).zip(creations) {
            let contender_node = ContenderNode::new();
            contender_node.set_permit_limit(limit);
            grants.push(lock_queue::enqueue_permit(
                self.session.clone(),
                &self.semaphore.permits_context,
                wait_mode,
                contender_node.clone(),
                creation,
            ));
            contender_nodes.push(contender_node);
            if permit_number.is_multiple_of(CREATES_PER_YIELD) {
                tokio::task::yield_now().await;
            }
        }
        let grants = try_join_all(grants);
        Ok(match self.semaphore.limit {
            Limit::Fixed(_) => grants.boxed(),
            Limit::Shared(_) => Box::pin(async move {
                tokio::select! {
                    biased;
                    result = grants => result,
                    Err(error) = self.forward_limit_changes(&contender_nodes) => Err(error.into()),
                }
            }),
        })
    }

    /// Stores each value of a shared limit in `contender_nodes` and notifies the queue, until
    /// reading the limit fails.
    async fn forward_limit_changes(&self, contender_nodes: &[Arc<ContenderNode>]) -> Result<()> {
        loop {
            let change = self.semaphore.limit.wait_for_change();
            let limit = self.limit()?;
            for contender_node in contender_nodes {
                contender_node.set_permit_limit(limit);
            }
            lock_queue::notify_limit_change(&self.session, &self.semaphore.permits_context);
            change.await;
        }
    }

    /// Checks the granted `permits` against the server's value of a shared limit, and assigns each
    /// permit a current session lease. Restarts if the limit has decreased or a node has been
    /// deleted.
    async fn confirm_permits(
        &self,
        mut permits: Vec<QueueGrant>,
    ) -> AttemptResult<Vec<QueueGrant>> {
        let granted_at = Instant::now();
        self.verify_limit(&permits).await?;
        let mut lease = self
            .session
            .lease()
            .filter(|_| granted_at.elapsed() < WATCH_DELAY);
        let lease = loop {
            if let Some(lease) = lease {
                break lease;
            }
            // After a wait, both the limit and the nodes must be read again. The nodes are read
            // last, because a shared limit's own client can stall indefinitely.
            self.session.leased().await?;
            self.verify_limit(&permits).await?;
            let nodes = permits
                .iter()
                .filter_map(|permit| permit.queue_handle.contender_node().node());
            let stat_requests: Vec<_> = nodes
                .map(|node| self.session.check_exists(node.path()))
                .collect();
            let results = join_all(stat_requests).await;
            lease = self.session.lease();
            for result in results {
                // An ACL may deny the client access to its own node.
                match common::is_ephemeral(result) {
                    Ok(true) => {}
                    Ok(false) => return Err(AttemptError::Restart),
                    Err(error) if error.kind().is_transient() => lease = None,
                    Err(error) => return Err(error.into()),
                }
            }
        };
        for permit in &mut permits {
            if permit.queue_handle.contender_node().loss.initialized() {
                return Err(AttemptError::Restart);
            }
            permit.lease = lease.clone();
        }
        Ok(permits)
    }

    async fn verify_limit(&self, permits: &[QueueGrant]) -> AttemptResult<()> {
        let limit = self.semaphore.limit.refresh_value().await?;
        match permits
            .iter()
            .all(|permit| (permit.earlier_node_count as usize) < limit)
        {
            true => Ok(()),
            false => Err(AttemptError::Restart),
        }
    }

    async fn wait_until_full(&self) -> Result<()> {
        let context = &self.semaphore.permits_context;
        loop {
            let count_permits = async |session: Session, context: RecipeContext| {
                let (names, watch) = list_and_watch_permits(&session, &context).await?;
                Ok((names.len(), watch.shared()))
            };
            let count_request = count_permits(self.session.clone(), context.clone());
            let (node_count, change) = self
                .session
                .share_read(&context.path, count_request)
                .await?;
            if node_count + self.semaphore.permit_count > self.limit()? {
                return Ok(());
            }
            change.await;
        }
    }

    /// Resolves when the wait for the inner mutex has lasted `MUTEX_STALL_TIMEOUT`, or half of the
    /// connection timeout if that duration is shorter. With capacity available, the wait is short
    /// unless the mutex's holder has crashed. Never resolves if the servers are unresponsive.
    async fn wait_until_stalled(&self) {
        let client = &self.semaphore.context.client;
        sleep(MUTEX_STALL_TIMEOUT.min(client.connection_timeout() / 2)).await;
        if !client.is_responsive() {
            pending().await
        }
    }

    fn create_permit_node(&self) -> impl Future<Output = Result<OwnedNode>> + use<> {
        create_permit_node(self.session.clone(), self.semaphore.permits_context.clone())
    }

    fn get_demand(&self) -> Demand {
        self.session
            .local::<Demands>()
            .get_demand(&self.semaphore.context)
    }

    fn enter_stage(&self, stage: Stage) -> StageGuard<'_> {
        self.update_demand(stage, u32::wrapping_add);
        StageGuard(self, stage)
    }

    /// Applies `operator` to the count for `stage` and this attempt's permit count.
    fn update_demand(&self, stage: Stage, operator: fn(u32, u32) -> u32) {
        let update = |stage_count| operator(stage_count, self.semaphore.permit_count as u32);
        self.session
            .local::<Demands>()
            .update_count(&self.semaphore.context, stage, update);
    }

    fn mutex_context(&self) -> RecipeContext {
        self.semaphore.context.create_child_context("locks")
    }

    fn record_load(&self, load: Load) {
        self.session
            .local::<RecentLoads>()
            .record_load(&self.semaphore.context, load);
    }

    fn limit(&self) -> Result<usize> {
        self.semaphore.limit.get()
    }

    fn create_unavailable_error(&self) -> Error {
        common::create_lock_unavailable_error(&self.semaphore.context.path)
    }
}
