//! Tests `InterProcessMutex` and the queue that all lock types use.

use std::time::Duration;

use futures::FutureExt;
use test_support::{
    LockType, TestFixture, await_with_timeout, create_world_acl, expect_error_kind, spawn_java,
    wait_until,
};
use zk_curator_recipes::{
    Acl, AuthId, CreateMode, Error, ErrorKind, Held, InterProcessMutex, InterProcessReadWriteLock,
    LockKind, Loss, Permission,
};

#[tokio::test]
async fn participants_are_listed_in_order_with_their_data() {
    let fixture = TestFixture::new().await;
    let mutex = InterProcessMutex::new(&fixture.admin, "/l/").unwrap();
    assert_eq!(mutex.participants().await.unwrap(), []);
    let guard = mutex.clone().with_data("first").acquire().await.unwrap();
    let conflicting_lock = InterProcessMutex::new(&fixture.connect_client().await, "/l")
        .unwrap()
        .with_data("second");
    let _waiter = fixture
        .spawn_contender(async move { conflicting_lock.acquire().await })
        .await;

    let participants = mutex.participants().await.unwrap();
    let participant_summaries: Vec<_> = participants
        .iter()
        .map(|participant| (participant.data.as_slice(), participant.is_holder))
        .collect();
    assert_eq!(
        participant_summaries,
        [(&b"first"[..], true), (b"second", false)]
    );
    assert_eq!(
        (&participants[0].path, participants[0].token),
        (&guard.node_paths()[0], guard.fencing_token())
    );
    assert_eq!(Some(participants[0].session_id), fixture.admin.session_id());
}

#[tokio::test]
async fn with_lock_timeout_bounds_acquire_but_not_body() {
    let fixture = TestFixture::new().await;
    let mutex = InterProcessMutex::new(&fixture.admin, "/l").unwrap();
    let conflicting_lock = InterProcessMutex::new(&fixture.connect_client().await, "/l").unwrap();
    let slow_body = async |_| {
        Ok::<_, Error>(
            conflicting_lock
                .with_lock_timeout(Duration::from_secs(1), async |_| Ok(()))
                .await,
        )
    };
    let conflicting_result = mutex
        .with_lock_timeout(Duration::from_secs(1), slow_body)
        .await
        .unwrap();
    assert_eq!(expect_error_kind(conflicting_result), ErrorKind::TimedOut);
}

#[tokio::test]
async fn try_acquire_succeeds_for_only_first_of_two_joined_futures() {
    let mutex = InterProcessMutex::new(&TestFixture::new().await.admin, "/l").unwrap();
    let (first_result, second_result) = tokio::join!(mutex.try_acquire(), mutex.try_acquire());
    assert!(first_result.is_ok() && second_result.is_err());
}

#[tokio::test]
async fn nested_acquire_fails_and_suggests_reentrant_mutex() {
    let client = TestFixture::new().await.admin;
    let mutex = InterProcessMutex::new(&client, "/ns/l").unwrap();
    let namespaced_client = client.using_namespace("ns").unwrap();
    let scope = mutex.with_lock(async |_| {
        for lock_type in [
            LockType::Mutex,
            LockType::Reentrant,
            LockType::Read,
            LockType::Write,
        ] {
            let error = lock_type
                .create_lock(&namespaced_client, "/l")
                .acquire()
                .await
                .unwrap_err();
            assert!(
                error.kind() == ErrorKind::WouldDeadlock
                    && error.to_string().contains("ReentrantMutex")
            );
        }
        InterProcessMutex::new(&client, "/other")?
            .with_lock(async |_| mutex.acquire().await)
            .await
    });
    assert_eq!(
        expect_error_kind(await_with_timeout(scope).await),
        ErrorKind::WouldDeadlock
    );
}

