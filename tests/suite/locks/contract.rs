//! Tests the behavior that all lock types share: at the server's root, under a chroot, and under a
//! chroot with a namespace.

use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use futures::FutureExt;
use futures::future::join_all;
use test_support::{
    AnyLock, LockType, SHORT_TIMEOUT, TestFixture, await_with_timeout, expect_error_kind,
    test_every_lock_type, wait_until,
};
use zk_curator_recipes::{
    Curator, Error, ErrorKind, Guard, Held, InterProcessMultiLock, InterProcessMutex,
    InterProcessReadWriteLock, InterProcessSemaphore, InterProcessSemaphoreMutex, Loss, Owner,
    Participant, ReentrantLock, ReentrantMutex, Result, Watch, request_revocation, session,
};

test_every_lock_type!(
    release_grants_next_waiter,
    grants_exclude_each_other_and_tokens_increase,
    grants_follow_queue_order,
    acquire_deletes_node_on_timeout_or_cancel,
    scope_returns_body_result_and_releases,
    expiry_ends_grant_and_requeues_waiter,
    node_deletion_ends_grant_and_scope,
    waiter_requeues_when_its_node_is_deleted,
    fenced_transaction_commits_only_while_lock_is_held,
    client_close_releases_lock,
    holder_is_notified_of_revocation_request,
    idle_parents_are_deleted,
);

/// A `TestFixture` and two clients that resolve `path` to the same node.
struct ContractFixture {
    fixture: TestFixture,
    clients: [Curator; 2],
    path: String,
}

#[derive(Clone, Copy, PartialEq)]
enum ClientRoot {
    ServerRoot,
    Chroot,
    ChrootAndNamespace,
}

impl ContractFixture {
    async fn new(root: ClientRoot) -> Self {
        let fixture = TestFixture::new().await;
        let create_builder = || match root {
            ClientRoot::ServerRoot => {
                TestFixture::builder_with_retries(fixture.server.connect_string())
            }
            ClientRoot::Chroot => fixture.builder(),
            ClientRoot::ChrootAndNamespace => fixture.builder().namespace("name/space"),
        };
        let clients = [
            create_builder().connect().await.unwrap(),
            create_builder().connect().await.unwrap(),
        ];
        let path_prefix = if root == ClientRoot::ServerRoot {
            &fixture.chroot
        } else {
            ""
        };
        let path = format!("{path_prefix}/locks/l");
        Self {
            fixture,
            clients,
            path,
        }
    }

    async fn create_for_each_root() -> [Self; 3] {
        [
            Self::new(ClientRoot::ServerRoot).await,
            Self::new(ClientRoot::Chroot).await,
            Self::new(ClientRoot::ChrootAndNamespace).await,
        ]
    }

    /// Creates a lock of `lock_type` at `self.path` on `self.clients[0]`.
    fn create_lock(&self, lock_type: LockType) -> AnyLock {
        lock_type.create_lock(&self.clients[0], &self.path)
    }

    /// Creates a lock that conflicts with `lock_type` at `self.path` on `self.clients[1]`.
    fn create_conflicting_lock(&self, lock_type: LockType) -> AnyLock {
        lock_type
            .conflicting_type()
            .create_lock(&self.clients[1], &self.path)
    }
}

async fn release_grants_next_waiter(lock_type: LockType) {
    for setup in ContractFixture::create_for_each_root().await {
        let lock = setup.create_lock(lock_type);
        let conflicting_lock = setup.create_conflicting_lock(lock_type);
        let guard = lock.try_acquire().await.unwrap();
        let held_lock = Held::clone(&guard);
        let loss_future = guard.lost();
        let waiter = setup
            .fixture
            .spawn_contender(conflicting_lock.acquire_owned())
            .await;
        assert!(guard.is_held() && !waiter.is_finished());
        guard.release().await.unwrap();
        assert_eq!(
            (held_lock.is_held(), await_with_timeout(loss_future).await),
            (false, Loss::Released)
        );
        drop(await_with_timeout(waiter).await.unwrap());
        lock.acquire().await.unwrap().release().await.unwrap();
        assert_eq!(setup.fixture.list_ephemeral_nodes().await, [""; 0]);
        setup.fixture.wait_for_cleanup().await;
    }
}

