//! Tests shared values, distributed atomic values and `CachedAtomic`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use futures::{FutureExt, StreamExt};
use test_support::{
    AnyLock, LockType, TestFixture, await_with_timeout, create_world_acl, expect_error_kind,
    spawn_java, wait_until,
};
use zk_curator::retry::RetryNTimes;
use zk_curator_recipes::{
    AtomicValue, CachedAtomic, ConnectionState, Curator, DistributedAtomicInteger,
    DistributedAtomicLong, DistributedAtomicValue, ErrorKind, InterProcessSemaphore, Permission,
    SharedCount, SharedValue,
};
use zk_curator_test::{Direction, Operation, Request, TestingServer};

async fn wait_for_value(shared_count: &SharedCount, expected_value: i32) {
    let has_expected_value = shared_count
        .changes()
        .any(async |result| result.is_ok_and(|value| value == expected_value));
    assert!(await_with_timeout(has_expected_value).await);
}

#[tokio::test]
async fn shared_count_keeps_first_seed_and_rejects_stale_version() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let admin_shared_count = SharedCount::start(&fixture.admin, "/a/n", 1).await.unwrap();
    let client_shared_count = SharedCount::start(&client, "/a/n", 2).await.unwrap();
    let initial_snapshot = client_shared_count.versioned().unwrap();
    assert_eq!(
        (initial_snapshot.value, initial_snapshot.stat.version),
        (1, 0)
    );

    // `client_shared_count` receives no watch event, so its cached value stays stale. Only a
    // request to the server can detect that `initial_snapshot` is outdated.
    proxy.silence(Direction::ToClient);
    assert!(
        admin_shared_count
            .try_set(&initial_snapshot, 10)
            .await
            .unwrap()
            && admin_shared_count.get().unwrap() == 10
    );
    let (stale_result, ()) =
        tokio::join!(client_shared_count.try_set(&initial_snapshot, 20), async {
            proxy.heal()
        });
    assert!(
        !stale_result.unwrap()
            && client_shared_count.get().unwrap() == 10
            && !admin_shared_count
                .try_set(&initial_snapshot, 30)
                .await
                .unwrap()
    );
    let latest_snapshot = client_shared_count.versioned().unwrap();
    assert!(
        client_shared_count
            .try_set(&latest_snapshot, -40)
            .await
            .unwrap()
    );
    wait_for_value(&admin_shared_count, -40).await;
    let (data, _) = client.get_data("/a/n").await.unwrap();
    assert_eq!(data, (-40i32).to_be_bytes());
}

/// The read in `try_set` returns the unchanged node, so only the server's `BadVersion` response to
/// the write indicates the conflict.
#[tokio::test]
async fn try_set_returns_false_when_node_changes_between_read_and_write() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let shared_count = SharedCount::start(&client, "/n", 1).await.unwrap();
    let snapshot = shared_count.versioned().unwrap();
    // The background read that sets the watch must not trigger `read_fault`.
    wait_until(async || fixture.list_watched_paths().await == ["/n"]).await;
    proxy.take_traffic();

    let read_fault = proxy.silence_after_reply(|request| request.operation == Operation::GetData);
    let write_after_read = async {
        read_fault.sprung().await;
        fixture
            .admin
            .set_data("/n", 10i32.to_be_bytes())
            .await
            .unwrap();
        proxy.heal();
    };
    let result = await_with_timeout(async {
        tokio::join!(shared_count.try_set(&snapshot, 20), write_after_read).0
    })
    .await;

    assert!(!result.unwrap());
    assert_eq!(
        proxy.take_traffic().operations.get(&Operation::SetData),
        Some(&1)
    );
    assert_eq!(shared_count.get().unwrap(), 10);
    let (data, _) = fixture.admin.get_data("/n").await.unwrap();
    assert_eq!(data, 10i32.to_be_bytes());
}

