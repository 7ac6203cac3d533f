//! Tests `InterProcessSemaphore` and `InterProcessSemaphoreMutex`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures::future::join_all;
use futures::{FutureExt, StreamExt};
use test_support::{
    AnyLock, LockType, SHORT_TIMEOUT, TestFixture, await_with_timeout, create_ephemeral_node,
    create_world_acl, expect_error_kind, wait_until,
};
use zk_curator_recipes::{
    Curator, Error, ErrorKind, InterProcessSemaphore, InterProcessSemaphoreMutex, Permission,
    SharedCount, retry,
};
use zk_curator_test::{Operation, Request};

/// A permit limit at which no acquire in this module waits for capacity.
const UNREACHED_PERMIT_LIMIT: usize = 100;

fn create_semaphore(client: &Curator, permit_limit: usize) -> InterProcessSemaphore {
    InterProcessSemaphore::new(client, "/s", permit_limit).unwrap()
}

fn count_paths_containing(paths: &[String], substring: &str) -> usize {
    paths.iter().filter(|path| path.contains(substring)).count()
}

#[tokio::test]
async fn permits_are_exhausted_at_limit_and_released_individually() {
    let client = TestFixture::new().await.admin;
    let semaphore = create_semaphore(&client, 3).with_data("custom");
    assert_eq!(semaphore.participants().await.unwrap(), []);
    let mut permits = semaphore
        .leases(2)
        .unwrap()
        .acquire()
        .await
        .unwrap()
        .split();
    assert_eq!(
        expect_error_kind(semaphore.leases(2).unwrap().try_acquire().await),
        ErrorKind::TimedOut
    );
    permits.push(semaphore.try_acquire().await.unwrap());
    assert_eq!(
        expect_error_kind(semaphore.try_acquire().await),
        ErrorKind::TimedOut
    );
    let participants = semaphore.participants().await.unwrap();
    let are_all_holders = participants
        .iter()
        .all(|participant| participant.is_holder && participant.data == b"custom");
    assert!(participants.len() == 3 && are_all_holders);

    permits.remove(0).release().await.unwrap();
    assert!(permits.iter().all(|permit| permit.is_held()) && semaphore.try_acquire().await.is_ok());
}

#[tokio::test]
async fn unsatisfiable_request_fails() {
    let client = TestFixture::new().await.admin;
    assert_eq!(
        expect_error_kind(InterProcessSemaphore::new(&client, "/s", 0)),
        ErrorKind::InvalidInput
    );
    let semaphore = create_semaphore(&client, 2);
    assert_eq!(
        [0, 3].map(|permit_count| expect_error_kind(semaphore.leases(permit_count))),
        [ErrorKind::InvalidInput; 2]
    );
    let nested_scopes = semaphore.with_lock(async |_| {
        semaphore
            .with_lock(async |_| Ok::<_, Error>(semaphore.acquire().await))
            .await
    });
    assert_eq!(
        expect_error_kind(await_with_timeout(nested_scopes).await.unwrap()),
        ErrorKind::WouldDeadlock
    );
}

#[tokio::test]
async fn mixed_size_requests_all_finish_and_peak_at_limit() {
    const PERMIT_LIMIT: usize = 3;
    const CLIENT_COUNT: usize = 5;
    const TASK_COUNT: u64 = 15;
    const ACQUIRES_PER_TASK: usize = 10;

    let fixture = TestFixture::new().await;
    let held_permit_count = &AtomicUsize::new(0);
    let peak_permit_count = &AtomicUsize::new(0);
    let clients = join_all((0..CLIENT_COUNT).map(|_| fixture.connect_client())).await;
    let acquire_permits_repeatedly = async |(seed, client)| {
        let mut rng = fastrand::Rng::with_seed(seed);
        for _ in 0..ACQUIRES_PER_TASK {
            let permit_count = rng.usize(1..=PERMIT_LIMIT);
            let _permits = create_semaphore(client, PERMIT_LIMIT)
                .leases(permit_count)
                .unwrap()
                .acquire()
                .await
                .unwrap();
            peak_permit_count.fetch_max(
                held_permit_count.fetch_add(permit_count, SeqCst) + permit_count,
                SeqCst,
            );
            client.sync("/").await.unwrap();
            held_permit_count.fetch_sub(permit_count, SeqCst);
        }
    };
    await_with_timeout(join_all(
        (0..TASK_COUNT)
            .zip(clients.iter().cycle())
            .map(acquire_permits_repeatedly),
    ))
    .await;
    assert_eq!(peak_permit_count.load(SeqCst), PERMIT_LIMIT);
    fixture.wait_for_cleanup().await;
}

