//! Tests the margin between a lock's loss and the next grant (early loss notification), when the
//! connection is restored immediately after the loss.

use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::join_all;
use test_support::{AnyLock, LockType, TestFixture, await_with_timeout};
use zk_curator_recipes::{
    Curator, Guard, InterProcessMultiLock, InterProcessMutex, InterProcessReadWriteLock, Loss,
};
use zk_curator_test::{Direction, FaultyLink};

const SESSION_TIMEOUT: Duration = Duration::from_secs(6);

async fn connect_holder(fixture: &TestFixture) -> (Curator, FaultyLink) {
    fixture
        .connect_through_proxy_with(|builder| builder.session_timeout(SESSION_TIMEOUT))
        .await
}

/// Causes `guard` to lose its lock, restores the connection through `proxy`, and passes `guard` to
/// `release_guard`. Asserts that `next_lock` is granted at least `SESSION_TIMEOUT / 5` after the
/// loss.
async fn assert_margin_after_reconnect(
    proxy: &FaultyLink,
    guard: Guard,
    next_lock: AnyLock,
    release_guard: impl AsyncFnOnce(Guard),
) {
    // The server still receives requests, so the session survives and only the client can delete
    // the node of `guard`.
    proxy.silence(Direction::ToClient);
    assert_eq!(await_with_timeout(guard.lost()).await, Loss::Unconfirmed);
    let lost_at = Instant::now();
    proxy.heal();
    let time_to_grant = next_lock.acquire_owned().map(|_guard| lost_at.elapsed());
    let (margin, ()) =
        await_with_timeout(futures::future::join(time_to_grant, release_guard(guard))).await;
    assert!(
        margin >= SESSION_TIMEOUT / 5,
        "the loss margin is {margin:?}, expected at least SESSION_TIMEOUT ({SESSION_TIMEOUT:?}) / 5"
    );
}

#[tokio::test]
async fn loss_margin_holds_when_lost_guard_is_dropped() {
    let assert_margin_for_lock_type = async |lock_type: LockType| {
        let fixture = TestFixture::new().await;
        let (holder, proxy) = connect_holder(&fixture).await;
        let guard = lock_type.create_lock(&holder, "/l").acquire_owned().await;
        let next_lock = lock_type
            .conflicting_type()
            .create_lock(&fixture.admin, "/l");
        assert_margin_after_reconnect(&proxy, guard, next_lock, async |guard| drop(guard)).await;
    };
    join_all(LockType::ALL.map(assert_margin_for_lock_type)).await;
}

#[tokio::test]
async fn loss_margin_holds_for_local_waiter_when_release_is_awaited() {
    let fixture = TestFixture::new().await;
    let (holder, proxy) = connect_holder(&fixture).await;
    let lock = LockType::Mutex.create_lock(&holder, "/l");
    let guard = lock.acquire_owned().await;
    let release_guard = async |guard: Guard| {
        let node_path = guard.node_paths().remove(0);
        guard.release().await.unwrap();
        assert!(!fixture.list_ephemeral_nodes().await.contains(&node_path));
    };
    assert_margin_after_reconnect(&proxy, guard, lock, release_guard).await;
}

#[tokio::test]
async fn loss_margin_holds_when_client_is_closed() {
    let fixture = TestFixture::new().await;
    let (holder, proxy) = connect_holder(&fixture).await;
    let guard = LockType::Mutex
        .create_lock(&holder, "/l")
        .acquire_owned()
        .await;
    let close_client = async |_guard| {
        holder.wait_until_connected().await.unwrap();
        holder.close().await;
    };
    let next_lock = LockType::Mutex.create_lock(&fixture.admin, "/l");
    assert_margin_after_reconnect(&proxy, guard, next_lock, close_client).await;
}

#[tokio::test]
async fn loss_margin_holds_for_reader_when_lost_writer_would_downgrade() {
    let fixture = TestFixture::new().await;
    let (holder, proxy) = connect_holder(&fixture).await;
    let lock = InterProcessReadWriteLock::new(&holder, "/l").unwrap();
    let write_guard = lock.write_lock().acquire().await.unwrap();
    let read_guard = lock
        .read_lock()
        .for_owner(write_guard.owner())
        .acquire()
        .await
        .unwrap();
    let release_guard = async |guard| {
        drop(guard);
        // A downgrade of `write_guard` would be complete after two `sync` round trips.
        holder.sync("/").await.unwrap();
        holder.sync("/").await.unwrap();
        drop(read_guard);
    };
    let next_lock = LockType::Read.create_lock(&fixture.admin, "/l");
    assert_margin_after_reconnect(&proxy, write_guard, next_lock, release_guard).await;
}

/// Acquires a multi-lock of `/a` through `first_client` and `/b` through `second_client`.
async fn acquire_multi_lock(first_client: &Curator, second_client: &Curator) -> Guard {
    let first_member = Box::new(InterProcessMutex::new(first_client, "/a").unwrap());
    let second_member = Box::new(InterProcessMutex::new(second_client, "/b").unwrap());
    InterProcessMultiLock::from_locks(vec![first_member, second_member])
        .unwrap()
        .acquire()
        .await
        .unwrap()
}

#[tokio::test]
async fn loss_margin_holds_for_multi_lock_member_of_connected_client() {
    let fixture = TestFixture::new().await;
    let (holder, proxy) = connect_holder(&fixture).await;
    let guard = acquire_multi_lock(&holder, &fixture.connect_client().await).await;
    let next_lock = LockType::Mutex.create_lock(&fixture.admin, "/b");
    assert_margin_after_reconnect(&proxy, guard, next_lock, async |guard| drop(guard)).await;
}

#[tokio::test]
async fn loss_margin_holds_for_multi_lock_member_when_connected_client_is_closed() {
    let fixture = TestFixture::new().await;
    let (holder, proxy) = connect_holder(&fixture).await;
    let connected_client = fixture.connect_client().await;
    let guard = acquire_multi_lock(&holder, &connected_client).await;
    let close_client = async |guard| {
        drop(guard);
        connected_client.close().await;
    };
    let next_lock = LockType::Mutex.create_lock(&fixture.admin, "/b");
    assert_margin_after_reconnect(&proxy, guard, next_lock, close_client).await;
}
