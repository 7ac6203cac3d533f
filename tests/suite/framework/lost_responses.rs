//! Tests that a write whose request or response is lost is never applied twice, and never reported
//! as a false conflict.

use std::time::Duration;

use futures::StreamExt;
use test_support::{
    SHORT_TIMEOUT, TestFixture, await_with_timeout, count_requests, create_ephemeral_node,
    create_world_acl, expect_error_kind, wait_until,
};
use zk_curator::retry::RetryNTimes;
use zk_curator_recipes::{CreateMode, CuratorBuilder, ErrorKind, InterProcessMutex, Permission};
use zk_curator_test::{FaultyLink, Operation, Request, TestingServer, Trap};

pub fn match_operation(operation: Operation) -> impl FnMut(&Request) -> bool {
    move |request| request.operation == operation
}

/// Runs `call` and returns its output. After `fault` is injected, `proxy` refuses connections until
/// `outage_action` completes.
pub async fn run_with_outage<T>(
    proxy: &FaultyLink,
    fault: Trap,
    call: impl IntoFuture<Output = T>,
    outage_action: impl Future,
) -> T {
    proxy.refuse_connections();
    let outage = async {
        fault.sprung().await;
        outage_action.await;
        proxy.heal();
    };
    await_with_timeout(async { tokio::join!(call, outage).0 }).await
}

#[tokio::test]
async fn write_is_resent_when_request_is_lost() {
    let (client, proxy) = TestFixture::new().await.connect_through_proxy().await;
    let mut faults = vec![proxy.drop_request(match_operation(Operation::Create))];
    client.create("/a").await.unwrap();
    faults.push(proxy.drop_request(match_operation(Operation::SetData)));
    let stat = client.set_data("/a", "1").version(0).await.unwrap();
    assert_eq!(stat.version, 1);
    faults.push(proxy.drop_request(match_operation(Operation::SetData)));
    assert_eq!(client.set_data("/a", "2").await.unwrap().version, 2);
    faults.push(proxy.drop_request(match_operation(Operation::Other)));
    let stat = client
        .set_acl("/a", create_world_acl(Permission::READ))
        .await
        .unwrap();
    assert_eq!(stat.aversion, 1);
    faults.push(proxy.drop_request(match_operation(Operation::Delete)));
    client.delete("/a").await.unwrap();
    assert!(faults.iter().all(|fault| fault.caught().is_some()));
}

#[tokio::test]
async fn unacknowledged_create_is_resent_only_if_missing_parents_never_existed() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let fault = proxy.drop_request(match_operation(Operation::Create));
    client
        .create("/a/b/c")
        .creating_parents_if_needed()
        .await
        .unwrap();
    assert!(fault.caught().is_some());

    let fault = proxy.drop_reply(match_operation(Operation::Create));
    let delete_parents = fixture.admin.delete("/a");
    let create_builder = client.create("/a/b/d").creating_parents_if_needed();
    let result = run_with_outage(
        &proxy,
        fault,
        create_builder,
        delete_parents.deleting_children_if_needed().into_future(),
    )
    .await;
    assert_eq!(expect_error_kind(result), ErrorKind::OutcomeUnknown);
}

#[tokio::test]
async fn identifiable_write_succeeds_once_when_response_is_lost() {
    let (client, proxy) = TestFixture::new().await.connect_through_proxy().await;
    let mut faults = vec![proxy.drop_reply(match_operation(Operation::Create))];
    create_ephemeral_node(&client, "/e").await;
    faults.push(proxy.drop_reply(match_operation(Operation::Delete)));
    client.delete("/e").await.unwrap();
    faults.push(proxy.drop_reply(match_operation(Operation::Create)));
    client.create("/p").idempotent().await.unwrap();
    faults.push(proxy.drop_reply(match_operation(Operation::SetData)));
    assert_eq!(client.set_data("/p", "1").await.unwrap().version, 1);
    faults.push(proxy.drop_reply(match_operation(Operation::SetData)));
    let stat = client
        .set_data("/p", "2")
        .version(1)
        .idempotent()
        .await
        .unwrap();
    assert_eq!(stat.version, 2);
    faults.push(proxy.drop_reply(match_operation(Operation::SetData)));
    let node = client.create("/p").data("3").or_set_data().await.unwrap();
    assert_eq!(node.stat.version, 3);
    faults.push(proxy.drop_reply(match_operation(Operation::Other)));
    let acl = create_world_acl(Permission::ALL);
    let stat = client
        .set_acl("/p", acl)
        .version(0)
        .idempotent()
        .await
        .unwrap();
    assert_eq!(stat.aversion, 1);
    for mode in [
        CreateMode::PersistentSequential,
        CreateMode::EphemeralSequential,
    ] {
        faults.push(proxy.drop_reply(match_operation(Operation::Create)));
        client
            .create("/p/n-")
            .mode(mode)
            .with_protection()
            .await
            .unwrap();
    }
    assert_eq!(client.get_children("/p").await.unwrap().len(), 2);
    faults.push(proxy.drop_reply(match_operation(Operation::Transaction)));
    client
        .delete("/p")
        .deleting_children_if_needed()
        .await
        .unwrap();
    assert!(faults.iter().all(|fault| fault.caught().is_some()));
}

