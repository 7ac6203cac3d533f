//! Tests which failures the background recipes retry, and which failures the recipes report.

use std::time::Duration;

use futures::future::join_all;
use futures::{FutureExt, Stream, StreamExt};
use test_support::{TestFixture, await_with_timeout, expect_error_kind, wait_until};
use zk_curator_recipes::retry::RetryNTimes;
use zk_curator_recipes::{
    ConnectionState, CreateMode, Curator, CuratorCache, Error, ErrorKind, GroupMember,
    InterProcessMutex, InterProcessSemaphore, LeaderLatch, LeaderObserver, PersistentEvent,
    PersistentNode, PersistentWatcher, SharedCount,
};
use zk_curator_test::{Operation, ServerOptions, TestingCluster};

/// A small value for `jute.maxbuffer` and `max_request_size`.
const MAX_BUFFER_SIZE: usize = 32 * 1024;

pub fn assert_no_error(errors: &mut (impl Stream<Item = Error> + Unpin)) {
    let error = errors.next().now_or_never().flatten();
    assert!(error.is_none(), "unexpected background error: {error:?}");
}

#[tokio::test]
async fn recipes_load_on_read_only_session_and_continue_with_quorum() {
    let options = ServerOptions::default()
        .property("readonlymode.enabled", true)
        .setting("localSessionsEnabled", true)
        .setting("localSessionsUpgradingEnabled", true);
    let cluster = TestingCluster::start_with(options).await.unwrap();
    let remaining_server = &cluster.servers()[0];
    let connect_client = async || {
        TestFixture::builder_with_retries(remaining_server.connect_string())
            .session_timeout(Duration::from_secs(10))
            .can_be_read_only(true)
            .connect()
            .await
            .unwrap()
    };
    let writer = connect_client().await;
    writer
        .create("/count")
        .data(1i32.to_be_bytes())
        .await
        .unwrap();
    writer.close().await;
    cluster.servers()[1..]
        .iter()
        .for_each(|server| server.stop().unwrap());
    wait_until(async || remaining_server.mode().await.as_deref() == Some("read-only")).await;

    let client = connect_client().await;
    let mut errors = client.background_errors();
    let shared_count = SharedCount::start(&client, "/count", 0).await.unwrap();
    let cache = CuratorCache::builder(&client, "/count").start().unwrap();
    let mut watcher = PersistentWatcher::node(&client, "/count").unwrap();
    let mut leaders = LeaderObserver::of_latches(&client, "/election")
        .unwrap()
        .changes();
    let latch = LeaderLatch::start(&client, "/election", "").unwrap();
    let member = GroupMember::start(&client, "/group", "member", "").unwrap();
    await_with_timeout(cache.initialized()).await.unwrap();
    assert_eq!(
        await_with_timeout(watcher.next()).await.unwrap().unwrap(),
        PersistentEvent::Reset
    );
    assert_eq!(
        await_with_timeout(leaders.next()).await.unwrap().unwrap(),
        None
    );
    assert_eq!((cache.size(), shared_count.get().unwrap()), (1, 1));

    cluster.restore().await.unwrap();
    await_with_timeout(latch.await_leadership()).await.unwrap();
    await_with_timeout(member.joined()).await.unwrap();
    assert!(
        await_with_timeout(leaders.next())
            .await
            .unwrap()
            .unwrap()
            .is_some()
    );
    assert_eq!(
        await_with_timeout(watcher.next()).await.unwrap().unwrap(),
        PersistentEvent::Reset
    );
    client
        .set_data("/count", 2i32.to_be_bytes())
        .idempotent()
        .await
        .unwrap();
    wait_until(async || {
        shared_count.get().unwrap() == 2 && cache.get("/count").unwrap().stat().version > 0
    })
    .await;
    assert_no_error(&mut errors);
}