#[tokio::test]
async fn shared_count_converges_after_outage_expiry_and_recreate() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let admin = &fixture.admin;
    let shared_count = SharedCount::start(&client, "/n", 0).await.unwrap();
    let writer = SharedCount::start(admin, "/n", 0).await.unwrap();
    proxy.cut();
    writer.set(1).await.unwrap();
    proxy.heal();
    wait_for_value(&shared_count, 1).await;
    fixture.expire_session(&client).await;
    writer.set(2).await.unwrap();
    wait_for_value(&shared_count, 2).await;
    admin.delete("/n").await.unwrap();
    admin.create("/n").data(3i32.to_be_bytes()).await.unwrap();
    wait_for_value(&shared_count, 3).await;

    admin.set_data("/n", 4i64.to_be_bytes()).await.unwrap();
    wait_until(async || shared_count.get().is_err()).await;
    assert_eq!(shared_count.get().unwrap_err().path(), Some("/n"));
    let result = SharedCount::start(admin, "/n", 0).await;
    assert_eq!(expect_error_kind(result), ErrorKind::InvalidData);
    let raw_value = SharedValue::start(admin, "/n", Vec::new()).await.unwrap();
    assert_eq!(raw_value.get().unwrap().len(), 8);
}

#[tokio::test]
async fn shared_count_updates_continue_when_version_wraps() {
    let fixture = TestFixture::with_dedicated_server().await;
    for (path, version) in [("/max", i32::MAX - 1), ("/minus", -3), ("/any", -1)] {
        fixture
            .admin
            .create(path)
            .data(0i32.to_be_bytes())
            .await
            .unwrap();
        fixture.server.stop().unwrap();
        let edit_request = format!(
            "{}/data {}{path} version {version}",
            fixture.server.folder().display(),
            fixture.chroot
        );
        spawn_java(&["EditStat"])
            .await
            .send_request(edit_request)
            .await;
        fixture.server.restart().await.unwrap();
        let shared_count = SharedCount::start(&fixture.admin, path, 0).await.unwrap();
        for value in 1..=4 {
            let snapshot = shared_count.versioned().unwrap();
            if snapshot.stat.version == -1 {
                let result = shared_count.try_set(&snapshot, value).await;
                assert_eq!(expect_error_kind(result), ErrorKind::Unsupported);
                shared_count.set(value).await.unwrap();
            } else {
                assert!(shared_count.try_set(&snapshot, value).await.unwrap());
            }
            assert_eq!(shared_count.get().unwrap(), value);
        }
    }
}

#[tokio::test]
async fn semaphore_applies_changes_of_shared_limit() {
    let fixture = TestFixture::new().await;
    let admin_limit = SharedCount::start(&fixture.admin, "/limit", 1)
        .await
        .unwrap();
    let client = fixture.connect_client().await;
    let client_limit = SharedCount::start(&client, "/limit", 1).await.unwrap();
    let semaphore = AnyLock(Arc::new(
        InterProcessSemaphore::with_shared_limit(&client, "/s", &client_limit).unwrap(),
    ));
    let first_guard = semaphore.acquire_owned().await;
    let waiter_task = tokio::spawn(semaphore.acquire_owned());
    fixture.wait_for_node_count(3).await;
    assert!(!waiter_task.is_finished());
    admin_limit.set(2).await.unwrap();
    let second_guard = await_with_timeout(waiter_task).await.unwrap();

    admin_limit.set(-1).await.unwrap();
    wait_for_value(&client_limit, -1).await;
    assert!(first_guard.is_held() && second_guard.is_held());
    drop((first_guard, second_guard));
    let result = semaphore.try_acquire().await;
    assert_eq!(expect_error_kind(result), ErrorKind::TimedOut);
}