#[tokio::test]
async fn acquire_logs_warning_when_task_waits_for_its_own_guard() {
    let log_file = tempfile::NamedTempFile::new().unwrap();
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::WARN)
        .with_writer(log_file.reopen().unwrap())
        .init();
    let mutex =
        InterProcessMutex::new(&TestFixture::new().await.admin, "/waits-for-itself").unwrap();
    let _guard = mutex.acquire().await.unwrap();
    let has_warning = async || {
        std::fs::read_to_string(&log_file)
            .unwrap()
            .contains("/waits-for-itself")
    };
    tokio::select! {
        _ = mutex.acquire() => panic!("a second acquire succeeded while the mutex was held"),
        () = wait_until(has_warning) => {}
    }
}

#[tokio::test]
async fn with_lock_fails_when_body_ends_after_loss() {
    let client = TestFixture::new().await.admin;
    let mutex = InterProcessMutex::new(&client, "/l").unwrap();
    let result = mutex
        .with_lock(async |_| Ok::<_, Error>(client.close().now_or_never()))
        .await;
    assert_eq!(expect_error_kind(result), ErrorKind::LockLost);
}

#[tokio::test]
async fn foreign_child_blocks_acquire_only_if_it_is_conflicting_lock_node() {
    #[derive(PartialEq)]
    enum BlockedLocks {
        None,
        MutexOnly,
        MutexAndReader,
    }

    let client = TestFixture::new().await.admin;
    let mutex = InterProcessMutex::new(&client, "/l").unwrap();
    let read_lock = InterProcessReadWriteLock::new(&client, "/l")
        .unwrap()
        .read_lock();
    let _nested_guard = InterProcessMutex::new(&client, "/l/0")
        .unwrap()
        .acquire()
        .await
        .unwrap();
    let hex_id = "0123456789abcdef0123456789abcdef";
    for (name_prefix, blocked_locks) in [
        (format!("{hex_id}__lock__"), BlockedLocks::MutexAndReader),
        (format!("{hex_id}__rlock__"), BlockedLocks::MutexOnly),
        (format!("_c_{hex_id}-lock-"), BlockedLocks::MutexAndReader),
        ("lock-".into(), BlockedLocks::MutexAndReader),
        ("lock_".into(), BlockedLocks::MutexAndReader),
        ("read-".into(), BlockedLocks::MutexOnly),
        ("write-".into(), BlockedLocks::MutexAndReader),
        ("note-".into(), BlockedLocks::None),
        (LockKind::Latch.unique_prefix(), BlockedLocks::None),
    ] {
        let blocks_mutex = blocked_locks != BlockedLocks::None;
        let blocks_reader = blocked_locks == BlockedLocks::MutexAndReader;
        let foreign_node = client
            .create(format!("/l/{name_prefix}"))
            .mode(CreateMode::EphemeralSequential)
            .await
            .unwrap();
        assert_eq!(
            mutex.try_acquire().await.is_err(),
            blocks_mutex,
            "unexpected try_acquire result of the mutex with child prefix {name_prefix:?}"
        );
        assert_eq!(
            read_lock.try_acquire().await.is_err(),
            blocks_reader,
            "unexpected try_acquire result of the read lock with child prefix {name_prefix:?}"
        );
        client.delete(foreign_node.path).await.unwrap();
    }
}

#[tokio::test]
async fn waiter_does_not_skip_remote_holder_when_local_predecessor_cancels() {
    let fixture = TestFixture::new().await;
    let remote_guard = LockType::Read
        .create_lock(&fixture.connect_client().await, "/l")
        .acquire_owned()
        .await;
    let local_guard = LockType::Read
        .create_lock(&fixture.admin, "/l")
        .acquire_owned()
        .await;
    let mutex = LockType::Mutex.create_lock(&fixture.admin, "/l");
    let first_waiter = fixture.spawn_contender(mutex.acquire_owned()).await;
    let remote_held_lock = Held::clone(&remote_guard);
    let second_waiter = fixture
        .spawn_contender(
            mutex
                .acquire_owned()
                .map(move |_guard| remote_held_lock.is_held()),
        )
        .await;
    first_waiter.abort();
    local_guard.release().await.unwrap();
    fixture.wait_for_node_count(2).await;
    fixture.admin.sync("/").await.unwrap();
    drop(remote_guard);
    assert!(!await_with_timeout(second_waiter).await.unwrap());
}

