//! Implements one iteration of each workload kind with zk-curator, and the iterations that use
//! `zookeeper-client` directly.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::BoxFuture;
use zk_curator_recipes::{
    Curator, DistributedAtomicLong, DistributedDoubleBarrier, Error, Guard, Held, InterProcessLock,
    InterProcessMultiLock, InterProcessMutex, InterProcessReadWriteLock, InterProcessSemaphore,
    LeaderLatch, ReentrantMutex, Result,
};
use zookeeper_client::{self as zk, Acls, LockOptions, LockPrefix};

use crate::workload::WorkloadKind;

/// The weight of an exclusive holder. A `RunState::held_weight` above this value is a violation of
/// mutual exclusion.
const EXCLUSIVE_WEIGHT: u64 = 1 << 16;
const READER_WEIGHT: u64 = 1;
const PERMIT_WEIGHT: u64 = EXCLUSIVE_WEIGHT / SEMAPHORE_LIMIT as u64;
/// Locks on distinct paths do not conflict, so they add no weight.
const UNSHARED_PATH_WEIGHT: u64 = 0;

const SEMAPHORE_LIMIT: usize = 4;
/// The mean number of acquires of the read-write lock per acquire of its write lock.
const ACQUIRES_PER_WRITE: u8 = 10;
const NODE_DATA_SIZE: usize = 100;
/// The time for a successor's latch to create its node and to watch the leader's node.
const SUCCESSOR_QUEUE_DELAY: Duration = Duration::from_millis(30);
const TREE_NODE_COUNT: usize = 200;
const NODES_PER_SUBTREE: usize = 20;

/// Runs one iteration, and returns the duration of its timed part. The timed part of a lock
/// iteration is the acquire.
pub type Iteration = Box<dyn Fn() -> BoxFuture<'static, Duration> + Send>;

/// The state that the tasks of one run share.
#[derive(Default)]
pub struct RunState {
    pub root_path: String,
    hold_duration: Duration,
    held_weight: AtomicU64,
    /// The greatest fencing token of all recorded grants.
    max_token: AtomicU64,
    /// The greatest fencing token of the recorded exclusive grants.
    max_exclusive_token: AtomicU64,
    next_path_index: AtomicU64,
}

impl RunState {
    pub fn new(root_path: String, hold_duration_ms: u64) -> Arc<Self> {
        Arc::new(Self {
            root_path,
            hold_duration: Duration::from_millis(hold_duration_ms),
            ..Self::default()
        })
    }

    fn build_child_path(&self, name: &str) -> String {
        format!("{}/{name}", self.root_path)
    }

    fn allocate_path(&self) -> String {
        let index = self.next_path_index.fetch_add(1, SeqCst);
        format!("{}/{index}", self.root_path)
    }

    /// Adds `weight` to `held_weight` for `hold_duration`, and panics if the total exceeds
    /// `EXCLUSIVE_WEIGHT`. Returns the acquire latency, measured from `started_at`.
    async fn hold_lock(&self, started_at: Instant, weight: u64) -> Duration {
        let acquire_latency = started_at.elapsed();
        let hold_duration = self.hold_duration;
        let total_weight = self.held_weight.fetch_add(weight, SeqCst) + weight;
        assert!(
            total_weight <= EXCLUSIVE_WEIGHT,
            "holders overlap: their total weight {total_weight} exceeds {EXCLUSIVE_WEIGHT}"
        );
        if !hold_duration.is_zero() {
            // Tokio's timer would round up to the next millisecond, unlike Java's `Thread.sleep`.
            tokio::task::spawn_blocking(move || std::thread::sleep(hold_duration))
                .await
                .unwrap();
        }
        self.held_weight.fetch_sub(weight, SeqCst);
        acquire_latency
    }

    /// Asserts that the fencing token of `grant` exceeds the token of every earlier grant that
    /// conflicts with `weight`. Very short critical sections rarely overlap even with a defective
    /// lock, but their tokens would be out of order.
    fn assert_token_order(&self, grant: &Held, weight: u64) {
        let token = u64::from(grant.fencing_token());
        let previous_max_token = self.max_token.fetch_max(token, SeqCst);
        let max_conflicting_token = match weight {
            EXCLUSIVE_WEIGHT => {
                previous_max_token.max(self.max_exclusive_token.swap(token, SeqCst))
            }
            READER_WEIGHT => self.max_exclusive_token.load(SeqCst),
            _ => return,
        };
        assert!(
            token > max_conflicting_token,
            "fencing token {token} is not greater than {max_conflicting_token}, the token of an \
             earlier conflicting grant"
        );
    }

