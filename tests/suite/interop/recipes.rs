//! Tests Java interoperability of the elections, barriers, caches, nodes and shared values.

use std::time::Duration;

use futures::{FutureExt, StreamExt};
use test_support::{
    ChildProcess, TestFixture, await_with_timeout, expect_error_kind, spawn_java, wait_until,
};
use tokio::sync::Mutex;
use zk_curator_recipes::{
    CuratorCache, DistributedAtomicInteger, DistributedAtomicLong, DistributedBarrier,
    DistributedDoubleBarrier, Error, ErrorKind, GroupMember, InterProcessSemaphore, LeaderLatch,
    LeaderSelector, PersistentEvent, PersistentNode, PersistentTtlNode, PersistentWatcher, Result,
    SessionId, SharedCount, SharedValue, WatchEvent, retry,
};

/// A `RecipePeer.java` process. The mutex serializes the requests of concurrent futures.
struct RecipePeer(Mutex<ChildProcess>);

impl RecipePeer {
    async fn spawn_process(fixture: &TestFixture) -> Self {
        Self::spawn_with_session_timeout(fixture, Duration::from_secs(6)).await
    }

    async fn spawn_with_session_timeout(fixture: &TestFixture, session_timeout: Duration) -> Self {
        let arguments = [
            "-XX:TieredStopAtLevel=1",
            &format!("-DsessionTimeoutMs={}", session_timeout.as_millis()),
            "RecipePeer",
            &fixture.connect_string(),
        ];
        Self(Mutex::new(spawn_java(&arguments).await))
    }

    async fn send_request(&self, command: &str) -> String {
        self.0.lock().await.send_request(command).await
    }

    #[track_caller]
    fn wait_for_response(&self, query: &str, expected_response: &str) -> impl Future<Output = ()> {
        wait_until(move || async move { self.send_request(query).await == expected_response })
    }
}

#[tokio::test]
async fn mixed_latch_election_has_one_leader_across_kill_restart_and_expiry() {
    let fixture = TestFixture::with_dedicated_server().await;
    let client = fixture.connect_client().await;
    let java_peer = RecipePeer::spawn_process(&fixture).await;
    java_peer.send_request("start-latch /e java").await;
    java_peer.wait_for_response("is-latch-leader", "true").await;
    let latch = LeaderLatch::start(&client, "/e", "rust").unwrap();
    java_peer
        .wait_for_response("list-latch-ids", "java rust")
        .await;
    assert!(latch.leader().await.unwrap().unwrap().id() == "java" && !latch.has_leadership());

    drop(java_peer);
    // The session timeout must exceed the duration of the server restart. Otherwise the session
    // expires, and the Java latch loses its position in the queue.
    let java_peer = RecipePeer::spawn_with_session_timeout(&fixture, Duration::from_secs(60)).await;
    java_peer.send_request("start-latch /e restarted").await;
    let leadership = await_with_timeout(latch.await_leadership()).await.unwrap();
    java_peer
        .wait_for_response("list-latch-ids", "rust restarted")
        .await;
    fixture.server.restart().await.unwrap();
    leadership.transaction().await.unwrap();
    assert_eq!(java_peer.send_request("is-latch-leader").await, "false");

    fixture.expire_session(&client).await;
    java_peer.wait_for_response("is-latch-leader", "true").await;
    java_peer
        .wait_for_response("list-latch-ids", "restarted rust")
        .await;
    assert!(!latch.has_leadership());
}

#[tokio::test]
async fn java_and_rust_selectors_alternate_leadership() {
    let fixture = TestFixture::new().await;
    let java_peer = RecipePeer::spawn_process(&fixture).await;
    java_peer.send_request("start-selector /e java").await;
    let selector = LeaderSelector::new(&fixture.admin, "/e", "rust").unwrap();
    for _ in 0..3 {
        java_peer
            .wait_for_response("is-selector-leader", "true")
            .await;
        let rust_leadership = selector.lead(async |_| {
            fixture.wait_for_node_count(2).await;
            Ok::<_, Error>([
                java_peer.send_request("get-selector-leader").await,
                java_peer.send_request("is-selector-leader").await,
            ])
        });
        let release_java_leadership = async {
            fixture.wait_for_node_count(2).await;
            assert_eq!(selector.leader().await.unwrap().unwrap().id(), "java");
            java_peer.send_request("release-leadership").await
        };
        let java_responses =
            await_with_timeout(async { tokio::join!(rust_leadership, release_java_leadership).0 })
                .await
                .unwrap();
        assert_eq!(java_responses, ["rust", "false"]);
    }
}