async fn grants_exclude_each_other_and_tokens_increase(lock_type: LockType) {
    const ACQUIRES_PER_CONTENDER: usize = 10;
    // A total weight of at most `EXCLUSIVE_WEIGHT` allows concurrent readers, and no other overlap.
    const EXCLUSIVE_WEIGHT: i64 = 100;
    const READER_WEIGHT: i64 = 1;

    for setup in ContractFixture::create_for_each_root().await {
        let held_weight = &AtomicI64::new(0);
        let last_token = &AtomicI64::new(0);
        let acquire_repeatedly = async |(lock_type, client): (LockType, &Curator)| {
            for _ in 0..ACQUIRES_PER_CONTENDER {
                let guard = lock_type
                    .create_lock(client, &setup.path)
                    .acquire()
                    .await
                    .unwrap();
                let weight = if lock_type == LockType::Read {
                    READER_WEIGHT
                } else {
                    EXCLUSIVE_WEIGHT
                };
                assert!(held_weight.fetch_add(weight, SeqCst) + weight <= EXCLUSIVE_WEIGHT);
                let token = guard.fencing_token().into();
                assert!(last_token.fetch_max(token, SeqCst) < token || lock_type == LockType::Read);
                client.sync("/").await.unwrap();
                held_weight.fetch_sub(weight, SeqCst);
            }
        };
        let contenders = [lock_type, lock_type, lock_type.conflicting_type()]
            .into_iter()
            .flat_map(|lock_type| setup.clients.iter().map(move |client| (lock_type, client)));
        await_with_timeout(join_all(contenders.map(acquire_repeatedly))).await;
        setup.fixture.wait_for_cleanup().await;
    }
}

async fn grants_follow_queue_order(lock_type: LockType) {
    let count_queue_nodes = |node_paths: Vec<String>| {
        node_paths
            .iter()
            .filter(|node_path| !node_path.contains("/leases/"))
            .count()
    };
    for setup in ContractFixture::create_for_each_root().await {
        let fixture = &setup.fixture;
        let grant_order = Arc::new(Mutex::new(Vec::new()));
        let guard = setup.create_lock(lock_type).acquire_owned().await;
        let mut waiters = Vec::new();
        for (index, client_index) in [0, 1, 1, 0, 1].into_iter().enumerate() {
            let acquire_future = lock_type
                .conflicting_type()
                .create_lock(&setup.clients[client_index], &setup.path)
                .acquire_owned();
            let grant_order = grant_order.clone();
            waiters.push(tokio::spawn(
                acquire_future.map(move |_guard| grant_order.lock().unwrap().push(index)),
            ));
            // The order of a semaphore's waiters is determined by their nodes in the inner mutex's
            // queue, so permit nodes are not counted.
            let holder_node_count = count_queue_nodes(guard.node_paths());
            let expected_node_count = holder_node_count + index + 1;
            wait_until(async || {
                count_queue_nodes(fixture.list_ephemeral_nodes().await) == expected_node_count
            })
            .await;
        }
        drop(guard);
        await_with_timeout(join_all(waiters)).await;
        assert_eq!(*grant_order.lock().unwrap(), [0, 1, 2, 3, 4]);
    }
}

async fn acquire_deletes_node_on_timeout_or_cancel(lock_type: LockType) {
    for setup in ContractFixture::create_for_each_root().await {
        let fixture = &setup.fixture;
        let lock = setup.create_lock(lock_type);
        let conflicting_lock = setup.create_conflicting_lock(lock_type);
        let guard = lock.acquire_owned().await;
        let local_conflicting_lock = setup.create_lock(lock_type.conflicting_type());
        for conflicting_lock in [&conflicting_lock, &local_conflicting_lock] {
            assert_eq!(
                expect_error_kind(conflicting_lock.try_acquire().await),
                ErrorKind::TimedOut
            );
            assert_eq!(
                expect_error_kind(conflicting_lock.acquire_timeout(SHORT_TIMEOUT / 4).await),
                ErrorKind::TimedOut
            );
            fixture.wait_for_node_count(guard.node_paths().len()).await;
            fixture
                .spawn_contender(conflicting_lock.acquire_owned())
                .await
                .abort();
            fixture.wait_for_node_count(guard.node_paths().len()).await;
        }
        assert!(guard.is_held());
        guard.release().await.unwrap();
        drop(conflicting_lock.try_acquire().await.unwrap());
        fixture.wait_for_cleanup().await;
    }
}

