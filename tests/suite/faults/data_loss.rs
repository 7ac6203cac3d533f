//! Tests a client that keeps running while the server's data is deleted or restored from a backup.

use std::process::Command;
use std::time::Duration;

use futures::FutureExt;
use test_support::{
    LockType, TestFixture, await_with_timeout, create_ephemeral_node, expect_error_kind, wait_until,
};
use zk_curator_recipes::{
    CreateMode, Curator, CuratorCache, ErrorKind, PersistentNode, SharedCount,
};
use zk_curator_test::{FaultyLink, Operation, TestingServer};

struct DataLossFixture {
    server: TestingServer,
    proxy: FaultyLink,
    client: Curator,
}

impl DataLossFixture {
    async fn new() -> Self {
        let server = TestingServer::start().await.unwrap();
        let proxy = FaultyLink::start(server.address()).unwrap();
        let builder =
            TestFixture::builder_with_retries(proxy.connect_string() + "/app").namespace("ns");
        let client = builder
            .session_timeout(Duration::from_secs(3))
            .connect()
            .await
            .unwrap();
        Self {
            server,
            proxy,
            client,
        }
    }

    async fn connect_admin(&self) -> Curator {
        TestFixture::builder_with_retries(self.server.connect_string() + "/app/ns")
            .connect()
            .await
            .unwrap()
    }

    fn copy_server_directory(&self, source_path: &str, destination_path: &str) {
        let [source_path, destination_path] =
            [source_path, destination_path].map(|name| self.server.folder().join(name));
        let copy_status = Command::new("cp")
            .arg("-R")
            .args([source_path, destination_path])
            .status()
            .unwrap();
        assert!(copy_status.success());
    }

    /// Restarts the server with the data in `backup_directory`, or with no data if
    /// `backup_directory` is `None`. The client stays disconnected until `reconnect_client`.
    async fn replace_data(&self, backup_directory: Option<&str>) {
        let session = self.client.session().await.unwrap();
        self.proxy.cut();
        self.server.stop().unwrap();
        std::fs::remove_dir_all(self.server.folder().join("data/version-2")).unwrap();
        if let Some(backup_directory) = backup_directory {
            self.copy_server_directory(backup_directory, "data/version-2");
        }
        self.server.restart().await.unwrap();
        await_with_timeout(session.ended()).await;
    }

