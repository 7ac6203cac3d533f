//! Tests the client against servers with non-default settings.

use std::time::Duration;

use futures::future::join_all;
use test_support::{
    LONG_SYNC_LIMIT, LockType, SHORT_TIMEOUT, TestFixture, await_with_timeout, expect_error_kind,
    wait_until,
};
use zk_curator_recipes::{Curator, Error, ErrorKind, InterProcessMutex, LeaderLatch};
use zk_curator_test::{FaultyLink, ServerOptions, TestingCluster};

#[tokio::test]
async fn recipe_error_names_setting_when_local_sessions_cannot_upgrade() {
    let options = ServerOptions::default().setting("localSessionsEnabled", true);
    let cluster = TestingCluster::start_with(options).await.unwrap();
    for server in cluster.servers() {
        let client = TestFixture::builder_with_retries(server.connect_string())
            .connect()
            .await
            .unwrap();
        let latch = LeaderLatch::start(&client, "/e", "id").unwrap();
        let mut errors = vec![
            await_with_timeout(latch.await_leadership())
                .await
                .unwrap_err(),
        ];
        for lock_type in LockType::ALL {
            errors.push(
                await_with_timeout(lock_type.create_lock(&client, "/l").acquire())
                    .await
                    .unwrap_err(),
            );
        }
        for error in errors {
            assert_eq!(
                error.kind(),
                ErrorKind::Unsupported,
                "recipe failed with an unexpected error kind: {error}"
            );
            assert!(
                error.to_string().contains("localSessionsUpgradingEnabled"),
                "recipe error does not name localSessionsUpgradingEnabled: {error}"
            );
        }
    }
}

#[tokio::test]
async fn write_is_not_repeated_when_another_server_reports_local_session_as_expired() {
    let options = ServerOptions::default()
        .setting("syncLimit", LONG_SYNC_LIMIT)
        .setting("localSessionsEnabled", true)
        .setting("localSessionsUpgradingEnabled", true);
    let cluster = TestingCluster::start_with(options).await.unwrap();
    let leader_index = cluster.leader().await.unwrap();
    let follower_index = (leader_index + 1) % cluster.servers().len();
    let follower_proxy = FaultyLink::start(cluster.servers()[follower_index].address()).unwrap();
    let leader_proxy = FaultyLink::start(cluster.servers()[leader_index].address()).unwrap();
    leader_proxy.refuse_connections();
    let connect_string = format!("{},{}", follower_proxy.address(), leader_proxy.address());
    let client = TestFixture::builder_with_retries(connect_string)
        .session_timeout(Duration::from_secs(8))
        .connect()
        .await
        .unwrap();
    client.create("/n").await.unwrap();

    cluster.isolate(follower_index);
    let reconnect_to_leader = async {
        // The `Outstanding` count can exceed 1, because it includes a heartbeat that follows the
        // write.
        let has_pending_write = async || {
            let report = cluster.servers()[follower_index]
                .command("srvr")
                .await
                .unwrap();
            report.contains("Outstanding: ") && !report.contains("Outstanding: 0")
        };
        wait_until(has_pending_write).await;
        follower_proxy.cut();
        leader_proxy.heal();
    };
    let (result, ()) = await_with_timeout(async {
        tokio::join!(client.set_data("/n", "once"), reconnect_to_leader)
    })
    .await;
    assert_eq!(expect_error_kind(result), ErrorKind::OutcomeUnknown);
    assert_eq!(client.get_data("/n").await.unwrap().1.version, 0);
}

/// Checks the documented limitation of `sync`: unlike a write, `sync` requires no quorum.
#[tokio::test]
async fn sync_succeeds_on_leader_without_quorum() {
    let cluster =
        TestingCluster::start_with(ServerOptions::default().setting("syncLimit", LONG_SYNC_LIMIT))
            .await
            .unwrap();
    let leader_index = cluster.leader().await.unwrap();
    let client =
        TestFixture::builder_with_retries(cluster.servers()[leader_index].connect_string())
            .connect()
            .await
            .unwrap();
    cluster.isolate(leader_index);
    await_with_timeout(client.sync("/")).await.unwrap();
    tokio::time::timeout(SHORT_TIMEOUT, client.transaction().check("/", -1))
        .await
        .unwrap_err();
}

/// Creates `/l`, and sets a hard quota that limits `/l` to `max_child_count` children.
async fn set_quota(fixture: &TestFixture, max_child_count: usize) {
    fixture.admin.create("/l").await.unwrap();
    let root_client = Curator::builder(fixture.server.connect_string())
        .connect()
        .await
        .unwrap();
    let quota_path = format!("/zookeeper/quota{}/l", fixture.chroot);
    let quota_limits = format!(
        "count=-1,bytes=-1=;byteHardLimit=-1;countHardLimit={}",
        max_child_count + 1
    );
    root_client
        .create(format!("{quota_path}/zookeeper_limits"))
        .data(quota_limits)
        .creating_parents_if_needed()
        .await
        .unwrap();
    root_client
        .create(format!("{quota_path}/zookeeper_stats"))
        .data("count=0,bytes=0")
        .await
        .unwrap();
}

#[tokio::test]
async fn acquire_succeeds_after_guard_drop_with_quota_of_one_node() {
    const ITERATION_COUNT: usize = 200;

    let fixture = TestFixture::with_options(
        ServerOptions::default().property("zookeeper.enforceQuota", true),
    )
    .await;
    set_quota(&fixture, 1).await;
    let mutex = InterProcessMutex::new(&fixture.admin, "/l").unwrap();
    for _ in 0..ITERATION_COUNT {
        mutex.with_lock(async |_| Ok::<_, Error>(())).await.unwrap();
        drop(mutex.try_acquire().await.unwrap());
    }
    let _guard = mutex.acquire().await.unwrap();
    let error = mutex.acquire().await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::LimitExceeded && error.to_string().contains("enforceQuota"),
        "expected acquire to fail with LimitExceeded and name enforceQuota, got: {error}"
    );
}

#[tokio::test]
async fn acquire_succeeds_after_guard_drop_at_ephemeral_limit() {
    // The total size of `READER_COUNT` node paths exceeds `MAX_REQUEST_SIZE`, so the session
    // reaches its limit on ephemeral nodes.
    const MAX_REQUEST_SIZE: usize = 4096;
    const NAME_LENGTH: usize = 300;
    const READER_COUNT: usize = 20;
    const ITERATION_COUNT: usize = 50;

    let fixture = TestFixture::new().await;
    let client = fixture
        .builder()
        .max_request_size(MAX_REQUEST_SIZE)
        .connect()
        .await
        .unwrap();
    let lock = LockType::Mutex.create_lock(&client, &format!("/{}", "l".repeat(NAME_LENGTH)));
    let read_lock = LockType::Read.create_lock(&client, &format!("/{}", "r".repeat(NAME_LENGTH)));
    let guard = lock.acquire_owned().await;
    let read_results = join_all((0..READER_COUNT).map(|_| read_lock.acquire())).await;
    assert!(read_results.iter().any(Result::is_err));
    drop(guard);
    for _ in 0..ITERATION_COUNT {
        drop(lock.acquire().await.unwrap());
    }
}