#[tokio::test]
async fn ambiguous_write_has_unknown_outcome_when_response_is_lost() {
    let (client, proxy) = TestFixture::new().await.connect_through_proxy().await;
    proxy.drop_reply(match_operation(Operation::Create));
    assert_eq!(
        expect_error_kind(client.create("/p").await),
        ErrorKind::OutcomeUnknown
    );
    proxy.drop_reply(match_operation(Operation::SetData));
    assert_eq!(
        expect_error_kind(client.set_data("/p", "1").version(0).await),
        ErrorKind::OutcomeUnknown
    );
    proxy.drop_reply(match_operation(Operation::Create));
    let result = client
        .create("/p/n-")
        .mode(CreateMode::PersistentSequential)
        .await;
    assert_eq!(expect_error_kind(result), ErrorKind::OutcomeUnknown);
    proxy.drop_reply(match_operation(Operation::Transaction));
    assert_eq!(
        expect_error_kind(client.transaction().set_data("/p", "2").await),
        ErrorKind::OutcomeUnknown
    );
    let stat = client.check_exists("/p").await.unwrap().unwrap();
    assert_eq!((stat.version, stat.num_children), (2, 1));
    proxy.drop_reply(match_operation(Operation::Delete));
    assert_eq!(
        expect_error_kind(client.delete("/p/n-0000000000").await),
        ErrorKind::OutcomeUnknown
    );
    proxy.drop_reply(match_operation(Operation::Delete));
    client.delete("/p").quietly().await.unwrap();
}

#[tokio::test]
async fn unacknowledged_write_reports_real_conflict() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    create_ephemeral_node(&client, "/e").await;
    proxy.drop_reply(match_operation(Operation::Create));
    assert_eq!(
        expect_error_kind(client.create("/e").mode(CreateMode::Ephemeral).await),
        ErrorKind::NodeExists
    );

    let fault = proxy.drop_request(match_operation(Operation::SetData));
    let conflicting_write = fixture.admin.set_data("/e", "admin");
    let result = run_with_outage(
        &proxy,
        fault,
        client.set_data("/e", "client").version(0),
        conflicting_write.into_future(),
    )
    .await;
    assert_eq!(expect_error_kind(result), ErrorKind::BadVersion);
}

#[tokio::test]
async fn idempotent_write_reports_real_conflict_while_first_attempt_may_commit_late() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.session_timeout(Duration::from_secs(3)))
        .await;
    client.create("/n").await.unwrap();
    // No server confirms the end of `session`, so `idempotent_write` may commit at any later time.
    let session = client.session().await.unwrap();
    let fault = proxy.drop_request(match_operation(Operation::SetData));
    let idempotent_write = client.set_data("/n", "data").version(1).idempotent();
    let result = run_with_outage(&proxy, fault, idempotent_write, session.ended()).await;
    assert_eq!(expect_error_kind(result), ErrorKind::BadVersion);
}

#[tokio::test]
async fn idempotent_write_reports_missing_node_when_deleted_during_outage() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    client.create("/n").await.unwrap();
    let fault = proxy.drop_request(match_operation(Operation::SetData));
    let idempotent_write = client.set_data("/n", "data").version(0).idempotent();
    let conflicting_delete = fixture.admin.delete("/n").into_future();
    let result = run_with_outage(&proxy, fault, idempotent_write, conflicting_delete).await;
    assert_eq!(expect_error_kind(result), ErrorKind::NoNode);
}