#[tokio::test]
async fn atomic_operations_return_expected_values() {
    let client = TestFixture::new().await.admin;
    let atomic_long = DistributedAtomicLong::new(&client, "/a/n").unwrap();
    let initial_value = atomic_long.get().await.unwrap();
    let parent_stat = client.check_exists("/a").await.unwrap();
    assert_eq!((initial_value, parent_stat), (0, None));
    assert!(!atomic_long.compare_and_set(1, 2).await.unwrap());
    assert_eq!(
        atomic_long.increment().await.unwrap(),
        AtomicValue { pre: 0, post: 1 }
    );
    assert!(
        !atomic_long.initialize(5).await.unwrap()
            && atomic_long.compare_and_set(1, i64::MAX).await.unwrap()
    );
    assert_eq!(atomic_long.add(2).await.unwrap().post, i64::MIN + 1);
    let value_after_subtract = atomic_long.subtract(1).await.unwrap().post;
    let value_after_decrement = atomic_long.decrement().await.unwrap().post;
    assert_eq!(
        (value_after_subtract, value_after_decrement),
        (i64::MIN, i64::MAX)
    );
    assert_eq!(atomic_long.try_set(7).await.unwrap().pre, i64::MAX);

    let atomic_integer = DistributedAtomicInteger::new(&client, "/a/n").unwrap();
    let error = atomic_integer.increment().await.unwrap_err();
    assert_eq!(
        (error.kind(), error.path(), atomic_long.get().await.unwrap()),
        (ErrorKind::InvalidData, Some("/a/n"), 7)
    );
    atomic_integer.force_set(3).await.unwrap();
    let result = atomic_long.get().await;
    assert_eq!(expect_error_kind(result), ErrorKind::InvalidData);

    let atomic_bytes = DistributedAtomicValue::new(&client, "/bytes").unwrap();
    assert!(atomic_bytes.initialize(b"a".into()).await.unwrap());
    let result = atomic_bytes.update(|old_value| old_value.repeat(2)).await;
    assert_eq!(result.unwrap().post, b"aa");
}

#[tokio::test]
async fn concurrent_increments_all_apply_with_retries_or_lock_promotion() {
    const CLIENT_COUNT: i64 = 4;
    const INCREMENTS_PER_CLIENT: i64 = 15;

    for uses_lock_promotion in [false, true] {
        let fixture = TestFixture::new().await;
        let run_increments = async |client: Curator| {
            let mut counter = DistributedAtomicLong::new(&client, "/n").unwrap();
            if uses_lock_promotion {
                counter = counter
                    .with_retry_policy(RetryNTimes::new(0, Duration::ZERO))
                    .promoted_to_lock("/lock", Duration::from_secs(60))
                    .unwrap();
            }
            join_all(
                (0..INCREMENTS_PER_CLIENT).map(async |_| counter.increment().await.unwrap().post),
            )
            .await
        };
        let clients = join_all((0..CLIENT_COUNT).map(|_| fixture.connect_client())).await;
        let values_per_client =
            await_with_timeout(join_all(clients.into_iter().map(run_increments))).await;
        assert_eq!(
            values_per_client
                .concat()
                .into_iter()
                .collect::<BTreeSet<_>>(),
            (1..=CLIENT_COUNT * INCREMENTS_PER_CLIENT).collect()
        );
    }
}

#[tokio::test]
async fn consecutive_updates_read_interleaved_writes_of_other_instance() {
    const INCREMENT_COUNT: i64 = 100;

    let client = TestFixture::new().await.admin;
    let counters = [(); 2].map(|()| DistributedAtomicLong::new(&client, "/n").unwrap());
    let counter_indices = [0, 0, 1, 0, 1, 1, 1, 1].into_iter().cycle();
    for (expected_previous_value, counter_index) in (0..INCREMENT_COUNT).zip(counter_indices) {
        let update = counters[counter_index].increment().await.unwrap();
        assert_eq!(update.pre, expected_previous_value);
    }
}

#[tokio::test]
async fn update_reads_new_node_immediately_after_recreate() {
    const ITERATION_COUNT: usize = 20;

    let client = TestFixture::new().await.admin;
    let counter = DistributedAtomicLong::new(&client, "/n").unwrap();
    for _ in 0..ITERATION_COUNT {
        counter.increment().await.unwrap();
        client
            .transaction()
            .delete("/n")
            .create("/n", 100i64.to_be_bytes())
            .await
            .unwrap();
        assert_eq!(counter.increment().await.unwrap().post, 101);
        client.delete("/n").await.unwrap();
    }
}

