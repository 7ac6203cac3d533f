//! Tests that a reconnect restores every watch, and fires only the watches whose node has changed.

use std::time::Duration;

use futures::future::join_all;
use futures::{FutureExt, StreamExt};
use test_support::{LockType, TestFixture, await_with_timeout, wait_until};
use zk_curator_recipes::{Acl, AuthId, Curator, Permission, Watch, WatchEvent};
use zk_curator_test::{Operation, ServerOptions};

#[derive(Clone, Copy, Debug)]
enum WatchKind {
    Exists,
    Data,
    Children,
}

#[derive(Clone, Copy, Debug)]
enum NodeChange {
    None,
    Write,
    AddChild,
    Delete,
    Replace,
}

async fn set_watch(client: &Curator, kind: WatchKind, path: &str) -> Watch {
    match kind {
        WatchKind::Exists => client.check_exists(path).watched().await.unwrap().1,
        WatchKind::Data => client.get_data(path).watched().await.unwrap().1,
        WatchKind::Children => client.get_children(path).watched().await.unwrap().1,
    }
}

async fn apply_change(client: &Curator, change: NodeChange, path: &str) {
    let transaction = client.transaction().check(path, -1);
    let transaction = match change {
        NodeChange::None => transaction,
        NodeChange::Write => transaction.set_data(path, "new"),
        NodeChange::AddChild => transaction.create(format!("{path}/child"), ""),
        NodeChange::Delete => transaction.delete(path),
        NodeChange::Replace => transaction.delete(path).create(path, ""),
    };
    transaction.await.unwrap();
}

fn get_expected_event(kind: WatchKind, change: NodeChange) -> Option<WatchEvent> {
    match (kind, change) {
        (_, NodeChange::Delete) => Some(WatchEvent::Deleted),
        (WatchKind::Children, NodeChange::AddChild | NodeChange::Replace) => {
            Some(WatchEvent::ChildrenChanged)
        }
        (WatchKind::Exists | WatchKind::Data, NodeChange::Write | NodeChange::Replace) => {
            Some(WatchEvent::DataChanged)
        }
        _ => None,
    }
}

#[tokio::test]
async fn watches_fire_only_for_changes_during_outage() {
    struct Scenario {
        path: String,
        change: NodeChange,
        expected_event: Option<WatchEvent>,
        watch: Watch,
    }

    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let mut scenarios = Vec::new();
    for kind in [WatchKind::Exists, WatchKind::Data, WatchKind::Children] {
        for change in [
            NodeChange::None,
            NodeChange::Write,
            NodeChange::AddChild,
            NodeChange::Delete,
            NodeChange::Replace,
        ] {
            let path = format!("/{kind:?}-{change:?}");
            client.create(&path).await.unwrap();
            let watch = set_watch(&client, kind, &path).await;
            scenarios.push(Scenario {
                path,
                change,
                expected_event: get_expected_event(kind, change),
                watch,
            });
        }
    }
    let mut creation_watch = set_watch(&client, WatchKind::Exists, "/missing").await;
    proxy.cut();
    for Scenario { path, change, .. } in &scenarios {
        apply_change(&fixture.admin, *change, path).await;
    }
    proxy.heal();
    await_with_timeout(client.sync("/")).await.unwrap();

    for Scenario {
        path,
        expected_event,
        mut watch,
        ..
    } in scenarios
    {
        assert_eq!(
            (&mut watch).now_or_never(),
            expected_event,
            "unexpected watch event for {path} after the reconnect"
        );
        if expected_event.is_none() {
            let _ = fixture
                .admin
                .delete(&path)
                .deleting_children_if_needed()
                .await;
            await_with_timeout(watch).await;
        }
    }
    assert_eq!((&mut creation_watch).now_or_never(), None);
    fixture.admin.create("/missing").await.unwrap();
    assert_eq!(
        await_with_timeout(creation_watch).await,
        WatchEvent::Created
    );
}

#[tokio::test]
async fn watch_fires_when_node_became_unreadable_during_outage() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    client.create("/n").await.unwrap();
    let watch = set_watch(&client, WatchKind::Children, "/n").await;
    proxy.cut();
    let acl = [Acl::new(Permission::ADMIN, AuthId::anyone())];
    fixture.admin.set_acl("/n", acl).await.unwrap();
    proxy.heal();
    assert_eq!(await_with_timeout(watch).await, WatchEvent::ChildrenChanged);
}

#[tokio::test]
async fn watch_served_by_persistent_watch_is_restored_after_reconnect() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    client.create("/n").await.unwrap();
    let session = client.session().await.unwrap();
    let mut events = session.watch_persistently("/n", true).await.unwrap();
    let watch = set_watch(&client, WatchKind::Data, "/n").await;
    proxy.reset();
    assert_eq!(await_with_timeout(events.next()).await, None);
    await_with_timeout(client.sync("/")).await.unwrap();
    fixture.admin.set_data("/n", "new").await.unwrap();
    assert_eq!(await_with_timeout(watch).await, WatchEvent::DataChanged);
}

