//! Tests cancellation and priority in the request queue. The proxy withholds the responses, so
//! every request beyond the in-flight limits (`MAX_REQUESTS_IN_FLIGHT`, `MAX_BYTES_IN_FLIGHT`)
//! stays queued.

use futures::FutureExt;
use futures::future::{join_all, try_join_all};
use test_support::{
    LockType, TestFixture, await_with_timeout, count_requests, test_every_lock_type, wait_until,
};
use zk_curator_recipes::{CreateMode, DistributedBarrier, ErrorKind, PersistentNode};
use zk_curator_test::{Direction, Operation};

use super::{CALL_COUNT, MAX_IN_FLIGHT_COUNT, start_calls};

#[tokio::test]
async fn unsent_requests_are_dropped_with_their_futures() {
    let fixture = TestFixture::new().await;
    fixture.admin.create("/node").await.unwrap();
    let (client, proxy) = fixture.connect_through_proxy().await;
    proxy.silence(Direction::ToClient);
    drop((
        start_calls(|| client.set_data("/node", "data")),
        start_calls(|| client.get_data("/node")),
        start_calls(|| client.get_children("/node").watched()),
        start_calls(|| client.sync("/node")),
        start_calls(|| client.transaction().create("/other", "")),
        start_calls(|| client.delete("/node")),
    ));
    proxy.heal();
    assert!(client.check_exists("/node").await.unwrap().is_some());
    let mut operation_counts = proxy.take_traffic().operations;
    operation_counts.remove(&Operation::Heartbeat);
    assert!(operation_counts.remove(&Operation::SetData) <= Some(MAX_IN_FLIGHT_COUNT));
    assert_eq!(operation_counts, [(Operation::Exists, 1)].into());
}

#[tokio::test]
async fn session_sync_is_sent_although_its_future_is_dropped() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let session = client.session().await.unwrap();
    proxy.silence(Direction::ToClient);
    let earlier_reads = start_calls(|| session.check_exists("/node"));
    drop(session.sync("/node"));
    drop(earlier_reads);
    proxy.heal();
    session.check_exists("/node").await.unwrap();
    assert_eq!(count_requests(&proxy.take_traffic(), Operation::Other), 1);
}

test_every_lock_type!(release_precedes_queued_reads_and_follows_earlier_write);

async fn release_precedes_queued_reads_and_follows_earlier_write(lock_type: LockType) {
    let fixture = TestFixture::new().await;
    let transaction = fixture.admin.transaction().create("/config", "");
    transaction.create("/data", "old").await.unwrap();
    let (client, proxy) = fixture.connect_through_proxy().await;
    let guard = lock_type.create_lock(&client, "/l").acquire_owned().await;
    proxy.silence(Direction::ToClient);
    let reads = start_calls(|| client.get_data("/config"));
    let mut write_future = client.set_data("/data", "new").into_future();
    assert!((&mut write_future).now_or_never().is_none());
    drop(guard);

    let next_lock = lock_type
        .conflicting_type()
        .create_lock(&fixture.admin, "/l");
    let _next_guard = await_with_timeout(next_lock.acquire_owned()).await;
    assert_eq!(fixture.admin.get_data("/data").await.unwrap().0, b"new");
    assert!(count_requests(&proxy.take_traffic(), Operation::GetData) < MAX_IN_FLIGHT_COUNT);
    assert!(client.connection_state().unwrap().is_connected());
    proxy.heal();
    try_join_all(reads).await.unwrap();
}

#[tokio::test]
async fn queued_read_does_not_observe_later_write_before_release() {
    let fixture = TestFixture::new().await;
    let transaction = fixture.admin.transaction().create("/config", "");
    transaction.create("/data", "old").await.unwrap();
    let (client, proxy) = fixture.connect_through_proxy().await;
    let guard = LockType::Mutex
        .create_lock(&client, "/l")
        .acquire_owned()
        .await;
    let session = client.session().await.unwrap();
    proxy.silence(Direction::ToClient);
    let _unrelated_reads = start_calls(|| client.get_data("/config"));
    let read_future = session.get_data("/data");
    let mut write_future = client.set_data("/data", "new").into_future();
    assert!((&mut write_future).now_or_never().is_none());
    let release_future = guard.release();
    proxy.heal();
    release_future.await.unwrap();
    write_future.await.unwrap();
    assert_eq!(read_future.await.unwrap().0, b"old");
}

test_every_lock_type!(cancelled_acquires_leave_no_node_without_listing_each);

async fn cancelled_acquires_leave_no_node_without_listing_each(lock_type: LockType) {
    const MAX_LISTING_COUNT: usize = 20;

    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let lock = lock_type.create_lock(&client, "/l");
    let first_guard = lock.acquire_owned().await;
    proxy.silence(Direction::ToClient);
    let acquires = start_calls(|| lock.acquire_owned());
    fixture
        .wait_for_node_count_above(MAX_IN_FLIGHT_COUNT / 2)
        .await;
    drop((acquires, first_guard));
    proxy.heal();
    drop(await_with_timeout(lock.acquire_owned()).await);
    fixture.wait_for_cleanup().await;

    let traffic = proxy.take_traffic();
    assert!(
        count_requests(&traffic, Operation::Create) < CALL_COUNT / 2,
        "expected fewer than {} Create requests, got {traffic:?}",
        CALL_COUNT / 2
    );
    assert!(
        count_requests(&traffic, Operation::GetChildren) <= MAX_LISTING_COUNT,
        "expected at most {MAX_LISTING_COUNT} GetChildren requests, got {traffic:?}"
    );
}

test_every_lock_type!(cancelled_acquires_of_distinct_paths_leave_bounded_backlog);

