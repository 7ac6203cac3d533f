//! Tests node operations on a healthy connection, and the validation of their input.

use std::time::Duration;

use futures::{FutureExt, StreamExt};
use test_support::{SHORT_TIMEOUT, TestFixture, await_with_timeout, expect_error_kind, wait_until};
use zk_curator::ops::Op;
use zk_curator_recipes::{Acl, AuthId, CreateMode, ErrorKind, InterProcessMutex, Permission, path};

#[tokio::test]
async fn client_creates_reads_writes_and_deletes_node() {
    let client = TestFixture::new().await.admin;
    let created_node = client.create("/a/").data("one").await.unwrap();
    assert_eq!(
        client.get_data("/a").await.unwrap(),
        (b"one".to_vec(), created_node.stat)
    );
    assert_eq!(
        expect_error_kind(client.create("/a").await),
        ErrorKind::NodeExists
    );
    assert_eq!(
        expect_error_kind(client.set_data("/a", "two").version(1).await),
        ErrorKind::BadVersion
    );
    let stat = client.set_data("/a", "two").version(0).await.unwrap();
    assert_eq!(stat.version, 1);
    client.sync("/a").await.unwrap();
    assert_eq!(client.get_children("/").await.unwrap(), ["a"]);
    assert_eq!(
        expect_error_kind(client.delete("/a").version(0).await),
        ErrorKind::BadVersion
    );
    client.delete("/a").version(1).await.unwrap();
    assert_eq!(client.check_exists("/a").await.unwrap(), None);
    client.delete("/a").quietly().await.unwrap();

    let error = client.delete("/a").await.unwrap_err();
    assert_eq!(
        (error.kind(), error.path()),
        (ErrorKind::NoNode, Some("/a"))
    );
    assert_eq!(
        error.to_string(),
        r#"cannot delete "/a": the node does not exist"#
    );
}

#[tokio::test]
async fn create_applies_each_mode() {
    // `PROTECTION_LENGTH` is the length of the protection prefix: `_c_` and a UUID.
    const PROTECTION_LENGTH: usize = 39;

    let fixture = TestFixture::new().await;
    let client = fixture.connect_client().await;
    client.create("/q").await.unwrap();
    let create_sequential_node = |path| client.create(path).mode(CreateMode::PersistentSequential);
    assert_eq!(
        create_sequential_node("/q/n-").await.unwrap().path,
        "/q/n-0000000000"
    );
    assert_eq!(
        create_sequential_node("/q/").await.unwrap().path,
        "/q/0000000001"
    );
    let protected_node = client
        .create("/q/lock-")
        .mode(CreateMode::EphemeralSequential)
        .with_protection()
        .await
        .unwrap();
    let node_name = path::split(&protected_node.path).1;
    assert!(
        node_name.starts_with("_c_") && &node_name[PROTECTION_LENGTH..] == "-lock-0000000002",
        "protected create returned {node_name:?}, expected _c_<UUID>-lock-0000000002"
    );
    assert_eq!(
        protected_node.stat.ephemeral_owner,
        client.session_id().unwrap().0
    );
    assert_eq!(
        expect_error_kind(client.create(protected_node.path + "/x").await),
        ErrorKind::NoChildrenForEphemerals
    );

    client
        .create("/ttl")
        .ttl(Duration::from_micros(1))
        .await
        .unwrap();
    client
        .create("/container")
        .mode(CreateMode::Container)
        .await
        .unwrap();
    client
        .create("/container/e")
        .mode(CreateMode::Ephemeral)
        .await
        .unwrap();
    client.close().await;
    wait_until(async || fixture.admin.get_children("/").await.unwrap() == ["q"]).await;
    assert_eq!(fixture.admin.get_children("/q").await.unwrap().len(), 2);
}