#[tokio::test(flavor = "multi_thread")]
async fn watches_are_restored_when_server_throttles_requests() {
    const WATCH_COUNT: usize = 20;
    const LOAD_TASK_COUNT: usize = 4;

    // The server rejects a request that has waited for `throttled_op_wait_time` (20 ms) behind
    // `request_throttle_max_requests` (2) other requests.
    let options = ServerOptions::default()
        .setting("flushDelay", 40)
        .setting("maxWriteQueuePollTime", 40)
        .property("zookeeper.request_throttle_max_requests", 2)
        .property("zookeeper.throttled_op_wait_time", 20);
    let fixture = TestFixture::with_options(options).await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let paths: Vec<_> = (0..WATCH_COUNT).map(|index| format!("/{index}")).collect();
    let mut watches = Vec::new();
    for path in &paths {
        watches.push(set_watch(&client, WatchKind::Exists, path).await);
    }
    let admin_session = fixture.admin.session().await.unwrap();
    let generate_load = async |_| {
        loop {
            let _ = fixture.admin.transaction().check("/", -1).await;
            let _ = admin_session.check_exists("/").await;
        }
    };
    let reconnect_until_throttled = async {
        let mut states = client.connection_states();
        loop {
            proxy.take_traffic();
            proxy.reset();
            while !states.next().await.unwrap().is_connected() {}
            let operations = proxy.take_traffic().operations;
            // If the `exists` requests outnumber the watches, the client has resent rejected
            // requests.
            if operations.get(&Operation::Exists) > Some(&(paths.len() + 2)) {
                break;
            }
        }
    };
    tokio::select! {
        _ = join_all((0..LOAD_TASK_COUNT).map(generate_load)) => unreachable!(),
        () = await_with_timeout(reconnect_until_throttled) => {}
    }
    for (path, watch) in paths.iter().zip(watches) {
        fixture.admin.create(path).await.unwrap();
        assert_eq!(await_with_timeout(watch).await, WatchEvent::Created);
    }
}

#[tokio::test]
async fn waiter_is_not_granted_on_node_deleted_with_its_predecessor() {
    const SEQUENCE_DIGIT_COUNT: usize = 10;

    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    for has_outage in [false, true] {
        let _guard = LockType::Mutex
            .create_lock(&fixture.admin, "/l")
            .acquire_owned()
            .await;
        let lock = LockType::Mutex.create_lock(&client, "/l");
        let waiter = fixture.spawn_contender(lock.acquire_owned()).await;
        let mut paths = fixture.list_ephemeral_nodes().await;
        wait_until(async || fixture.list_watched_paths().await.len() == 2).await;
        if has_outage {
            proxy.cut();
        }
        // The waiter's node is last in the queue, and is deleted first.
        paths.sort_by_key(|path| path[path.len() - SEQUENCE_DIGIT_COUNT..].to_owned());
        let delete_transaction = fixture
            .admin
            .transaction()
            .delete(&paths[1])
            .delete(&paths[0]);
        delete_transaction.await.unwrap();
        proxy.heal();
        let guard = await_with_timeout(waiter).await.unwrap();
        assert!(
            !paths.contains(&guard.node_paths()[0]),
            "the granted node {:?} is among the deleted nodes {paths:?} (has_outage: {has_outage})",
            guard.node_paths()[0]
        );
        guard.release().await.unwrap();
        fixture.wait_for_cleanup().await;
    }
}

#[tokio::test]
async fn client_reconnects_when_watched_listing_exceeds_read_timeout() {
    const CHILD_COUNT: usize = 200;
    const NAME_LENGTH: usize = 1000;
    const LISTING_DURATION_SECONDS: usize = 10;

    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.session_timeout(Duration::from_secs(4)))
        .await;
    client.create("/n").await.unwrap();
    let paths = (0..CHILD_COUNT).map(|index| format!("/n/{index:0NAME_LENGTH$}"));
    join_all(paths.map(|path| fixture.admin.create(path).into_future())).await;
    let watch = set_watch(&client, WatchKind::Children, "/n").await;
    let session_id = client.session_id();
    proxy.set_bandwidth((CHILD_COUNT * NAME_LENGTH / LISTING_DURATION_SECONDS) as u64);
    proxy.reset();
    assert_eq!(await_with_timeout(watch).await, WatchEvent::ChildrenChanged);
    await_with_timeout(client.sync("/")).await.unwrap();
    assert_eq!(client.session_id(), session_id);
}
