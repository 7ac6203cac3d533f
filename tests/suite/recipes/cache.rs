//! Tests the contents and the events of `CuratorCache`.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use futures::{FutureExt, Stream, StreamExt};
use test_support::{
    LockType, SHORT_TIMEOUT, TestFixture, await_with_timeout, create_world_acl, expect_error_kind,
    wait_until,
};
use zk_curator_recipes::{
    CacheEvent, ChildData, Curator, CuratorCache, CuratorCacheBuilder, ErrorKind, Permission, path,
};
use zk_curator_test::{Direction, Operation};

/// Returns the next item of `events` as `+path` (created), `~path` (changed), `-path` (deleted) or
/// `initialized`.
async fn read_next_event(events: &mut (impl Stream<Item = CacheEvent> + Unpin)) -> String {
    match await_with_timeout(events.next()).await.unwrap() {
        CacheEvent::Created(node) => format!("+{}", node.path()),
        CacheEvent::Changed { new: new_node, .. } => format!("~{}", new_node.path()),
        CacheEvent::Deleted(node) => format!("-{}", node.path()),
        CacheEvent::Initialized => "initialized".into(),
    }
}

/// Asserts that the next items of `events` equal `expected_events`, a space-separated list in the
/// format of `read_next_event`.
async fn assert_next_events(
    events: &mut (impl Stream<Item = CacheEvent> + Unpin),
    expected_events: &str,
) {
    for expected_event in expected_events.split(' ') {
        assert_eq!(read_next_event(events).await, expected_event);
    }
}

async fn load_cache(builder: CuratorCacheBuilder) -> CuratorCache {
    let cache = builder.start().unwrap();
    await_with_timeout(cache.initialized()).await.unwrap();
    cache
}

/// Creates a node at each of the space-separated `node_paths`. Each node's data is its path.
async fn create_nodes(client: &Curator, node_paths: &str) {
    for path in node_paths.split(' ') {
        client
            .create(path)
            .data(path)
            .creating_parents_if_needed()
            .await
            .unwrap();
    }
}

fn join_paths(nodes: Vec<ChildData>) -> String {
    nodes
        .iter()
        .map(ChildData::path)
        .collect::<Vec<_>>()
        .join(" ")
}

#[tokio::test]
async fn initial_load_continues_after_wait_times_out() {
    let (client, proxy) = TestFixture::new().await.connect_through_proxy().await;
    create_nodes(&client, "/c /c/a").await;
    proxy.cut();
    wait_until(async || !client.is_responsive()).await;
    let cache = CuratorCache::builder(&client, "/c").start().unwrap();
    let result = cache.initialized_timeout(SHORT_TIMEOUT).await;
    assert_eq!(expect_error_kind(result), ErrorKind::ConnectionLoss);
    proxy.heal();
    await_with_timeout(cache.initialized_timeout(Duration::MAX))
        .await
        .unwrap();
    assert_eq!(cache.size(), 2);
}

#[tokio::test]
async fn cache_reports_initial_load_and_each_change() {
    let client = TestFixture::new().await.admin;
    create_nodes(&client, "/c /c/a /c/a/x").await;
    let cache = CuratorCache::builder(&client, "/c/").start().unwrap();
    let mut events = cache.events();
    assert_next_events(&mut events, "+/c +/c/a +/c/a/x initialized").await;
    create_nodes(&client, "/c/b /cx").await;
    assert_next_events(&mut events, "+/c/b").await;
    client.set_data("/c/a", "new").await.unwrap();
    assert_next_events(&mut events, "~/c/a").await;
    let changed_node = cache.get("/c/a/").unwrap();
    let child_paths = join_paths(cache.children("/c"));
    assert_eq!(
        (changed_node.data(), child_paths, cache.size()),
        (&b"new"[..], "/c/a /c/b".into(), 4)
    );
    client.delete("/c/a/x").await.unwrap();
    assert_next_events(&mut events, "-/c/a/x").await;
    assert_next_events(&mut cache.events(), "+/c +/c/a +/c/b initialized").await;
    drop(cache);
    assert_eq!(await_with_timeout(events.next()).await, None);
}