#[tokio::test]
async fn request_that_closes_each_connection_backs_off_and_is_reported_once() {
    // Without a growing retry delay, a recipe would cause far more than `MAX_DISCONNECT_COUNT`
    // disconnects.
    const MAX_DISCONNECT_COUNT: usize = 16;

    let options = ServerOptions::default().property("jute.maxbuffer", MAX_BUFFER_SIZE);
    let fixture = TestFixture::with_options(options).await;
    let oversized_text = "x".repeat(2 * MAX_BUFFER_SIZE);
    let assert_backoff = async |recipe_name: &str| {
        let client = fixture
            .builder()
            .session_timeout(Duration::from_secs(10))
            .connect()
            .await
            .unwrap();
        let mut disconnects = client
            .connection_states()
            .filter(|state| std::future::ready(*state == ConnectionState::Suspended));
        let guard = InterProcessMutex::new(&client, format!("/{recipe_name}-lock"))
            .unwrap()
            .acquire()
            .await
            .unwrap();
        let mut errors = client.background_errors();
        let oversized_path = format!("/{oversized_text}");
        let _recipe: Box<dyn Send> = match recipe_name {
            "latch" => Box::new(LeaderLatch::start(&client, "/e", &oversized_text).unwrap()),
            "node" => Box::new(
                PersistentNode::builder(&client, "/n", &oversized_text)
                    .start()
                    .unwrap(),
            ),
            "cache" => Box::new(
                CuratorCache::builder(&client, oversized_path)
                    .start()
                    .unwrap(),
            ),
            _ => Box::new(PersistentWatcher::node(&client, oversized_path).unwrap()),
        };
        let error = await_with_timeout(errors.next()).await.unwrap();
        assert!(
            error.to_string().contains("consecutive attempts"),
            "{recipe_name}: expected an error about consecutive attempts, got: {error}"
        );
        let disconnect_count = std::iter::from_fn(|| disconnects.next().now_or_never()?).count();
        assert!(
            disconnect_count <= MAX_DISCONNECT_COUNT,
            "{recipe_name}: {disconnect_count} disconnects, expected at most {MAX_DISCONNECT_COUNT}"
        );
        // The next attempt also fails, but the recipe does not report a second error.
        await_with_timeout(disconnects.next()).await;
        await_with_timeout(client.sync("/")).await.unwrap();
        assert_no_error(&mut errors);
        assert_eq!(guard.loss(), None, "{recipe_name}: lock was lost");
    };
    join_all(["latch", "node", "cache", "watcher"].map(assert_backoff)).await;
}

#[tokio::test]
async fn queued_semaphore_acquire_fails_when_its_create_closes_each_connection() {
    let options = ServerOptions::default().property("jute.maxbuffer", MAX_BUFFER_SIZE);
    let fixture = TestFixture::with_options(options).await;
    let client = fixture
        .builder()
        .retry_policy(RetryNTimes::new(0, Duration::ZERO))
        .connect()
        .await
        .unwrap();
    let semaphore = InterProcessSemaphore::new(&client, "/s", 1).unwrap();
    let _guard = semaphore.acquire().await.unwrap();
    // After this `try_acquire` fails, the next acquire skips the fast path.
    assert!(semaphore.try_acquire().await.is_err());
    let result = await_with_timeout(semaphore.with_data([0; 2 * MAX_BUFFER_SIZE]).acquire()).await;
    assert_eq!(expect_error_kind(result), ErrorKind::ConnectionLoss);
}

#[tokio::test]
async fn recipes_report_no_error_after_repeated_brief_disconnects() {
    const DISCONNECT_COUNT: u8 = 12;

    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| {
            builder.retry_policy(RetryNTimes::new(0, Duration::ZERO))
        })
        .await;
    let mut errors = client.background_errors();
    let cache = CuratorCache::builder(&client, "/n").start().unwrap();
    let node = PersistentNode::builder(&client, "/n", "").start().unwrap();
    for index in 0..DISCONNECT_COUNT {
        let write_fault = proxy.drop_request(|request| {
            request.operation == Operation::SetData && request.path.ends_with("/n")
        });
        await_with_timeout(node.wait_for_initial_create())
            .await
            .unwrap();
        node.set_data([index]).await.unwrap();
        await_with_timeout(write_fault.sprung()).await;
        wait_until(async || cache.get("/n").is_some_and(|node| node.data() == [index])).await;
    }
    let delete_fault = proxy.drop_request(|request| request.operation == Operation::Delete);
    node.close().await.unwrap();
    await_with_timeout(delete_fault.sprung()).await;
    assert_no_error(&mut errors);
}

