//! Tests Java interoperability of the locks: Java Curator and zk-curator contend on the same paths.

use std::io::Write;
use std::iter::repeat_n;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::join_all;
use test_support::{
    AnyLock, ChildProcess, LockType, TestFixture, await_with_timeout, spawn_java, wait_until,
};
use zk_curator_recipes::{
    InterProcessMutex, InterProcessReadWriteLock, InterProcessSemaphore, request_revocation,
};

async fn spawn_lock_peer(fixture: &TestFixture) -> ChildProcess {
    spawn_java(&[
        "-XX:TieredStopAtLevel=1",
        "LockPeer",
        &fixture.connect_string(),
    ])
    .await
}

/// The weight of an exclusive holder. If the total weight of all holders exceeds
/// `EXCLUSIVE_WEIGHT`, mutual exclusion is violated.
const EXCLUSIVE_WEIGHT: i64 = 100;
/// The weight of one of the semaphore's two permits.
const PERMIT_WEIGHT: i64 = EXCLUSIVE_WEIGHT / 2;
const READER_WEIGHT: i64 = 1;
/// The length of the library name, `java` or `rust`, that starts each line of the history file.
const LIBRARY_NAME_LENGTH: usize = 4;
/// The contenders stop when `count_library_runs` exceeds `MIN_LIBRARY_RUN_COUNT`.
const MIN_LIBRARY_RUN_COUNT: usize = 60;

#[derive(Clone)]
struct Contender {
    lock: AnyLock,
    weight: i64,
}

fn get_weight(lock_type: LockType) -> i64 {
    if lock_type == LockType::Read {
        READER_WEIGHT
    } else {
        EXCLUSIVE_WEIGHT
    }
}

/// Counts the runs of consecutive lines that one library wrote. Each line of `history` starts with
/// `java` or `rust`.
fn count_library_runs(history: &str) -> usize {
    let libraries: Vec<_> = history
        .lines()
        .map(|line| line.get(..LIBRARY_NAME_LENGTH))
        .collect();
    libraries
        .chunk_by(|previous_library, next_library| previous_library == next_library)
        .count()
}

#[tokio::test]
async fn java_and_rust_alternate_without_overlap_on_every_lock_type() {
    let fixture = TestFixture::new().await;
    let mut peers = [
        spawn_lock_peer(&fixture).await,
        spawn_lock_peer(&fixture).await,
    ];
    for lock_type in LockType::ALL {
        let path = format!("/{lock_type:?}");
        let temp_directory = tempfile::tempdir().unwrap();
        let history_path = temp_directory.path().join("history");
        let history_file = std::fs::File::options()
            .create(true)
            .append(true)
            .open(&history_path)
            .unwrap();

        for (peer, lock_type) in peers
            .iter_mut()
            .zip([lock_type, lock_type.conflicting_type()])
        {
            let weight = if lock_type == LockType::Semaphore {
                PERMIT_WEIGHT
            } else {
                get_weight(lock_type)
            };
            peer.send_line(format!(
                "contend {lock_type:?} {path} {} {weight}",
                history_path.display()
            ))
            .await;
        }

        let mut rust_contenders =
            [lock_type, lock_type.conflicting_type()].map(|lock_type| Contender {
                lock: lock_type.create_lock(&fixture.admin, &path),
                weight: get_weight(lock_type),
            });
        if lock_type == LockType::Semaphore {
            let semaphore = InterProcessSemaphore::new(&fixture.admin, &path, 2).unwrap();
            rust_contenders[1] = Contender {
                lock: AnyLock(Arc::new(semaphore)),
                weight: PERMIT_WEIGHT,
            };
        }
        // With several local waiters, a semaphore exchanges the waiters' mutex nodes concurrently.
        let copies_per_contender = match lock_type {
            LockType::Semaphore | LockType::SemaphoreMutex => 4,
            _ => 1,
        };
        let rust_contenders = rust_contenders
            .into_iter()
            .flat_map(|contender| repeat_n(contender, copies_per_contender));
        let contend_until_stopped = async |Contender { lock, weight }| {
            while !history_path.with_file_name("stop").exists() {
                let _guard = lock.acquire_owned().await;
                (&history_file)
                    .write_all(format!("rust {weight}\n").as_bytes())
                    .unwrap();
                fixture.admin.sync("/").await.unwrap();
                (&history_file)
                    .write_all(format!("rust -{weight}\n").as_bytes())
                    .unwrap();
            }
        };
        let read_history = || std::fs::read_to_string(&history_path).unwrap();
        let stop_after_alternations = async {
            wait_until(async || count_library_runs(&read_history()) > MIN_LIBRARY_RUN_COUNT).await;
            std::fs::write(history_path.with_file_name("stop"), "").unwrap();
        };
        await_with_timeout(futures::future::join(
            join_all(rust_contenders.map(contend_until_stopped)),
            stop_after_alternations,
        ))
        .await;
        for peer in &mut peers {
            assert_eq!(peer.read_line().await, "ok");
        }

        let mut held_weight = 0;
        for line in read_history().lines() {
            held_weight += line[LIBRARY_NAME_LENGTH + 1..].parse::<i64>().unwrap();
            assert!(
                held_weight <= EXCLUSIVE_WEIGHT,
                "{lock_type:?}: total weight {held_weight} exceeds {EXCLUSIVE_WEIGHT} at {line:?}"
            );
        }
        assert_eq!(held_weight, 0);
    }
}

