//! Tests lock holders whose process is killed, paused or out of file descriptors.

use std::time::{Duration, Instant};

use futures::future::join_all;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};
use test_support::{ChildProcess, LockType, TestFixture, await_with_timeout};
use zk_curator_recipes::Guard;
use zk_curator_test::FaultyLink;

use crate::{read_command, spawn_role};

const SESSION_TIMEOUT: Duration = Duration::from_secs(6);

fn build_lock_path(lock_type: LockType) -> String {
    format!("/{lock_type:?}")
}

/// Acquires a lock of each type, and prints the greatest fencing token. For each command, prints
/// how many guards are still held and how many of their fenced writes commit.
pub async fn run_holder(connect_string: &str) {
    let client = TestFixture::builder_with_retries(connect_string)
        .session_timeout(SESSION_TIMEOUT)
        .connect()
        .await
        .unwrap();
    let guards = join_all(LockType::ALL.map(|lock_type| {
        lock_type
            .create_lock(&client, &build_lock_path(lock_type))
            .acquire_owned()
    }))
    .await;
    let max_token = guards.iter().map(|guard| guard.fencing_token()).max();
    println!("{}", max_token.unwrap());
    while read_command().await.is_some() {
        let held_guard_count = guards.iter().filter(|guard| guard.is_held()).count();
        let write_results = join_all(
            guards
                .iter()
                .map(|guard| guard.transaction().set_data("/", "stale").into_future()),
        )
        .await;
        let committed_write_count = write_results.into_iter().flatten().count();
        println!("{held_guard_count} {committed_write_count}");
    }
}

/// Spawns a holder, sends `signal_name` to its process, and waits until a waiter has acquired each
/// of the holder's locks. Returns the holder and the guards of the waiter.
async fn signal_holder_and_acquire_locks(
    fixture: &TestFixture,
    signal_name: &str,
) -> (ChildProcess, Vec<Guard>) {
    let mut holder = spawn_role(&["holder", &fixture.connect_string()]);
    let max_holder_token: i64 = holder.read_line().await.parse().unwrap();
    let lock_count = LockType::ALL.len();
    assert_eq!(
        holder.send_request("report-status").await,
        format!("{lock_count} {lock_count}")
    );
    holder.send_signal(signal_name);
    let started_at = Instant::now();
    let guards = await_with_timeout(join_all(LockType::ALL.map(|lock_type| {
        lock_type
            .conflicting_type()
            .create_lock(&fixture.admin, &build_lock_path(lock_type))
            .acquire_owned()
    })))
    .await;
    println!(
        "waiter granted {:.2?} after the holder received SIG{signal_name}",
        started_at.elapsed()
    );
    assert!(
        guards
            .iter()
            .all(|guard| guard.fencing_token() > max_holder_token.into())
    );
    (holder, guards)
}

pub async fn locks_are_granted_to_waiter_after_holder_is_killed() {
    let fixture = TestFixture::new().await;
    drop(signal_holder_and_acquire_locks(&fixture, "KILL").await);
    fixture.wait_for_cleanup().await;
}

/// A paused process cannot receive an early loss notification, so the first `is_held()` call after
/// the process resumes must return false.
pub async fn paused_holder_reports_loss_and_is_fenced_on_resume() {
    let fixture = TestFixture::new().await;
    let (mut holder, _guards) = signal_holder_and_acquire_locks(&fixture, "STOP").await;
    holder.send_line("report-status").await;
    holder.send_signal("CONT");
    assert_eq!(holder.read_line().await, "0 0");
}

/// Holds a lock with a file descriptor limit of 0, so that every connect fails immediately. In that
/// state, the reconnect loop of `zookeeper-client` spins indefinitely after 1.4 session timeouts.
/// Prints the loss reason, and then the CPU seconds used after the loss.
pub async fn run_holder_with_exhausted_descriptors(connect_string: &str) {
    let client = TestFixture::builder_with_retries(connect_string)
        .session_timeout(SESSION_TIMEOUT / 2)
        .connect()
        .await
        .unwrap();
    let guard = LockType::Mutex
        .create_lock(&client, "/l")
        .acquire_owned()
        .await;
    let descriptor_limit = getrlimit(Resource::Nofile);
    let zero_descriptor_limit = Rlimit {
        current: Some(0),
        ..descriptor_limit
    };
    setrlimit(Resource::Nofile, zero_descriptor_limit).unwrap();
    println!("descriptors-exhausted");
    println!("{:?}", guard.lost().await);

    let read_cpu_seconds = || clock_gettime(ClockId::ProcessCPUTime).tv_sec;
    let initial_cpu_seconds = read_cpu_seconds();
    // `SESSION_TIMEOUT` is twice the session timeout of `client`, so the sleep is long enough for a
    // busy loop to start and increase the CPU time.
    tokio::time::sleep(SESSION_TIMEOUT).await;
    setrlimit(Resource::Nofile, descriptor_limit).unwrap();
    let second_lock = LockType::Mutex.create_lock(&client, "/again");
    let second_guard = second_lock.acquire_owned().await;
    drop(guard);
    drop(second_guard);
    drop(second_lock);
    println!("{}", read_cpu_seconds() - initial_cpu_seconds);
}

pub async fn reconnect_does_not_spin_when_connects_fail_immediately() {
    let fixture = TestFixture::new().await;
    let proxy = FaultyLink::start(fixture.server.address()).unwrap();
    let mut holder = spawn_role(&[
        "holder-without-descriptors",
        &(proxy.connect_string() + &fixture.chroot),
    ]);
    holder.read_line().await;
    proxy.reset();
    assert_eq!(holder.read_line().await, "Unconfirmed");
    let cpu_seconds: i64 = holder.read_line().await.parse().unwrap();
    assert!(
        cpu_seconds <= 1,
        "the holder used {cpu_seconds} s of CPU time while reconnecting, expected at most 1 s"
    );
}