async fn scope_returns_body_result_and_releases(lock_type: LockType) {
    for setup in ContractFixture::create_for_each_root().await {
        let lock = setup.create_lock(lock_type);
        let conflicting_lock = setup.create_conflicting_lock(lock_type);
        let scope = lock.acquire_owned().await.run(async |held_lock| {
            Ok::<_, Error>((held_lock.is_held(), conflicting_lock.try_acquire().await))
        });
        let (was_held, conflicting_result) = scope.await.unwrap();
        assert!(was_held && expect_error_kind(conflicting_result) == ErrorKind::TimedOut);

        let failed_result = lock
            .acquire_owned()
            .await
            .run(async |_| Err::<(), Box<dyn std::error::Error>>("injected body error".into()))
            .await;
        assert_eq!(
            failed_result.unwrap_err().to_string(),
            "injected body error"
        );
        setup.fixture.wait_for_cleanup().await;
    }
}

async fn expiry_ends_grant_and_requeues_waiter(lock_type: LockType) {
    for setup in ContractFixture::create_for_each_root().await {
        let guard = setup.create_lock(lock_type).acquire_owned().await;
        let acquire_future = setup
            .create_lock(lock_type.conflicting_type())
            .acquire_owned();
        let waiter = setup.fixture.spawn_contender(acquire_future).await;
        setup.fixture.expire_session(&setup.clients[0]).await;
        assert!(matches!(
            guard.loss(),
            Some(Loss::SessionExpired | Loss::NodeDeleted)
        ));
        // The expiry deletes the holder's node, so `waiter` can acquire the lock before the client
        // detects the expiry. In that case `waiter_guard` is no longer held.
        let waiter_guard = await_with_timeout(waiter).await.unwrap();
        guard.release().await.unwrap();
        for node_path in waiter_guard
            .node_paths()
            .iter()
            .filter(|_| waiter_guard.is_held())
        {
            let owner_session_id = setup.clients[0]
                .check_exists(node_path)
                .await
                .unwrap()
                .unwrap()
                .ephemeral_owner;
            assert_eq!(owner_session_id, setup.clients[0].session_id().unwrap().0);
        }
        drop(waiter_guard);
        setup.fixture.wait_for_cleanup().await;
    }
}

async fn node_deletion_ends_grant_and_scope(lock_type: LockType) {
    for setup in ContractFixture::create_for_each_root().await {
        let guard = setup.create_lock(lock_type).acquire_owned().await;
        let loss_future = guard.lost();
        let scope = guard.run(async |held_lock| {
            setup.clients[1]
                .delete(held_lock.node_paths().pop().unwrap())
                .await?;
            std::future::pending::<Result<()>>().await
        });
        let error_kind = expect_error_kind(await_with_timeout(scope).await);
        assert_eq!(
            (error_kind, loss_future.await),
            (ErrorKind::LockLost, Loss::NodeDeleted)
        );
        setup.fixture.wait_for_cleanup().await;
    }
}

async fn waiter_requeues_when_its_node_is_deleted(lock_type: LockType) {
    for setup in ContractFixture::create_for_each_root().await {
        let lock = setup.create_lock(lock_type);
        let conflicting_lock = setup.create_conflicting_lock(lock_type);
        let fixture = &setup.fixture;
        let guard = lock.acquire_owned().await;
        let holder_node_paths = fixture.list_ephemeral_nodes().await;
        let waiter = fixture
            .spawn_contender(conflicting_lock.acquire_owned())
            .await;
        let list_waiter_node_paths = async || {
            fixture
                .list_ephemeral_nodes()
                .await
                .into_iter()
                .filter(|node_path| !holder_node_paths.contains(node_path))
                .collect::<Vec<_>>()
        };
        for node_path in list_waiter_node_paths().await {
            fixture.admin.delete(node_path).quietly().await.unwrap();
        }
        drop(guard);
        let guard = await_with_timeout(waiter).await.unwrap();
        guard.transaction().await.unwrap();
        assert_eq!(
            expect_error_kind(lock.try_acquire().await),
            ErrorKind::TimedOut
        );
    }
}