#[tokio::test]
async fn depth_and_filter_apply_to_initial_load_and_later_changes() {
    for is_tree_created_first in [false, true] {
        let client = TestFixture::new().await.admin;
        let create_tree = || create_nodes(&client, "/c /c/a /c/a/x /c/skip /c/skip/y /c/z");
        if is_tree_created_first {
            create_tree().await;
        }
        let create_builder = || CuratorCache::builder(&client, "/c");
        let single_node_cache = load_cache(create_builder().single_node()).await;
        let children_cache = load_cache(create_builder().children_only()).await;
        let filtered_cache =
            load_cache(create_builder().filter(|path| !path.ends_with("/skip"))).await;
        let root_cache = load_cache(CuratorCache::builder(&client, "/")).await;
        if !is_tree_created_first {
            create_tree().await;
        }
        for (cache, expected_paths) in [
            (single_node_cache, "/c"),
            (children_cache, "/c/a /c/skip /c/z"),
            (filtered_cache, "/c /c/a /c/a/x /c/z"),
            (root_cache, "/ /c /c/a /c/a/x /c/skip /c/skip/y /c/z"),
        ] {
            wait_until(async || join_paths(cache.nodes()) == expected_paths).await;
        }
    }
}

#[tokio::test]
async fn cache_reports_missed_changes_after_outage() {
    // The initial events are one `Created` for each of the six nodes, and `Initialized`.
    const INITIAL_EVENT_COUNT: usize = 7;

    for should_end_session in [false, true] {
        let fixture = TestFixture::new().await;
        let (client, proxy) = fixture
            .connect_through_proxy_with(|builder| builder.session_timeout(Duration::from_secs(3)))
            .await;
        let admin = &fixture.admin;
        create_nodes(
            admin,
            "/c /c/deleted /c/deleted/x /c/recreated /c/unchanged /c/written",
        )
        .await;
        let cache = load_cache(CuratorCache::builder(&client, "/c")).await;
        let mut events = cache.events().skip(INITIAL_EVENT_COUNT);
        let session = client.session().await.unwrap();
        assert!(events.next().now_or_never().is_none());

        proxy.cut();
        admin
            .delete("/c/deleted")
            .deleting_children_if_needed()
            .await
            .unwrap();
        admin.delete("/c/recreated").await.unwrap();
        create_nodes(admin, "/c/new /c/recreated").await;
        admin.set_data("/c/written", "again").await.unwrap();
        if should_end_session {
            await_with_timeout(session.ended()).await;
        }
        assert!(cache.get("/c/deleted").is_some());
        proxy.heal();
        assert_next_events(
            &mut events,
            "-/c/deleted/x -/c/deleted +/c/new -/c/recreated +/c/recreated ~/c/written",
        )
        .await;
        admin.delete("/c/unchanged").await.unwrap();
        assert_next_events(&mut events, "-/c/unchanged").await;
    }
}

#[derive(PartialEq)]
struct NodeState {
    data: Vec<u8>,
    mzxid: i64,
}

async fn read_server_tree(client: &Curator, root: &str) -> BTreeMap<String, NodeState> {
    let mut nodes = BTreeMap::new();
    let mut pending_paths = vec![root.to_owned()];
    while let Some(path) = pending_paths.pop() {
        if let Ok((data, stat)) = client.get_data(&path).await {
            let child_names = client.get_children(&path).await.unwrap();
            pending_paths.extend(child_names.iter().map(|name| path::join(&path, name)));
            let mzxid = stat.mzxid;
            nodes.insert(path, NodeState { data, mzxid });
        }
    }
    nodes
}

/// A change to the cached tree, or to the faults on the cache's connection.
enum RandomAction {
    Write,
    Delete,
    ResetConnection,
    DropResponse,
    BlockResponses,
    ClearFaults,
}

impl RandomAction {
    /// Returns `Write` with a probability of 45%, `Delete` with 25%, each fault with 5%, and
    /// `ClearFaults` with 15%.
    fn choose_action(rng: &mut fastrand::Rng) -> Self {
        match rng.u8(..20) {
            0..=8 => Self::Write,
            9..=13 => Self::Delete,
            14 => Self::ResetConnection,
            15 => Self::DropResponse,
            16 => Self::BlockResponses,
            _ => Self::ClearFaults,
        }
    }
}