#[tokio::test]
async fn create_adds_parents_only_on_request_and_in_requested_mode() {
    let client = TestFixture::new().await.admin;
    assert_eq!(
        expect_error_kind(client.create("/a/b/c").await),
        ErrorKind::NoNode
    );
    client
        .create("/a/b/c")
        .creating_parents_if_needed()
        .await
        .unwrap();
    client
        .create("/x/y/z")
        .creating_parent_containers_if_needed()
        .await
        .unwrap();
    client.delete("/a/b/c").await.unwrap();
    client.delete("/x/y/z").await.unwrap();
    wait_until(async || client.get_children("/").await.unwrap() == ["a"]).await;
    assert_eq!(client.get_data("/a/b").await.unwrap().0, b"");
}

#[tokio::test]
async fn create_accepts_existing_node_with_or_set_data_or_idempotent() {
    let client = TestFixture::new().await.admin;
    client.create("/a").data("one").or_set_data().await.unwrap();
    let node = client.create("/a").data("one").idempotent().await.unwrap();
    assert_eq!(node.stat.version, 0);
    assert_eq!(
        expect_error_kind(client.create("/a").data("other").idempotent().await),
        ErrorKind::NodeExists
    );
    let node = client.create("/a").data("two").or_set_data().await.unwrap();
    assert_eq!(node.stat.version, 1);
    assert_eq!(client.get_data("/a").await.unwrap().0, b"two");
}

#[tokio::test]
async fn guaranteed_delete_deletes_current_node_and_fails_on_missing_node() {
    let fixture = TestFixture::new().await;
    let client = fixture.connect_client().await;
    client
        .create("/a")
        .mode(CreateMode::Ephemeral)
        .await
        .unwrap();
    fixture
        .admin
        .transaction()
        .delete("/a")
        .create("/a", "")
        .await
        .unwrap();
    client.delete("/a").guaranteed().await.unwrap();
    assert_eq!(
        expect_error_kind(client.delete("/a").guaranteed().await),
        ErrorKind::NoNode
    );
}

#[tokio::test]
async fn default_data_is_ip_address_unless_configured() {
    let fixture = TestFixture::new().await;
    fixture.admin.create("/a").await.unwrap();
    fixture
        .builder()
        .default_data("custom")
        .connect()
        .await
        .unwrap()
        .create("/b")
        .await
        .unwrap();
    let address = String::from_utf8(fixture.admin.get_data("/a").await.unwrap().0).unwrap();
    assert!(
        address.parse::<std::net::IpAddr>().is_ok(),
        "default data {address:?} is not an IP address"
    );
    assert_eq!(fixture.admin.get_data("/b").await.unwrap().0, b"custom");
}

#[tokio::test]
async fn recursive_delete_deletes_wide_and_deep_tree() {
    const TREE_DEPTH: usize = 300;
    const TREE_WIDTH: usize = 1000;

    let client = TestFixture::new().await.admin;
    client
        .create(format!("/t{}", "/d".repeat(TREE_DEPTH)))
        .creating_parents_if_needed()
        .await
        .unwrap();
    (0..TREE_WIDTH)
        .fold(client.transaction(), |transaction, index| {
            transaction.create(format!("/t/{index}"), "")
        })
        .create("/t/7/x", "")
        .await
        .unwrap();
    assert_eq!(
        expect_error_kind(client.delete("/t").await),
        ErrorKind::NotEmpty
    );
    let result = client
        .delete("/t")
        .version(5)
        .deleting_children_if_needed()
        .await;
    assert_eq!(expect_error_kind(result), ErrorKind::BadVersion);
    assert_eq!(
        client.get_children("/t").await.unwrap().len(),
        TREE_WIDTH + 1
    );
    client
        .delete("/t")
        .deleting_children_if_needed()
        .await
        .unwrap();
    assert_eq!(client.check_exists("/t").await.unwrap(), None);
}