#[tokio::test]
async fn barriers_synchronize_java_and_rust_members() {
    const MEMBER_COUNT: usize = 3;
    const ITERATION_COUNT: usize = 12;

    let fixture = TestFixture::new().await;
    let mut java_peer = RecipePeer::spawn_process(&fixture).await.0.into_inner();
    let barrier = DistributedBarrier::new(&fixture.admin, "/b").unwrap();
    let wait_for_barrier_watch =
        || wait_until(async || fixture.list_watched_paths().await == ["/b"]);
    barrier.set_barrier().await.unwrap();
    java_peer.send_line("wait-on-barrier /b").await;
    wait_for_barrier_watch().await;
    barrier.remove_barrier().await.unwrap();
    java_peer.read_line().await;
    java_peer.send_request("set-barrier /b").await;
    await_with_timeout(async {
        tokio::join!(
            barrier.wait_on_barrier(),
            wait_for_barrier_watch().then(|()| java_peer.send_request("remove-barrier /b"))
        )
        .0
    })
    .await
    .unwrap();

    // The iterations vary which library enters first and which leaves first. The random node names
    // also vary which member has the lowest node, on which Java Curator's leave protocol depends.
    for iteration in 0..ITERATION_COUNT {
        let java_enters_first = iteration % 2 == 0;
        let java_leaves_early = iteration % 4 < 2;
        let barrier =
            DistributedDoubleBarrier::new(&fixture.admin, format!("/d{iteration}"), MEMBER_COUNT)
                .unwrap();
        let enter_barrier = || barrier.enter().map(Result::unwrap);
        let java_entry = async {
            fixture
                .wait_for_node_count(if java_enters_first { 0 } else { 2 })
                .await;
            java_peer
                .send_request(format!("enter-barrier /d{iteration} {MEMBER_COUNT}"))
                .await
        };
        let rust_entries = async {
            fixture
                .wait_for_node_count(if java_enters_first { 1 } else { 0 })
                .await;
            tokio::join!(enter_barrier(), enter_barrier())
        };
        let (_, (first_member, second_member)) =
            await_with_timeout(futures::future::join(java_entry, rust_entries)).await;
        assert_eq!(fixture.list_ephemeral_nodes().await.len(), MEMBER_COUNT);
        let first_leave = tokio::spawn(first_member.leave());
        if java_leaves_early {
            java_peer.send_line("leave-barrier").await;
            wait_until(async || fixture.list_ephemeral_nodes().await.len() < MEMBER_COUNT).await;
            assert!(java_peer.read_line().now_or_never().is_none() && !first_leave.is_finished());
            await_with_timeout(second_member.leave()).await.unwrap();
        } else {
            let second_leave = tokio::spawn(second_member.leave());
            wait_until(async || fixture.list_ephemeral_nodes().await.len() < MEMBER_COUNT).await;
            assert!(!first_leave.is_finished() && !second_leave.is_finished());
            java_peer.send_line("leave-barrier").await;
            await_with_timeout(second_leave).await.unwrap().unwrap();
        }
        await_with_timeout(first_leave).await.unwrap().unwrap();
        java_peer.read_line().await;
    }
}