#[tokio::test]
async fn transaction_of_checks_is_resent_when_response_is_lost() {
    let (client, proxy) = TestFixture::new().await.connect_through_proxy().await;
    client.create("/n").await.unwrap();
    let fault = proxy.drop_reply(match_operation(Operation::Transaction));
    client.transaction().check("/n", 0).await.unwrap();
    assert!(fault.caught().is_some());
    let result = client.transaction().check("/n", 1).delete("/n").await;
    assert_eq!(expect_error_kind(result), ErrorKind::BadVersion);
}

#[tokio::test]
async fn write_is_not_repeated_when_undone_during_outage() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let admin = &fixture.admin;
    let fault = proxy.drop_reply(match_operation(Operation::Create));
    let result = run_with_outage(
        &proxy,
        fault,
        client.create("/a"),
        admin.delete("/a").into_future(),
    )
    .await;
    assert_eq!(expect_error_kind(result), ErrorKind::OutcomeUnknown);
    client.create("/a").await.unwrap();

    let fault = proxy.drop_reply(match_operation(Operation::SetData));
    let later_write = admin.set_data("/a", "later").into_future();
    let result = run_with_outage(&proxy, fault, client.set_data("/a", "client"), later_write).await;
    assert_eq!(expect_error_kind(result), ErrorKind::OutcomeUnknown);
    assert_eq!(admin.get_data("/a").await.unwrap().0, b"later");

    let fault = proxy.drop_reply(match_operation(Operation::Delete));
    let recreate_node = || admin.create("/a").into_future();
    let result = run_with_outage(&proxy, fault, client.delete("/a"), recreate_node()).await;
    assert_eq!(expect_error_kind(result), ErrorKind::OutcomeUnknown);
    let fault = proxy.drop_reply(match_operation(Operation::Delete));
    run_with_outage(
        &proxy,
        fault,
        client.delete("/a").guaranteed(),
        recreate_node(),
    )
    .await
    .unwrap();
    assert!(admin.check_exists("/a").await.unwrap().is_some());
}

#[tokio::test]
async fn unacknowledged_create_detects_first_delete_under_server_root() {
    let server = TestingServer::start().await.unwrap();
    let proxy = FaultyLink::start(server.address()).unwrap();
    let client = TestFixture::builder_with_retries(proxy.connect_string())
        .connect()
        .await
        .unwrap();
    let admin = TestFixture::builder_with_retries(server.connect_string())
        .connect()
        .await
        .unwrap();
    let fault = proxy.drop_request(match_operation(Operation::Create));
    let unrelated_create = admin.create("/other").into_future();
    run_with_outage(&proxy, fault, client.create("/a"), unrelated_create)
        .await
        .unwrap();
    let fault = proxy.drop_reply(match_operation(Operation::Create));
    let conflicting_delete = admin.delete("/b").into_future();
    let result = run_with_outage(&proxy, fault, client.create("/b"), conflicting_delete).await;
    assert_eq!(expect_error_kind(result), ErrorKind::OutcomeUnknown);
}

#[tokio::test]
async fn cleanup_continues_after_retries_are_exhausted() {
    let fixture = TestFixture::new().await;
    let disable_retries =
        |builder: CuratorBuilder| builder.retry_policy(RetryNTimes::new(0, Duration::ZERO));
    let (client, proxy) = fixture.connect_through_proxy_with(disable_retries).await;
    let session_id = client.session_id();
    create_ephemeral_node(&client, "/owned").await;

    proxy.refuse_connections();
    proxy.drop_reply(match_operation(Operation::Create));
    let protected_create = client
        .create("/n-")
        .mode(CreateMode::EphemeralSequential)
        .with_protection();
    assert_eq!(
        expect_error_kind(protected_create.await),
        ErrorKind::OutcomeUnknown
    );
    let timeout_result =
        tokio::time::timeout(SHORT_TIMEOUT, client.delete("/owned").guaranteed()).await;
    assert!(timeout_result.is_err());
    assert_eq!(fixture.list_ephemeral_nodes().await.len(), 2);
    proxy.heal();
    fixture.wait_for_cleanup().await;
    assert_eq!(client.session_id(), session_id);
}