    async fn reconnect_client(&self) {
        self.proxy.heal();
        await_with_timeout(self.client.wait_until_connected())
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn root_is_recreated_after_data_loss() {
    let fixture = DataLossFixture::new().await;
    let client = &fixture.client;
    client.transaction().create("/t", "").await.unwrap();
    fixture.replace_data(None).await;
    fixture.reconnect_client().await;
    client.transaction().create("/t", "").await.unwrap();
}

#[tokio::test]
async fn namespace_is_recreated_after_deletion() {
    let fixture = TestFixture::new().await;
    let client = fixture.admin.using_namespace("ns").unwrap();
    let operations = [
        client
            .get_children("/")
            .into_future()
            .map(|result| result.is_ok())
            .boxed(),
        client
            .get_data("/")
            .watched()
            .into_future()
            .map(|result| result.is_ok())
            .boxed(),
        client
            .check_exists("/")
            .into_future()
            .map(|result| result.unwrap().is_some())
            .boxed(),
        client
            .set_data("/", "data")
            .into_future()
            .map(|result| result.is_ok())
            .boxed(),
        client
            .transaction()
            .create("/t", "")
            .into_future()
            .map(|result| result.is_ok())
            .boxed(),
        client
            .create("/n")
            .into_future()
            .map(|result| result.is_ok())
            .boxed(),
        LockType::Mutex
            .create_lock(&client, "/")
            .acquire_owned()
            .map(|guard| guard.is_held())
            .boxed(),
    ];
    for (index, operation) in operations.into_iter().enumerate() {
        assert!(operation.await, "the operation at index {index} failed");
        fixture
            .admin
            .delete("/ns")
            .deleting_children_if_needed()
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn recipes_converge_after_restore_of_older_data() {
    let fixture = DataLossFixture::new().await;
    let client = &fixture.client;
    let node = PersistentNode::builder(client, "/node", "old")
        .mode(CreateMode::Persistent)
        .start()
        .unwrap();
    await_with_timeout(node.wait_for_initial_create())
        .await
        .unwrap();
    let shared_count = SharedCount::start(client, "/count", 1).await.unwrap();
    let cache = CuratorCache::builder(client, "/").start().unwrap();
    fixture.copy_server_directory("data/version-2", "backup");
    node.set_data("new").await.unwrap();
    shared_count.set(2).await.unwrap();
    client.create("/later").await.unwrap();
    wait_until(async || cache.get("/later").is_some()).await;

    fixture.replace_data(Some("backup")).await;
    fixture.reconnect_client().await;
    wait_until(async || shared_count.get().unwrap() == 1 && cache.get("/later").is_none()).await;
    wait_until(async || client.get_data("/node").await.unwrap().0 == b"new").await;
}

#[tokio::test]
async fn shared_value_can_be_set_after_data_loss() {
    let fixture = DataLossFixture::new().await;
    let shared_count = SharedCount::start(&fixture.client, "/count", 1)
        .await
        .unwrap();
    // These writes raise the cached zxid above any zxid of the server after the data loss.
    for value in 2..20 {
        shared_count.set(value).await.unwrap();
    }
    fixture.replace_data(None).await;
    fixture.reconnect_client().await;
    shared_count.set(99).await.unwrap();
    assert_eq!(shared_count.get().unwrap(), 99);
}

#[tokio::test]
async fn guaranteed_deletes_skip_recreated_nodes_with_same_zxids_after_data_loss() {
    let fixture = DataLossFixture::new().await;
    let create_nodes = async |client: &Curator| {
        create_ephemeral_node(client, "/own").await;
        client.create("/named").await.unwrap().stat
    };
    let original_stat = create_nodes(&fixture.client).await;
    fixture.replace_data(None).await;
    let admin = fixture.connect_admin().await;
    assert_eq!(create_nodes(&admin).await.czxid, original_stat.czxid);

    let ephemeral_delete = fixture.client.delete("/own").guaranteed().into_future();
    let persistent_delete = fixture
        .client
        .delete("/named")
        .guaranteed_for(&original_stat)
        .into_future();
    await_with_timeout(async {
        tokio::try_join!(biased; ephemeral_delete, persistent_delete, fixture.reconnect_client().map(Ok))
    })
    .await
    .unwrap();
    assert_eq!(admin.get_children("/").await.unwrap().len(), 2);
}

#[tokio::test]
async fn unacknowledged_delete_of_replaced_ephemeral_is_not_reported_as_applied_on_new_session() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.session_timeout(Duration::from_secs(3)))
        .await;
    create_ephemeral_node(&client, "/n").await;
    fixture
        .admin
        .transaction()
        .delete("/n")
        .create("/n", "")
        .await
        .unwrap();
    client.get_data("/n").await.unwrap();
    let session = client.session().await.unwrap();
    proxy.refuse_connections();
    proxy.drop_request(|request| request.operation == Operation::Delete);
    let (result, ()) = await_with_timeout(async {
        tokio::join!(client.delete("/n"), session.ended().map(|_| proxy.heal()))
    })
    .await;
    assert_eq!(expect_error_kind(result), ErrorKind::OutcomeUnknown);
}

#[tokio::test]
async fn lock_is_lost_when_restored_server_resumes_session() {
    let fixture = TestFixture::with_dedicated_server().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.session_timeout(Duration::from_secs(12)))
        .await;
    let data_directory = fixture.server.folder().join("data/version-2");
    let backup_directory = fixture.server.folder().join("backup");
    // The backup contains the session and the lock node, so the client can detect the restore only
    // from the zxids.
    let guard = LockType::Mutex
        .create_lock(&client, "/l")
        .acquire_owned()
        .await;
    let copy_status = Command::new("cp")
        .arg("-R")
        .args([&data_directory, &backup_directory])
        .status();
    assert!(copy_status.unwrap().success());
    client.create("/after-backup").await.unwrap();
    let session = client.session().await.unwrap();

    proxy.cut();
    fixture.server.stop().unwrap();
    std::fs::remove_dir_all(&data_directory).unwrap();
    std::fs::rename(backup_directory, data_directory).unwrap();
    fixture.server.restart().await.unwrap();
    proxy.heal();
    let end_reason = await_with_timeout(session.ended()).await;
    assert!(
        end_reason.to_string().contains("older data"),
        "expected a session end reason that contains `older data`, got: {end_reason}"
    );
    assert!(!guard.is_held());
}
