//! Tests that a delete affects only its target node despite faults, and never a successor: a node
//! that was created later at the same path.

use std::time::Duration;

use test_support::{
    TestFixture, await_with_timeout, create_ephemeral_node, create_world_acl, wait_until,
};
use zk_curator_recipes::{ConnectionState, CreateMode, Permission};
use zk_curator_test::{Direction, Operation};

use super::lost_responses::{match_operation, run_with_outage};

async fn has_node(fixture: &TestFixture, path: &str) -> bool {
    fixture.admin.check_exists(path).await.unwrap().is_some()
}

/// Deletes the empty node `/p`, and creates a successor with the child `/p/new`.
async fn replace_tree(fixture: &TestFixture) {
    fixture.admin.delete("/p").await.unwrap();
    fixture
        .admin
        .create("/p/new")
        .creating_parents_if_needed()
        .await
        .unwrap();
}

#[tokio::test]
async fn unacknowledged_delete_reports_no_false_success_when_own_ephemeral_was_replaced() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    create_ephemeral_node(&client, "/e").await;
    fixture.admin.delete("/e").await.unwrap();
    fixture.admin.create("/e").await.unwrap();
    let stat = client.check_exists("/e").await.unwrap().unwrap();
    assert_eq!(stat.ephemeral_owner, 0);
    proxy.drop_request(match_operation(Operation::Delete));
    let result = client.delete("/e").await;
    assert!(
        result.is_err() || !has_node(&fixture, "/e").await,
        "the delete of /e succeeded, but the node still exists"
    );
}

#[tokio::test]
async fn guaranteed_delete_keeps_successor_after_undetected_outage() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.session_timeout(Duration::from_secs(3)))
        .await;
    create_ephemeral_node(&client, "/owner").await;
    proxy.silence(Direction::Both);
    let create_successor = async {
        fixture.wait_for_node_count(0).await;
        create_ephemeral_node(&fixture.admin, "/owner").await;
        proxy.heal();
    };
    let (result, ()) = await_with_timeout(async {
        tokio::join!(client.delete("/owner").guaranteed(), create_successor)
    })
    .await;
    assert!(
        has_node(&fixture, "/owner").await,
        "the successor node /owner was deleted: {result:?}"
    );
}

#[tokio::test]
async fn guaranteed_for_keeps_unreadable_successor_of_persistent_node() {
    let fixture = TestFixture::new().await;
    let client = fixture.connect_client().await;
    let original_stat = client.create("/n").await.unwrap().stat;
    fixture.admin.delete("/n").await.unwrap();
    fixture
        .admin
        .create("/n")
        .acl(create_world_acl(Permission::WRITE))
        .await
        .unwrap();
    let result = client.delete("/n").guaranteed_for(&original_stat).await;
    assert_eq!(
        fixture.admin.get_children("/").await.unwrap(),
        ["n"],
        "the successor node /n was deleted: {result:?}"
    );
}

#[tokio::test]
async fn recursive_guaranteed_for_keeps_successor_tree() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let original_stat = client.create("/p").await.unwrap().stat;
    client.create("/p/old").await.unwrap();
    let fault = proxy.silence_after_reply(match_operation(Operation::Transaction));
    let delete_request = client
        .delete("/p")
        .guaranteed_for(&original_stat)
        .deleting_children_if_needed();
    let result = run_with_outage(&proxy, fault, delete_request, replace_tree(&fixture)).await;
    assert!(
        has_node(&fixture, "/p/new").await,
        "the successor node /p/new was deleted: {result:?}"
    );
}

#[tokio::test]
async fn retried_recursive_delete_keeps_successor_tree() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    client
        .create("/p/old")
        .creating_parents_if_needed()
        .await
        .unwrap();
    let fault = proxy.drop_reply(match_operation(Operation::Transaction));
    let delete_request = client.delete("/p").version(0).deleting_children_if_needed();
    let result = run_with_outage(&proxy, fault, delete_request, replace_tree(&fixture)).await;
    assert!(
        has_node(&fixture, "/p/new").await,
        "the retry deleted the successor node /p/new: {result:?}"
    );
}

#[tokio::test]
async fn recursive_delete_succeeds_when_server_deletes_emptied_container() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    client
        .create("/p/child")
        .creating_parent_containers_if_needed()
        .await
        .unwrap();
    let fault = proxy.drop_reply(match_operation(Operation::Transaction));
    let container_deletion = wait_until(async || !has_node(&fixture, "/p").await);
    let delete_request = client.delete("/p").deleting_children_if_needed();
    run_with_outage(&proxy, fault, delete_request, container_deletion)
        .await
        .unwrap();
}