    async fn acquire_and_hold_lock(
        &self,
        acquisition: impl Future<Output = Result<Guard>>,
        weight: u64,
    ) -> Result<(Duration, Guard)> {
        let started_at = Instant::now();
        let guard = acquisition.await?;
        self.assert_token_order(&guard, weight);
        Ok((self.hold_lock(started_at, weight).await, guard))
    }
}

pub fn create_zk_curator_iteration(
    kind: WorkloadKind,
    clients: &[Curator],
    run_state: &Arc<RunState>,
) -> Iteration {
    let clients = Arc::<[_]>::from(clients);
    let run_state = run_state.clone();
    let counter = DistributedAtomicLong::new(&clients[0], run_state.build_child_path("n")).unwrap();
    Box::new(move || {
        let clients = clients.clone();
        let run_state = run_state.clone();
        let counter = counter.clone();
        async move {
            run_iteration(kind, &clients, &counter, &run_state)
                .await
                .unwrap()
        }
        .boxed()
    })
}

async fn run_iteration(
    kind: WorkloadKind,
    clients: &[Curator],
    counter: &DistributedAtomicLong,
    run_state: &RunState,
) -> Result<Duration> {
    let client = &clients[0];
    let create_mutex = || InterProcessMutex::new(client, run_state.build_child_path("m"));
    let started_at = Instant::now();
    let critical_section = async |grant| {
        run_state.assert_token_order(&grant, EXCLUSIVE_WEIGHT);
        Ok::<_, Error>(run_state.hold_lock(started_at, EXCLUSIVE_WEIGHT).await)
    };
    let (acquire_latency, guard) = match kind {
        WorkloadKind::Mutex | WorkloadKind::AwaitedRelease => {
            run_state
                .acquire_and_hold_lock(create_mutex()?.acquire(), EXCLUSIVE_WEIGHT)
                .await?
        }
        WorkloadKind::WithLock => return create_mutex()?.with_lock(critical_section).await,
        WorkloadKind::Reentrant => {
            return ReentrantMutex::new(client, run_state.build_child_path("m"))?
                .with_lock(critical_section)
                .await;
        }
        WorkloadKind::TraitObject => {
            let lock: &dyn InterProcessLock = &create_mutex()?;
            run_state
                .acquire_and_hold_lock(lock.acquire(), EXCLUSIVE_WEIGHT)
                .await?
        }
        WorkloadKind::NewPath => {
            let mutex = InterProcessMutex::new(client, run_state.allocate_path())?;
            run_state
                .acquire_and_hold_lock(mutex.acquire(), UNSHARED_PATH_WEIGHT)
                .await?
        }
        WorkloadKind::Semaphore => {
            let semaphore = InterProcessSemaphore::new(
                client,
                run_state.build_child_path("s"),
                SEMAPHORE_LIMIT,
            )?;
            run_state
                .acquire_and_hold_lock(semaphore.acquire(), PERMIT_WEIGHT)
                .await?
        }
        WorkloadKind::ReadWrite => {
            let read_write_lock =
                InterProcessReadWriteLock::new(client, run_state.build_child_path("rw"))?;
            let (lock, weight) = if fastrand::u8(..ACQUIRES_PER_WRITE) == 0 {
                (read_write_lock.write_lock(), EXCLUSIVE_WEIGHT)
            } else {
                (read_write_lock.read_lock(), READER_WEIGHT)
            };
            run_state
                .acquire_and_hold_lock(lock.acquire(), weight)
                .await?
        }
        WorkloadKind::MultiLock => {
            let multi_lock = InterProcessMultiLock::new(
                client,
                ["a", "b", "c"].map(|name| run_state.build_child_path(name)),
            )?;
            run_state
                .acquire_and_hold_lock(multi_lock.acquire(), EXCLUSIVE_WEIGHT)
                .await?
        }
        WorkloadKind::NodeOperations => {
            let path = client
                .create(run_state.allocate_path())
                .data([0; NODE_DATA_SIZE])
                .await?
                .path;
            client
                .set_data(&path, client.get_data(&path).await?.0)
                .await?;
            return client.delete(&path).await.map(|()| started_at.elapsed());
        }
        WorkloadKind::Failover => {
            return measure_failover(client, &clients[1], &run_state.build_child_path("e")).await;
        }
        WorkloadKind::DoubleBarrier => {
            let path = run_state.allocate_path();
            let enter_and_leave_barrier = async |client| {
                DistributedDoubleBarrier::new(client, &path, clients.len())?
                    .enter()
                    .await?
                    .leave()
                    .await
            };
            return futures::future::try_join_all(clients.iter().map(enter_and_leave_barrier))
                .await
                .map(|_| started_at.elapsed());
        }
        WorkloadKind::Counter => {
            return counter.increment().await.map(|_| started_at.elapsed());
        }
        WorkloadKind::RecursiveDelete => {
            return measure_recursive_delete(client, &run_state.build_child_path("t")).await;
        }
    };
    if kind == WorkloadKind::AwaitedRelease {
        guard.release().await?;
    }
    Ok(acquire_latency)
}