#[tokio::test]
async fn create_does_not_adopt_node_of_previous_session() {
    #[derive(PartialEq)]
    enum Protection {
        Enabled,
        Disabled,
    }

    let assert_node_not_adopted = async |protection: Protection| {
        let is_protected = protection == Protection::Enabled;
        let fixture = TestFixture::new().await;
        let (client, proxy) = fixture
            .connect_through_proxy_with(|builder| builder.session_timeout(Duration::from_secs(3)))
            .await;
        let previous_session = client.session().await.unwrap();
        let fault = proxy.drop_reply(match_operation(Operation::Create));
        proxy.refuse_connections();
        // `second_connection` keeps `previous_session` alive, so that the ephemeral node of
        // `previous_session` still exists when the new session reads the node.
        let keep_session_alive = async {
            fault.sprung().await;
            let connector = zookeeper_client::Client::connector()
                .with_session_timeout(Duration::from_secs(100));
            let second_connection = connector
                .with_session(previous_session.credentials())
                .connect(&fixture.connect_string())
                .await
                .unwrap();
            previous_session.ended().await;
            proxy.take_traffic();
            proxy.heal();
            if is_protected {
                return Some(second_connection);
            }
            wait_until(async || fixture.list_watched_paths().await == ["/n"]).await;
            // The first `sync` follows the response to the watch, and the second `sync` follows any
            // request that the response has caused.
            for _ in 0..2 {
                client.sync("/").await.unwrap();
            }
            assert_eq!(count_requests(&proxy.take_traffic(), Operation::Create), 0);
            None
        };
        let create_builder = client.create("/n").mode(CreateMode::Ephemeral);
        let create_builder = if is_protected {
            create_builder.with_protection()
        } else {
            create_builder
        };
        let (result, _second_connection) =
            await_with_timeout(async { tokio::join!(create_builder, keep_session_alive) }).await;
        assert_eq!(
            result.unwrap().stat.ephemeral_owner,
            client.session_id().unwrap().0
        );
        assert_ne!(client.session_id(), Some(previous_session.id()));
        fixture.wait_for_node_count(1).await;
    };
    tokio::join!(
        assert_node_not_adopted(Protection::Enabled),
        assert_node_not_adopted(Protection::Disabled)
    );
}

#[tokio::test]
async fn rejected_cleanup_is_reported_as_background_error() {
    let fixture = TestFixture::new().await;
    let client = fixture.connect_client().await;
    let mut background_errors = client.background_errors();
    let guard = InterProcessMutex::new(&client, "/l")
        .unwrap()
        .acquire()
        .await
        .unwrap();
    let node_path = guard.node_paths().remove(0);
    fixture
        .admin
        .set_acl("/l", create_world_acl(Permission::READ))
        .await
        .unwrap();
    drop(guard);
    let error = await_with_timeout(background_errors.next()).await.unwrap();
    assert_eq!(
        (error.kind(), error.path()),
        (ErrorKind::NoAuth, Some(&*node_path))
    );
}

#[tokio::test]
async fn idempotent_write_of_same_data_is_applied_when_request_is_lost() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    fixture.admin.create("/n").await.unwrap();
    fixture.admin.set_data("/n", "same").await.unwrap();
    proxy.drop_request(|request| request.path.ends_with("/n"));
    let stat = client.set_data("/n", "same").idempotent().await.unwrap();
    assert_eq!(stat.version, 2);
}

#[tokio::test]
async fn ephemeral_create_is_not_repeated_when_node_is_deleted_during_outage() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let fault = proxy.drop_reply(match_operation(Operation::Create));
    let create_builder = client.create("/e").mode(CreateMode::Ephemeral);
    let conflicting_delete = async { fixture.admin.delete("/e").await.unwrap() };
    let result = run_with_outage(&proxy, fault, create_builder, conflicting_delete).await;
    assert_eq!(
        (
            expect_error_kind(result),
            fixture.list_ephemeral_nodes().await
        ),
        (ErrorKind::OutcomeUnknown, Vec::new())
    );
}
