//! Acquires random locks and leaderships, and records each grant.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use test_support::{AnyLock, LockType};
use tokio::time::{sleep, timeout};
use zk_curator_recipes::{
    CreateMode, Guard, Held, InterProcessMultiLock, InterProcessSemaphore, LeaderLatch,
    LeaderSelector, Result, ops,
};

use super::{Behavior, Worker};
use crate::history::{EXCLUSIVE_WEIGHT, GrantRecord, Record, read_monotonic_nanos};

pub const RESOURCE_PATHS: [&str; 7] = ["/a", "/b", "/rw", "/s", "/sm", "/latch", "/selector"];
/// The parent under which holders of `/a` create sequential children in fenced transactions. Each
/// child contains the fencing token, so the children record the commit order of the tokens.
pub const FENCED_LOG_PATH: &str = "/fenced";

const READER_WEIGHT: u32 = 1;
const SEMAPHORE_LIMIT: u32 = 3;
/// The average number of grants of `/a` per write under `FENCED_LOG_PATH`.
const GRANTS_PER_FENCED_WRITE: u8 = 3;
const MAX_ACQUIRE_TIMEOUT: Duration = Duration::from_millis(300);
const MAX_CRITICAL_SECTION_SLEEP_MS: u64 = 50;
const RECORD_INTERVAL: Duration = Duration::from_millis(10);

struct LockChoice {
    lock: AnyLock,
    resource_paths: Vec<&'static str>,
    weight: u32,
}

fn create_records(grant: &Held, resource_paths: &[&str], weight: u32) -> Vec<GrantRecord> {
    let create_record = |resource_path: &&str| {
        let token = grant.fencing_token_of(resource_path).unwrap().into();
        GrantRecord {
            resource: (*resource_path).into(),
            weight,
            token,
            granted_at: read_monotonic_nanos(),
            last_held_at: 0,
        }
    };
    resource_paths.iter().map(create_record).collect()
}

impl Worker {
    pub(super) async fn run_lock_iteration(&self, rng: &mut Rng) -> Result<()> {
        let client = &self.client;
        // On average, 10% of the iterations use the latch, 10% use the selector, and 80% use a
        // lock.
        match rng.u8(..10) {
            0 => {
                let latch = LeaderLatch::start(client, "/latch", "")?;
                let leadership = latch.await_leadership().await?;
                let records = create_records(&leadership, &["/latch"], EXCLUSIVE_WEIGHT);
                self.run_critical_section(&leadership, records, rng).await
            }
            1 => {
                let run_leader_task = async |grant| {
                    let records = create_records(&grant, &["/selector"], EXCLUSIVE_WEIGHT);
                    self.run_critical_section(&grant, records, rng).await
                };
                LeaderSelector::new(client, "/selector", "")?
                    .lead(run_leader_task)
                    .await
            }
            _ => self.acquire_random_lock(rng).await,
        }
    }

    fn choose_lock(&self, rng: &mut Rng) -> Result<LockChoice> {
        let client = &self.client;
        let mutex_path = ["/a", "/b"][rng.usize(..2)];
        let permit_count = rng.u32(1..=SEMAPHORE_LIMIT);
        let create_choice = |lock_type: LockType, path: &'static str, weight| LockChoice {
            lock: lock_type.create_lock(client, path),
            resource_paths: vec![path],
            weight,
        };
        Ok(match rng.u8(..8) {
            0 => create_choice(LockType::Mutex, mutex_path, EXCLUSIVE_WEIGHT),
            1 => create_choice(LockType::Reentrant, mutex_path, EXCLUSIVE_WEIGHT),
            2 => LockChoice {
                lock: AnyLock(Arc::new(InterProcessMultiLock::new(client, ["/b", "/a"])?)),
                resource_paths: vec!["/a", "/b"],
                weight: EXCLUSIVE_WEIGHT,
            },
            3 | 4 => create_choice(LockType::Read, "/rw", READER_WEIGHT),
            5 => create_choice(LockType::Write, "/rw", EXCLUSIVE_WEIGHT),
            6 => create_choice(LockType::SemaphoreMutex, "/sm", EXCLUSIVE_WEIGHT),
            _ => {
                let semaphore = InterProcessSemaphore::new(client, "/s", SEMAPHORE_LIMIT as usize)?
                    .leases(permit_count as usize)?;
                LockChoice {
                    lock: AnyLock(Arc::new(semaphore)),
                    resource_paths: vec!["/s"],
                    weight: EXCLUSIVE_WEIGHT / SEMAPHORE_LIMIT * permit_count,
                }
            }
        })
    }

    async fn acquire_random_lock(&self, rng: &mut Rng) -> Result<()> {
        let LockChoice {
            lock,
            resource_paths,
            weight,
        } = self.choose_lock(rng)?;
        // On average, 10% of the acquires do not wait, 60% have a timeout, and 30% have no timeout.
        let guard = match rng.u8(..10) {
            0 => lock.try_acquire().await?,
            1..=6 => {
                lock.acquire_timeout(MAX_ACQUIRE_TIMEOUT.mul_f64(rng.f64()))
                    .await?
            }
            _ => lock.acquire().await?,
        };
        let records = create_records(&guard, &resource_paths, weight);
        if self.behavior == Behavior::Defective {
            drop(guard);
            return self
                .run_critical_section(&Guard::custom(0, ()).0, records, rng)
                .await;
        }
        if resource_paths[0] == "/a" && rng.u8(..GRANTS_PER_FENCED_WRITE) == 0 {
            let log_entry =
                ops::Op::create(format!("{FENCED_LOG_PATH}/"), records[0].token.to_string());
            guard
                .transaction()
                .op(log_entry.mode(CreateMode::PersistentSequential))
                .await?;
        }
        self.run_critical_section(&guard, records.clone(), rng)
            .await?;
        if resource_paths[0] == "/rw" && weight == EXCLUSIVE_WEIGHT && rng.bool() {
            let read_record = GrantRecord {
                weight: READER_WEIGHT,
                granted_at: read_monotonic_nanos(),
                ..records[0].clone()
            };
            let read_guard = guard.downgrade()?;
            return self
                .run_critical_section(&read_guard, vec![read_record], rng)
                .await;
        }
        if rng.bool() {
            guard.release().await
        } else {
            Ok(())
        }
    }

    /// Runs a critical section, and appends `records` to `history` every `RECORD_INTERVAL`
    /// while `grant` is held. The critical section needs a server response, so a disconnected
    /// holder continues to record until `grant` reports the loss.
    async fn run_critical_section(
        &self,
        grant: &Held,
        mut records: Vec<GrantRecord>,
        rng: &mut Rng,
    ) -> Result<()> {
        let mut critical_section = std::pin::pin!(async {
            sleep(Duration::from_millis(
                rng.u64(..MAX_CRITICAL_SECTION_SLEEP_MS),
            ))
            .await;
            self.client.sync("/").await
        });
        let first_record_id = fastrand::u64(..u64::MAX / 2);
        let mut is_finished = false;
        loop {
            let checked_at = read_monotonic_nanos();
            grant.ensure_held()?;
            for (record_id, record) in (first_record_id..).zip(&mut records) {
                record.last_held_at = checked_at;
                self.history
                    .write_record(record_id, Record::Grant(record.clone()));
            }
            if is_finished {
                return Ok(());
            }
            is_finished = timeout(RECORD_INTERVAL, &mut critical_section)
                .await
                .is_ok();
        }
    }
}
