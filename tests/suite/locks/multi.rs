//! Tests `InterProcessMultiLock` and custom implementations of `InterProcessLock`.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use test_support::{
    LockType, SHORT_TIMEOUT, TestFixture, await_with_timeout, create_world_acl, expect_error_kind,
};
use zk_curator_recipes::{
    Curator, Error, ErrorKind, Guard, InterProcessLock, InterProcessMultiLock, InterProcessMutex,
    InterProcessReadWriteLock, InterProcessSemaphore, Loss, Permission, ReentrantMutex, Result,
    async_trait,
};

/// A lock that succeeds or fails immediately, and records the `timeout` of each acquire.
struct StubLock {
    key: &'static str,
    outcome: StubOutcome,
    recorded_timeouts: Arc<Mutex<Vec<Option<Duration>>>>,
}

enum StubOutcome {
    Grant,
    Fail,
}

#[async_trait]
impl InterProcessLock for StubLock {
    fn key(&self) -> &str {
        self.key
    }

    async fn acquire_within(&self, timeout: Option<Duration>) -> Result<Guard> {
        self.recorded_timeouts.lock().unwrap().push(timeout);
        match self.outcome {
            StubOutcome::Grant => Ok(Guard::custom(1, ()).0),
            StubOutcome::Fail => Err(Error::new(
                ErrorKind::Other,
                "acquire",
                self.key,
                "injected failure",
            )),
        }
    }
}

#[tokio::test]
async fn multi_lock_does_not_deadlock_with_opposite_path_orders() {
    const ACQUIRES_PER_CLIENT: usize = 30;

    let fixture = TestFixture::new().await;
    let acquire_repeatedly = async |client: Curator, paths: [&str; 3]| {
        let multi_lock = InterProcessMultiLock::new(&client, paths).unwrap();
        for _ in 0..ACQUIRES_PER_CLIENT {
            assert_eq!(multi_lock.acquire().await.unwrap().node_paths().len(), 2);
        }
    };
    // `second_client` addresses the same two lock paths as `first_client`, through a namespace.
    let first_client = fixture.connect_client().await;
    let second_client = fixture
        .connect_client()
        .await
        .using_namespace("ns")
        .unwrap();
    await_with_timeout(futures::future::join(
        acquire_repeatedly(first_client, ["/ns/x", "/ns/y", "/ns/x/"]),
        acquire_repeatedly(second_client, ["/y", "/x", "/y"]),
    ))
    .await;
}

#[tokio::test]
async fn multi_lock_acquires_mixed_and_nested_members_in_path_order() {
    let client = TestFixture::new().await.admin;
    let nested_multi_lock = InterProcessMultiLock::new(&client, ["/d", "/a"]).unwrap();
    let read_lock = InterProcessReadWriteLock::new(&client, "/c")
        .unwrap()
        .read_lock();
    let semaphore = InterProcessSemaphore::new(&client, "/b", 2).unwrap();
    let multi_lock = InterProcessMultiLock::from_locks(vec![
        Box::new(nested_multi_lock),
        Box::new(read_lock),
        Box::new(semaphore),
    ])
    .unwrap();
    let guard = multi_lock.acquire().await.unwrap();
    let tokens = ["/a", "/b", "/c", "/d"].map(|path| guard.fencing_token_of(path).unwrap());
    assert!(tokens.is_sorted() && guard.fencing_token() == tokens[0]);
    let other_reader = LockType::Read.create_lock(&client, "/c");
    assert!(other_reader.try_acquire().await.is_ok());

    let duplicate_result =
        InterProcessMultiLock::from_locks(vec![Box::new(multi_lock.clone()), Box::new(multi_lock)]);
    assert_eq!(
        [
            expect_error_kind(duplicate_result),
            expect_error_kind(InterProcessMultiLock::from_locks(Vec::new()))
        ],
        [ErrorKind::InvalidInput; 2]
    );
}