#[tokio::test]
async fn recipes_resume_when_ephemeral_limit_has_capacity_again() {
    // `RECIPE_NAME_LENGTH` exceeds `FILLER_NAME_LENGTH`, so a recipe's path cannot fit in the
    // capacity that remains after the filler nodes are created.
    const FILLER_NAME_LENGTH: usize = 100;
    const RECIPE_NAME_LENGTH: usize = 2 * FILLER_NAME_LENGTH;
    const DELETED_FILLER_COUNT: usize = 10;

    let fixture = TestFixture::new().await;
    let client = fixture
        .builder()
        .max_request_size(MAX_BUFFER_SIZE)
        .connect()
        .await
        .unwrap();
    let mut errors = client.background_errors();
    let format_path = |index: usize| format!("/{index:0FILLER_NAME_LENGTH$}");
    let mut filler_node_count = 0;
    while client
        .create(format_path(filler_node_count))
        .mode(CreateMode::Ephemeral)
        .await
        .is_ok()
    {
        filler_node_count += 1;
    }
    let latch =
        LeaderLatch::start(&client, format!("/{}", "e".repeat(RECIPE_NAME_LENGTH)), "").unwrap();
    let member = GroupMember::start(&client, "/g", "m".repeat(RECIPE_NAME_LENGTH), "").unwrap();
    // The latch and the group member each report one error.
    for _ in 0..2 {
        assert_eq!(
            await_with_timeout(errors.next()).await.unwrap().kind(),
            ErrorKind::LimitExceeded
        );
    }
    for index in 0..DELETED_FILLER_COUNT {
        client.delete(format_path(index)).await.unwrap();
    }
    await_with_timeout(latch.await_leadership()).await.unwrap();
    await_with_timeout(member.joined()).await.unwrap();
    assert_no_error(&mut errors);
}

#[tokio::test]
async fn node_writes_data_after_quota_is_raised() {
    const NODE_DATA: [u8; 200] = [1; 200];
    const LOW_QUOTA_BYTES: usize = NODE_DATA.len() / 2;
    const HIGH_QUOTA_BYTES: usize = NODE_DATA.len() * 5;

    let fixture = TestFixture::with_options(
        ServerOptions::default().property("zookeeper.enforceQuota", true),
    )
    .await;
    let client = Curator::builder(fixture.server.connect_string())
        .connect()
        .await
        .unwrap();
    client.create("/q").data("").await.unwrap();
    let limits_path = "/zookeeper/quota/q/zookeeper_limits";
    let format_limits = |max_bytes: usize| {
        format!("count=-1,bytes=-1=;byteHardLimit={max_bytes};countHardLimit=-1")
    };
    client
        .create(limits_path)
        .data(format_limits(LOW_QUOTA_BYTES))
        .creating_parents_if_needed()
        .await
        .unwrap();
    client
        .create("/zookeeper/quota/q/zookeeper_stats")
        .data("count=0,bytes=0")
        .await
        .unwrap();
    let node = PersistentNode::builder(&client, "/q/n", "")
        .start()
        .unwrap();
    await_with_timeout(node.wait_for_initial_create())
        .await
        .unwrap();
    assert_eq!(
        expect_error_kind(node.set_data(NODE_DATA).await),
        ErrorKind::LimitExceeded
    );
    client
        .set_data(limits_path, format_limits(HIGH_QUOTA_BYTES))
        .await
        .unwrap();
    wait_until(async || client.get_data("/q/n").await.unwrap().0 == NODE_DATA).await;
}

#[tokio::test]
async fn recipes_fail_when_data_exceeds_max_request_size() {
    // `OVERSIZED_LENGTH` is twice the default `max_request_size`.
    const OVERSIZED_LENGTH: usize = 2 << 20;

    let client = TestFixture::new().await.admin;
    let oversized_text = "x".repeat(OVERSIZED_LENGTH);
    let latch = LeaderLatch::start(&client, "/e", &oversized_text).unwrap();
    let node = PersistentNode::builder(&client, "/n", &oversized_text)
        .start()
        .unwrap();
    assert_eq!(
        expect_error_kind(await_with_timeout(latch.await_leadership()).await),
        ErrorKind::LimitExceeded
    );
    assert_eq!(
        expect_error_kind(await_with_timeout(node.wait_for_initial_create()).await),
        ErrorKind::LimitExceeded
    );
}

#[tokio::test]
async fn cache_and_shared_value_fail_immediately_after_client_close() {
    let client = TestFixture::new().await.admin;
    let shared_count = SharedCount::start(&client, "/n", 1).await.unwrap();
    let cache = CuratorCache::builder(&client, "/n").start().unwrap();
    await_with_timeout(cache.initialized()).await.unwrap();
    client.close().await;
    assert_eq!(expect_error_kind(shared_count.get()), ErrorKind::Closed);
    assert_eq!(
        expect_error_kind(cache.initialized().await),
        ErrorKind::Closed
    );
    assert_eq!(cache.size(), 0);
    let error_kinds = shared_count
        .changes()
        .map(expect_error_kind)
        .collect::<Vec<_>>();
    assert_eq!(await_with_timeout(error_kinds).await, [ErrorKind::Closed]);
}
