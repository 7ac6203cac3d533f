//! Tests `PersistentNode`, `PersistentTtlNode` and `GroupMember`.

use std::time::Duration;

use futures::{FutureExt, StreamExt};
use test_support::{
    TestFixture, await_with_timeout, create_world_acl, expect_error_kind, wait_until,
};
use zk_curator_recipes::{
    CreateMode, Curator, DistributedAtomicLong, ErrorKind, GroupMember, Permission, PersistentNode,
    PersistentNodeBuilder, PersistentTtlNode, SessionId, SharedCount, SharedValue, Stat, path,
    retry,
};
use zk_curator_test::{Direction, Operation};

/// Waits until the node at `path` has `expected_data` and belongs to the session of `owner`.
async fn wait_for_node_owner(
    fixture: &TestFixture,
    path: &str,
    owner: &Curator,
    expected_data: &str,
) {
    let is_expected_node = |(actual_data, stat): (Vec<u8>, Stat)| {
        actual_data == expected_data.as_bytes()
            && owner.session_id() == Some(SessionId(stat.ephemeral_owner))
    };
    wait_until(async || {
        fixture
            .admin
            .get_data(path)
            .await
            .is_ok_and(is_expected_node)
    })
    .await;
}

#[tokio::test]
async fn node_is_recreated_with_same_path_and_latest_data() {
    for mode in [CreateMode::Ephemeral, CreateMode::EphemeralSequential] {
        let fixture = TestFixture::new().await;
        let (client, proxy) = fixture.connect_through_proxy().await;
        proxy.drop_reply(|request| request.operation == Operation::Create);
        let builder = PersistentNode::builder(&client, "/s/n-", "one").mode(mode);
        let builder = if mode == CreateMode::Ephemeral {
            builder
        } else {
            builder.with_protection()
        };
        let node = builder.start().unwrap();
        let path = await_with_timeout(node.wait_for_initial_create())
            .await
            .unwrap();
        let mut creations = node.creations();

        node.set_data("two").await.unwrap();
        let result = node.set_data(vec![0; 1 << 20]).await;
        assert_eq!(expect_error_kind(result), ErrorKind::LimitExceeded);
        assert_eq!(fixture.admin.get_data(&path).await.unwrap().0, b"two");
        fixture.admin.delete(&path).await.unwrap();
        let recreated_path = await_with_timeout(creations.next()).await;
        assert_eq!(recreated_path, node.actual_path());
        proxy.reset();
        fixture.expire_session(&client).await;
        wait_for_node_owner(&fixture, &path, &client, "two").await;
        assert_eq!(fixture.list_ephemeral_nodes().await, [path]);
        node.close().await.unwrap();
        assert_eq!(fixture.list_ephemeral_nodes().await, [""; 0]);
    }
}

#[tokio::test]
async fn node_of_other_session_survives_close_and_is_recreated_after_deletion() {
    let fixture = TestFixture::new().await;
    let previous_owner = fixture.connect_client().await;
    previous_owner
        .create("/n")
        .data("old")
        .mode(CreateMode::Ephemeral)
        .await
        .unwrap();
    let start_node = async || {
        let node = PersistentNode::builder(&fixture.admin, "/n", "new")
            .start()
            .unwrap();
        await_with_timeout(node.wait_for_initial_create())
            .await
            .map(|_| node)
            .unwrap()
    };
    start_node().await.close().await.unwrap();
    wait_for_node_owner(&fixture, "/n", &previous_owner, "new").await;
    let _node = start_node().await;
    previous_owner.close().await;
    wait_for_node_owner(&fixture, "/n", &fixture.admin, "new").await;
}

#[tokio::test]
async fn persistent_mode_node_is_deleted_on_close_or_drop_during_create() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let create_builder = || PersistentNode::builder(&client, "/n", "").mode(CreateMode::Persistent);
    create_builder().start().unwrap().close().await.unwrap();
    for builder in [create_builder(), create_builder().with_protection()] {
        proxy.refuse_connections();
        let create_fault = proxy.drop_reply(|request| request.operation == Operation::Create);
        let node = builder.start().unwrap();
        await_with_timeout(create_fault.sprung()).await;
        drop(node);
        assert_eq!(fixture.admin.get_children("/").await.unwrap().len(), 1);
        proxy.heal();
        wait_until(async || fixture.admin.get_children("/").await.unwrap().is_empty()).await;
    }
}

