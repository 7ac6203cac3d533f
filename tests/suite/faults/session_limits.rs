//! Tests the limits of one session: lock count, watches, ephemeral paths and requests in flight.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use test_support::{
    AnyLock, LockType, SHORT_TIMEOUT, TestFixture, await_with_timeout, expect_error_kind,
    wait_until,
};
use zk_curator_recipes::{CreateMode, Curator, CuratorCache, ErrorKind, Guard, Loss};
use zk_curator_test::{FaultyLink, Operation};

const CONTENDER_COUNT: usize = 10_000;

async fn create_contender_locks(client: &Curator) -> Vec<AnyLock> {
    client.create("/l").idempotent().await.unwrap();
    (0..CONTENDER_COUNT)
        .map(|index| LockType::Mutex.create_lock(client, &format!("/l/{index}")))
        .collect()
}

async fn reconnect_same_session(client: &Curator, proxy: &FaultyLink) {
    let session_id = client.session_id();
    proxy.reset();
    await_with_timeout(client.sync("/")).await.unwrap();
    assert_eq!(client.session_id(), session_id);
}

#[tokio::test(flavor = "multi_thread")]
async fn ten_thousand_holders_and_waiters_survive_two_reconnects_without_listing() {
    let fixture = TestFixture::with_dedicated_server().await;
    let (holder, holder_proxy) = fixture.connect_through_proxy().await;
    let (waiter_client, waiter_proxy) = fixture.connect_through_proxy().await;
    let guards = await_with_timeout(join_all(
        create_contender_locks(&holder)
            .await
            .iter()
            .map(AnyLock::acquire_owned),
    ))
    .await;
    let waiter_tasks: Vec<_> = create_contender_locks(&waiter_client)
        .await
        .iter()
        .map(|lock| tokio::spawn(lock.acquire_owned()))
        .collect();
    wait_until(async || {
        let report = fixture.server.command("mntr").await.unwrap();
        report.contains(&format!("zk_ephemerals_count\t{}", 2 * CONTENDER_COUNT))
    })
    .await;

    // Each holder watches its own node, and each waiter watches at least its predecessor's node.
    wait_until(async || fixture.get_watch_count().await >= 2 * CONTENDER_COUNT).await;

    for (client, proxy) in [(&holder, &holder_proxy), (&waiter_client, &waiter_proxy)] {
        proxy.take_traffic();
        // The second disconnect occurs while the watches are being restored.
        let mut restored_watch_count = 0;
        let second_disconnect = proxy.drop_request(move |request| {
            restored_watch_count += usize::from(request.operation == Operation::Exists);
            restored_watch_count == CONTENDER_COUNT / 2
        });
        reconnect_same_session(client, proxy).await;
        await_with_timeout(second_disconnect.sprung()).await;
        let operations = proxy.take_traffic().operations;
        assert!(
            !operations.contains_key(&Operation::GetChildren),
            "the client sent GetChildren during the reconnects: {operations:?}"
        );
    }
    assert!(
        guards.iter().all(|guard| guard.is_held())
            && waiter_tasks.iter().all(|task| !task.is_finished())
    );

    let last_guard = guards
        .iter()
        .max_by_key(|guard| guard.fencing_token())
        .unwrap();
    fixture
        .admin
        .delete(&last_guard.node_paths()[0])
        .await
        .unwrap();
    assert_eq!(
        await_with_timeout(last_guard.lost()).await,
        Loss::NodeDeleted
    );

    drop(guards);
    let results = await_with_timeout(join_all(waiter_tasks)).await;
    assert!(results.into_iter().all(|result| result.unwrap().is_held()));
    wait_until(async || {
        fixture.get_watch_count().await == 0 && fixture.list_ephemeral_nodes().await.is_empty()
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn ten_thousand_waiters_on_one_path_keep_order_across_reconnect() {
    let fixture = TestFixture::with_dedicated_server().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let guard = LockType::Mutex
        .create_lock(&fixture.admin, "/l")
        .acquire_owned()
        .await;
    let lock = LockType::Mutex.create_lock(&client, "/l");
    let last_token = Arc::new(std::sync::Mutex::new(guard.fencing_token()));
    let create_order_check = |last_token: Arc<std::sync::Mutex<_>>| {
        move |guard: Guard| {
            std::mem::replace(&mut *last_token.lock().unwrap(), guard.fencing_token())
                < guard.fencing_token()
        }
    };
    let mut waiter_tasks: tokio::task::JoinSet<_> = (0..CONTENDER_COUNT)
        .map(|_| {
            lock.acquire_owned()
                .map(create_order_check(last_token.clone()))
        })
        .collect();
    wait_until(async || {
        let stat = fixture.admin.check_exists("/l").await.unwrap().unwrap();
        stat.num_children as usize == 1 + CONTENDER_COUNT
    })
    .await;
    reconnect_same_session(&client, &proxy).await;
    drop(guard);
    // `await_with_timeout` wraps each grant separately, because `CONTENDER_COUNT` grants take over
    // a minute on a loaded machine.
    while let Some(is_in_order) = await_with_timeout(waiter_tasks.join_next()).await {
        assert!(is_in_order.unwrap());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn five_thousand_caches_update_across_reconnect() {
    const CACHE_COUNT: usize = 5000;
    const NAME_LENGTH: usize = 60;

    let fixture = TestFixture::with_dedicated_server().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let paths: Vec<_> = (0..CACHE_COUNT)
        .map(|index| format!("/{index:0NAME_LENGTH$}"))
        .collect();
    let start_cache = |path| {
        CuratorCache::builder(&client, path)
            .single_node()
            .start()
            .unwrap()
    };
    let caches: Vec<_> = paths.iter().map(start_cache).collect();
    for cache in &caches {
        await_with_timeout(cache.initialized()).await.unwrap();
    }
    reconnect_same_session(&client, &proxy).await;
    join_all(
        paths
            .iter()
            .map(|path| fixture.admin.create(path).into_future()),
    )
    .await;
    wait_until(async || caches.iter().all(|cache| cache.size() == 1)).await;
    drop(caches);
    wait_until(async || fixture.get_watch_count().await == 0).await;
}

#[tokio::test]
async fn ephemeral_paths_are_limited_to_one_mebibyte_per_session() {
    const NAME_LENGTH: usize = 10_000;
    const MAX_PATH_COUNT: usize = (1 << 20) / NAME_LENGTH;
    const UNUSED_INDEX: usize = 999;

    let fixture = TestFixture::new().await;
    let client = fixture.connect_client().await;
    let format_path = |index| format!("/{index:0NAME_LENGTH$}");
    let mut created_node_count = 0;
    let limit_error = loop {
        let path = format_path(created_node_count);
        match client.create(path).mode(CreateMode::Ephemeral).await {
            Ok(_) => created_node_count += 1,
            Err(error) => break error,
        }
    };
    assert_eq!(
        (limit_error.kind(), created_node_count),
        (ErrorKind::LimitExceeded, MAX_PATH_COUNT)
    );
    let result = LockType::Mutex
        .create_lock(&client, &format_path(UNUSED_INDEX))
        .acquire()
        .await;
    assert_eq!(expect_error_kind(result), ErrorKind::LimitExceeded);

    // The client must detect capacity that another client's delete has freed.
    fixture.admin.delete(format_path(0)).await.unwrap();
    client
        .create(format_path(created_node_count))
        .mode(CreateMode::Ephemeral)
        .await
        .unwrap();
    client.close().await;
    fixture.wait_for_cleanup().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn bulk_reads_do_not_starve_heartbeat() {
    const MAX_REQUESTS_IN_FLIGHT: usize = 256;
    const ROUND_TRIP_COUNT: usize = 50;

    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.session_timeout(Duration::from_secs(6)))
        .await;
    let guard = LockType::Mutex
        .create_lock(&client, "/l")
        .acquire_owned()
        .await;
    // With a proxy delay of 50 ms, `ROUND_TRIP_COUNT` round trips take longer than the session
    // lease lasts.
    proxy.set_delay(Duration::from_millis(50));
    let reads = (0..MAX_REQUESTS_IN_FLIGHT * ROUND_TRIP_COUNT)
        .map(|_| tokio::spawn(client.check_exists("/l").into_future()));
    let results = await_with_timeout(join_all(reads)).await;
    assert!(results.into_iter().all(|result| result.unwrap().is_ok()));
    assert!(guard.is_held() && proxy.take_traffic().round_trips >= ROUND_TRIP_COUNT);
}

#[tokio::test]
async fn acquires_remove_watches_on_timeout() {
    const ACQUIRE_COUNT: usize = 20 * LockType::ALL.len();

    let fixture = TestFixture::with_dedicated_server().await;
    let other_client = fixture.connect_client().await;
    let run_contended_acquire = async |(index, lock_type): (usize, LockType)| {
        let path = format!("/{index}");
        let _guard = lock_type
            .create_lock(&fixture.admin, &path)
            .acquire_owned()
            .await;
        let conflicting_lock = lock_type
            .conflicting_type()
            .create_lock(&other_client, &path);
        assert!(
            conflicting_lock
                .acquire_timeout(SHORT_TIMEOUT)
                .await
                .is_err()
        );
    };
    let lock_types = LockType::ALL.into_iter().cycle().take(ACQUIRE_COUNT);
    join_all(lock_types.enumerate().map(run_contended_acquire)).await;
    wait_until(async || {
        fixture.get_watch_count().await == 0 && fixture.list_ephemeral_nodes().await.is_empty()
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn waiters_on_many_paths_are_not_granted_on_deleted_nodes() {
    const PATH_COUNT: usize = 400;

    let fixture = TestFixture::new().await;
    let client = fixture.connect_client().await;
    let paths: Vec<_> = (0..PATH_COUNT).map(|index| format!("/{index}")).collect();
    let acquire_mutex =
        |client, path: &String| LockType::Mutex.create_lock(client, path).acquire_owned();
    let guards = join_all(paths.iter().map(|path| acquire_mutex(&fixture.admin, path))).await;
    let holder_paths = fixture.list_ephemeral_nodes().await;
    let waiter_tasks: Vec<_> = paths
        .iter()
        .map(|path| tokio::spawn(acquire_mutex(&client, path)))
        .collect();
    fixture.wait_for_node_count(2 * paths.len()).await;
    client.sync("/").await.unwrap();
    let mut waiter_paths = fixture.list_ephemeral_nodes().await;
    waiter_paths.retain(|path| !holder_paths.contains(path));
    for path in &waiter_paths {
        fixture.admin.delete(path).await.unwrap();
    }
    drop(guards);
    for task in waiter_tasks {
        let guard = await_with_timeout(task).await.unwrap();
        assert!(!waiter_paths.contains(&guard.node_paths()[0]));
    }
}