#[tokio::test]
async fn guaranteed_delete_deletes_current_node_when_own_ephemeral_was_replaced() {
    let fixture = TestFixture::new().await;
    let client = fixture.connect_client().await;
    create_ephemeral_node(&client, "/e").await;
    fixture
        .admin
        .transaction()
        .delete("/e")
        .create("/e", "")
        .await
        .unwrap();
    client.delete("/e").guaranteed().await.unwrap();
    assert!(!has_node(&fixture, "/e").await);
}

#[tokio::test]
async fn guaranteed_delete_deletes_recreated_node_when_first_read_is_dropped() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    create_ephemeral_node(&client, "/e").await;
    fixture.admin.delete("/e").await.unwrap();
    client.create("/e").await.unwrap();
    let fault = proxy.drop_request(|request| request.path.ends_with("/e"));
    let result = await_with_timeout(client.delete("/e").guaranteed()).await;
    await_with_timeout(fault.sprung()).await;
    assert!(
        !has_node(&fixture, "/e").await,
        "the node /e still exists after the guaranteed delete: {result:?}"
    );
}

#[tokio::test]
async fn guaranteed_for_keeps_unreadable_successor_of_ephemeral_node() {
    let fixture = TestFixture::new().await;
    let client = fixture.connect_client().await;
    let original_stat = create_ephemeral_node(&client, "/n").await;
    fixture.admin.delete("/n").await.unwrap();
    fixture
        .admin
        .create("/n")
        .acl(create_world_acl(Permission::WRITE))
        .await
        .unwrap();
    let result = client.delete("/n").guaranteed_for(&original_stat).await;
    assert_eq!(
        fixture.admin.get_children("/").await.unwrap(),
        ["n"],
        "the successor node /n was deleted: {result:?}"
    );
}

#[tokio::test]
async fn guaranteed_delete_through_new_namespace_handle_keeps_successor() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.session_timeout(Duration::from_secs(3)))
        .await;
    let create_namespace_handle = || client.using_namespace("app").unwrap();
    create_ephemeral_node(&create_namespace_handle(), "/owner").await;
    proxy.silence(Direction::Both);
    let create_successor = async {
        fixture.wait_for_node_count(0).await;
        let create_request = fixture
            .admin
            .create("/app/owner")
            .mode(CreateMode::Ephemeral);
        create_request.creating_parents_if_needed().await.unwrap();
        proxy.heal();
    };
    let (result, ()) = await_with_timeout(async {
        tokio::join!(
            create_namespace_handle().delete("/owner").guaranteed(),
            create_successor
        )
    })
    .await;
    assert_eq!(
        fixture.admin.get_children("/app").await.unwrap(),
        ["owner"],
        "the successor node /app/owner was deleted: {result:?}"
    );
}

#[tokio::test]
async fn recursive_delete_fails_when_other_client_deletes_persistent_root_first() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    client
        .create("/p/old")
        .creating_parents_if_needed()
        .await
        .unwrap();
    let fault = proxy.silence_after_reply(match_operation(Operation::Transaction));
    let delete_root = async {
        fault.sprung().await;
        fixture.admin.delete("/p").version(0).await.unwrap();
        proxy.heal();
    };
    let delete_request = client.delete("/p").version(0).deleting_children_if_needed();
    let (result, ()) =
        await_with_timeout(async { tokio::join!(delete_request, delete_root) }).await;
    assert!(
        result.is_err(),
        "two deletes of /p at version 0 both succeeded"
    );
}

#[tokio::test]
async fn guaranteed_delete_between_sessions_keeps_successor() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.session_timeout(Duration::from_secs(3)))
        .await;
    create_ephemeral_node(&client, "/owner").await;
    proxy.cut();
    wait_until(async || client.connection_state() == Some(ConnectionState::Lost)).await;
    let mut delete_future = std::pin::pin!(client.delete("/owner").guaranteed().into_future());
    assert!(futures::poll!(&mut delete_future).is_pending());

    fixture.wait_for_node_count(0).await;
    create_ephemeral_node(&fixture.admin, "/owner").await;
    proxy.heal();
    let result = await_with_timeout(delete_future).await;
    assert!(
        has_node(&fixture, "/owner").await,
        "the successor node /owner was deleted: {result:?}"
    );
}
