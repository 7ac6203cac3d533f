//! Measures the heap usage of 10,000 concurrent locks, and the heap, tasks and watches that remain
//! after a million acquisitions.

use std::alloc::System;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use cap::Cap;
use futures::future::join_all;
use futures::{FutureExt, StreamExt, stream};
use test_support::{LockType, SHORT_TIMEOUT, TestFixture, wait_until};
use tokio::task::JoinHandle;
use zk_curator_recipes::{
    Curator, InterProcessMutex, InterProcessReadWriteLock, InterProcessSemaphore, Owner,
    ReentrantMutex, Result,
};
use zk_curator_test::{ServerOptions, TestingServer};

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

const CONCURRENT_LOCK_COUNT: usize = 10_000;
/// The number of acquisitions that fills the fixed-size buffers and caches.
const WARM_UP_PATH_COUNT: usize = 200_000;
const MEASURED_PATH_COUNT: usize = 1_000_000;
const MAX_CONCURRENT_ACQUIRES: usize = 128;
const LOCK_TYPE_ROTATION_INTERVAL: usize = 20;
const CALLS_PER_TIMEOUT: usize = 100;
const HEAP_SAMPLE_COUNT: usize = 10;

#[derive(Clone, Copy)]
enum LockMethod {
    Acquire,
    WithLockTimeout,
}

impl LockMethod {
    fn name(self) -> &'static str {
        match self {
            Self::Acquire => "acquire",
            Self::WithLockTimeout => "with_lock_timeout",
        }
    }
}

#[tokio::main]
async fn main() {
    let options = ServerOptions::default()
        .for_benchmarks()
        .setting("forceSync", "no")
        .property("znode.container.checkIntervalMs", 1000)
        .property("znode.container.maxPerMinute", i32::MAX);
    let fixture =
        TestFixture::with_server(Arc::new(TestingServer::start_with(options).await.unwrap())).await;
    fixture.admin.create("/l").await.unwrap();

    println!("| Lock | Call | Held | First waiter | Second waiter |\n|---|---|--:|--:|--:|");
    for lock_type in [
        LockType::Mutex,
        LockType::Reentrant,
        LockType::Write,
        LockType::Semaphore,
    ] {
        for method in [LockMethod::Acquire, LockMethod::WithLockTimeout] {
            let cells = measure_bytes_per_contender(&fixture, lock_type, method).await;
            println!(
                "| {lock_type:?} | `{}` | {} |",
                method.name(),
                cells.join(" | ")
            );
        }
    }

    println!("\n| Acquisitions | Heap, KiB | Tasks | Server's watches |\n|--:|--:|--:|--:|");
    let clients = [
        fixture.connect_client().await,
        fixture.connect_client().await,
    ];
    for index_range in [
        0..0,
        0..WARM_UP_PATH_COUNT,
        WARM_UP_PATH_COUNT..WARM_UP_PATH_COUNT + MEASURED_PATH_COUNT,
    ] {
        let lock_tasks = stream::iter(index_range.clone())
            .map(|index| tokio::spawn(lock_distinct_path(clients.clone(), index)))
            .buffer_unordered(MAX_CONCURRENT_ACQUIRES);
        lock_tasks.for_each(async |task| task.unwrap()).await;
        let heap_kib = measure_stable_heap().await / 1024;
        let mut task_count = tokio::runtime::Handle::current()
            .metrics()
            .num_alive_tasks();
        for client in &clients {
            task_count += get_session_task_count(client).await;
        }
        println!(
            "| {} | {heap_kib} | {task_count} | {} |",
            index_range.end,
            fixture.get_watch_count().await
        );
    }
}

/// Parses the task count from the last field of the session's `Debug` output.
async fn get_session_task_count(client: &Curator) -> usize {
    let session_debug = format!("{:?}", client.session().await.unwrap());
    let last_value = session_debug.trim_end_matches(" }").rsplit(' ').next();
    last_value.unwrap().parse().unwrap()
}