async fn cancelled_acquires_of_distinct_paths_leave_bounded_backlog(lock_type: LockType) {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    proxy.silence(Direction::ToClient);
    let acquires = start_calls(|| {
        lock_type
            .create_lock(&client, &format!("/{}", fastrand::u64(..)))
            .acquire_owned()
    });
    // The session thread runs its tasks in order, so each attempt has been started or cancelled
    // when `wait_for_session_thread` completes.
    let session = client.session().await.unwrap();
    let wait_for_session_thread = || {
        let (sender, receiver) = tokio::sync::oneshot::channel();
        session.spawn(async { sender.send(()).unwrap() });
        receiver
    };
    wait_for_session_thread().await.unwrap();
    drop(acquires);
    wait_for_session_thread().await.unwrap();
    proxy.heal();
    client.check_exists("/node").await.unwrap();
    fixture.wait_for_cleanup().await;
    let traffic = proxy.take_traffic();
    assert!(
        traffic.requests() < CALL_COUNT,
        "expected fewer than {CALL_COUNT} requests, got {traffic:?}"
    );
}

#[tokio::test]
async fn cancelled_barrier_waits_leave_no_backlog() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let barrier = DistributedBarrier::new(&client, "/barrier").unwrap();
    proxy.silence(Direction::ToClient);
    drop(start_calls(|| barrier.wait_on_barrier()));
    proxy.heal();
    client.check_exists("/node").await.unwrap();
    let traffic = proxy.take_traffic();
    assert!(
        traffic.requests() < 2 * MAX_IN_FLIGHT_COUNT,
        "expected fewer than {} requests, got {traffic:?}",
        2 * MAX_IN_FLIGHT_COUNT
    );
}

#[tokio::test]
async fn cancelled_protected_creates_are_deleted_without_listing() {
    let fixture = TestFixture::new().await;
    fixture.admin.create("/parent").await.unwrap();
    let (client, proxy) = fixture.connect_through_proxy().await;
    proxy.silence(Direction::ToClient);
    let build_create_request = || {
        client
            .create("/parent/node-")
            .mode(CreateMode::EphemeralSequential)
    };
    let creates = start_calls(|| build_create_request().with_protection());
    fixture
        .wait_for_node_count_above(MAX_IN_FLIGHT_COUNT / 2)
        .await;
    drop(creates);
    proxy.heal();
    client.check_exists("/parent").await.unwrap();
    fixture.wait_for_cleanup().await;

    let traffic = proxy.take_traffic();
    assert!(count_requests(&traffic, Operation::Create) <= MAX_IN_FLIGHT_COUNT);
    assert_eq!(count_requests(&traffic, Operation::GetChildren), 0);
}

/// The server applies `applied_creates`, and the client must find and delete their nodes. The
/// server never receives `lost_creates`, and the client polls for their nodes after each later
/// reconnect.
#[tokio::test]
async fn searches_for_interrupted_creates_share_listings() {
    const CREATE_COUNT: usize = 100;
    const MAX_LISTING_COUNT: usize = CREATE_COUNT / 4;

    let fixture = TestFixture::new().await;
    fixture.admin.create("/parent").await.unwrap();
    let (client, proxy) = fixture.connect_through_proxy().await;
    let session = client.session().await.unwrap();
    let create_nodes = |prefix: &str| -> Vec<_> {
        let create_node =
            |index| session.create_unique(&format!("/parent/{prefix}-{index}-node"), [].into());
        (0..CREATE_COUNT).map(create_node).collect()
    };
    proxy.silence(Direction::ToClient);
    let applied_creates = create_nodes("applied");
    fixture.wait_for_node_count(CREATE_COUNT).await;
    proxy.silence(Direction::Both);
    let lost_creates = create_nodes("lost");
    proxy.cut();
    wait_until(async || !client.is_responsive()).await;
    drop((applied_creates, lost_creates));
    proxy.heal();
    fixture.wait_for_cleanup().await;

    let mut connection_states = client.connection_states();
    proxy.reset();
    while futures::StreamExt::next(&mut connection_states)
        .await
        .unwrap()
        .is_connected()
    {}
    client.check_exists("/parent").await.unwrap();
    let listing_count = count_requests(&proxy.take_traffic(), Operation::GetChildren);
    assert!(
        (1..=MAX_LISTING_COUNT).contains(&listing_count),
        "client sent {listing_count} listings, expected 1 to {MAX_LISTING_COUNT}"
    );
}

#[tokio::test]
async fn recursive_delete_ends_while_children_are_recreated() {
    const MAX_PASS_COUNT: usize = 10;

    let fixture = TestFixture::new().await;
    let start_node = |name| {
        PersistentNode::builder(&fixture.admin, format!("/tree/{name}"), "")
            .start()
            .unwrap()
    };
    let nodes = ["a", "b", "c"].map(start_node);
    let results = join_all(nodes.iter().map(PersistentNode::wait_for_initial_create)).await;
    assert!(results.iter().all(Result::is_ok));
    let (client, proxy) = fixture.connect_through_proxy().await;
    // The proxy delay of 20 ms lets `nodes` be recreated before each delete of their parent
    // `/tree`.
    proxy.set_delay(std::time::Duration::from_millis(20));
    let result = await_with_timeout(client.delete("/tree").deleting_children_if_needed()).await;
    assert_eq!(
        result
            .err()
            .map_or(ErrorKind::NotEmpty, |error| error.kind()),
        ErrorKind::NotEmpty
    );
    assert!(count_requests(&proxy.take_traffic(), Operation::GetChildren) <= MAX_PASS_COUNT);
}