#[tokio::test]
async fn node_reports_invalid_mode_and_missing_parent() {
    let client = TestFixture::new().await.admin;
    let create_builder = || PersistentNode::builder(&client, "/missing/n", "");
    let result = create_builder()
        .mode(CreateMode::EphemeralSequential)
        .start();
    assert_eq!(expect_error_kind(result), ErrorKind::InvalidInput);
    let node = create_builder().without_parents().start().unwrap();
    let result = await_with_timeout(node.wait_for_initial_create()).await;
    assert_eq!(expect_error_kind(result), ErrorKind::NoNode);
}

#[tokio::test]
async fn ttl_node_outlives_ttl_and_session_until_dropped() {
    // The new session must be established within half of `ttl`. The server occasionally ignores a
    // handshake that coincides with the expiry, which delays the new session by an eighth of the
    // session timeout.
    let fixture = TestFixture::new().await;
    let ttl = Duration::from_secs(6);
    let client = fixture
        .builder()
        .session_timeout(Duration::from_secs(6))
        .connect()
        .await
        .unwrap();
    let node = PersistentTtlNode::start(&client, "/t", ttl, "data").unwrap();
    await_with_timeout(node.wait_for_initial_create())
        .await
        .unwrap();
    let (_, mut watch) = fixture.admin.get_data("/t").watched().await.unwrap();
    let has_touch_version = async |min_version| {
        let stat = fixture.admin.check_exists("/t/touch").await.unwrap();
        stat.is_some_and(|stat| stat.version >= min_version)
    };
    wait_until(|| has_touch_version(1)).await;
    fixture.expire_session(&client).await;
    wait_until(|| has_touch_version(3)).await;
    assert!((&mut watch).now_or_never().is_none());

    fixture.admin.delete("/t/touch").await.unwrap();
    wait_until(|| has_touch_version(0)).await;
    assert_eq!(fixture.admin.get_data("/t").await.unwrap().0, b"data");
    drop(node);
    wait_until(async || fixture.admin.get_children("/").await.unwrap().is_empty()).await;
}

#[tokio::test]
async fn ttl_node_survives_failed_touches() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| {
            builder.retry_policy(retry::RetryNTimes::new(0, Duration::ZERO))
        })
        .await;
    let _node = PersistentTtlNode::start(&client, "/t", Duration::from_secs(8), "").unwrap();
    let get_touch_stat = async || fixture.admin.check_exists("/t/touch").await.unwrap();
    wait_until(async || get_touch_stat().await.is_some()).await;
    let initial_stat = get_touch_stat().await.unwrap();
    for _ in 0..2 {
        let touch_fault = proxy.drop_request(|request| request.path.ends_with("/touch"));
        await_with_timeout(touch_fault.sprung()).await;
    }
    wait_until(async || {
        get_touch_stat()
            .await
            .is_some_and(|stat| stat.mzxid > initial_stat.mzxid)
    })
    .await;
    assert_eq!(get_touch_stat().await.unwrap().czxid, initial_stat.czxid);
}

#[tokio::test]
async fn group_tracks_join_data_change_expiry_and_leave() {
    let fixture = TestFixture::new().await;
    let client = fixture.connect_client().await;
    let result = GroupMember::start(&client, "/g", "a/b", "");
    assert_eq!(expect_error_kind(result), ErrorKind::InvalidInput);
    let first_member = GroupMember::start(&fixture.admin, "/g", "ann", "1").unwrap();
    let format_members = || {
        first_member
            .current_members()
            .iter()
            .map(|(id, data)| format!("{id}={}", data.escape_ascii()))
            .collect::<Vec<_>>()
    };
    assert_eq!(format_members(), ["ann=1"]);
    await_with_timeout(first_member.joined()).await.unwrap();

    let second_member = GroupMember::start(&client, "/g", "bob", "2").unwrap();
    await_with_timeout(second_member.joined()).await.unwrap();
    assert_eq!(second_member.current_members().len(), 2);
    second_member.set_data("3").await.unwrap();
    fixture.expire_session(&client).await;
    wait_for_node_owner(&fixture, "/g/bob", &client, "3").await;
    wait_until(async || format_members() == ["ann=1", "bob=3"]).await;
    second_member.close().await.unwrap();
    wait_until(async || format_members() == ["ann=1"]).await;
}

