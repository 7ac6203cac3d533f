//! Tests watches of different modes on one path. Servers before 3.9 keep only the most recently
//! set watch on that path.

use futures::StreamExt;
use test_support::{SHORT_TIMEOUT, TestFixture, await_with_timeout, wait_until};
use zk_curator_recipes::{
    Curator, CuratorCache, CuratorCacheBuilder, PersistentEvent, PersistentWatcher, WatchEvent,
};

async fn load_cache(builder: CuratorCacheBuilder) -> CuratorCache {
    let cache = builder.start().unwrap();
    await_with_timeout(cache.initialized()).await.unwrap();
    cache
}

async fn assert_new_node_is_cached(client: &Curator, cache: &CuratorCache, path: &str) {
    client.create(path).await.unwrap();
    wait_until(async || cache.get(path).is_some()).await;
}

#[tokio::test]
async fn subtree_cache_updates_with_single_node_caches_on_same_path() {
    let client = TestFixture::new().await.admin;
    client.create("/c").await.unwrap();
    let earlier_node_cache = load_cache(CuratorCache::builder(&client, "/c").single_node()).await;
    let subtree_cache = load_cache(CuratorCache::builder(&client, "/c")).await;
    let later_node_cache = load_cache(CuratorCache::builder(&client, "/c").single_node()).await;
    assert_new_node_is_cached(&client, &subtree_cache, "/c/1").await;
    client.set_data("/c", "new").await.unwrap();
    for cache in [earlier_node_cache, later_node_cache] {
        wait_until(async || cache.get("/c").unwrap().data() == b"new").await;
        assert_eq!(cache.size(), 1);
    }
    assert_new_node_is_cached(&client, &subtree_cache, "/c/2").await;
}

#[tokio::test]
async fn subtree_cache_updates_with_one_time_watches_on_same_path() {
    let client = TestFixture::new().await.admin;
    client.create("/c").await.unwrap();
    let (_, dropped_watch) = client.get_data("/c").watched().await.unwrap();
    let (_, earlier_children_watch) = client.get_children("/c").watched().await.unwrap();
    let cache = load_cache(CuratorCache::builder(&client, "/c")).await;
    drop(dropped_watch);
    let (_, data_watch) = client.get_data("/c").watched().await.unwrap();
    let (_, later_children_watch) = client.get_children("/c").watched().await.unwrap();

    assert_new_node_is_cached(&client, &cache, "/c/1").await;
    assert_eq!(
        await_with_timeout(earlier_children_watch).await,
        WatchEvent::ChildrenChanged
    );
    assert_eq!(
        await_with_timeout(later_children_watch).await,
        WatchEvent::ChildrenChanged
    );
    client.set_data("/c", "new").await.unwrap();
    assert_eq!(
        await_with_timeout(data_watch).await,
        WatchEvent::DataChanged
    );
    assert_new_node_is_cached(&client, &cache, "/c/2").await;
}

#[tokio::test]
async fn node_watcher_reports_children_with_recursive_watch_on_same_path() {
    let client = TestFixture::new().await.admin;
    client.create("/c").await.unwrap();
    let mut watcher = PersistentWatcher::node(&client, "/c")
        .unwrap()
        .map(Result::unwrap);
    assert_eq!(
        await_with_timeout(watcher.next()).await,
        Some(PersistentEvent::Reset)
    );
    let _cache = load_cache(CuratorCache::builder(&client, "/c")).await;
    assert_eq!(
        await_with_timeout(watcher.next()).await,
        Some(PersistentEvent::Reset)
    );

    client
        .transaction()
        .create("/c/a", "")
        .create("/c/a/b", "")
        .set_data("/c/a", "")
        .set_data("/c", "")
        .await
        .unwrap();
    for expected_event in [WatchEvent::ChildrenChanged, WatchEvent::DataChanged] {
        assert_eq!(
            await_with_timeout(watcher.next()).await,
            Some(PersistentEvent::Changed(expected_event, "/c".into()))
        );
    }
}

#[tokio::test]
async fn restored_persistent_watch_is_removed_with_its_cache() {
    let fixture = TestFixture::with_dedicated_server().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    client.create("/c").await.unwrap();
    let cache = load_cache(CuratorCache::builder(&client, "/c")).await;
    proxy.reset();
    assert_new_node_is_cached(&fixture.admin, &cache, "/c/1").await;
    drop(cache);
    wait_until(async || fixture.get_watch_count().await == 0).await;
}

#[tokio::test]
async fn exists_watch_fires_for_short_lived_node_with_cache_on_same_path() {
    let client = TestFixture::new().await.admin;
    let _cache = load_cache(CuratorCache::builder(&client, "/c")).await;
    let (_, watch) = client.check_exists("/c").watched().await.unwrap();
    client
        .transaction()
        .create("/c", "")
        .delete("/c")
        .await
        .unwrap();
    assert_eq!(await_with_timeout(watch).await, WatchEvent::Created);
}

#[tokio::test]
async fn persistent_watch_fires_after_deferred_removal_of_one_time_watch() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let session = client.session().await.unwrap();
    let (_, exists_watch) = session.watch_exists("/p").await.unwrap();
    proxy.set_delay(SHORT_TIMEOUT);
    proxy.take_traffic();
    let failing_read = session.watch_data("/p");
    wait_until(async || proxy.take_traffic().requests() > 0).await;
    drop(exists_watch);
    let mut events = session.watch_persistently("/p", true).await.unwrap();
    failing_read.await.unwrap_err();
    session.sync("/").await.unwrap();
    fixture.admin.create("/p").await.unwrap();
    assert_eq!(
        await_with_timeout(events.next()).await,
        Some((WatchEvent::Created, "/p".into()))
    );
}