#[tokio::test]
async fn downgrade_blocks_writer_of_other_library() {
    let fixture = TestFixture::new().await;
    let mut java_peer = spawn_lock_peer(&fixture).await;
    let read_write_lock = InterProcessReadWriteLock::new(&fixture.admin, "/l").unwrap();

    java_peer.send_request("acquire Write /l").await;
    let writer = fixture
        .spawn_contender(
            LockType::Write
                .create_lock(&fixture.admin, "/l")
                .acquire_owned(),
        )
        .await;
    java_peer.send_request("acquire Read /l").await;
    java_peer.send_request("release Write /l").await;
    wait_until(async || {
        let watched_paths = fixture.list_watched_paths().await;
        watched_paths.iter().any(|path| path.contains("__READ__"))
    })
    .await;
    assert!(!writer.is_finished());
    java_peer.send_request("release Read /l").await;
    let write_guard = await_with_timeout(writer).await.unwrap();

    java_peer.send_line("acquire Write /l").await;
    fixture.wait_for_node_count(2).await;
    let read_guard = write_guard.downgrade().unwrap();
    // A second watch on the read node proves that Java Curator's writer has listed that node and is
    // still waiting.
    let count_watchers = async || {
        let watch_report = fixture.server.command("wchc").await.unwrap();
        watch_report.matches(&read_guard.node_paths()[0]).count()
    };
    wait_until(async || {
        read_guard.node_paths()[0].contains("__READ__")
            && count_watchers().await == 2
            && fixture.list_ephemeral_nodes().await.len() == 2
    })
    .await;
    let participants = read_write_lock.participants().await.unwrap();
    let holder_flags: Vec<_> = participants
        .iter()
        .map(|participant| participant.is_holder)
        .collect();
    assert_eq!(holder_flags, [true, false]);
    drop(read_guard);
    assert_eq!(java_peer.read_line().await, "ok");
}

#[tokio::test]
async fn contenders_can_be_listed_and_revoked_across_libraries() {
    let fixture = TestFixture::new().await;
    let mut java_peer = spawn_lock_peer(&fixture).await;
    let mutex = InterProcessMutex::new(&fixture.admin, "/l").unwrap();
    java_peer.send_request("make-revocable Mutex /l").await;
    java_peer.send_request("acquire Mutex /l").await;
    let waiter = fixture
        .spawn_contender(
            LockType::Mutex
                .create_lock(&fixture.admin, "/l")
                .acquire_owned(),
        )
        .await;
    let queue_paths: Vec<_> = mutex
        .participants()
        .await
        .unwrap()
        .into_iter()
        .map(|participant| participant.path)
        .collect();
    let java_listing = java_peer.send_request("list-participants Mutex /l").await;
    assert_eq!(java_listing, queue_paths.join(" "));
    assert_eq!(queue_paths.len(), 2);

    request_revocation(&fixture.admin, &queue_paths[0])
        .await
        .unwrap();
    java_peer.send_request("await-revocation Mutex /l").await;
    java_peer.send_request("release Mutex /l").await;
    let guard = await_with_timeout(waiter).await.unwrap();
    assert_eq!(
        java_peer.send_request("try-acquire Mutex /l").await,
        "false"
    );
    java_peer
        .send_request(format!("request-revocation Mutex /l {}", queue_paths[1]))
        .await;
    await_with_timeout(guard.revocation_requested()).await;

    let semaphore = InterProcessSemaphore::new(&fixture.admin, "/s", 2).unwrap();
    let read_lock = InterProcessReadWriteLock::new(&fixture.admin, "/rw")
        .unwrap()
        .read_lock();
    let _permit = semaphore.acquire().await.unwrap();
    let _read_guard = read_lock.acquire().await.unwrap();
    for (lock_arguments, participants_future) in [
        ("Semaphore /s", semaphore.participants().boxed()),
        ("Read /rw", read_lock.participants().boxed()),
    ] {
        java_peer
            .send_request(format!("acquire {lock_arguments}"))
            .await;
        let java_listing = java_peer
            .send_request(format!("list-participants {lock_arguments}"))
            .await;
        let participants = participants_future.await.unwrap();
        assert_eq!(participants.len(), 2);
        for participant in &participants {
            assert!(participant.is_holder);
            assert!(java_listing.contains(participant.name.as_str()));
        }
    }
}
