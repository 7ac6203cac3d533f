//! Defines the calls that a Rust worker makes. `ChaosWorker.java` uses the same paths.

pub mod barriers;
mod counter;
pub mod locks;
pub mod replicas;

use std::path::Path;
use std::time::Duration;

use fastrand::Rng;
use serde::{Deserialize, Serialize};
use test_support::LockType;
use tokio::sync::OnceCell;
use zk_curator_recipes::{
    CachedAtomic, CreateMode, Curator, DistributedAtomicLong, LeaderObserver, PersistentWatcher,
    Result,
};

use self::replicas::{REPLICATED_PATH, Replicas, View};
use crate::history::HistoryWriter;

const LEAKED_MEMORY_SIZE: usize = 8 << 20;
const LEAKED_NODE_COUNT: usize = 10;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Behavior {
    Correct,
    /// Deliberately violates each guarantee, to test the checkers.
    Defective,
}

#[derive(Clone, Copy, Debug)]
pub enum Workload {
    Locks,
    Counter,
    Barrier,
    DoubleBarrier,
    ReplicaWrites,
    ShortLivedRecipes,
    UniquePaths,
}

impl Workload {
    /// The maximum delay before an iteration.
    pub fn max_delay(self) -> Duration {
        Duration::from_millis(match self {
            Self::Locks => 200,
            Self::Counter | Self::Barrier | Self::ReplicaWrites => 400,
            Self::DoubleBarrier | Self::UniquePaths => 1000,
            Self::ShortLivedRecipes => 3000,
        })
    }
}

pub struct Worker {
    client: Curator,
    history: HistoryWriter,
    behavior: Behavior,
    /// The replicas that run until the process exits.
    replicas: OnceCell<Replicas>,
}

impl Worker {
    pub fn new(client: Curator, history_directory: &Path, behavior: Behavior) -> Self {
        Self {
            client,
            history: HistoryWriter::new(history_directory),
            behavior,
            replicas: OnceCell::new(),
        }
    }

    pub async fn run_iteration(&self, workload: Workload, rng: &mut Rng) -> Result<()> {
        match workload {
            Workload::Locks => self.run_lock_iteration(rng).await,
            Workload::Counter => self.call_counter(rng).await,
            Workload::Barrier => self.wait_on_barrier().await,
            Workload::DoubleBarrier => self.use_double_barrier(rng).await,
            Workload::ReplicaWrites => self.get_replicas().await?.write_random_value(rng).await,
            Workload::ShortLivedRecipes => self.use_short_lived_recipes(rng).await,
            Workload::UniquePaths => self.use_unique_path(rng).await,
        }
    }

    pub async fn read_views(&self) -> Vec<View> {
        self.get_replicas().await.unwrap().read_views()
    }

    async fn get_replicas(&self) -> Result<&Replicas> {
        let start_replicas = || Replicas::start(&self.client, REPLICATED_PATH, self.behavior);
        self.replicas.get_or_try_init(start_replicas).await
    }

    /// Starts and drops the background recipes. Their nodes are outside `REPLICATED_PATH`, so a
    /// node that remains is reported as orphaned.
    async fn use_short_lived_recipes(&self, rng: &mut Rng) -> Result<()> {
        let replicas = Replicas::start(&self.client, "/short-lived", self.behavior).await?;
        replicas.write_random_value(rng).await?;
        LeaderObserver::of_latches(&self.client, "/latch")?
            .leader()
            .await?;
        let counter = DistributedAtomicLong::new(&self.client, "/cached-counter")?;
        CachedAtomic::new(counter, 10)?.next().await.map(drop)
    }

    /// Acquires a lock at a new path, so that any state that the client keeps per path accumulates.
    async fn use_unique_path(&self, rng: &mut Rng) -> Result<()> {
        let path = format!("/unique/{}", rng.u64(..));
        if self.behavior == Behavior::Defective {
            self.leak_resources(&path).await?;
        }
        let lock_type = rng.choice(LockType::ALL).unwrap();
        let guard = lock_type.create_lock(&self.client, &path).acquire().await?;
        guard.release().await
    }

    /// Leaks a watch, a thread, a file descriptor, memory and ephemeral nodes.
    async fn leak_resources(&self, path: &str) -> Result<()> {
        let watcher = PersistentWatcher::node(&self.client, path)?;
        let resources = (
            watcher,
            tempfile::tempfile().unwrap(),
            vec![1_u8; LEAKED_MEMORY_SIZE],
        );
        std::thread::spawn(move || {
            let _resources = resources;
            loop {
                std::thread::park();
            }
        });
        for _ in 0..LEAKED_NODE_COUNT {
            let create_builder = self.client.create("/leaked-");
            create_builder.mode(CreateMode::EphemeralSequential).await?;
        }
        Ok(())
    }
}
