//! Tests the limits derived from `max_request_size`, on servers with a small `jute.maxbuffer`.

use futures::future::{join_all, try_join_all};
use test_support::{TestFixture, await_with_timeout, expect_error_kind};
use zk_curator_recipes::ops::Op;
use zk_curator_recipes::{
    Acl, AuthId, CreateMode, Curator, DistributedDoubleBarrier, ErrorKind, Permission,
    PersistentNode,
};
use zk_curator_test::{FaultyLink, Operation, ServerOptions};

const MAX_BUFFER_SIZE: usize = 32 * 1024;
const LONG_NAME_LENGTH: usize = 1000;
/// The size in bytes of the length that precedes each string in the ZooKeeper protocol.
const LENGTH_PREFIX_SIZE: usize = 4;

async fn create_fixture() -> TestFixture {
    TestFixture::with_options(ServerOptions::default().property("jute.maxbuffer", MAX_BUFFER_SIZE))
        .await
}

async fn connect_client(fixture: &TestFixture) -> (Curator, FaultyLink) {
    fixture
        .connect_through_proxy_with(|builder| builder.max_request_size(MAX_BUFFER_SIZE))
        .await
}

/// Returns the size in bytes of the paths of the ephemeral nodes in `fixture`, as encoded in the
/// transaction that closes their session.
async fn measure_ephemeral_paths_size(fixture: &TestFixture) -> usize {
    fixture
        .list_ephemeral_nodes()
        .await
        .iter()
        .map(|path| LENGTH_PREFIX_SIZE + fixture.chroot.len() + path.len())
        .sum()
}

/// Creates ephemeral nodes in the session of `client` until the total size of their paths reaches
/// the limit derived from `max_request_size`.
async fn exhaust_ephemeral_capacity(client: &Curator) {
    const CREATE_COUNT: usize = 100;

    let creates = (0..CREATE_COUNT).map(|index| {
        client
            .create(format!("/{index:0LONG_NAME_LENGTH$}"))
            .mode(CreateMode::Ephemeral)
    });
    let results = join_all(creates.map(IntoFuture::into_future)).await;
    let first_error = results.into_iter().find_map(Result::err).unwrap();
    assert_eq!(first_error.kind(), ErrorKind::LimitExceeded);
}

#[tokio::test]
async fn ephemeral_paths_fit_max_request_size() {
    const MAX_UNUSED_SIZE: usize = 2048;

    let fixture = create_fixture().await;
    let (client, _proxy) = connect_client(&fixture).await;
    exhaust_ephemeral_capacity(&client).await;
    let total_path_size = measure_ephemeral_paths_size(&fixture).await;
    assert!((MAX_BUFFER_SIZE - MAX_UNUSED_SIZE..MAX_BUFFER_SIZE).contains(&total_path_size));
}

#[tokio::test]
async fn ephemeral_limit_counts_nodes_of_unacknowledged_transaction() {
    // The total size of the `CREATE_COUNT` paths exceeds half of `MAX_BUFFER_SIZE`.
    const CREATE_COUNT: usize = 20;

    let fixture = create_fixture().await;
    let (client, proxy) = connect_client(&fixture).await;
    proxy.drop_reply(|request| request.operation == Operation::Transaction);
    let creates = (0..CREATE_COUNT).map(|index| {
        Op::create(format!("/t{index:0LONG_NAME_LENGTH$}"), "").mode(CreateMode::Ephemeral)
    });
    let transaction = creates.fold(client.transaction(), |transaction, operation| {
        transaction.op(operation)
    });
    assert_eq!(
        expect_error_kind(transaction.await),
        ErrorKind::OutcomeUnknown
    );
    client.sync("/").await.unwrap();
    exhaust_ephemeral_capacity(&client).await;
    assert!(measure_ephemeral_paths_size(&fixture).await < MAX_BUFFER_SIZE);
}