#[tokio::test]
async fn acquire_stops_at_first_failure_and_releases_earlier_members() {
    let fixture = TestFixture::new().await;
    let recorded_timeouts = Arc::<Mutex<Vec<_>>>::default();
    let create_stub = |key, outcome| {
        Box::new(StubLock {
            key,
            outcome,
            recorded_timeouts: recorded_timeouts.clone(),
        })
    };
    let mutex = Box::new(InterProcessMutex::new(&fixture.admin, "/l").unwrap());
    let multi_lock = InterProcessMultiLock::from_locks(vec![
        create_stub("c", StubOutcome::Grant),
        create_stub("b", StubOutcome::Fail),
        create_stub("a", StubOutcome::Grant),
        mutex,
    ]);
    let error = multi_lock
        .unwrap()
        .acquire_timeout(Duration::from_secs(60))
        .await
        .unwrap_err();
    assert_eq!(error.path(), Some("b"));
    let timeouts = recorded_timeouts.lock().unwrap().clone();
    assert!(
        timeouts.len() == 2
            && timeouts[1] < timeouts[0]
            && timeouts[0] < Some(Duration::from_secs(60)),
        "expected 2 decreasing acquire timeouts below 60s, got {timeouts:?}"
    );
    fixture.wait_for_cleanup().await;
}

#[tokio::test]
async fn release_continues_after_one_member_fails() {
    let fixture = TestFixture::new().await;
    let guard = InterProcessMultiLock::new(&fixture.admin, ["/a", "/b", "/c"])
        .unwrap()
        .acquire()
        .await
        .unwrap();
    fixture
        .admin
        .set_acl("/b", create_world_acl(Permission::READ))
        .await
        .unwrap();
    assert_eq!(expect_error_kind(guard.release().await), ErrorKind::NoAuth);
    assert_eq!(fixture.list_ephemeral_nodes().await.len(), 1);
}

#[tokio::test]
async fn member_is_reacquired_when_lost_during_wait() {
    let fixture = TestFixture::new().await;
    let predecessor_guard = LockType::Mutex
        .create_lock(&fixture.admin, "/l/b")
        .acquire_owned()
        .await;
    let client = fixture.connect_client().await;
    let waiter = tokio::spawn(LockType::Multi.create_lock(&client, "/l").acquire_owned());
    fixture.wait_for_node_count(3).await;
    fixture.expire_session(&client).await;
    drop(predecessor_guard);
    await_with_timeout(waiter)
        .await
        .unwrap()
        .transaction()
        .await
        .unwrap();
}

#[tokio::test]
async fn reentrant_member_can_be_reentered_inside_scope() {
    let client = TestFixture::new().await.admin;
    let mutex_a = ReentrantMutex::new(&client, "/a").unwrap();
    let mutex_b = ReentrantMutex::new(&client, "/b").unwrap();
    let multi_lock = InterProcessMultiLock::from_locks(vec![
        Box::new(mutex_a.clone()),
        Box::new(mutex_b.clone()),
    ])
    .unwrap();
    let nested_scopes = multi_lock.with_lock(async |_| {
        mutex_a
            .with_lock(async |_| {
                mutex_b
                    .with_lock(async |held_lock| Ok::<_, Error>(held_lock.hold_count()))
                    .await
            })
            .await
    });
    assert_eq!(await_with_timeout(nested_scopes).await.unwrap(), 2);
}

#[tokio::test]
async fn fenced_transaction_fails_when_members_use_two_clients() {
    let fixture = TestFixture::new().await;
    let create_mutex =
        |client: &Curator, path| Box::new(InterProcessMutex::new(client, path).unwrap());
    let multi_lock = InterProcessMultiLock::from_locks(vec![
        create_mutex(&fixture.admin, "/a"),
        create_mutex(&fixture.connect_client().await, "/b"),
    ]);
    let guard = multi_lock.unwrap().acquire().await.unwrap();
    assert_eq!(
        expect_error_kind(guard.transaction().await),
        ErrorKind::InvalidInput
    );
}

