//! Tests that a client keeps its lock while it reads many large nodes over a connection of limited
//! bandwidth.

use std::time::Duration;

use futures::future::try_join_all;
use test_support::{LockType, TestFixture, await_with_timeout};
use zk_curator_recipes::{CreateMode, Curator, CuratorCache, InterProcessMutex, LockKind};
use zk_curator_test::ServerOptions;

const SMALL_NODE_COUNT: usize = 400;
const SMALL_NODE_SIZE: usize = 10;
/// A data size in bytes slightly below the server's default `jute.maxbuffer`.
const MAX_NODE_SIZE: usize = 1_000_000;
const LOW_BYTES_PER_SECOND: u64 = 4_000_000;
/// The bandwidth that the client assumes before its first bandwidth measurement.
const ASSUMED_BYTES_PER_SECOND: u64 = 12_500_000;

/// Creates `SMALL_NODE_COUNT` small lock nodes under `/c`, and `large_node_count` nodes of
/// `large_node_size` bytes whose names sort after the small nodes. Returns the paths of all the
/// children.
async fn create_nodes(
    client: &Curator,
    large_node_count: usize,
    large_node_size: usize,
) -> Vec<String> {
    client.create("/c").await.unwrap();
    let create_node = async |index| {
        let data_size = if index < SMALL_NODE_COUNT {
            SMALL_NODE_SIZE
        } else {
            large_node_size
        };
        let data = vec![b'x'; data_size];
        let create_builder = client
            .create(format!("/c/{index:04}-{}", LockKind::Lock.marker()))
            .data(data);
        create_builder
            .mode(CreateMode::EphemeralSequential)
            .await
            .map(|created_node| created_node.path)
    };
    try_join_all((0..SMALL_NODE_COUNT + large_node_count).map(create_node))
        .await
        .unwrap()
}

/// Runs `read_nodes` on a client that holds a lock, and panics if the lock is lost. At
/// `bytes_per_second` the large nodes take `TRANSFER_SECONDS` to transfer, which is longer than the
/// session lease under the 4-second session timeout.
async fn assert_lock_survives(
    bytes_per_second: u64,
    read_nodes: impl AsyncFnOnce(&Curator, Vec<String>),
) {
    const LARGE_NODE_COUNT: usize = 80;
    const TRANSFER_SECONDS: usize = 5;

    let large_node_size = bytes_per_second as usize * TRANSFER_SECONDS / LARGE_NODE_COUNT;
    let fixture = TestFixture::with_dedicated_server().await;
    let paths = create_nodes(&fixture.admin, LARGE_NODE_COUNT, large_node_size).await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.session_timeout(Duration::from_secs(4)))
        .await;
    let guard = LockType::Mutex
        .create_lock(&client, "/l")
        .acquire_owned()
        .await;
    proxy.set_bandwidth(bytes_per_second);
    tokio::select! {
        biased;
        loss = guard.lost() => {
            panic!("the lock was lost during read_nodes at {bytes_per_second} B/s: {loss}")
        }
        () = await_with_timeout(read_nodes(&client, paths)) => {}
    }
}

#[tokio::test]
async fn cache_load_keeps_lock_when_large_nodes_follow_small_nodes() {
    assert_lock_survives(LOW_BYTES_PER_SECOND, async |client, paths| {
        let cache = CuratorCache::builder(client, "/c")
            .children_only()
            .start()
            .unwrap();
        cache.initialized().await.unwrap();
        assert_eq!(cache.size(), paths.len());
    })
    .await;
}