#[tokio::test]
async fn trailing_slash_is_ignored_unless_node_is_sequential() {
    let fixture = TestFixture::new().await;
    for (mode, expected_parent) in [
        (CreateMode::EphemeralSequential, "/s/workers"),
        (CreateMode::Ephemeral, "/s"),
    ] {
        let builder = PersistentNode::builder(&fixture.admin, "/s/workers/", "").mode(mode);
        let node = builder.with_protection().start().unwrap();
        let actual_path = await_with_timeout(node.wait_for_initial_create())
            .await
            .unwrap();
        assert_eq!(path::split(&actual_path).0, expected_parent);
        fixture.admin.delete(&actual_path).await.unwrap();
        wait_for_node_owner(&fixture, &actual_path, &fixture.admin, "").await;
    }
}

#[tokio::test]
async fn debug_output_contains_path_and_omits_data() {
    let fixture = TestFixture::new().await;
    let client = &fixture.admin;
    let secret_data = [201, 202, 203];
    let create_builder = || PersistentNode::builder(client, "/debug/node", secret_data);
    for debug_output in [
        format!("{:?}", create_builder()),
        format!("{:?}", create_builder().start().unwrap()),
        format!(
            "{:?}",
            PersistentTtlNode::start(client, "/debug/ttl", Duration::from_secs(60), secret_data)
                .unwrap()
        ),
        format!(
            "{:?}",
            GroupMember::start(client, "/debug/group", "ann", secret_data).unwrap()
        ),
        format!(
            "{:?}",
            SharedValue::start(client, "/debug/value", secret_data.into())
                .await
                .unwrap()
        ),
    ] {
        assert!(
            debug_output.contains("/debug/") && !debug_output.contains("201, 202"),
            "expected `Debug` output with the path and without `secret_data`, got: {debug_output}"
        );
    }
}

async fn start_node_and_wait_for_create(builder: PersistentNodeBuilder) -> PersistentNode {
    let node = builder.start().unwrap();
    await_with_timeout(node.wait_for_initial_create())
        .await
        .unwrap();
    node
}

#[tokio::test]
async fn close_keeps_successor_node_when_interrupted_by_expiry() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| {
            builder
                .session_timeout(Duration::from_secs(3))
                .connection_timeout(Duration::from_secs(60))
        })
        .await;
    let node = start_node_and_wait_for_create(PersistentNode::builder(&client, "/n", "old")).await;
    wait_until(async || fixture.list_watched_paths().await == ["/n"]).await;
    proxy.refuse_connections();
    let exists_fault = proxy.silence_after_reply(|request| {
        request.operation == Operation::Exists && request.path.ends_with("/n")
    });
    let close_task = tokio::spawn(node.close());
    await_with_timeout(exists_fault.sprung()).await;
    fixture.wait_for_node_count(0).await;
    fixture
        .admin
        .create("/n")
        .data("successor")
        .mode(CreateMode::Ephemeral)
        .await
        .unwrap();
    proxy.reset();
    proxy.heal();
    await_with_timeout(close_task).await.unwrap().unwrap();
    assert_eq!(fixture.list_ephemeral_nodes().await, ["/n"]);
}

