//! Tests one-time watches.

use futures::future::join_all;
use test_support::{TestFixture, await_with_timeout};
use zk_curator_recipes::{Curator, WatchEvent};

async fn assert_each_change_fires_watch(fixture: &TestFixture, client: &Curator) {
    let (_, create_watch) = client.check_exists("/w").watched().await.unwrap();
    fixture.admin.create("/w").await.unwrap();
    assert_eq!(await_with_timeout(create_watch).await, WatchEvent::Created);

    let (_, children_watch) = client.get_children("/w").watched().await.unwrap();
    let (_, data_watch) = client.get_data("/w").watched().await.unwrap();
    fixture.admin.create("/w/c").await.unwrap();
    assert_eq!(
        await_with_timeout(children_watch).await,
        WatchEvent::ChildrenChanged
    );
    fixture.admin.set_data("/w", "x").await.unwrap();
    assert_eq!(
        await_with_timeout(data_watch).await,
        WatchEvent::DataChanged
    );

    let (_, delete_watch) = client.get_data("/w/c").watched().await.unwrap();
    fixture.admin.delete("/w/c").await.unwrap();
    assert_eq!(await_with_timeout(delete_watch).await, WatchEvent::Deleted);

    let (_, expiry_watch) = client.get_data("/w").watched().await.unwrap();
    fixture.expire_session(client).await;
    assert_eq!(
        await_with_timeout(expiry_watch).await,
        WatchEvent::SessionEnded
    );
}

#[tokio::test]
async fn watches_report_each_event_type() {
    let fixture = TestFixture::new().await;
    let client = fixture.connect_client().await;
    assert_each_change_fires_watch(&fixture, &client).await;
}

#[tokio::test]
async fn watches_are_restored_after_reconnect_with_large_total_path_size() {
    // `WATCH_COUNT` paths of `NAME_LENGTH` bytes exceed the server's maximum request size of 1 MiB.
    const WATCH_COUNT: usize = 3000;
    const NAME_LENGTH: usize = 500;

    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let session_id = client.session_id();
    let paths = (0..WATCH_COUNT).map(|index| format!("/{index:0NAME_LENGTH$}"));
    let _watches =
        join_all(paths.map(|path| client.check_exists(path).watched().into_future())).await;
    proxy.reset();
    client.sync("/").await.unwrap();
    assert_eq!(client.session_id(), session_id);
    assert_eq!(fixture.list_watched_paths().await.len(), WATCH_COUNT);
    assert_each_change_fires_watch(&fixture, &client).await;
}

#[tokio::test]
async fn watch_fires_after_reconnect_for_change_during_outage() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let (_, watch) = client.check_exists("/w").watched().await.unwrap();
    proxy.cut();
    fixture.admin.create("/w").await.unwrap();
    proxy.heal();
    assert_eq!(await_with_timeout(watch).await, WatchEvent::Created);
}

#[tokio::test]
async fn dropped_watch_is_removed_from_server() {
    let fixture = TestFixture::new().await;
    let (_, watch) = fixture.admin.check_exists("/w").watched().await.unwrap();
    assert_eq!(fixture.list_watched_paths().await, ["/w"]);
    drop(watch);
    fixture.wait_for_cleanup().await;
}

#[tokio::test]
async fn watch_resolves_after_client_is_closed() {
    let client = TestFixture::new().await.admin;
    let (_, watch) = client.check_exists("/w").watched().await.unwrap();
    client.close().await;
    drop(client);
    assert_eq!(await_with_timeout(watch).await, WatchEvent::SessionEnded);
}