async fn fenced_transaction_commits_only_while_lock_is_held(lock_type: LockType) {
    for setup in ContractFixture::create_for_each_root().await {
        let lock = setup.create_lock(lock_type);
        let data_path = setup.path.replace("/locks/l", "/data");
        let guard = lock.acquire_owned().await;
        let results = guard.transaction().create(&data_path, "1").await.unwrap();
        assert_eq!(results.len(), 1);
        let late_transaction = guard.transaction().set_data(&data_path, "2");
        drop(guard);
        assert_eq!(
            expect_error_kind(late_transaction.await),
            ErrorKind::LockLost
        );

        let guard = lock.acquire_owned().await;
        setup.clients[1]
            .delete(guard.node_paths().pop().unwrap())
            .await
            .unwrap();
        assert_eq!(
            expect_error_kind(guard.transaction().set_data(&data_path, "3").await),
            ErrorKind::LockLost
        );
        assert_eq!(setup.clients[1].get_data(&data_path).await.unwrap().0, b"1");
    }
}

async fn client_close_releases_lock(lock_type: LockType) {
    for setup in ContractFixture::create_for_each_root().await {
        let lock = setup.create_lock(lock_type);
        let conflicting_lock = setup.create_conflicting_lock(lock_type);
        let guard = lock.acquire_owned().await;
        let held_lock = Held::clone(&guard);
        let waiter = setup
            .fixture
            .spawn_contender(
                conflicting_lock
                    .acquire_owned()
                    .map(move |_guard| held_lock.loss()),
            )
            .await;
        setup.clients[0].close().await;
        assert_eq!(
            await_with_timeout(waiter).await.unwrap(),
            Some(Loss::ClientClosed)
        );
        assert_eq!(expect_error_kind(lock.acquire().await), ErrorKind::Closed);
    }
}

async fn holder_is_notified_of_revocation_request(lock_type: LockType) {
    for setup in ContractFixture::create_for_each_root().await {
        let lock = setup.create_lock(lock_type);
        let conflicting_lock = setup.create_conflicting_lock(lock_type);
        let guard = lock.acquire_owned().await;
        let waiter = setup
            .fixture
            .spawn_contender(conflicting_lock.acquire_owned())
            .await;
        let node_path = guard.node_paths().pop().unwrap();
        assert!(!guard.is_revocation_requested());
        request_revocation(&setup.clients[1], &node_path)
            .await
            .unwrap();
        await_with_timeout(guard.revocation_requested()).await;
        assert!(guard.is_held() && guard.is_revocation_requested() && !waiter.is_finished());
        drop(guard);
        drop(await_with_timeout(waiter).await.unwrap());
        request_revocation(&setup.clients[1], &node_path)
            .await
            .unwrap();
        assert_eq!(
            expect_error_kind(request_revocation(&setup.clients[1], &setup.path).await),
            ErrorKind::InvalidInput
        );
    }
}

async fn idle_parents_are_deleted(lock_type: LockType) {
    let fixture = TestFixture::new().await;
    let lock = lock_type.create_lock(&fixture.admin, "/a/b/c");
    for _ in 0..2 {
        join_all((0..4).map(|_| lock.acquire_owned().map(drop))).await;
        wait_until(async || fixture.admin.get_children("/").await.unwrap().is_empty()).await;
    }
}

#[test]
fn public_types_are_send_and_sync() {
    fn assert_send_sync<T: Send + Sync + 'static>() {}
    fn assert_send_future(_: impl Future + Send) {}
    assert_send_sync::<Curator>();
    assert_send_sync::<Error>();
    assert_send_sync::<Guard>();
    assert_send_sync::<Held>();
    assert_send_sync::<Owner>();
    assert_send_sync::<Watch>();
    assert_send_sync::<Participant>();
    assert_send_sync::<session::Session>();
    assert_send_sync::<session::OwnedNode>();
    assert_send_sync::<InterProcessMutex>();
    assert_send_sync::<ReentrantMutex>();
    assert_send_sync::<InterProcessReadWriteLock>();
    assert_send_sync::<ReentrantLock>();
    assert_send_sync::<InterProcessSemaphore>();
    assert_send_sync::<InterProcessSemaphoreMutex>();
    assert_send_sync::<InterProcessMultiLock>();
    let _ = |plain_mutex: InterProcessMutex, reentrant_mutex: ReentrantMutex, client: Curator| {
        assert_send_future(plain_mutex.with_lock(async |_| {
            reentrant_mutex
                .with_lock(async |_| client.sync("/").await)
                .await
        }));
        assert_send_future(plain_mutex.participants());
    };
}