#[tokio::test]
async fn tokens_increase_after_parent_is_deleted() {
    let client = TestFixture::new().await.admin;
    let mutex = InterProcessMutex::new(&client, "/l").unwrap();
    let first_token = mutex.acquire().await.unwrap().fencing_token();
    wait_until(async || client.check_exists("/l").await.unwrap().is_none()).await;
    assert!(mutex.acquire().await.unwrap().fencing_token() > first_token);
}

#[tokio::test]
async fn queue_keeps_order_when_sequence_counter_overflows() {
    const WAITER_COUNT: usize = 8;

    let fixture = TestFixture::with_dedicated_server().await;
    fixture.admin.create("/l").await.unwrap();
    fixture.server.stop().unwrap();
    let edit_request = format!(
        "{}/data {}/l counter {}",
        fixture.server.folder().display(),
        fixture.chroot,
        i32::MAX - 2
    );
    assert_eq!(
        spawn_java(&["EditStat"])
            .await
            .send_request(edit_request)
            .await,
        "ok"
    );
    fixture.server.restart().await.unwrap();

    let clients = [
        fixture.connect_client().await,
        fixture.connect_client().await,
    ];
    let mut holder_guard = LockType::Write
        .create_lock(&clients[0], "/l")
        .acquire_owned()
        .await;
    let mut waiters = Vec::new();
    for client in clients.iter().cycle().take(WAITER_COUNT) {
        let acquire_future = LockType::Write.create_lock(client, "/l").acquire_owned();
        waiters.push(fixture.spawn_contender(acquire_future).await);
    }
    let overflowed_node_count = fixture
        .list_ephemeral_nodes()
        .await
        .iter()
        .filter(|node_path| node_path.ends_with(&i32::MAX.to_string()))
        .count();
    assert!(overflowed_node_count > 1);
    let conflicting_lock = LockType::Write.create_lock(&fixture.admin, "/l");
    while !waiters.is_empty() {
        let read_guard = holder_guard.downgrade().unwrap();
        assert_eq!(
            expect_error_kind(conflicting_lock.try_acquire().await),
            ErrorKind::TimedOut
        );
        assert!(waiters.iter().all(|waiter| !waiter.is_finished()));
        drop(read_guard);
        holder_guard = await_with_timeout(waiters.remove(0)).await.unwrap();
    }
}

#[tokio::test]
async fn acl_provider_panic_fails_only_affected_acquire() {
    let fixture = TestFixture::new().await;
    let panicking_provider = |path: &str| {
        if path.ends_with("/bad") {
            std::panic::resume_unwind(Box::new(()));
        }
        vec![Acl::new(Permission::ALL, AuthId::anyone())]
    };
    let client = fixture
        .builder()
        .acl_provider(panicking_provider)
        .connect()
        .await
        .unwrap();
    let guard = LockType::Mutex
        .create_lock(&client, "/l")
        .acquire_owned()
        .await;
    let result =
        await_with_timeout(LockType::Mutex.create_lock(&client, "/bad/a/l").acquire()).await;
    assert_eq!(expect_error_kind(result), ErrorKind::Other);
    fixture.admin.delete(&guard.node_paths()[0]).await.unwrap();
    assert_eq!(await_with_timeout(guard.lost()).await, Loss::NodeDeleted);
}

#[tokio::test]
async fn idle_client_acquires_mutex_with_unreadable_node() {
    let fixture = TestFixture::new().await;
    fixture.admin.create("/l").await.unwrap();
    let client = fixture
        .builder()
        .session_timeout(Duration::from_secs(4))
        .acl_provider(|_: &str| create_world_acl(Permission::WRITE).to_vec())
        .connect()
        .await
        .unwrap();
    let session = client.session().await.unwrap();
    wait_until(async || session.lease().is_none()).await;
    let mutex = InterProcessMutex::new(&client, "/l").unwrap();
    drop(await_with_timeout(mutex.acquire()).await.unwrap());
}