#[tokio::test]
async fn close_deletes_node_after_rejected_write() {
    let fixture = TestFixture::new().await;
    let node =
        start_node_and_wait_for_create(PersistentNode::builder(&fixture.admin, "/n", "one")).await;
    fixture
        .admin
        .set_acl("/n", create_world_acl(Permission::READ))
        .await
        .unwrap();
    let result = node.set_data("two").await;
    assert_eq!(expect_error_kind(result), ErrorKind::NoAuth);
    node.close().await.unwrap();
    assert_eq!(fixture.list_ephemeral_nodes().await, [""; 0]);
}

#[tokio::test]
async fn close_keeps_existing_node_after_rejected_overwrite() {
    let client = TestFixture::new().await.admin;
    client
        .create("/n")
        .acl(create_world_acl(Permission::READ))
        .await
        .unwrap();
    let node = PersistentNode::builder(&client, "/n", "")
        .mode(CreateMode::Persistent)
        .start()
        .unwrap();
    let result = await_with_timeout(node.wait_for_initial_create()).await;
    assert_eq!(expect_error_kind(result), ErrorKind::NoAuth);
    node.close().await.unwrap();
    assert!(client.check_exists("/n").await.unwrap().is_some());
}

#[tokio::test]
async fn close_fails_when_node_cannot_be_deleted() {
    let fixture = TestFixture::new().await;
    let client = fixture.connect_client().await;
    let ephemeral_node =
        start_node_and_wait_for_create(PersistentNode::builder(&client, "/e", "")).await;
    let builder = PersistentNode::builder(&client, "/p", "").mode(CreateMode::Persistent);
    let persistent_node = start_node_and_wait_for_create(builder).await;
    client.close().await;
    ephemeral_node.close().await.unwrap();
    let result = persistent_node.close().await;
    assert_eq!(expect_error_kind(result), ErrorKind::Closed);
}

#[tokio::test]
async fn close_deletes_protected_node_of_abandoned_session() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.session_timeout(Duration::from_secs(4)))
        .await;
    let builder = PersistentNode::builder(&client, "/n", "").with_protection();
    let node = start_node_and_wait_for_create(builder).await;
    let first_session_id = client.session_id();
    proxy.silence(Direction::ToClient);
    wait_until(async || client.session_id() != first_session_id).await;
    proxy.heal();
    node.close().await.unwrap();
    assert_eq!(fixture.list_ephemeral_nodes().await, [""; 0]);
}

#[tokio::test]
async fn protected_node_fails_at_root() {
    let client = TestFixture::new().await.admin;
    let node = PersistentNode::builder(&client, "/", "data")
        .with_protection()
        .start()
        .unwrap();
    let result = await_with_timeout(node.wait_for_initial_create()).await;
    assert_eq!(expect_error_kind(result), ErrorKind::NodeExists);
}

#[tokio::test]
async fn recipes_fail_at_root_without_create_permission() {
    let fixture = TestFixture::new().await;
    fixture
        .admin
        .create("/read-only")
        .acl(create_world_acl(Permission::READ))
        .await
        .unwrap();
    let client = fixture.admin.using_namespace("read-only/missing").unwrap();
    let node = PersistentNode::builder(&client, "/", "data")
        .start()
        .unwrap();
    let result = await_with_timeout(node.wait_for_initial_create()).await;
    assert_eq!(expect_error_kind(result), ErrorKind::NoAuth);
    let result = await_with_timeout(SharedCount::start(&client, "/", 1)).await;
    assert_eq!(expect_error_kind(result), ErrorKind::NoAuth);
    let counter = DistributedAtomicLong::new(&client, "/").unwrap();
    let result = await_with_timeout(counter.compare_and_set(0, 1)).await;
    assert_eq!(expect_error_kind(result), ErrorKind::NoAuth);
}

#[tokio::test]
async fn group_excludes_container_of_nested_group() {
    let client = TestFixture::new().await.admin;
    let nested_member = GroupMember::start(&client, "/g/nested", "inner", "").unwrap();
    await_with_timeout(nested_member.joined()).await.unwrap();
    let member = GroupMember::start(&client, "/g", "outer", "").unwrap();
    await_with_timeout(member.joined()).await.unwrap();
    let member_ids = Vec::from_iter(member.current_members().into_keys());
    assert_eq!(member_ids, ["outer"]);
}