/// Queues a holder and two waiters, each from a different client, on each of
/// `CONCURRENT_LOCK_COUNT` paths. Returns the heap bytes per path that each of the three contenders
/// adds.
async fn measure_bytes_per_contender(
    fixture: &TestFixture,
    lock_type: LockType,
    method: LockMethod,
) -> Vec<String> {
    // A semaphore's first waiter has two nodes. `max_request_size` (1 MiB) limits a session to
    // about `CONCURRENT_LOCK_COUNT` ephemeral paths, so those waiters are spread over two clients.
    let first_waiter_client_count = if lock_type == LockType::Semaphore {
        2
    } else {
        1
    };
    let mut client_groups = Vec::new();
    let mut tasks = Vec::with_capacity(3 * CONCURRENT_LOCK_COUNT);
    for client_count in [1, first_waiter_client_count, 1] {
        client_groups.push(join_all((0..client_count).map(|_| fixture.connect_client())).await);
    }
    let mut heap_sizes = vec![measure_stable_heap().await];
    let mut node_count = 0;
    for clients in &client_groups {
        // With the chroot, each path is 36 bytes: the maximum at which the ephemeral paths of
        // `CONCURRENT_LOCK_COUNT` nodes fit in one session's `max_request_size` (1 MiB).
        let spawn_on_path = |(index, client)| {
            spawn_contender(lock_type, method, client, &format!("/l/{index:019}")).unwrap()
        };
        tasks.extend(
            (0..CONCURRENT_LOCK_COUNT)
                .zip(clients.iter().cycle())
                .map(spawn_on_path),
        );
        node_count += clients.len() * CONCURRENT_LOCK_COUNT;
        let expected_report_line = format!("zk_ephemerals_count\t{node_count}\n");
        wait_until(async || {
            let report = fixture.server.command("mntr").await.unwrap();
            report.contains(&expected_report_line)
        })
        .await;
        heap_sizes.push(measure_stable_heap().await);
    }
    assert!(
        !tasks.iter().any(JoinHandle::is_finished),
        "a {lock_type:?} contender task exited before the measurement ended"
    );
    join_all(client_groups.iter().flatten().map(Curator::close)).await;
    tasks.iter().for_each(JoinHandle::abort);
    heap_sizes
        .windows(2)
        .map(|pair| ((pair[1] - pair[0]) / CONCURRENT_LOCK_COUNT).to_string())
        .collect()
}

/// Spawns a task that acquires the lock at `path` and never releases it.
fn spawn_contender(
    lock_type: LockType,
    method: LockMethod,
    client: &Curator,
    path: &str,
) -> Result<JoinHandle<Result<()>>> {
    macro_rules! spawn_lock_task {
        ($lock:expr $(, $owner:expr)?) => {{
            let lock = $lock;
            Ok(match method {
                LockMethod::WithLockTimeout => tokio::spawn(async move {
                    lock.with_lock_timeout(Duration::from_secs(3600), |_| pending()).await
                }),
                LockMethod::Acquire => tokio::spawn(async move {
                    let _guard = lock.acquire($($owner)?).await?;
                    pending().await
                }),
            })
        }};
    }
    match lock_type {
        LockType::Mutex => spawn_lock_task!(InterProcessMutex::new(client, path)?),
        LockType::Reentrant => spawn_lock_task!(ReentrantMutex::new(client, path)?, &Owner::new()),
        LockType::Write => {
            spawn_lock_task!(InterProcessReadWriteLock::new(client, path)?.write_lock())
        }
        _ => spawn_lock_task!(InterProcessSemaphore::new(client, path, 1)?),
    }
}

/// Acquires and releases a lock on a path that is unique to `index`. The lock is a mutex, except at
/// each multiple of `LOCK_TYPE_ROTATION_INTERVAL`, which uses the next of `LockType::ALL`. At each
/// multiple of `CALLS_PER_TIMEOUT`, `waiter_client` also waits and times out.
async fn lock_distinct_path([holder_client, waiter_client]: [Curator; 2], index: usize) {
    let lock_type = if index.is_multiple_of(LOCK_TYPE_ROTATION_INTERVAL) {
        LockType::ALL[index / LOCK_TYPE_ROTATION_INTERVAL % LockType::ALL.len()]
    } else {
        LockType::Mutex
    };
    let path = format!("/l/{index}");
    let _guard = lock_type
        .create_lock(&holder_client, &path)
        .acquire_owned()
        .await;
    if index.is_multiple_of(CALLS_PER_TIMEOUT) {
        let conflicting_lock = lock_type
            .conflicting_type()
            .create_lock(&waiter_client, &path);
        let result = conflicting_lock.acquire_timeout(SHORT_TIMEOUT).await;
        assert!(result.is_err(), "a conflicting acquire of {path} succeeded");
    }
}

/// Returns the allocated bytes once two successive measurements differ by less than
/// `CONCURRENT_LOCK_COUNT` bytes (one byte per lock). Each measurement is the minimum of
/// `HEAP_SAMPLE_COUNT` samples, which excludes the temporary allocations of polling.
async fn measure_stable_heap() -> usize {
    let sample_heap = async |_| {
        tokio::time::sleep(SHORT_TIMEOUT)
            .map(|()| HEAP.allocated())
            .await
    };
    let mut previous_size = 0;
    loop {
        let current_size = stream::iter(0..HEAP_SAMPLE_COUNT)
            .then(sample_heap)
            .fold(usize::MAX, async |min_size, sample| min_size.min(sample))
            .await;
        if current_size.abs_diff(previous_size) < CONCURRENT_LOCK_COUNT {
            return current_size;
        }
        previous_size = current_size;
    }
}