#[tokio::test]
async fn concurrent_requests_for_all_permits_do_not_deadlock() {
    const ACQUIRES_PER_CLIENT: usize = 30;

    let fixture = TestFixture::new().await;
    let acquire_all_permits_repeatedly = async |client: Curator| {
        for _ in 0..ACQUIRES_PER_CLIENT {
            create_semaphore(&client, 3)
                .leases(3)
                .unwrap()
                .acquire()
                .await
                .unwrap()
                .release()
                .await
                .unwrap();
        }
    };
    await_with_timeout(futures::future::join(
        acquire_all_permits_repeatedly(fixture.connect_client().await),
        acquire_all_permits_repeatedly(fixture.connect_client().await),
    ))
    .await;
    fixture.wait_for_cleanup().await;
}

#[tokio::test]
async fn waiting_large_request_blocks_later_small_request() {
    let fixture = TestFixture::new().await;
    let semaphore = create_semaphore(&fixture.admin, 3);
    let first_permit = semaphore.acquire().await.unwrap();
    let large_request = create_semaphore(&fixture.connect_client().await, 3)
        .leases(3)
        .unwrap();
    let large_acquire = tokio::spawn(AnyLock(Arc::new(large_request)).acquire_owned());
    // The five nodes are the node of `first_permit`, and the three permit nodes and the inner mutex
    // node of `large_acquire`.
    fixture.wait_for_node_count(5).await;
    assert_eq!(
        expect_error_kind(semaphore.acquire_timeout(SHORT_TIMEOUT).await),
        ErrorKind::TimedOut
    );
    drop(first_permit);
    let permits = await_with_timeout(large_acquire).await.unwrap();
    assert_eq!(permits.node_paths().len(), 3);
}

#[tokio::test]
async fn concurrent_try_acquires_never_exceed_limit() {
    const CLIENT_COUNT: usize = 3;
    const ITERATION_COUNT: usize = 20;

    let fixture = TestFixture::new().await;
    let clients = join_all((0..CLIENT_COUNT).map(|_| fixture.connect_client())).await;
    let mut grant_count = 0;
    for _ in 0..ITERATION_COUNT {
        let results = join_all(
            clients
                .iter()
                .map(async |client| create_semaphore(client, 1).try_acquire().await),
        )
        .await;
        let permits: Vec<_> = results.into_iter().flatten().collect();
        assert!(permits.len() <= 1);
        grant_count += permits.len();
        drop(permits);
        fixture.wait_for_node_count(0).await;
    }
    assert!(grant_count > 0);
}

#[tokio::test]
async fn semaphore_applies_its_own_limit_and_counts_foreign_children() {
    let client = TestFixture::new().await.admin;
    let _two_permits = create_semaphore(&client, 20)
        .leases(2)
        .unwrap()
        .acquire()
        .await
        .unwrap();
    assert_eq!(
        expect_error_kind(create_semaphore(&client, 2).try_acquire().await),
        ErrorKind::TimedOut
    );
    create_ephemeral_node(&client, "/s/leases/foreign").await;
    assert_eq!(
        expect_error_kind(create_semaphore(&client, 3).try_acquire().await),
        ErrorKind::TimedOut
    );
    assert!(create_semaphore(&client, 4).try_acquire().await.is_ok());
}