#[tokio::test]
async fn custom_guard_reports_revocation_and_loss_from_its_control() {
    let resource = Arc::new(());
    let (guard, guard_control) = Guard::custom(7, resource.clone());
    assert_eq!(
        expect_error_kind(guard.transaction().await),
        ErrorKind::Unsupported
    );
    let scope = guard.run(async |held_lock| {
        guard_control.request_revocation();
        held_lock.revocation_requested().await;
        guard_control.lose(Loss::SessionExpired);
        std::future::pending::<Result<()>>().await
    });
    let error_kind = expect_error_kind(await_with_timeout(scope).await);
    assert_eq!(
        (error_kind, Arc::strong_count(&resource)),
        (ErrorKind::LockLost, 1)
    );
}

#[tokio::test]
async fn try_acquire_shares_one_connection_timeout_across_members() {
    // One member's round trip is shorter than `connection_timeout`, but `MEMBER_COUNT` round trips
    // exceed `connection_timeout`.
    const MEMBER_COUNT: usize = 20;

    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.connection_timeout(Duration::from_secs(2)))
        .await;
    let multi_lock =
        InterProcessMultiLock::new(&client, (0..MEMBER_COUNT).map(|index| format!("/l{index}")))
            .unwrap();
    proxy.set_delay(SHORT_TIMEOUT);
    assert_eq!(
        expect_error_kind(await_with_timeout(multi_lock.try_acquire()).await),
        ErrorKind::ConnectionLoss
    );
    fixture.wait_for_cleanup().await;
}

/// A mutex whose `acquire_within` acquires the lock, then sleeps for `timeout` before it returns.
struct DelayedMutex(InterProcessMutex);

#[async_trait]
impl InterProcessLock for DelayedMutex {
    fn key(&self) -> &str {
        self.0.key()
    }

    async fn acquire_within(&self, timeout: Option<Duration>) -> Result<Guard> {
        let guard = self.0.acquire().await?;
        tokio::time::sleep(timeout.unwrap()).await;
        Ok(guard)
    }
}

#[tokio::test]
async fn multi_lock_skips_remaining_members_near_deadline_only_with_local_waiter() {
    let fixture = TestFixture::new().await;
    let client = fixture.connect_client().await;
    for waiter_count in [0, 1] {
        let mutex = InterProcessMutex::new(&client, "/lock").unwrap();
        let recorded_timeouts = Arc::default();
        let last_member = StubLock {
            key: "stub",
            outcome: StubOutcome::Grant,
            recorded_timeouts: Arc::clone(&recorded_timeouts),
        };
        let multi_lock = InterProcessMultiLock::from_locks(vec![
            Box::new(DelayedMutex(mutex.clone())),
            Box::new(last_member),
        ])
        .unwrap();
        let holder_guard = mutex.acquire().await.unwrap();
        let multi_lock_task = fixture
            .spawn_contender(async move { multi_lock.acquire_timeout(SHORT_TIMEOUT).await })
            .await;
        let mut waiter_tasks = Vec::new();
        for _ in 0..waiter_count {
            let mutex = mutex.clone();
            let acquire = async move { mutex.acquire().await.map(drop) };
            waiter_tasks.push(fixture.spawn_contender(acquire).await);
        }
        // The responses for `participants` follow those of the creates, so the client has queued
        // every contender.
        assert_eq!(mutex.participants().await.unwrap().len(), 2 + waiter_count);
        drop(holder_guard);

        let result = await_with_timeout(multi_lock_task).await.unwrap();
        let expected_error_kind = (waiter_count > 0).then_some(ErrorKind::TimedOut);
        assert_eq!(result.err().map(|error| error.kind()), expected_error_kind);
        assert_eq!(recorded_timeouts.lock().unwrap().len(), 1 - waiter_count);
        for waiter_task in waiter_tasks {
            await_with_timeout(waiter_task).await.unwrap().unwrap();
        }
        fixture.wait_for_node_count(0).await;
    }
}