#[tokio::test]
async fn transaction_is_atomic() {
    let client = TestFixture::new().await.admin;
    let sequential_create = Op::create("/a/n-", "").mode(CreateMode::PersistentSequential);
    let results = client
        .transaction()
        .create("/a", "1")
        .op(sequential_create)
        .set_data("/a", "2")
        .check("/a", 1)
        .await
        .unwrap();
    assert_eq!(
        (results[1].path.as_str(), results[2].stat.unwrap().version),
        ("/a/n-0000000000", 1)
    );

    let error = client
        .transaction()
        .create("/b", "")
        .op(Op::set_data("/a", "3").version(0))
        .await
        .unwrap_err();
    assert_eq!(
        (error.kind(), error.path()),
        (ErrorKind::BadVersion, Some("/a"))
    );
    assert_eq!(client.check_exists("/b").await.unwrap(), None);
    assert_eq!(client.transaction().await.unwrap(), []);
    let result = client
        .transaction()
        .op(Op::delete("/a").ttl(SHORT_TIMEOUT))
        .await;
    assert_eq!(expect_error_kind(result), ErrorKind::InvalidInput);
}

#[tokio::test]
async fn namespace_and_chroot_are_created_on_demand_and_omitted_from_paths() {
    let fixture = TestFixture::new().await;
    let client = TestFixture::builder_with_retries(format!(" {}/deep/ ", fixture.connect_string()))
        .namespace("/a/b/")
        .connect()
        .await
        .unwrap();
    assert_eq!(
        (
            client.check_exists("/x").await.unwrap(),
            fixture.admin.check_exists("/deep").await.unwrap()
        ),
        (None, None)
    );
    assert_eq!(client.get_children("/").await.unwrap(), [""; 0]);
    assert_eq!(client.create("/x").await.unwrap().path, "/x");
    assert_eq!(
        fixture.admin.get_children("/deep/a/b").await.unwrap(),
        ["x"]
    );

    let outer_client = client.using_namespace("a").unwrap();
    assert_eq!(
        (
            client.namespace(),
            outer_client.namespace(),
            outer_client.session_id()
        ),
        ("a/b", "a", client.session_id())
    );
    assert_eq!(outer_client.get_children("/b").await.unwrap(), ["x"]);
    let root_children = client
        .using_namespace("")
        .unwrap()
        .get_children("/")
        .await
        .unwrap();
    assert_eq!(root_children, ["a"]);

    // Java Curator creates a namespace as container nodes, so the server can delete the namespace.
    fixture
        .admin
        .delete("/deep")
        .deleting_children_if_needed()
        .await
        .unwrap();
    client.create("/after-delete").await.unwrap();
}

#[tokio::test]
async fn create_applies_provider_acl_for_each_path() {
    let fixture = TestFixture::new().await;
    let build_depth_acl = |path: &str| {
        let depth_id = AuthId::new("ip", &format!("127.0.0.{}", path.matches('/').count()));
        vec![
            Acl::new(Permission::ALL, AuthId::anyone()),
            Acl::new(Permission::READ, depth_id),
        ]
    };
    let client = fixture
        .builder()
        .namespace("ns")
        .acl_provider(build_depth_acl)
        .connect()
        .await
        .unwrap();
    let open_acl = vec![Acl::new(Permission::ALL, AuthId::anyone())];
    client
        .create("/a/b/c")
        .acl(open_acl.clone())
        .creating_parents_if_needed()
        .await
        .unwrap();
    let guard = InterProcessMutex::new(&client, "/locks/x")
        .unwrap()
        .acquire()
        .await
        .unwrap();
    let lock_node_path = format!("/ns{}", guard.node_paths()[0]);
    for path in [
        "/ns",
        "/ns/a",
        "/ns/a/b",
        "/ns/locks",
        "/ns/locks/x",
        &lock_node_path,
    ] {
        assert_eq!(
            fixture.admin.get_acl(path).await.unwrap().0,
            build_depth_acl(path),
            "ACL of {path} differs from the result of acl_provider"
        );
    }
    assert_eq!(client.get_acl("/a/b/c").await.unwrap().0, open_acl);
    assert_eq!(
        expect_error_kind(client.set_acl("/a", open_acl.clone()).version(3).await),
        ErrorKind::BadVersion
    );
    let stat = client.set_acl("/a", open_acl).version(0).await.unwrap();
    assert_eq!(stat.aversion, 1);
}