/// Starts a latch at `path` on each of `leader_client` and `successor_client`. Returns the time
/// from the drop of the leader's latch until the successor has leadership.
async fn measure_failover(
    leader_client: &Curator,
    successor_client: &Curator,
    path: &str,
) -> Result<Duration> {
    let leader_latch = LeaderLatch::start(leader_client, path, "")?;
    leader_latch.await_leadership().await?;
    let successor_latch = LeaderLatch::start(successor_client, path, "")?;
    tokio::time::sleep(SUCCESSOR_QUEUE_DELAY).await;
    let started_at = Instant::now();
    drop(leader_latch);
    successor_latch.await_leadership().await?;
    let failover_duration = started_at.elapsed();
    successor_latch.close().await.map(|()| failover_duration)
}

/// Creates `TREE_NODE_COUNT` nodes under `root_path`, and measures their recursive delete.
async fn measure_recursive_delete(client: &Curator, root_path: &str) -> Result<Duration> {
    let build_path = |index| {
        if index % NODES_PER_SUBTREE == 0 {
            format!("{root_path}/{}", index / NODES_PER_SUBTREE)
        } else {
            format!("{root_path}/{}/{index}", index / NODES_PER_SUBTREE)
        }
    };
    let data = client.default_data();
    (0..TREE_NODE_COUNT)
        .fold(
            client.transaction().create(root_path, &data),
            |transaction, index| transaction.create(build_path(index), &data),
        )
        .await?;
    let started_at = Instant::now();
    client
        .delete(root_path)
        .deleting_children_if_needed()
        .await
        .map(|()| started_at.elapsed())
}

/// Creates an iteration of one committed write, which is the minimum cost of a grant.
pub fn create_baseline_iteration(client: &zk::Client, run_state: &Arc<RunState>) -> Iteration {
    wrap_iteration(client, run_state, |client, run_state| async move {
        let started_at = Instant::now();
        client
            .set_data(&run_state.root_path, b"", None)
            .await
            .unwrap();
        started_at.elapsed()
    })
}

/// Creates an iteration that acquires the lock of `zookeeper-client` and releases it by drop.
pub fn create_zookeeper_client_iteration(
    client: &zk::Client,
    run_state: &Arc<RunState>,
) -> Iteration {
    wrap_iteration(client, run_state, |client, run_state| async move {
        let parent = run_state.build_child_path("m");
        let started_at = Instant::now();
        let container_options = zk::CreateMode::Container.with_acls(Acls::anyone_all());
        let options = LockOptions::new(Acls::anyone_all())
            .with_ancestor_options(container_options)
            .unwrap();
        let _lock = client
            .lock(
                LockPrefix::new_curator(&parent, "lock-").unwrap(),
                b"",
                options,
            )
            .await
            .unwrap();
        run_state.hold_lock(started_at, EXCLUSIVE_WEIGHT).await
    })
}

fn wrap_iteration<F>(
    client: &zk::Client,
    run_state: &Arc<RunState>,
    run_iteration: fn(zk::Client, Arc<RunState>) -> F,
) -> Iteration
where
    F: Future<Output = Duration> + Send + 'static,
{
    let client = client.clone();
    let run_state = run_state.clone();
    Box::new(move || run_iteration(client.clone(), run_state.clone()).boxed())
}