#[tokio::test]
async fn cache_and_events_match_server_after_random_changes_and_faults() {
    const SEED_COUNT: u64 = 3;
    const COMPARISON_COUNT: usize = 8;
    const ACTIONS_PER_COMPARISON: usize = 40;
    // `MAX_DEPTH` and `MAX_CHILD_COUNT` are small, so that many actions affect the same nodes.
    const MAX_DEPTH: usize = 3;
    const MAX_CHILD_COUNT: u8 = 3;
    // One comparison in `COMPARISONS_PER_EXPIRY` follows a session expiry, on average.
    const COMPARISONS_PER_EXPIRY: u8 = 3;

    let run_with_seed = async |seed| {
        let fixture = TestFixture::new().await;
        let mut rng = fastrand::Rng::with_seed(seed);
        let (client, proxy) = fixture.connect_through_proxy().await;
        let admin = &fixture.admin;
        let cache = CuratorCache::builder(&client, "/c").start().unwrap();
        let mut events = cache.events();
        let mut replayed_nodes = BTreeMap::new();
        let create_map_entry = |node: &ChildData| {
            let state = NodeState {
                data: node.data().to_vec(),
                mzxid: node.stat().mzxid,
            };
            (node.path().to_owned(), state)
        };
        for _ in 0..COMPARISON_COUNT {
            for iteration in 0..ACTIONS_PER_COMPARISON {
                let path = (0..rng.usize(..=MAX_DEPTH)).fold("/c".to_owned(), |path, _| {
                    format!("{path}/{}", rng.u8(..MAX_CHILD_COUNT))
                });
                match RandomAction::choose_action(&mut rng) {
                    RandomAction::Write => drop(
                        admin
                            .create(path)
                            .data(iteration.to_string())
                            .or_set_data()
                            .creating_parents_if_needed()
                            .await,
                    ),
                    RandomAction::Delete => {
                        drop(admin.delete(path).deleting_children_if_needed().await)
                    }
                    RandomAction::ResetConnection => proxy.reset(),
                    RandomAction::DropResponse => {
                        drop(proxy.drop_reply(|request| request.operation != Operation::Heartbeat))
                    }
                    RandomAction::BlockResponses => proxy.silence(Direction::ToClient),
                    RandomAction::ClearFaults => proxy.heal(),
                }
            }
            proxy.heal();
            if rng.u8(..COMPARISONS_PER_EXPIRY) == 0 {
                fixture.expire_session(&client).await;
            }
            let server_nodes = read_server_tree(admin, "/c").await;
            wait_until(async || {
                let cached_nodes: BTreeMap<_, _> =
                    cache.nodes().iter().map(create_map_entry).collect();
                cached_nodes == server_nodes
            })
            .await;
            while replayed_nodes != server_nodes {
                match await_with_timeout(events.next()).await.unwrap() {
                    CacheEvent::Created(new_node) | CacheEvent::Changed { new: new_node, .. } => {
                        replayed_nodes.extend([create_map_entry(&new_node)])
                    }
                    CacheEvent::Deleted(old_node) => {
                        assert!(replayed_nodes.remove(old_node.path()).is_some())
                    }
                    CacheEvent::Initialized => {}
                }
            }
        }
    };
    join_all((1..=SEED_COUNT).map(run_with_seed)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn large_tree_loads_completely_while_lock_stays_held() {
    const PARENT_COUNT: usize = 10;
    const CHILDREN_PER_PARENT: usize = 7000;
    // The cache contains the root, the parents and their children.
    const NODE_COUNT: usize = 1 + PARENT_COUNT * (1 + CHILDREN_PER_PARENT);

    let fixture = TestFixture::with_dedicated_server().await;
    let create_subtree = |parent_index| {
        let parent = format!("/{parent_index}");
        let transaction = fixture.admin.transaction().create(&parent, "");
        (0..CHILDREN_PER_PARENT).fold(transaction, |transaction, child_index| {
            transaction.create(format!("{parent}/{child_index}"), "x")
        })
    };
    let create_futures =
        (0..PARENT_COUNT).map(|parent_index| create_subtree(parent_index).into_future());
    try_join_all(create_futures).await.unwrap();
    let client = fixture
        .builder()
        .session_timeout(Duration::from_secs(10))
        .connect()
        .await
        .unwrap();
    let guard = LockType::Mutex
        .create_lock(&client, "/lock")
        .acquire_owned()
        .await;
    let cache =
        load_cache(CuratorCache::builder(&client, "/").filter(|path| path != "/lock")).await;
    assert!(cache.size() == NODE_COUNT && guard.is_held());
    drop((cache, guard));
    wait_until(async || fixture.get_watch_count().await == 0).await;
}

#[tokio::test]
async fn cache_watch_is_removed_when_other_watches_share_path() {
    let fixture = TestFixture::with_dedicated_server().await;
    create_nodes(&fixture.admin, "/c").await;
    let start_cache = || load_cache(CuratorCache::builder(&fixture.admin, "/c"));
    let first_cache = start_cache().await;
    let second_cache = start_cache().await;
    let (_, watch) = fixture.admin.get_children("/c").watched().await.unwrap();
    drop(first_cache);
    fixture.admin.set_data("/c", "updated").await.unwrap();
    wait_until(async || second_cache.get("/c").unwrap().data() == b"updated").await;
    drop(second_cache);
    create_nodes(&fixture.admin, "/c/x").await;
    await_with_timeout(watch).await;
    wait_until(async || fixture.get_watch_count().await == 0).await;
}

#[tokio::test]
async fn lagging_subscriber_receives_only_net_change() {
    const TRANSIENT_NODE_COUNT: usize = 100;

    let client = TestFixture::new().await.admin;
    create_nodes(&client, "/c").await;
    let cache = load_cache(CuratorCache::builder(&client, "/c")).await;
    let mut events = cache.events();
    assert_next_events(&mut events, "+/c initialized").await;
    for index in 0..TRANSIENT_NODE_COUNT {
        let transient_path = format!("/c/{index}");
        client
            .transaction()
            .create(&transient_path, "")
            .set_data("/c", &transient_path)
            .await
            .unwrap();
        client.delete(transient_path).await.unwrap();
    }
    create_nodes(&client, "/c/last").await;
    // The `wait_until` condition must not query the transient nodes: after a query returns a node,
    // the subscriber receives that node's events.
    wait_until(async || cache.get("/c/last").is_some() && cache.size() == 2).await;
    assert_next_events(&mut events, "~/c +/c/last").await;
}

#[tokio::test]
async fn cache_receives_changes_after_repeated_start_and_drop_during_writes() {
    const CONCURRENT_WRITE_COUNT: usize = 20;
    const RESTART_COUNT: usize = 50;

    let fixture = TestFixture::new().await;
    create_nodes(&fixture.admin, "/c").await;
    let client = fixture.connect_client().await;
    let write_loop = async {
        loop {
            join_all(
                (0..CONCURRENT_WRITE_COUNT)
                    .map(|_| fixture.admin.set_data("/c", "busy").into_future()),
            )
            .await;
        }
    };
    let restart_loop = async {
        for _ in 0..RESTART_COUNT {
            let (_cache, _watch) = tokio::join!(
                load_cache(CuratorCache::builder(&client, "/c")),
                client.get_data("/c").watched()
            );
        }
    };
    tokio::select! {
        () = write_loop => {}
        () = restart_loop => {}
    }
    let cache = load_cache(CuratorCache::builder(&client, "/c")).await;
    fixture.admin.set_data("/c", "last").await.unwrap();
    wait_until(async || cache.get("/c").unwrap().data() == b"last").await;
}

#[tokio::test]
async fn cache_omits_unreadable_nodes_and_reports_errors() {
    let client = TestFixture::new().await.admin;
    let mut errors = client.background_errors();
    client
        .create("/c/compressed")
        .data("text")
        .compressed()
        .creating_parents_if_needed()
        .await
        .unwrap();
    client.create("/c/plain").data("text").await.unwrap();
    client
        .create("/c/secret")
        .acl(create_world_acl(Permission::WRITE))
        .await
        .unwrap();
    let cache = load_cache(CuratorCache::builder(&client, "/c").decompressed()).await;
    let cached_paths = join_paths(cache.nodes());
    assert_eq!(
        (cached_paths, cache.get("/c/compressed").unwrap().data()),
        ("/c /c/compressed".into(), &b"text"[..])
    );
    let error_kinds: Vec<_> =
        await_with_timeout((&mut errors).take(2).map(|error| error.kind()).collect()).await;
    assert_eq!(error_kinds, [ErrorKind::InvalidData, ErrorKind::NoAuth]);
    let unauthorized_cache = CuratorCache::builder(&client, "/c/secret").start().unwrap();
    let result = await_with_timeout(unauthorized_cache.initialized()).await;
    assert_eq!(expect_error_kind(result), ErrorKind::NoAuth);
    client.close().await;
    await_with_timeout(cache.events().count()).await;
    let result = cache.initialized().await;
    assert_eq!(expect_error_kind(result), ErrorKind::Closed);
}

#[tokio::test]
async fn cache_tracks_children_of_unreadable_node_across_reconnect() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    fixture.admin.create("/c").await.unwrap();
    fixture
        .admin
        .create("/c/unreadable")
        .acl(create_world_acl(Permission::CREATE | Permission::DELETE))
        .await
        .unwrap();
    let cache = CuratorCache::builder(&client, "/c").start().unwrap();
    await_with_timeout(cache.initialized()).await.unwrap();
    for path in ["/c/unreadable/retained", "/c/unreadable/deleted"] {
        fixture.admin.create(path).await.unwrap();
    }
    wait_until(async || cache.get("/c/unreadable/deleted").is_some()).await;
    proxy.cut();
    fixture.admin.delete("/c/unreadable/deleted").await.unwrap();
    proxy.heal();
    wait_until(async || cache.get("/c/unreadable/deleted").is_none()).await;
    assert!(cache.get("/c/unreadable/retained").is_some());
}

#[tokio::test]
async fn cache_loads_children_when_names_exceed_max_request_size() {
    // The total length of the child names is more than three times `MAX_REQUEST_SIZE`.
    const MAX_REQUEST_SIZE: usize = 16 * 1024;
    const CHILD_COUNT: usize = 300;
    const NAME_LENGTH: usize = 200;

    let fixture = TestFixture::new().await;
    let client = fixture
        .builder()
        .max_request_size(MAX_REQUEST_SIZE)
        .connect()
        .await
        .unwrap();
    fixture.admin.create("/c").await.unwrap();
    let paths = (0..CHILD_COUNT).map(|index| format!("/c/{index:0NAME_LENGTH$}"));
    let create_futures = paths.map(|path| fixture.admin.create(path).into_future());
    for result in join_all(create_futures).await {
        result.unwrap();
    }
    let cache = CuratorCache::builder(&client, "/c").start().unwrap();
    await_with_timeout(cache.initialized()).await.unwrap();
    assert_eq!(cache.size(), 1 + CHILD_COUNT);
}

#[tokio::test]
async fn lagging_subscriber_receives_deletion_of_queried_node() {
    let client = TestFixture::new().await.admin;
    create_nodes(&client, "/c").await;
    let cache = load_cache(CuratorCache::builder(&client, "/c")).await;
    let mut events = cache.events();
    assert_next_events(&mut events, "+/c initialized").await;
    let queries: [fn(&CuratorCache) -> bool; 3] = [
        |cache| cache.get("/c/n").is_some(),
        |cache| cache.children("/c").len() == 1,
        |cache| cache.nodes().len() == 2,
    ];
    for is_node_returned in queries {
        create_nodes(&client, "/c/n").await;
        wait_until(async || is_node_returned(&cache)).await;
        client.delete("/c/n").await.unwrap();
        wait_until(async || cache.size() == 1).await;
    }
    create_nodes(&client, "/c/last").await;
    assert_next_events(&mut events, "+/c/n -/c/n +/c/n -/c/n +/c/n -/c/n +/c/last").await;
}