#[tokio::test]
async fn conflicting_update_has_no_effect_without_retries() {
    const INCREMENT_COUNT: usize = 10;

    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let counter = DistributedAtomicLong::new(&client, "/n")
        .unwrap()
        .with_retry_policy(RetryNTimes::new(0, Duration::ZERO));
    counter.initialize(0).await.unwrap();
    proxy.silence(Direction::ToClient);
    let mut increments = join_all((0..INCREMENT_COUNT).map(|_| counter.increment()));
    assert!((&mut increments).now_or_never().is_none());
    proxy.heal();
    // Responses arrive in order, so the response to the read of `increments` arrives before
    // `check_exists` returns. The write is not sent until `increments` is polled again.
    client.check_exists("/n").await.unwrap();
    fixture
        .admin
        .set_data("/n", 100i64.to_be_bytes())
        .await
        .unwrap();
    let results = increments.await;
    let error_kinds: Vec<_> = results.into_iter().map(expect_error_kind).collect();
    assert_eq!(error_kinds, [ErrorKind::BadVersion; INCREMENT_COUNT]);
    assert_eq!(counter.get().await.unwrap(), 100);
}

#[tokio::test]
async fn increment_applies_at_most_once_when_response_is_lost() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let [client_counter, admin_counter] =
        [&client, &fixture.admin].map(|client| DistributedAtomicLong::new(client, "/n").unwrap());
    let is_write =
        |request: &Request| matches!(request.operation, Operation::Create | Operation::SetData);
    for expected_counter_value in 1..=2 {
        proxy.drop_reply(is_write);
        let error_kind = expect_error_kind(client_counter.increment().await);
        let counter_value = admin_counter.get().await.unwrap();
        assert_eq!(
            (error_kind, counter_value),
            (ErrorKind::OutcomeUnknown, expected_counter_value)
        );
    }
    proxy.drop_request(is_write);
    assert_eq!(client_counter.increment().await.unwrap().post, 3);

    // `admin_counter` writes the same value as the dropped request of `client_counter`.
    proxy.refuse_connections();
    let fault = proxy.drop_request(is_write);
    let (result, ()) = tokio::join!(client_counter.increment(), async {
        fault.sprung().await;
        admin_counter.increment().await.unwrap();
        proxy.heal();
    });
    let error_kind = expect_error_kind(result);
    let counter_value = admin_counter.get().await.unwrap();
    assert_eq!((error_kind, counter_value), (ErrorKind::OutcomeUnknown, 4));
}

#[tokio::test]
async fn force_set_succeeds_and_cached_atomic_skips_block_when_response_is_lost() {
    let (client, proxy) = TestFixture::new().await.connect_through_proxy().await;
    let counter = DistributedAtomicInteger::new(&client, "/n").unwrap();
    counter.force_set(0).await.unwrap();
    let mut faults = vec![proxy.drop_reply(|request| request.path.ends_with("/n"))];
    counter.force_set(100).await.unwrap();
    faults.push(proxy.drop_reply(|request| request.operation == Operation::SetData));
    let allocator = CachedAtomic::new(counter, 10).unwrap();
    // The block from 101 to 110 was reserved by the write whose response was lost.
    assert_eq!(allocator.next().await.unwrap(), 111);
    assert!(faults.iter().all(|fault| fault.caught().is_some()));
}

#[tokio::test]
async fn cached_atomic_allocates_disjoint_blocks() {
    let fixture = TestFixture::new().await;
    let counter = DistributedAtomicInteger::new(&fixture.admin, "/n").unwrap();
    let result = CachedAtomic::new(counter.clone(), 0);
    assert_eq!(expect_error_kind(result), ErrorKind::InvalidInput);
    let allocators = [(); 2].map(|()| CachedAtomic::new(counter.clone(), 3).unwrap());
    let mut allocated_numbers = Vec::new();
    for allocator_index in [0, 1, 0, 0, 0, 1] {
        allocated_numbers.push(allocators[allocator_index].next().await.unwrap());
    }
    assert_eq!(
        (allocated_numbers, counter.get().await.unwrap()),
        (vec![1, 4, 2, 3, 7, 5], 9)
    );
}