#[tokio::test]
async fn invalid_input_fails_locally_and_keeps_lock_held() {
    // `OVERSIZED_LENGTH` exceeds the default `max_request_size` by one byte.
    const OVERSIZED_LENGTH: usize = 1 << 20;
    // `LARGE_DATA_SIZE` is below the default `max_request_size`, but twice that size exceeds it.
    const LARGE_DATA_SIZE: usize = 600_000;
    const MAX_REQUEST_OVERHEAD: usize = 200;

    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let guard = InterProcessMutex::new(&client, "/l")
        .unwrap()
        .acquire()
        .await
        .unwrap();
    wait_until(async || fixture.list_watched_paths().await.len() == 1).await;
    let mut state_changes = client.connection_states();
    proxy.take_traffic();

    let oversized_data = vec![0; OVERSIZED_LENGTH];
    let large_data = vec![0; LARGE_DATA_SIZE];
    assert_eq!(
        expect_error_kind(client.create("/a").data(&oversized_data).await),
        ErrorKind::LimitExceeded
    );
    assert_eq!(
        expect_error_kind(client.set_data("/a", &oversized_data).await),
        ErrorKind::LimitExceeded
    );
    assert_eq!(
        expect_error_kind(
            client
                .get_data(format!("/{}", "p".repeat(OVERSIZED_LENGTH)))
                .await
        ),
        ErrorKind::LimitExceeded
    );
    let result = guard
        .transaction()
        .create("/a", &large_data)
        .create("/b", &large_data)
        .await;
    assert_eq!(expect_error_kind(result), ErrorKind::LimitExceeded);
    let oversized_mutex = InterProcessMutex::new(&client, "/l")
        .unwrap()
        .with_data(&oversized_data);
    assert_eq!(
        expect_error_kind(client.get_data("relative").await),
        ErrorKind::InvalidInput
    );
    assert_eq!(
        expect_error_kind(client.create("/a//b").await),
        ErrorKind::InvalidInput
    );
    let result = client
        .create("/e")
        .mode(CreateMode::Ephemeral)
        .ttl(SHORT_TIMEOUT)
        .await;
    assert_eq!(expect_error_kind(result), ErrorKind::InvalidInput);
    assert_eq!(
        expect_error_kind(client.create("/a").acl([]).await),
        ErrorKind::InvalidInput
    );
    assert_eq!(
        expect_error_kind(InterProcessMutex::new(&client, "/l/..")),
        ErrorKind::InvalidInput
    );
    assert_eq!(proxy.take_traffic().requests(), 0);
    assert_eq!(
        expect_error_kind(oversized_mutex.acquire().await),
        ErrorKind::LimitExceeded
    );

    client
        .create("/fits")
        .data(&oversized_data[..OVERSIZED_LENGTH - MAX_REQUEST_OVERHEAD])
        .await
        .unwrap();
    assert!(guard.is_held() && state_changes.next().now_or_never().is_none());
}

#[tokio::test]
async fn invalid_acl_or_ttl_fails_while_disconnected() {
    let (client, proxy) = TestFixture::new().await.connect_through_proxy().await;
    proxy.cut();
    let ephemeral_ttl_create = client
        .create("/a")
        .ttl(Duration::from_secs(1))
        .mode(CreateMode::Ephemeral);
    let error_kinds = [
        expect_error_kind(await_with_timeout(client.create("/a").ttl(Duration::ZERO)).await),
        expect_error_kind(await_with_timeout(client.create("/a").ttl(Duration::MAX)).await),
        expect_error_kind(await_with_timeout(ephemeral_ttl_create).await),
        expect_error_kind(await_with_timeout(client.create("/a").acl([])).await),
        expect_error_kind(await_with_timeout(client.set_acl("/a", [])).await),
    ];
    assert_eq!(error_kinds, [ErrorKind::InvalidInput; 5]);
}
