//! Tests which children of a lock's parent count as contenders.

use std::time::Duration;

use futures::future::join_all;
use futures::{FutureExt, StreamExt};
use test_support::{LockType, TestFixture, await_with_timeout, test_every_lock_type, wait_until};
use zk_curator_recipes::{ConnectionState, InterProcessMutex, LeaderObserver, path};

test_every_lock_type!(
    nested_lock_does_not_block_outer_lock,
    try_acquire_succeeds_while_own_release_is_pending
);

async fn nested_lock_does_not_block_outer_lock(lock_type: LockType) {
    let client = TestFixture::new().await.admin;
    let protected_name =
        path::escape_segment("_c_0f8fad5b-d9cb-469f-a165-70867728950e-lock-0000000000");
    let mut guards = Vec::new();
    for parent in ["/l", "/l/a", "/l/leases"] {
        for segment in [
            "block-0000000000",
            "__WRIT__0000000000",
            "lease-0000000000",
            &protected_name,
        ] {
            let nested_lock = LockType::Mutex.create_lock(&client, &path::join(parent, segment));
            guards.push(nested_lock.acquire_owned().await);
        }
    }
    let participants = InterProcessMutex::new(&client, "/l")
        .unwrap()
        .participants()
        .await
        .unwrap();
    assert_eq!(participants, []);
    let outer_guard = lock_type
        .create_lock(&client, "/l")
        .try_acquire()
        .await
        .unwrap();
    assert!(outer_guard.is_held());
}

async fn try_acquire_succeeds_while_own_release_is_pending(lock_type: LockType) {
    // `OTHER_LOCK_COUNT` exceeds `MAX_CONCURRENT_DELETES`, the number of deletes that the client
    // sends concurrently.
    const OTHER_LOCK_COUNT: usize = 400;

    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let other_guards = join_all((0..OTHER_LOCK_COUNT).map(|index| {
        LockType::Mutex
            .create_lock(&client, &format!("/{index}"))
            .acquire_owned()
    }))
    .await;
    let guard = lock_type.create_lock(&client, "/l").acquire_owned().await;
    proxy.cut();
    wait_until(async || client.connection_state() == Some(ConnectionState::Suspended)).await;
    // The delete for `guard` is queued behind the deletes for `other_guards`.
    drop(other_guards);
    drop(guard);
    proxy.set_delay(Duration::from_millis(20));
    proxy.heal();
    client.wait_until_connected().await.unwrap();
    let conflicting_lock = lock_type.conflicting_type().create_lock(&client, "/l");
    assert!(conflicting_lock.try_acquire().await.unwrap().is_held());
}

#[tokio::test]
async fn observer_waits_on_watch_when_only_nested_container_exists() {
    const SYNC_COUNT: usize = 50;
    // An observer that polled would send at least one request during each sync.
    const MAX_OBSERVER_REQUEST_COUNT: usize = 10;

    let fixture = TestFixture::new().await;
    let _nested_guard = LockType::Mutex
        .create_lock(&fixture.admin, "/e/lock-0000000000")
        .acquire_owned()
        .await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let mut leader_changes = LeaderObserver::of_selectors(&client, "/e")
        .unwrap()
        .changes();
    assert_eq!(
        await_with_timeout(leader_changes.next())
            .await
            .unwrap()
            .unwrap(),
        None
    );
    let next_leader = tokio::spawn(leader_changes.into_future().map(|(leader, _)| leader));
    for _ in 0..SYNC_COUNT {
        client.sync("/").await.unwrap();
    }
    assert!(proxy.take_traffic().requests() < SYNC_COUNT + MAX_OBSERVER_REQUEST_COUNT);
    let guard = LockType::Mutex
        .create_lock(&fixture.admin, "/e")
        .acquire_owned()
        .await;
    let leader = await_with_timeout(next_leader)
        .await
        .unwrap()
        .unwrap()
        .unwrap()
        .unwrap();
    assert_eq!(leader.token, guard.fencing_token());
}

#[tokio::test]
async fn get_live_children_keeps_sibling_when_dropped_node_name_is_prefix() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let session = client.session().await.unwrap();
    fixture
        .admin
        .create("/d/unique.checkpoint")
        .creating_parents_if_needed()
        .await
        .unwrap();
    proxy.set_delay(Duration::from_millis(20));
    drop(session.create_unique("/d/unique", Default::default()));
    assert_eq!(
        session.get_live_children("/d").await.unwrap(),
        ["unique.checkpoint"]
    );
}

#[tokio::test]
async fn semaphore_try_acquire_succeeds_after_cancelled_acquire() {
    const ITERATION_COUNT: usize = 10;

    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let semaphore = LockType::SemaphoreMutex.create_lock(&client, "/s");
    proxy.set_delay(Duration::from_millis(5));
    for _ in 0..ITERATION_COUNT {
        // After a failed `try_acquire`, later attempts queue on the inner mutex.
        let guard = semaphore.acquire_owned().await;
        semaphore.try_acquire().await.unwrap_err();
        guard.release().await.unwrap();
        let permit_create_fault =
            proxy.silence_after_reply(|request| request.path.contains("/leases"));
        tokio::select! {
            biased;
            _ = permit_create_fault.sprung() => proxy.heal(),
            _ = semaphore.acquire() => proxy.heal(),
        }
        drop(semaphore.try_acquire().await.unwrap());
    }
}
