//! Tests re-entry through scopes, through an `Owner`, and through a scope with an `Owner`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures::FutureExt;
use futures::future::BoxFuture;
use test_support::{
    AnyLock, LockType, SHORT_TIMEOUT, TestFixture, await_with_timeout, expect_error_kind,
};
use zk_curator_recipes::{Curator, Error, ErrorKind, Held, Owner, ReentrantMutex, Result};

struct ReentrantFixture {
    fixture: TestFixture,
    mutex: ReentrantMutex,
    conflicting_lock: AnyLock,
}

async fn create_fixture() -> ReentrantFixture {
    let fixture = TestFixture::new().await;
    let mutex = ReentrantMutex::new(&fixture.admin, "/l").unwrap();
    let conflicting_lock = LockType::Mutex.create_lock(&fixture.connect_client().await, "/l");
    ReentrantFixture {
        fixture,
        mutex,
        conflicting_lock,
    }
}

/// Runs two `with_lock` scopes concurrently on mutexes from `create_mutex`, and panics if the scope
/// bodies overlap. Each body awaits a `sync` on `client`.
async fn run_sibling_scopes(
    create_mutex: impl Fn() -> ReentrantMutex,
    client: &Curator,
) -> Result<()> {
    let active_body_count = AtomicUsize::new(0);
    let run_body = async |_| {
        assert_eq!(active_body_count.fetch_add(1, SeqCst), 0);
        create_mutex()
            .with_lock(async |_| client.sync("/").await)
            .await?;
        Ok::<_, Error>(active_body_count.fetch_sub(1, SeqCst))
    };
    let first_mutex = create_mutex();
    let second_mutex = create_mutex();
    tokio::try_join!(
        first_mutex.with_lock(run_body),
        second_mutex.with_lock(run_body)
    )
    .map(drop)
}

#[tokio::test]
async fn owner_guards_are_counted_and_last_guard_releases_lock() {
    let ReentrantFixture {
        fixture,
        mutex,
        conflicting_lock,
    } = create_fixture().await;
    let owner = Owner::new();
    let first_guard = mutex.acquire(&owner).await.unwrap();
    let second_guard = mutex.try_acquire(&owner.clone()).await.unwrap();
    let third_guard = ReentrantMutex::new(&fixture.admin, "/l/")
        .unwrap()
        .acquire_timeout(&owner, SHORT_TIMEOUT)
        .await
        .unwrap();
    let hold_count = mutex.hold_count(&owner);
    let third_token = third_guard.fencing_token();
    let node_count = fixture.list_ephemeral_nodes().await.len();
    assert_eq!(
        (hold_count, third_token, node_count),
        (3, first_guard.fencing_token(), 1)
    );
    assert_eq!(
        expect_error_kind(mutex.try_acquire(&Owner::new()).await),
        ErrorKind::TimedOut
    );

    first_guard.release().await.unwrap();
    drop(third_guard);
    assert_eq!(
        (second_guard.is_held(), second_guard.hold_count()),
        (true, 1)
    );
    assert_eq!(
        expect_error_kind(conflicting_lock.try_acquire().await),
        ErrorKind::TimedOut
    );
    second_guard.release().await.unwrap();
    assert!(mutex.hold_count(&owner) == 0 && conflicting_lock.try_acquire().await.is_ok());
}

#[tokio::test]
async fn recursion_reenters_through_any_mutex_instance() {
    const RECURSION_DEPTH: usize = 20;

    fn lock_recursively(client: &Curator, remaining_depth: usize) -> BoxFuture<'_, Result<usize>> {
        let run_body = move |grant: Held| async move {
            if remaining_depth == 1 {
                Ok(grant.hold_count())
            } else {
                lock_recursively(client, remaining_depth - 1).await
            }
        };
        Box::pin(async move { ReentrantMutex::new(client, "/l")?.with_lock(run_body).await })
    }
    let fixture = TestFixture::new().await;
    let hold_count = await_with_timeout(lock_recursively(&fixture.admin, RECURSION_DEPTH))
        .await
        .unwrap();
    assert_eq!(hold_count, RECURSION_DEPTH);
    fixture.wait_for_cleanup().await;
}

#[tokio::test]
async fn joined_sibling_scopes_are_serialized() {
    let ReentrantFixture { fixture, mutex, .. } = create_fixture().await;
    let run_siblings = async |_| run_sibling_scopes(|| mutex.clone(), &fixture.admin).await;
    await_with_timeout(run_sibling_scopes(|| mutex.clone(), &fixture.admin))
        .await
        .unwrap();
    await_with_timeout(mutex.with_lock(run_siblings))
        .await
        .unwrap();
    let other_mutex = ReentrantMutex::new(&fixture.admin, "/other").unwrap();
    await_with_timeout(other_mutex.with_lock(run_siblings))
        .await
        .unwrap();
}