#[tokio::test]
async fn waiter_recreates_deleted_permit_node() {
    let fixture = TestFixture::new().await;
    let semaphore = create_semaphore(&fixture.admin, 1);
    let permit = semaphore.acquire().await.unwrap();
    let waiter = tokio::spawn(
        LockType::SemaphoreMutex
            .create_lock(&fixture.connect_client().await, "/s")
            .acquire_owned(),
    );
    fixture.wait_for_node_count(3).await;
    let waiter_node = semaphore.participants().await.unwrap().remove(1);
    assert!(!waiter_node.is_holder);
    fixture.admin.delete(&waiter_node.path).await.unwrap();
    drop(permit);
    assert_ne!(
        await_with_timeout(waiter).await.unwrap().node_paths(),
        [waiter_node.path]
    );
    fixture.wait_for_cleanup().await;
}

#[tokio::test]
async fn first_waiter_survives_lost_permit_create_with_retries_disabled() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| {
            builder.retry_policy(retry::RetryNTimes::new(0, Duration::ZERO))
        })
        .await;
    let inner_mutex_guard = LockType::Mutex
        .create_lock(&fixture.admin, "/s/locks")
        .acquire_owned()
        .await;
    let first_waiter = tokio::spawn(
        LockType::SemaphoreMutex
            .create_lock(&client, "/s")
            .acquire_owned(),
    );
    wait_until(async || {
        count_paths_containing(&fixture.list_ephemeral_nodes().await, "/locks/") == 2
    })
    .await;
    let result = await_with_timeout(create_semaphore(&fixture.admin, 1).try_acquire()).await;
    assert_eq!(expect_error_kind(result), ErrorKind::TimedOut);
    let fault = proxy.drop_request(|request| request.path.contains("/leases/_c_"));
    drop(inner_mutex_guard);
    assert!(await_with_timeout(first_waiter).await.unwrap().is_held() && fault.caught().is_some());
}

/// Makes each of `clients` wait for the inner mutex, which `fixture.admin` holds, and then observe
/// free capacity. For one second (`MAX_LOAD_AGE`) afterwards, each client releases the inner mutex
/// in the transaction that creates its permit node.
async fn enable_early_inner_mutex_release(fixture: &TestFixture, clients: &[Curator]) {
    let inner_mutex_guard = LockType::Mutex
        .create_lock(&fixture.admin, "/s/locks")
        .acquire_owned()
        .await;
    let spawn_acquire = |client| {
        tokio::spawn(
            AnyLock(Arc::new(create_semaphore(client, UNREACHED_PERMIT_LIMIT)))
                .acquire_owned()
                .map(drop),
        )
    };
    let waiters: Vec<_> = clients.iter().map(spawn_acquire).collect();
    wait_until(async || {
        count_paths_containing(&fixture.list_watched_paths().await, "/locks/") > clients.len()
    })
    .await;
    drop(inner_mutex_guard);
    await_with_timeout(join_all(waiters)).await;
}

