//! Tests the cleanup of the container nodes that a client creates as parents.

use futures::StreamExt;
use test_support::{
    LockType, TestFixture, await_with_timeout, create_world_acl, expect_error_kind, wait_until,
};
use zk_curator_recipes::{
    CreateMode, Curator, DistributedDoubleBarrier, ErrorKind, Permission, PersistentNode,
};
use zk_curator_test::{Operation, Request, ServerOptions};

/// Creates a fixture with `znode.container.checkIntervalMs` set to `i32::MAX`. The server never
/// runs its periodic deletion of empty containers during a test, so only a client can delete one.
async fn create_fixture_without_server_cleanup() -> TestFixture {
    TestFixture::with_options(
        ServerOptions::default().property("znode.container.checkIntervalMs", i32::MAX),
    )
    .await
}

async fn wait_for_children(client: &Curator, expected_names: &[&str]) {
    let list_children = async || {
        let mut names = client.get_children("/").await.unwrap();
        names.sort();
        names
    };
    wait_until(async || list_children().await == expected_names).await;
}

#[tokio::test]
async fn client_deletes_idle_containers_of_every_recipe() {
    const LOCK_COUNT: usize = 700;
    const PARENT_COUNT: usize = 3;
    const MAX_CONCURRENT_ACQUIRES: usize = 16;

    let fixture = create_fixture_without_server_cleanup().await;
    let client = &fixture.admin;
    let guard = LockType::Mutex
        .create_lock(client, "/held/l")
        .acquire_owned()
        .await;
    let acquire_and_drop_lock = async |index: usize| {
        let lock_type = LockType::ALL[index % LockType::ALL.len()];
        let lock =
            lock_type.create_lock(client, &format!("/locks/{}/{index}", index % PARENT_COUNT));
        drop(lock.acquire_owned().await);
    };
    futures::stream::iter(0..LOCK_COUNT)
        .for_each_concurrent(MAX_CONCURRENT_ACQUIRES, acquire_and_drop_lock)
        .await;
    DistributedDoubleBarrier::new(client, "/barriers/b", 1)
        .unwrap()
        .enter()
        .await
        .unwrap()
        .leave()
        .await
        .unwrap();
    let node = PersistentNode::builder(client, "/services/api/n", "")
        .start()
        .unwrap();
    node.wait_for_initial_create().await.unwrap();
    node.close().await.unwrap();
    wait_for_children(client, &["held"]).await;

    // The client also deletes the containers that it created in an expired session.
    fixture.expire_session(client).await;
    drop(guard);
    wait_for_children(client, &[]).await;
}

#[tokio::test]
async fn close_deletes_unused_containers() {
    let fixture = create_fixture_without_server_cleanup().await;
    let client = fixture.connect_client().await;
    LockType::Semaphore
        .create_lock(&client, "/locks/s")
        .acquire_owned()
        .await
        .release()
        .await
        .unwrap();
    drop(
        LockType::Mutex
            .create_lock(&client, "/locks/m")
            .acquire_owned()
            .await,
    );
    client.close().await;
    assert_eq!(fixture.admin.get_children("/").await.unwrap(), [""; 0]);
}

#[tokio::test]
async fn client_deletes_only_its_own_unchanged_containers() {
    let fixture = create_fixture_without_server_cleanup().await;
    let client = fixture.connect_client().await;
    client
        .create("/explicit")
        .mode(CreateMode::Container)
        .await
        .unwrap();
    for path in ["/explicit", "/replaced", "/unchanged", "/written"] {
        LockType::Mutex
            .create_lock(&client, path)
            .acquire_owned()
            .await
            .release()
            .await
            .unwrap();
    }
    fixture
        .admin
        .transaction()
        .delete("/replaced")
        .create("/replaced", "data")
        .set_data("/written", "data")
        .await
        .unwrap();
    client.close().await;
    wait_for_children(&fixture.admin, &["explicit", "replaced", "written"]).await;
}

#[tokio::test]
async fn acquire_needs_no_second_create_after_client_deleted_ancestors() {
    let fixture = create_fixture_without_server_cleanup().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let lock = LockType::Mutex.create_lock(&client, "/a/b/l");
    drop(lock.acquire_owned().await);
    wait_for_children(&fixture.admin, &[]).await;
    client.sync("/").await.unwrap();
    proxy.take_traffic();
    let _guard = lock.acquire_owned().await;
    assert_eq!(proxy.take_traffic().operations[&Operation::Create], 1);
}

#[tokio::test]
async fn interrupted_create_leaves_only_containers_that_server_deletes() {
    let fixture = TestFixture::new().await;
    for fault_index in 0.. {
        let (client, proxy) = fixture.connect_through_proxy().await;
        proxy.refuse_connections();
        let mut request_indices = 0..;
        let is_target_request = move |request: &Request| {
            request.operation != Operation::Heartbeat && request_indices.next() == Some(fault_index)
        };
        let fault = proxy.drop_request(is_target_request);
        let create_request = client
            .create("/a/b/n")
            .mode(CreateMode::Ephemeral)
            .creating_parent_containers_if_needed();
        tokio::select! {
            result = create_request => drop(result.unwrap()),
            _ = fault.sprung() => {}
        }
        // `client` cannot reconnect, so only the server can delete the containers.
        proxy.cut();
        client.close().await;
        fixture.admin.delete("/a/b/n").quietly().await.unwrap();
        wait_for_children(&fixture.admin, &[]).await;
        if fault.caught().is_none() {
            break;
        }
    }
}

#[tokio::test]
async fn acquire_leaves_no_container_when_acl_forbids_lock_node() {
    let fixture = TestFixture::new().await;
    let client = fixture
        .builder()
        .acl_provider(|_: &str| create_world_acl(Permission::READ).to_vec())
        .connect()
        .await
        .unwrap();
    let result = await_with_timeout(LockType::Mutex.create_lock(&client, "/l").acquire()).await;
    assert_eq!(expect_error_kind(result), ErrorKind::NoAuth);
    assert_eq!(fixture.admin.check_exists("/l").await.unwrap(), None);
}
