//! Tests acquires and releases that a cancellation or an outage interrupts.

use std::task::Poll;
use std::time::{Duration, Instant};

use futures::FutureExt;
use test_support::{
    LockType, TestFixture, await_with_timeout, expect_error_kind, test_every_lock_type, wait_until,
};
use zk_curator_recipes::{Curator, ErrorKind, retry};
use zk_curator_test::{Direction, FaultyLink, Operation};

test_every_lock_type!(
    cancel_leaves_no_node_after_any_poll,
    release_completes_in_background_after_reconnect,
    acquire_leaves_no_node_when_retries_are_exhausted,
    deadlines_hold_under_network_faults,
    fenced_transaction_is_not_sent_after_release,
);

async fn cancel_leaves_no_node_after_any_poll(lock_type: LockType) {
    let fixture = TestFixture::new().await;
    let client = fixture.connect_client().await;
    for poll_count in 1.. {
        let path = format!("/{poll_count}/l");
        let lock = lock_type.create_lock(&client, &path);
        let mut acquire_future = lock.acquire();
        let mut remaining_poll_count = poll_count;
        let poll_limited_acquire = std::future::poll_fn(|cx| {
            let poll_result = acquire_future.poll_unpin(cx);
            remaining_poll_count -= 1;
            if remaining_poll_count == 0 || poll_result.is_ready() {
                Poll::Ready(poll_result.is_ready())
            } else {
                Poll::Pending
            }
        });
        let is_finished = await_with_timeout(poll_limited_acquire).await;
        drop(acquire_future);
        let conflicting_lock = lock_type
            .conflicting_type()
            .create_lock(&fixture.admin, &path);
        drop(await_with_timeout(conflicting_lock.acquire_owned()).await);
        fixture.wait_for_cleanup().await;
        if is_finished {
            return;
        }
    }
}

/// Connects a client with no retries and a connection timeout of 500 ms. `connection_timeout` would
/// also bound `connect`, so this function uses `start` and `wait_until_connected` instead.
async fn connect_without_retries(fixture: &TestFixture) -> (Curator, FaultyLink) {
    let proxy = FaultyLink::start(fixture.server.address()).unwrap();
    let builder = Curator::builder(proxy.connect_string() + &fixture.chroot)
        .connection_timeout(Duration::from_secs(1) / 2);
    let client = builder
        .retry_policy(retry::RetryNTimes::new(0, Duration::ZERO))
        .start()
        .unwrap();
    await_with_timeout(client.wait_until_connected())
        .await
        .unwrap();
    (client, proxy)
}

async fn release_completes_in_background_after_reconnect(lock_type: LockType) {
    let fixture = TestFixture::new().await;
    let (client, proxy) = connect_without_retries(&fixture).await;
    let guard = lock_type.create_lock(&client, "/l").acquire_owned().await;
    let waiter_task = fixture
        .spawn_contender(
            lock_type
                .conflicting_type()
                .create_lock(&fixture.admin, "/l")
                .acquire_owned(),
        )
        .await;
    proxy.cut();
    let result = await_with_timeout(guard.release()).await;
    assert_eq!(expect_error_kind(result), ErrorKind::ConnectionLoss);
    proxy.heal();
    drop(await_with_timeout(waiter_task).await.unwrap());

    // The earlier release must not affect a new grant.
    client.wait_until_connected().await.unwrap();
    lock_type
        .create_lock(&client, "/l")
        .acquire_owned()
        .await
        .transaction()
        .await
        .unwrap();
}

async fn acquire_leaves_no_node_when_retries_are_exhausted(lock_type: LockType) {
    let fixture = TestFixture::new().await;
    let (client, proxy) = connect_without_retries(&fixture).await;
    proxy.refuse_connections();
    proxy.drop_reply(|request| {
        request.operation == Operation::Create && request.path.contains("_c_")
    });
    fixture.admin.create("/l").await.unwrap();
    let result = await_with_timeout(lock_type.create_lock(&client, "/l").acquire()).await;
    assert_eq!(expect_error_kind(result), ErrorKind::ConnectionLoss);
    assert!(!fixture.list_ephemeral_nodes().await.is_empty());
    proxy.heal();
    fixture.wait_for_cleanup().await;
}

async fn deadlines_hold_under_network_faults(lock_type: LockType) {
    let assert_deadlines = async |inject_fault: fn(&FaultyLink)| {
        let fixture = TestFixture::new().await;
        // Only their deadlines can end `acquire_timeout` and `try_acquire`: `retry_policy` is
        // unlimited, and `session_timeout` is longer than the test.
        let proxy = FaultyLink::start(fixture.server.address()).unwrap();
        let builder = Curator::builder(proxy.connect_string() + &fixture.chroot)
            .session_timeout(Duration::from_secs(120));
        let builder = builder
            .connection_timeout(Duration::from_secs(1))
            .retry_policy(retry::RetryForever::new(Duration::from_secs(100)).unwrap());
        let client = builder.start().unwrap();
        client.wait_until_connected().await.unwrap();
        inject_fault(&proxy);
        let lock = lock_type.create_lock(&client, "/l");
        let started_at = Instant::now();
        let (timed_acquire_result, try_acquire_result) = await_with_timeout(futures::future::join(
            lock.acquire_timeout(Duration::from_secs(1)),
            lock.try_acquire(),
        ))
        .await;
        let error_kinds = [timed_acquire_result, try_acquire_result].map(expect_error_kind);
        assert_eq!(error_kinds, [ErrorKind::ConnectionLoss; 2]);
        assert!(started_at.elapsed() < Duration::from_secs(10));
        proxy.heal();
        wait_until(async || client.is_responsive()).await;
        fixture.wait_for_cleanup().await;
    };
    let block_both_directions = |proxy: &FaultyLink| proxy.silence(Direction::Both);
    tokio::join!(
        assert_deadlines(FaultyLink::cut),
        assert_deadlines(block_both_directions),
        assert_deadlines(|proxy| proxy.silence(Direction::ToClient))
    );
}

async fn fenced_transaction_is_not_sent_after_release(lock_type: LockType) {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let guard = lock_type.create_lock(&client, "/l").acquire_owned().await;
    proxy.cut();
    wait_until(async || !client.is_responsive()).await;
    let mut pending_transaction = guard.transaction().create("/late", "").into_future();
    assert!((&mut pending_transaction).now_or_never().is_none());
    drop(guard);
    proxy.take_traffic();
    proxy.heal();
    let result = await_with_timeout(pending_transaction).await;
    assert_eq!(expect_error_kind(result), ErrorKind::LockLost);
    let traffic = proxy.take_traffic();
    assert!(!traffic.operations.contains_key(&Operation::Transaction));
}