#[tokio::test]
async fn waiters_keep_order_and_limit_after_early_inner_mutex_release() {
    const CLIENT_COUNT: usize = 8;

    let fixture = TestFixture::new().await;
    let clients = join_all((0..CLIENT_COUNT).map(|_| fixture.connect_client())).await;
    // The early release stays enabled for only one second (`MAX_LOAD_AGE`), so a slow machine may
    // need another iteration of the loop.
    let (mut holder_guard, waiters) = await_with_timeout(async {
        loop {
            enable_early_inner_mutex_release(&fixture, &clients).await;
            let holder_guard = create_semaphore(&fixture.admin, 1).acquire().await.unwrap();
            let waiters: Vec<_> = clients
                .iter()
                .map(|client| {
                    tokio::spawn(
                        LockType::SemaphoreMutex
                            .create_lock(client, "/s")
                            .acquire_owned(),
                    )
                })
                .collect();
            wait_until(async || fixture.list_ephemeral_nodes().await.len() > clients.len()).await;
            if count_paths_containing(&fixture.list_ephemeral_nodes().await, "/leases/")
                > CLIENT_COUNT / 2
            {
                break (holder_guard, waiters);
            }
            waiters.iter().for_each(|waiter| waiter.abort());
        }
    })
    .await;
    let mut waiters: futures::stream::FuturesUnordered<_> = waiters.into_iter().collect();
    while !waiters.is_empty() {
        assert!(waiters.iter().all(|waiter| !waiter.is_finished()));
        let previous_token = holder_guard.fencing_token();
        drop(holder_guard);
        holder_guard = await_with_timeout(waiters.next()).await.unwrap().unwrap();
        assert!(holder_guard.fencing_token() > previous_token);
    }
}

#[tokio::test]
async fn early_inner_mutex_release_survives_lost_request_or_response() {
    for drops_response in [false, true] {
        let fixture = TestFixture::new().await;
        let (client, proxy) = fixture.connect_through_proxy().await;
        // `_admin_permit` prevents the deletion of the parent `/s/leases`.
        let _admin_permit = create_semaphore(&fixture.admin, UNREACHED_PERMIT_LIMIT)
            .acquire()
            .await
            .unwrap();
        let is_early_release = |request: &Request| {
            request.operation == Operation::Transaction && request.path.contains("/locks/_c_")
        };
        let fault = if drops_response {
            proxy.drop_reply(is_early_release)
        } else {
            proxy.drop_request(is_early_release)
        };
        wait_until(async || {
            enable_early_inner_mutex_release(&fixture, std::slice::from_ref(&client)).await;
            let _permit = create_semaphore(&client, 2).acquire().await.unwrap();
            fixture.wait_for_node_count(2).await;
            fault.caught().is_some()
        })
        .await;
        fixture.wait_for_node_count(1).await;
    }
}

#[tokio::test]
async fn semaphore_mutex_excludes_semaphore_but_not_mutex() {
    let client = TestFixture::new().await.admin;
    let _guard = InterProcessSemaphoreMutex::new(&client, "/s")
        .unwrap()
        .acquire()
        .await
        .unwrap();
    assert!(create_semaphore(&client, 1).try_acquire().await.is_err());
    let mutex = LockType::Mutex.create_lock(&client, "/s");
    assert!(mutex.try_acquire().await.is_ok());
}

#[tokio::test]
async fn waiter_applies_limit_lowered_during_outage() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let admin_permit_limit = SharedCount::start(&fixture.admin, "/limit", 2)
        .await
        .unwrap();
    let client_permit_limit = SharedCount::start(&client, "/limit", 2).await.unwrap();
    let admin_semaphore =
        InterProcessSemaphore::with_shared_limit(&fixture.admin, "/s", &admin_permit_limit)
            .unwrap();
    let client_semaphore =
        InterProcessSemaphore::with_shared_limit(&client, "/s", &client_permit_limit).unwrap();
    let first_permit = admin_semaphore.acquire().await.unwrap();
    let second_permit = admin_semaphore.acquire().await.unwrap();

    // `fault` drops the waiter's first request for a watch on a permit node.
    proxy.refuse_connections();
    let fault = proxy.drop_request(|request| {
        request.operation == Operation::GetData && request.path.contains("/leases/")
    });
    let mut waiter = tokio::spawn(async move { client_semaphore.acquire().await });
    await_with_timeout(fault.sprung()).await;
    admin_permit_limit.set(1).await.unwrap();
    second_permit.release().await.unwrap();
    proxy.heal();
    wait_until(async || client_permit_limit.get().unwrap() == 1).await;
    let timeout_result = tokio::time::timeout(3 * SHORT_TIMEOUT, &mut waiter).await;
    assert!(
        timeout_result.is_err(),
        "acquire granted a second permit although the shared permit limit is 1"
    );
    drop(first_permit);
    assert!(await_with_timeout(waiter).await.unwrap().is_ok());
}

