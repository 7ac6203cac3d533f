//! Measures each lock's grant rate with `CALLER_COUNT` callers, before and after the client's
//! connection stalls.
//!
//! The command-line arguments select the rows whose name contains any argument.

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use test_support::{AnyLock, LockType};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use zk_curator_recipes::{Curator, InterProcessSemaphore};
use zk_curator_test::{Direction, FaultyLink, ServerOptions, TestingCluster, TestingServer};

const CALLER_COUNT: u32 = 2000;
/// Each caller times out at least once during `STALL_DURATION`.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(4);
const SHORT_ACQUIRE_TIMEOUT: Duration = Duration::from_millis(250);
const STALL_DURATION: Duration = Duration::from_secs(5);
const RECOVERY_DURATION: Duration = Duration::from_secs(2);
const SAMPLE_DURATION: Duration = Duration::from_secs(2);
/// A row is flagged if `rate_after_recovery / rate_before_stall` is below this value. A smaller
/// decrease may be noise.
const MIN_RECOVERED_RATIO: f64 = 0.7;
const SEMAPHORE_LIMIT: usize = 10;

#[derive(Clone, Copy, Debug)]
enum LoadPattern {
    /// Each caller starts one call per `ACQUIRE_TIMEOUT`.
    Paced,
    /// Like `Paced`, with `SHORT_ACQUIRE_TIMEOUT`. The queued calls are then all close to their
    /// deadline.
    ShortTimeout,
    /// Each caller starts its next call immediately.
    Saturated,
}

#[derive(Clone, Copy)]
enum LockUnderTest {
    Standard(LockType),
    /// One permit of a semaphore that has `SEMAPHORE_LIMIT` permits.
    SinglePermit,
}

impl LockUnderTest {
    fn format_label(self) -> String {
        match self {
            Self::Standard(LockType::Semaphore) => "Semaphore, 2 of 2 permits".into(),
            Self::Standard(lock_type) => format!("{lock_type:?}"),
            Self::SinglePermit => format!("Semaphore, 1 of {SEMAPHORE_LIMIT} permits"),
        }
    }

    fn create_lock(self, client: &Curator) -> AnyLock {
        let path = format!("/{}", client.session_id().unwrap());
        match self {
            Self::Standard(lock_type) => lock_type.create_lock(client, &path),
            Self::SinglePermit => AnyLock(Arc::new(
                InterProcessSemaphore::new(client, path, SEMAPHORE_LIMIT).unwrap(),
            )),
        }
    }
}

struct GrantRates {
    rate_before_stall: f64,
    rate_after_recovery: f64,
}

#[tokio::main]
async fn main() -> ExitCode {
    let name_filters: Vec<_> = std::env::args()
        .skip(1)
        .filter(|argument| argument != "--bench")
        .collect();
    let options = ServerOptions::default().for_benchmarks();
    let standalone_server = TestingServer::start_with(options.clone()).await.unwrap();
    let cluster = TestingCluster::start_with(options).await.unwrap();
    let follower_index = (cluster.leader().await.unwrap() + 1) % cluster.servers().len();
    let locks = LockType::ALL
        .map(LockUnderTest::Standard)
        .into_iter()
        .chain([LockUnderTest::SinglePermit]);

    let mut flagged_row_count = 0;
    println!("| Servers | Load | Lock | Before /s | After /s | Ratio |\n|---|---|---|--:|--:|--:|");
    for (setup_name, server) in [
        ("standalone", &standalone_server),
        ("ensemble", &cluster.servers()[follower_index]),
    ] {
        for load_pattern in [
            LoadPattern::Paced,
            LoadPattern::ShortTimeout,
            LoadPattern::Saturated,
        ] {
            for lock in locks.clone() {
                let row_name = format!("{setup_name} | {load_pattern:?} | {}", lock.format_label());
                if !name_filters.is_empty()
                    && !name_filters.iter().any(|filter| row_name.contains(filter))
                {
                    continue;
                }
                let GrantRates {
                    rate_before_stall,
                    rate_after_recovery,
                } = measure_rates(server, lock, load_pattern).await;
                let recovered_ratio = rate_after_recovery / rate_before_stall;
                let has_recovered =
                    rate_before_stall > 0.0 && recovered_ratio >= MIN_RECOVERED_RATIO;
                flagged_row_count += usize::from(!has_recovered);
                let flag = if has_recovered { "" } else { " !" };
                println!(
                    "| {row_name} | {rate_before_stall:.0} | {rate_after_recovery:.0} \
                     | {recovered_ratio:.2}{flag} |"
                );
            }
        }
    }
    println!(
        "\n{flagged_row_count} rows did not recover to {MIN_RECOVERED_RATIO} times their rate \
         before the stall"
    );
    ExitCode::from(u8::from(flagged_row_count > 0))
}

async fn measure_rates(
    server: &TestingServer,
    lock: LockUnderTest,
    load_pattern: LoadPattern,
) -> GrantRates {
    let proxy = FaultyLink::start(server.address()).unwrap();
    let client = Curator::builder(proxy.connect_string())
        .connect()
        .await
        .unwrap();
    let lock = lock.create_lock(&client);
    let grant_count = Arc::new(AtomicUsize::new(0));
    let mut callers = JoinSet::new();
    for caller_index in 0..CALLER_COUNT {
        let first_call_at = Instant::now() + ACQUIRE_TIMEOUT * caller_index / CALLER_COUNT;
        callers.spawn(run_caller(
            lock.clone(),
            load_pattern,
            first_call_at,
            grant_count.clone(),
        ));
    }
    let measure_rate = async || {
        grant_count.store(0, Relaxed);
        sleep(SAMPLE_DURATION).await;
        grant_count.load(Relaxed) as f64 / SAMPLE_DURATION.as_secs_f64()
    };

    sleep(ACQUIRE_TIMEOUT).await;
    let rate_before_stall = measure_rate().await;
    proxy.silence(Direction::Both);
    sleep(STALL_DURATION).await;
    proxy.heal();
    sleep(RECOVERY_DURATION).await;
    let rate_after_recovery = measure_rate().await;
    callers.shutdown().await;
    client.close().await;
    GrantRates {
        rate_before_stall,
        rate_after_recovery,
    }
}

async fn run_caller(
    lock: AnyLock,
    load_pattern: LoadPattern,
    mut next_call_at: Instant,
    grant_count: Arc<AtomicUsize>,
) {
    let (timeout, call_interval) = match load_pattern {
        LoadPattern::Paced => (ACQUIRE_TIMEOUT, ACQUIRE_TIMEOUT),
        LoadPattern::ShortTimeout => (SHORT_ACQUIRE_TIMEOUT, ACQUIRE_TIMEOUT),
        LoadPattern::Saturated => (ACQUIRE_TIMEOUT, Duration::ZERO),
    };
    loop {
        sleep_until(next_call_at).await;
        let is_granted = lock.acquire_timeout(timeout).await.is_ok();
        grant_count.fetch_add(usize::from(is_granted), Relaxed);
        next_call_at += call_interval;
    }
}
