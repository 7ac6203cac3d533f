//! Tests that `CuratorCache` detects ACL changes, for which the server sends no watch event.

use futures::StreamExt;
use test_support::{TestFixture, await_with_timeout, create_world_acl, wait_until};
use zk_curator_recipes::{CacheEvent, Curator, CuratorCache, Permission};

async fn revoke_read_permission(client: &Curator, path: &str) {
    let acl = create_world_acl(Permission::ADMIN | Permission::WRITE | Permission::CREATE);
    client.set_acl(path, acl).await.unwrap();
}

#[tokio::test]
async fn cache_removes_node_deleted_while_unreadable() {
    // The cache compares one node with the server each second, so it cannot check `SIBLING_COUNT`
    // siblings within the timeout of `await_with_timeout`.
    const SIBLING_COUNT: usize = 500;

    let client = TestFixture::new().await.admin;
    let sibling_transaction = (0..SIBLING_COUNT).fold(
        client.transaction().create("/c", ""),
        |transaction, index| transaction.create(format!("/c/{index}"), ""),
    );
    sibling_transaction
        .create("/c/z", "")
        .create("/single", "")
        .await
        .unwrap();
    let subtree_cache = CuratorCache::builder(&client, "/c").start().unwrap();
    let single_node_cache = CuratorCache::builder(&client, "/single")
        .single_node()
        .start()
        .unwrap();
    for (cache, path) in [(subtree_cache, "/c/z"), (single_node_cache, "/single")] {
        await_with_timeout(cache.initialized()).await.unwrap();
        let mut deletions = cache
            .events()
            .filter(|event| std::future::ready(matches!(event, CacheEvent::Deleted(_))));
        let node = cache.get(path).unwrap();
        revoke_read_permission(&client, path).await;
        client.delete(path).await.unwrap();
        assert_eq!(
            await_with_timeout(deletions.next()).await,
            Some(CacheEvent::Deleted(node))
        );
        assert_eq!(cache.get(path), None);
    }
}

#[tokio::test]
async fn cache_tracks_node_when_read_permission_is_revoked_and_restored() {
    let client = TestFixture::new().await.admin;
    client
        .create("/c/n")
        .data("old")
        .creating_parents_if_needed()
        .await
        .unwrap();
    let cache = CuratorCache::builder(&client, "/c").start().unwrap();
    await_with_timeout(cache.initialized()).await.unwrap();
    revoke_read_permission(&client, "/c/n").await;
    client.set_data("/c/n", "new").await.unwrap();
    wait_until(async || cache.get("/c/n").is_none()).await;
    client
        .set_acl("/c/n", create_world_acl(Permission::ALL))
        .await
        .unwrap();
    wait_until(async || cache.get("/c/n").is_some_and(|node| node.data() == b"new")).await;
}