#[tokio::test]
async fn waiter_recreates_node_deleted_while_awaiting_session_lease() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.session_timeout(Duration::from_secs(8)))
        .await;
    let session = client.session().await.unwrap();
    wait_until(async || session.lease().is_none()).await;
    proxy.reset();
    await_with_timeout(client.get_children("/")).await.unwrap();

    // After the reconnect, the session lease needs another heartbeat, which the proxy withholds.
    let listing_fault = proxy.silence_after_reply(|request| {
        request.operation == Operation::GetChildren && request.path.ends_with("/leases")
    });
    let waiter = tokio::spawn(
        LockType::SemaphoreMutex
            .create_lock(&client, "/l")
            .acquire_owned(),
    );
    await_with_timeout(listing_fault.sprung()).await;
    fixture
        .admin
        .delete(&fixture.list_ephemeral_nodes().await[0])
        .await
        .unwrap();
    // The session lease exists only if a slow machine sent a heartbeat before the create.
    let had_session_lease = session.lease().is_some();
    proxy.heal();
    let guard = await_with_timeout(waiter).await.unwrap();
    assert!(had_session_lease || guard.node_paths() == fixture.list_ephemeral_nodes().await);
}

#[tokio::test]
async fn waiter_applies_limit_lowered_while_awaiting_session_lease() {
    let fixture = TestFixture::new().await;
    let admin_permit_limit = SharedCount::start(&fixture.admin, "/limit", 2)
        .await
        .unwrap();
    let _admin_permit =
        InterProcessSemaphore::with_shared_limit(&fixture.admin, "/s", &admin_permit_limit)
            .unwrap()
            .acquire()
            .await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.session_timeout(Duration::from_secs(12)))
        .await;
    let client_permit_limit = SharedCount::start(&client, "/limit", 2).await.unwrap();
    let client_semaphore =
        InterProcessSemaphore::with_shared_limit(&client, "/s", &client_permit_limit).unwrap();
    let session = client.session().await.unwrap();
    wait_until(async || session.lease().is_none()).await;
    proxy.reset();
    await_with_timeout(client.get_children("/")).await.unwrap();

    // After the reconnect, the session lease needs another heartbeat, which the proxy withholds.
    let limit_read_fault = proxy.silence_after_reply(|request| {
        request.operation == Operation::GetData && request.path.ends_with("/limit")
    });
    let mut waiter = tokio::spawn(async move { client_semaphore.acquire().await });
    await_with_timeout(limit_read_fault.sprung()).await;
    admin_permit_limit.set(1).await.unwrap();
    // The session lease exists only if a slow machine sent a heartbeat before the create.
    let had_session_lease = session.lease().is_some();
    proxy.heal();
    await_with_timeout(session.leased()).await.unwrap();
    assert!(
        had_session_lease
            || tokio::time::timeout(3 * SHORT_TIMEOUT, &mut waiter)
                .await
                .is_err(),
        "acquire granted a second permit although the shared permit limit is 1"
    );
    admin_permit_limit.set(2).await.unwrap();
    assert!(await_with_timeout(waiter).await.unwrap().is_ok());
}