#[tokio::test]
async fn watches_are_restored_within_max_request_size() {
    const WATCH_COUNT: usize = 3000;

    let fixture = create_fixture().await;
    let (client, proxy) = connect_client(&fixture).await;
    let session_id = client.session_id();
    let reads = (0..WATCH_COUNT).map(|index| {
        client
            .check_exists(format!("/{index}"))
            .watched()
            .into_future()
    });
    let mut watches = try_join_all(reads).await.unwrap();
    proxy.reset();
    fixture
        .admin
        .create(format!("/{}", WATCH_COUNT - 1))
        .await
        .unwrap();
    await_with_timeout(client.sync("/")).await.unwrap();
    assert_eq!(client.session_id(), session_id);
    let (_, last_watch) = watches.pop().unwrap();
    await_with_timeout(last_watch).await;
}

#[tokio::test]
async fn barrier_opens_when_its_checks_exceed_max_request_size() {
    // The total size of the `MEMBER_COUNT` member paths exceeds `MAX_BUFFER_SIZE`.
    const MEMBER_COUNT: usize = 20;
    const NAME_LENGTH: usize = 2000;
    const CLIENT_COUNT: usize = 4;

    let fixture = create_fixture().await;
    let clients = join_all((0..CLIENT_COUNT).map(|_| connect_client(&fixture))).await;
    let path = format!("/{}", "b".repeat(NAME_LENGTH));
    let enter_barrier = async |(client, _): &(Curator, _)| {
        DistributedDoubleBarrier::new(client, &path, MEMBER_COUNT)?
            .enter()
            .await
    };
    await_with_timeout(try_join_all(
        clients.iter().cycle().take(MEMBER_COUNT).map(enter_barrier),
    ))
    .await
    .unwrap();
}

#[tokio::test]
async fn size_check_counts_expansion_of_auth_acl() {
    // The server expands the `auth` ACL of each node to one entry for each of the three users.
    const USER_NAME_LENGTH: usize = 500;
    const EXPANDED_ACL_SIZE: usize = 3 * USER_NAME_LENGTH;
    const OVERSIZED_NODE_COUNT: usize = 25;
    const ACCEPTED_NODE_COUNT: usize = 15;

    let fixture = create_fixture().await;
    let builder = fixture.builder().max_request_size(MAX_BUFFER_SIZE);
    let builder = ["a", "b", "c"].iter().fold(builder, |builder, user| {
        builder.digest_auth(&user.repeat(USER_NAME_LENGTH), "x")
    });
    let creator_acl_provider = |_: &str| vec![Acl::new(Permission::ALL, AuthId::authed())];
    let client = builder
        .acl_provider(creator_acl_provider)
        .connect()
        .await
        .unwrap();
    let create_nodes = |node_count| {
        (0..node_count).fold(client.transaction(), |transaction, index| {
            transaction.create(format!("/{index}"), "")
        })
    };
    let result = create_nodes(OVERSIZED_NODE_COUNT).await;
    assert_eq!(expect_error_kind(result), ErrorKind::LimitExceeded);
    create_nodes(ACCEPTED_NODE_COUNT).await.unwrap();

    // The largest data that `set_data` accepts must also fit in the create that restores the node.
    let node = PersistentNode::builder(&client, "/node", "")
        .start()
        .unwrap();
    let max_data_size = client.max_data_size("/node").unwrap();
    let result = node
        .set_data(vec![0; MAX_BUFFER_SIZE - EXPANDED_ACL_SIZE])
        .await;
    assert_eq!(expect_error_kind(result), ErrorKind::LimitExceeded);
    client
        .create("/data")
        .data(vec![0; max_data_size])
        .mode(CreateMode::EphemeralSequential)
        .with_protection()
        .await
        .unwrap();
}

#[tokio::test]
async fn error_names_jute_maxbuffer_when_server_limit_is_lower() {
    const INVALID_REQUEST_SIZE: usize = 128;

    let fixture = create_fixture().await;
    let error = fixture
        .admin
        .transaction()
        .create("/n", vec![0; 2 * MAX_BUFFER_SIZE])
        .await
        .unwrap_err();
    assert!(
        format!("{error:?}").contains("jute.maxbuffer"),
        "the error does not name jute.maxbuffer: {error:?}"
    );
    let result = fixture
        .builder()
        .max_request_size(INVALID_REQUEST_SIZE)
        .start();
    assert_eq!(expect_error_kind(result), ErrorKind::InvalidInput);
}