#[tokio::test]
async fn sibling_scope_times_out_while_waiting_for_scope_lock() {
    let ReentrantFixture {
        fixture: _fixture,
        mutex,
        ..
    } = create_fixture().await;
    let outer_scope = mutex.with_lock(async |_| {
        let wait_indefinitely = async |_| std::future::pending::<Result<()>>().await;
        tokio::select! {
            biased;
            result = mutex.with_lock(wait_indefinitely) => result,
            result = mutex.with_lock_timeout(SHORT_TIMEOUT, async |_| Ok(())) => result,
        }
    });
    assert_eq!(
        expect_error_kind(await_with_timeout(outer_scope).await),
        ErrorKind::TimedOut
    );
}

#[tokio::test]
async fn task_spawned_inside_scope_waits_as_separate_contender() {
    let ReentrantFixture { fixture, mutex, .. } = create_fixture().await;
    let scope = mutex.with_lock(async |grant| {
        let mutex = mutex.clone();
        let task = fixture.spawn_contender(async move {
            mutex
                .with_lock(async |_| Ok::<_, Error>(grant.is_held()))
                .await
        });
        Ok::<_, Error>([task.await])
    });
    let [task] = scope.await.unwrap();
    assert!(!await_with_timeout(task).await.unwrap().unwrap());
}

#[tokio::test]
async fn scope_reenters_under_guard_only_for_same_owner() {
    let ReentrantFixture {
        fixture: _fixture,
        mutex,
        ..
    } = create_fixture().await;
    let owner = Owner::new();
    let _guard = mutex.acquire(&owner).await.unwrap();
    let get_nested_hold_count = async |_| {
        mutex
            .with_lock(async |grant| Ok::<_, Error>(grant.hold_count()))
            .await
    };
    let hold_count = await_with_timeout(mutex.for_owner(&owner).with_lock(get_nested_hold_count))
        .await
        .unwrap();
    assert_eq!(hold_count, 3);
    let second_guard = mutex.acquire(&owner).await.unwrap();
    let hold_count = await_with_timeout(second_guard.run(get_nested_hold_count))
        .await
        .unwrap();
    assert_eq!(hold_count, 3);
    let result = mutex
        .with_lock_timeout(SHORT_TIMEOUT, get_nested_hold_count)
        .await;
    assert_eq!(expect_error_kind(result), ErrorKind::TimedOut);
}

#[tokio::test]
async fn guard_of_scope_owner_outlives_scope() {
    let ReentrantFixture {
        fixture: _fixture,
        mutex,
        conflicting_lock,
    } = create_fixture().await;
    let scope = mutex.with_lock(async |grant| {
        assert_eq!(
            expect_error_kind(mutex.acquire(&Owner::new()).await),
            ErrorKind::WouldDeadlock
        );
        mutex.acquire(grant.owner()).await
    });
    let guard = await_with_timeout(scope).await.unwrap();
    assert!(guard.is_held() && conflicting_lock.try_acquire().await.is_err());
    guard.release().await.unwrap();
    assert!(conflicting_lock.try_acquire().await.is_ok());
}

#[tokio::test]
async fn concurrent_acquires_of_one_owner_share_node_after_first_acquire_is_cancelled() {
    let ReentrantFixture {
        fixture,
        mutex,
        conflicting_lock,
    } = create_fixture().await;
    let owner = Owner::new();
    let conflicting_guard = conflicting_lock.acquire_owned().await;
    let owner_lock = AnyLock(Arc::new(mutex.for_owner(&owner)));
    let first_acquire = fixture.spawn_contender(owner_lock.acquire_owned()).await;
    let queued_nodes = fixture.list_ephemeral_nodes().await;
    let mut later_acquires = Box::pin(futures::future::join(
        owner_lock.acquire_owned(),
        owner_lock.acquire_owned(),
    ));
    assert!((&mut later_acquires).now_or_never().is_none());
    first_acquire.abort();
    assert!(first_acquire.await.unwrap_err().is_cancelled());

    drop(conflicting_guard);
    let (second_guard, third_guard) = await_with_timeout(later_acquires).await;
    assert_eq!(
        (mutex.hold_count(&owner), second_guard.node_paths()),
        (2, third_guard.node_paths())
    );
    assert!(queued_nodes.contains(&second_guard.node_paths()[0]));
}

#[tokio::test]
async fn reentry_fails_after_loss() {
    let ReentrantFixture {
        fixture,
        mutex,
        conflicting_lock,
    } = create_fixture().await;
    let owner = Owner::new();
    let guard = mutex.acquire(&owner).await.unwrap();
    fixture.expire_session(&fixture.admin).await;
    let conflicting_guard = conflicting_lock.acquire_owned().await;
    assert_eq!(
        expect_error_kind(mutex.acquire(&owner).await),
        ErrorKind::LockLost
    );
    assert_eq!(
        expect_error_kind(mutex.for_owner(&owner).with_lock(async |_| Ok(())).await),
        ErrorKind::LockLost
    );
    drop((guard, conflicting_guard));
    let new_guard = await_with_timeout(mutex.acquire(&owner)).await.unwrap();
    assert!(new_guard.is_held());
}