#[tokio::test]
async fn permit_is_not_granted_on_node_deleted_while_shared_limit_stalls() {
    let fixture = TestFixture::new().await;
    let (limit_client, limit_proxy) = fixture.connect_through_proxy().await;
    let shared_limit = SharedCount::start(&limit_client, "/limit", 1)
        .await
        .unwrap();
    wait_until(async || fixture.list_watched_paths().await == ["/limit"]).await;
    let client = fixture.connect_client().await;
    let semaphore = InterProcessSemaphore::with_shared_limit(&client, "/s", &shared_limit).unwrap();

    // The first read of `shared_limit` is delayed by `SHORT_TIMEOUT`, so the attempt checks its
    // node and `shared_limit` again. The second read of `shared_limit` stalls.
    limit_proxy.set_delay(SHORT_TIMEOUT);
    let first_read_fault =
        limit_proxy.silence_after_reply(|request| request.operation == Operation::GetData);
    let acquire_task = tokio::spawn(async move { semaphore.acquire().await });
    await_with_timeout(first_read_fault.sprung()).await;
    limit_proxy.take_traffic();
    let has_second_read = || {
        limit_proxy
            .take_traffic()
            .operations
            .contains_key(&Operation::GetData)
    };
    wait_until(async || has_second_read()).await;
    client.sync("/").await.unwrap();
    let deleted_node = fixture.list_ephemeral_nodes().await.remove(0);
    fixture.admin.delete(&deleted_node).await.unwrap();
    limit_proxy.heal();
    let permit = await_with_timeout(acquire_task).await.unwrap().unwrap();
    assert_ne!(permit.node_paths(), [deleted_node]);
}

#[tokio::test]
async fn waiter_is_granted_when_permit_nodes_are_unreadable() {
    let fixture = TestFixture::new().await;
    let select_acl = |path: &str| match path.contains("/leases/_c_") {
        true => create_world_acl(Permission::WRITE).to_vec(),
        false => create_world_acl(Permission::ALL).to_vec(),
    };
    let holder_client = fixture
        .builder()
        .acl_provider(select_acl)
        .connect()
        .await
        .unwrap();
    let other_client = fixture
        .builder()
        .acl_provider(select_acl)
        .connect()
        .await
        .unwrap();
    for waiter_client in [&other_client, &holder_client] {
        let guard = create_semaphore(&holder_client, 1).acquire().await.unwrap();
        let semaphore = create_semaphore(waiter_client, 1);
        let mut waiter = tokio::spawn(async move { semaphore.acquire().await });
        assert!(
            tokio::time::timeout(3 * SHORT_TIMEOUT, &mut waiter)
                .await
                .is_err()
        );
        drop(guard);
        await_with_timeout(waiter)
            .await
            .unwrap()
            .unwrap()
            .release()
            .await
            .unwrap();
    }
}

/// If a session waits for more than 256 (`MAX_EAGERLY_WATCHING_QUEUES`) semaphores, its first
/// waiter on each further semaphore waits outside the lock queue.
#[tokio::test]
async fn waiters_on_many_semaphores_are_granted_after_release_or_node_deletion() {
    const SEMAPHORE_COUNT: usize = 300;

    let fixture = TestFixture::new().await;
    let client = fixture.connect_client().await;
    let acquire_each_semaphore = |client| {
        let acquire_semaphore = |index| {
            LockType::SemaphoreMutex
                .create_lock(client, &format!("/s/{index}"))
                .acquire_owned()
        };
        join_all((0..SEMAPHORE_COUNT).map(acquire_semaphore))
    };
    let guards = acquire_each_semaphore(&fixture.admin).await;
    let mut waiters = tokio::spawn(acquire_each_semaphore(&client));
    // Each waiter has a mutex node and a permit node.
    fixture.wait_for_node_count(3 * SEMAPHORE_COUNT).await;
    let semaphore = InterProcessSemaphoreMutex::new(&client, "/s/0").unwrap();
    let waiter_path = semaphore.participants().await.unwrap().remove(1).path;
    fixture.admin.delete(&waiter_path).await.unwrap();
    assert!(
        tokio::time::timeout(SHORT_TIMEOUT, &mut waiters)
            .await
            .is_err()
    );

    drop(guards);
    let guards = await_with_timeout(waiters).await.unwrap();
    fixture.wait_for_node_count(SEMAPHORE_COUNT).await;
    assert!(guards.iter().all(|guard| guard.is_held()));
    assert_ne!(guards[0].node_paths(), [waiter_path]);
}
