//! Tests that locks are granted to thousands of callers after a stall on an ensemble.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use test_support::{LockType, TestFixture, await_with_timeout, count_requests, wait_until};
use tokio::task::JoinSet;
use zk_curator_test::{Direction, FaultyLink, Operation, TestingCluster};

use super::CALL_COUNT;

/// The number of times that each caller times out during the stall.
const TIMEOUT_COUNT: usize = 3;
const ACQUIRE_TIMEOUT: Duration = Duration::from_millis(250);

#[tokio::test(flavor = "multi_thread")]
async fn every_lock_type_grants_all_callers_after_stall() {
    let cluster = TestingCluster::start().await.unwrap();
    let follower_index = (cluster.leader().await.unwrap() + 1) % cluster.servers().len();
    let follower = &cluster.servers()[follower_index];
    let proxy = FaultyLink::start(follower.address()).unwrap();
    let client = TestFixture::builder_with_retries(proxy.connect_string())
        .connect()
        .await
        .unwrap();
    for lock_type in LockType::ALL {
        let lock = lock_type.create_lock(&client, &format!("/{lock_type:?}"));
        drop(lock.acquire_owned().await);
        proxy.silence(Direction::Both);
        let timed_out_count = Arc::new(AtomicUsize::new(0));
        let mut caller_tasks = JoinSet::new();
        for _ in 0..CALL_COUNT {
            let lock = lock.clone();
            let timed_out_count = timed_out_count.clone();
            caller_tasks.spawn(async move {
                for _ in 0..TIMEOUT_COUNT {
                    assert!(lock.acquire_timeout(ACQUIRE_TIMEOUT).await.is_err());
                }
                timed_out_count.fetch_add(1, Relaxed);
                drop(lock.acquire_owned().await);
            });
        }
        wait_until(async || timed_out_count.load(Relaxed) == CALL_COUNT).await;
        proxy.take_traffic();
        proxy.heal();
        await_with_timeout(caller_tasks.join_all()).await;

        // A semaphore's caller has up to three nodes. The calls that timed out add at most the
        // requests that were in flight.
        let nodes_per_call = match lock_type {
            LockType::Semaphore => 3,
            LockType::SemaphoreMutex | LockType::Multi => 2,
            _ => 1,
        };
        let traffic = proxy.take_traffic();
        assert!(
            count_requests(&traffic, Operation::Create) < (nodes_per_call + 1) * CALL_COUNT,
            "{lock_type:?} sent at least {} creates per call for {CALL_COUNT} calls: {traffic:?}",
            nodes_per_call + 1
        );
        wait_until(async || {
            follower
                .command("mntr")
                .await
                .unwrap()
                .contains("zk_ephemerals_count\t0\n")
        })
        .await;
    }
}