#[tokio::test]
async fn try_set_returns_false_when_node_was_recreated_during_outage() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let shared_count = SharedCount::start(&client, "/n", 1).await.unwrap();
    let snapshot = shared_count.versioned().unwrap();
    proxy.cut();
    wait_until(async || client.connection_state() == Some(ConnectionState::Suspended)).await;
    fixture.admin.delete("/n").await.unwrap();
    fixture
        .admin
        .create("/n")
        .data(100i32.to_be_bytes())
        .await
        .unwrap();
    let (result, ()) =
        tokio::join!(biased; shared_count.try_set(&snapshot, 2), async { proxy.heal() });
    assert_eq!((result.unwrap(), shared_count.get().unwrap()), (false, 100));
}

#[tokio::test]
async fn shared_count_reports_error_after_synchronization_stops() {
    let fixture = TestFixture::new().await;
    let client = fixture.connect_client().await;
    let shared_count = SharedCount::start(&client, "/n", 1).await.unwrap();
    let snapshot = shared_count.versioned().unwrap();
    fixture
        .admin
        .set_acl("/n", create_world_acl(Permission::ADMIN))
        .await
        .unwrap();
    fixture.expire_session(&client).await;
    wait_until(async || shared_count.get().is_err()).await;
    fixture
        .admin
        .set_acl("/n", create_world_acl(Permission::ALL))
        .await
        .unwrap();
    shared_count.set(2).await.unwrap();
    let read_error_kind = expect_error_kind(shared_count.get());
    let write_error_kind = expect_error_kind(shared_count.try_set(&snapshot, 3).await);
    assert_eq!([read_error_kind, write_error_kind], [ErrorKind::NoAuth; 2]);
}

#[tokio::test]
async fn shared_count_converges_when_zxids_restart() {
    // `WRITE_COUNT` writes increase the cached zxid, so that the zxid of `new_server` can be lower
    // by `zxid_lag`.
    const WRITE_COUNT: usize = 50;

    for zxid_lag in [20, 0] {
        let fixture = TestFixture::with_dedicated_server().await;
        let new_server = TestingServer::start().await.unwrap();
        let client = fixture.connect_client().await;
        let shared_count = SharedCount::start(&client, "/n", 0).await.unwrap();
        for _ in 0..WRITE_COUNT {
            shared_count.set(1).await.unwrap();
        }
        let new_server_admin =
            TestFixture::builder_with_retries(new_server.connect_string() + &fixture.chroot)
                .connect()
                .await
                .unwrap();
        new_server_admin.create("/n").await.unwrap();
        let target_zxid = shared_count.versioned().unwrap().stat.mzxid - zxid_lag;
        let write_value = async || new_server_admin.set_data("/n", 7i32.to_be_bytes()).await;
        while write_value().await.unwrap().mzxid < target_zxid {}

        client.set_servers(&new_server.connect_string()).unwrap();
        fixture.expire_session(&client).await;
        wait_until(async || shared_count.get().unwrap() == 7).await;
        assert!(
            shared_count
                .try_set(&shared_count.versioned().unwrap(), 8)
                .await
                .unwrap()
        );
    }
}

#[tokio::test]
async fn counter_update_fails_on_container_node() {
    let client = TestFixture::new().await.admin;
    let _guard = LockType::Mutex
        .create_lock(&client, "/orders/lock")
        .acquire_owned()
        .await;
    let counter = DistributedAtomicLong::new(&client, "/orders").unwrap();
    let result = counter.increment().await;
    assert_eq!(expect_error_kind(result), ErrorKind::InvalidData);
}

#[tokio::test]
async fn cached_atomic_fails_instead_of_wrapping() {
    let counter = DistributedAtomicInteger::new(&TestFixture::new().await.admin, "/n").unwrap();
    counter.initialize(i32::MAX - 3).await.unwrap();
    let allocator = CachedAtomic::new(counter.clone(), 2).unwrap();
    let first_number = allocator.next().await.unwrap();
    let second_number = allocator.next().await.unwrap();
    assert_eq!([first_number, second_number], [i32::MAX - 2, i32::MAX - 1]);
    let result = allocator.next().await;
    assert_eq!(expect_error_kind(result), ErrorKind::LimitExceeded);
    assert_eq!(counter.get().await.unwrap(), i32::MAX - 1);
}