/// The small nodes suffice to measure the bandwidth, after which the client reads nodes without
/// first checking their sizes.
#[tokio::test(flavor = "multi_thread")]
async fn cache_load_keeps_lock_when_large_nodes_follow_unchecked_reads() {
    const BATCH_COUNT: usize = 3;
    const SMALL_NODES_PER_BATCH: usize = 2000;
    const LARGE_NODE_COUNT: usize = 150;
    // At `BYTES_PER_SECOND`, the large nodes take longer to transfer than the session lease lasts.
    const BYTES_PER_SECOND: u64 = 16_000_000;

    let fixture = TestFixture::with_dedicated_server().await;
    fixture.admin.create("/c").await.unwrap();
    for batch_index in 0..BATCH_COUNT {
        let paths = (0..SMALL_NODES_PER_BATCH).map(|index| format!("/c/a{batch_index}-{index}"));
        paths
            .fold(fixture.admin.transaction(), |transaction, path| {
                transaction.create(path, [b'x'; 100])
            })
            .await
            .unwrap();
    }
    for index in 0..LARGE_NODE_COUNT {
        fixture
            .admin
            .create(format!("/c/z{index}"))
            .data(vec![b'x'; MAX_NODE_SIZE])
            .await
            .unwrap();
    }
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.session_timeout(Duration::from_secs(10)))
        .await;
    let guard = LockType::Mutex
        .create_lock(&client, "/l")
        .acquire_owned()
        .await;
    proxy.set_bandwidth(BYTES_PER_SECOND);
    let cache = CuratorCache::builder(&client, "/c").start().unwrap();
    await_with_timeout(cache.initialized()).await.unwrap();
    let node_count = 1 + BATCH_COUNT * SMALL_NODES_PER_BATCH + LARGE_NODE_COUNT;
    assert!(cache.size() == node_count && guard.is_held());
}

#[tokio::test]
async fn participants_query_keeps_lock_when_nodes_are_large() {
    assert_lock_survives(LOW_BYTES_PER_SECOND, async |client, paths| {
        let participants = InterProcessMutex::new(client, "/c")
            .unwrap()
            .participants()
            .await
            .unwrap();
        assert_eq!(participants.len(), paths.len());
    })
    .await;
}

#[tokio::test]
async fn concurrent_reads_keep_lock_when_large_nodes_follow_small_nodes() {
    assert_lock_survives(ASSUMED_BYTES_PER_SECOND, async |client, paths| {
        try_join_all(paths.iter().map(|path| client.get_data(path).into_future()))
            .await
            .unwrap();
    })
    .await;
}

/// Servers before ZooKeeper 3.10 ignore the `zookeeper.multiRead` properties.
#[tokio::test]
async fn batched_reads_succeed_when_server_limits_multi_reads() {
    // `MAX_RESPONSE_BYTES` is enough for one node of `LARGE_NODE_SIZE` bytes, but not for two
    // nodes.
    const MAX_RESPONSE_BYTES: usize = 15_000;
    const LARGE_NODE_SIZE: usize = 10_000;
    const LARGE_NODE_COUNT: usize = 10;

    let options = ServerOptions::default()
        .property("zookeeper.multiRead.maxOps", 20)
        .property("zookeeper.multiRead.maxResponseBytes", MAX_RESPONSE_BYTES);
    let fixture = TestFixture::with_options(options).await;
    let client = &fixture.admin;
    let paths = create_nodes(client, LARGE_NODE_COUNT, LARGE_NODE_SIZE).await;
    let cache = CuratorCache::builder(client, "/c")
        .children_only()
        .start()
        .unwrap();
    await_with_timeout(cache.initialized()).await.unwrap();
    let session = client.session().await.unwrap();
    let read_results = session.get_data_of_each(&paths).await.unwrap();
    assert_eq!(
        (cache.size(), read_results.iter().flatten().count()),
        (paths.len(), paths.len())
    );
}

#[tokio::test]
async fn small_caches_of_large_nodes_keep_lock_on_slow_connection() {
    const NODE_COUNT: usize = 4;
    const BYTES_PER_SECOND: u64 = 1_500_000;

    let fixture = TestFixture::with_dedicated_server().await;
    let paths: Vec<_> = (0..NODE_COUNT).map(|index| format!("/c/{index}")).collect();
    for path in &paths {
        fixture
            .admin
            .create(path)
            .data(vec![b'x'; MAX_NODE_SIZE])
            .creating_parents_if_needed()
            .await
            .unwrap();
    }
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.session_timeout(Duration::from_secs(6)))
        .await;
    let guard = LockType::Mutex
        .create_lock(&client, "/l")
        .acquire_owned()
        .await;
    proxy.set_bandwidth(BYTES_PER_SECOND);
    let single_node_builders = paths
        .iter()
        .map(|path| CuratorCache::builder(&client, path).single_node());
    let builders = single_node_builders.chain([CuratorCache::builder(&client, "/c")]);
    let caches: Vec<_> = builders.map(|builder| builder.start().unwrap()).collect();
    await_with_timeout(try_join_all(caches.iter().map(CuratorCache::initialized)))
        .await
        .unwrap();
    assert!(guard.is_held());
}