#[tokio::test]
async fn java_and_rust_share_compressed_data_groups_and_persistent_nodes() {
    let fixture = TestFixture::new().await;
    let java_peer = RecipePeer::spawn_process(&fixture).await;
    let client = &fixture.admin;
    client
        .create("/z")
        .data("from-rust")
        .compressed()
        .await
        .unwrap();
    java_peer.send_request("start-cache /z").await;
    java_peer
        .wait_for_response("get-cached-data /z", "from-rust")
        .await;
    let cache = CuratorCache::builder(client, "/z")
        .decompressed()
        .start()
        .unwrap();
    let mut watcher = PersistentWatcher::node(client, "/z").unwrap();
    await_with_timeout(watcher.next()).await;
    java_peer
        .send_request("write-compressed /z from-java")
        .await;
    assert_eq!(
        await_with_timeout(watcher.next()).await.unwrap().unwrap(),
        PersistentEvent::Changed(WatchEvent::DataChanged, "/z".into())
    );
    wait_until(async || {
        cache
            .get("/z")
            .is_some_and(|node| node.data() == b"from-java")
    })
    .await;

    let member = GroupMember::start(client, "/g", "rust", "from rust").unwrap();
    java_peer.send_request("join-group /g java").await;
    java_peer
        .wait_for_response("list-members", "{java=from java, rust=from rust}")
        .await;
    wait_until(async || {
        member
            .current_members()
            .get("java")
            .is_some_and(|data| data == b"from java")
    })
    .await;

    // Each library becomes the owner of the other library's node when the owning session ends.
    let first_owner = fixture.connect_client().await;
    let has_data = async |path, expected_data: &[u8]| {
        client
            .get_data(path)
            .await
            .is_ok_and(|(actual_data, _)| actual_data == expected_data)
    };
    let first_node = PersistentNode::builder(&first_owner, "/n", "first")
        .start()
        .unwrap();
    await_with_timeout(first_node.wait_for_initial_create())
        .await
        .unwrap();
    java_peer
        .send_request("start-persistent-node /n java")
        .await;
    wait_until(|| has_data("/n", b"java")).await;
    first_owner.close().await;
    wait_until(|| has_data("/n", b"java")).await;
    java_peer.send_request("start-ttl-node /t java").await;
    wait_until(async || client.check_exists("/t/touch").await.unwrap().is_some()).await;
    let persistent_node = PersistentNode::builder(client, "/n", "last")
        .start()
        .unwrap();
    let ttl_node = PersistentTtlNode::start(client, "/t", Duration::from_secs(1), "last").unwrap();
    await_with_timeout(ttl_node.wait_for_initial_create())
        .await
        .unwrap();
    drop(java_peer);
    let get_owner_session = async || {
        client
            .check_exists("/n")
            .await
            .unwrap()
            .map(|stat| SessionId(stat.ephemeral_owner))
    };
    wait_until(async || get_owner_session().await == client.session_id()).await;
    assert!(has_data("/n", b"last").await && has_data("/t", b"last").await);
    drop(persistent_node);
}

#[tokio::test]
async fn java_and_rust_share_values_semaphore_limits_and_counters() {
    const INCREMENTS_PER_LIBRARY: i64 = 200;

    let fixture = TestFixture::new().await;
    let java_peer = RecipePeer::spawn_process(&fixture).await;
    let client = &fixture.admin;
    let shared_count = SharedCount::start(client, "/count", -7).await.unwrap();
    java_peer.send_request("start-shared-count /count").await;
    assert_eq!(java_peer.send_request("get-count").await, "-7");
    java_peer.send_request("set-count /count 1").await;
    wait_until(async || shared_count.get().unwrap() == 1).await;
    let semaphore = InterProcessSemaphore::with_shared_limit(client, "/s", &shared_count).unwrap();
    let _permit = semaphore.acquire().await.unwrap();
    assert_eq!(
        java_peer.send_request("try-acquire-permit /s").await,
        "false"
    );
    shared_count.set(2).await.unwrap();
    java_peer
        .wait_for_response("try-acquire-permit /s", "true")
        .await;
    assert_eq!(
        expect_error_kind(semaphore.try_acquire().await),
        ErrorKind::TimedOut
    );
    assert_eq!(
        java_peer.send_request("decrement-counter /count").await,
        "1"
    );
    let increment_result = DistributedAtomicInteger::new(client, "/count")
        .unwrap()
        .increment()
        .await
        .unwrap();
    assert_eq!(increment_result.post, 2);

    java_peer
        .send_request("start-shared-value /value seed")
        .await;
    let shared_value = SharedValue::start(client, "/value", Vec::new())
        .await
        .unwrap();
    shared_value
        .set([&shared_value.get().unwrap()[..], b"-suffix"].concat())
        .await
        .unwrap();
    java_peer
        .wait_for_response("get-value", "seed-suffix")
        .await;

    let counter = DistributedAtomicLong::new(client, "/n")
        .unwrap()
        .with_retry_policy(retry::RetryOneTime::new(Duration::ZERO))
        .promoted_to_lock("/n-lock", Duration::from_secs(60))
        .unwrap();
    let rust_increments = async {
        for _ in 0..INCREMENTS_PER_LIBRARY {
            counter.increment().await.unwrap();
        }
    };
    await_with_timeout(futures::future::join(
        java_peer.send_request(&format!("increment-counter /n {INCREMENTS_PER_LIBRARY}")),
        rust_increments,
    ))
    .await;
    assert_eq!(counter.get().await.unwrap(), 2 * INCREMENTS_PER_LIBRARY);
}
