//! Tests locks under faults that are specific to an ensemble.

use std::time::{Duration, Instant};

use test_support::{
    LONG_SYNC_LIMIT, LockType, SHORT_TIMEOUT, TestFixture, await_with_timeout, expect_error_kind,
    wait_until,
};
use zk_curator_recipes::{ConnectionState, Curator, ErrorKind, InterProcessMutex};
use zk_curator_test::{Direction, FaultyLink, Operation, ServerOptions, TestingCluster};

use super::outages::{
    SESSION_TIMEOUT, Workload, assert_locks_survive, assert_loss_margin, spawn_write_load,
};

async fn connect_client(connect_string: String, session_timeout: Duration) -> Curator {
    let client = TestFixture::builder_with_retries(connect_string)
        .session_timeout(session_timeout)
        .start()
        .unwrap();
    await_with_timeout(client.wait_until_connected())
        .await
        .unwrap();
    client
}

/// A three-server ensemble, the index of one follower, and a client connected to the leader.
struct ClusterFixture {
    cluster: TestingCluster,
    follower_index: usize,
    leader_client: Curator,
}

async fn start_cluster(options: ServerOptions) -> ClusterFixture {
    let cluster = TestingCluster::start_with(options).await.unwrap();
    let leader_index = cluster.leader().await.unwrap();
    let leader_address = cluster.servers()[leader_index].connect_string();
    let leader_client = connect_client(leader_address, SESSION_TIMEOUT * 10).await;
    let follower_index = (leader_index + 1) % cluster.servers().len();
    ClusterFixture {
        cluster,
        follower_index,
        leader_client,
    }
}

#[tokio::test]
async fn locks_survive_ensemble_leader_change() {
    let cluster = TestingCluster::start().await.unwrap();
    let client = connect_client(cluster.connect_string(), SESSION_TIMEOUT * 5).await;
    let stop_leader = async || {
        let old_leader_index = cluster.leader().await.unwrap();
        cluster.servers()[old_leader_index].stop().unwrap();
        assert_ne!(cluster.leader().await.unwrap(), old_leader_index);
    };
    assert_locks_survive(&client, stop_leader).await;
}

#[tokio::test]
async fn loss_margin_holds_when_only_server_of_holder_is_leader_and_stops() {
    let ClusterFixture {
        cluster,
        follower_index,
        ..
    } = start_cluster(ServerOptions::default()).await;
    let leader_server = &cluster.servers()[cluster.leader().await.unwrap()];
    let holder_client = connect_client(leader_server.connect_string(), SESSION_TIMEOUT).await;
    let follower_address = cluster.servers()[follower_index].connect_string();
    let waiter_client = connect_client(follower_address, SESSION_TIMEOUT * 10).await;
    let stop_leader = async || leader_server.stop().unwrap();
    assert_loss_margin(
        "ensemble leader stops",
        &holder_client,
        &waiter_client,
        stop_leader,
    )
    .await;
}

#[tokio::test]
async fn loss_margin_holds_and_read_only_client_cannot_write_during_quorum_loss() {
    let options = ServerOptions::default().property("readonlymode.enabled", true);
    // A read-only session is a local session, so local sessions must be enabled.
    let options = options
        .setting("localSessionsEnabled", true)
        .setting("localSessionsUpgradingEnabled", true);
    let ClusterFixture {
        cluster,
        follower_index: remaining_server_index,
        ..
    } = start_cluster(options).await;
    // With a long session timeout, the retry delay between the connection attempts of
    // `waiter_client` would double repeatedly, up to almost 60 seconds.
    let waiter_client = connect_client(cluster.connect_string(), SESSION_TIMEOUT).await;
    let holder_client = connect_client(cluster.connect_string(), SESSION_TIMEOUT).await;
    let session = holder_client.session().await.unwrap();
    let run_outage = async || {
        (0..cluster.servers().len())
            .filter(|&index| index != remaining_server_index)
            .for_each(|index| cluster.servers()[index].stop().unwrap());
        // For a short time, the remaining server still creates writable sessions, which never
        // become read-only.
        wait_until(async || {
            cluster.servers()[remaining_server_index]
                .mode()
                .await
                .as_deref()
                == Some("read-only")
        })
        .await;
        let read_only_client = TestFixture::builder_with_retries(cluster.connect_string())
            .can_be_read_only(true)
            .start()
            .unwrap();
        read_only_client.wait_until_connected().await.unwrap();
        assert_eq!(
            read_only_client.connection_state(),
            Some(ConnectionState::ReadOnly)
        );
        let stat = read_only_client.check_exists("/zookeeper").await.unwrap();
        assert!(stat.is_some());
        let result = read_only_client.create("/a").await;
        assert_eq!(expect_error_kind(result), ErrorKind::ReadOnly);
        let lock = LockType::Mutex.create_lock(&read_only_client, "/l");
        let result = lock.acquire_timeout(SHORT_TIMEOUT).await;
        assert_eq!(expect_error_kind(result), ErrorKind::ConnectionLoss);

        session.ended().await;
        cluster.restore().await.unwrap();
        let guard = lock.acquire_owned().await;
        let stat = read_only_client
            .check_exists(&guard.node_paths()[0])
            .await
            .unwrap()
            .unwrap();
        assert_eq!(
            stat.ephemeral_owner,
            read_only_client.session_id().unwrap().0
        );
    };
    assert_loss_margin("quorum lost", &holder_client, &waiter_client, run_outage).await;
}

#[tokio::test]
async fn loss_margin_holds_when_follower_stops_after_heartbeat() {
    assert_loss_margin_when_follower_stops("a heartbeat", Workload::Idle).await;
}

#[tokio::test]
async fn loss_margin_holds_when_follower_stops_after_write_of_busy_holder() {
    assert_loss_margin_when_follower_stops("a busy holder's write", Workload::Busy).await;
}

async fn assert_loss_margin_when_follower_stops(request_description: &str, workload: Workload) {
    // A session timeout of ten ticks is the minimum for which early loss notification is
    // guaranteed, and therefore the worst case.
    let ClusterFixture {
        cluster,
        follower_index,
        leader_client: waiter_client,
    } = start_cluster(
        ServerOptions::default().setting("tickTime", SESSION_TIMEOUT.as_millis() / 10),
    )
    .await;
    let proxy = FaultyLink::start(cluster.servers()[follower_index].address()).unwrap();
    let holder_client = connect_client(proxy.connect_string(), SESSION_TIMEOUT).await;
    let stop_follower = async || {
        let _write_load = (workload == Workload::Busy).then(|| spawn_write_load(&holder_client));
        let started_at = Instant::now();
        let last_operation = match workload {
            Workload::Idle => Operation::Heartbeat,
            Workload::Busy => Operation::SetData,
        };
        proxy
            .silence_after_reply(move |request| {
                request.operation == last_operation && started_at.elapsed() > SESSION_TIMEOUT / 5
            })
            .sprung()
            .await;
        cluster.isolate(follower_index);
        cluster.servers()[follower_index].stop().unwrap();
    };
    let scenario = format!("follower stops after {request_description}");
    assert_loss_margin(&scenario, &holder_client, &waiter_client, stop_follower).await;
}

#[tokio::test]
async fn loss_margin_holds_when_isolated_follower_still_responds() {
    let ClusterFixture {
        cluster,
        follower_index,
        leader_client: waiter_client,
    } = start_cluster(ServerOptions::default().setting("syncLimit", LONG_SYNC_LIMIT)).await;
    let follower_address = cluster.servers()[follower_index].connect_string();
    let holder_client = connect_client(follower_address.clone(), SESSION_TIMEOUT).await;
    let follower_client = connect_client(follower_address, SESSION_TIMEOUT * 10).await;
    assert_loss_margin(
        "follower isolated from its leader",
        &holder_client,
        &waiter_client,
        async || cluster.isolate(follower_index),
    )
    .await;
    let result = await_with_timeout(follower_client.check_exists("/Mutex")).await;
    assert!(result.unwrap().is_some());
}

/// The leader commits the create of `holder_client`, but never receives the ping responses that
/// report the session's heartbeats.
#[tokio::test]
async fn mutex_excludes_when_pings_are_delayed_and_their_responses_are_lost() {
    let ClusterFixture {
        cluster,
        follower_index,
        leader_client: waiter_client,
    } = start_cluster(ServerOptions::default().setting("syncLimit", LONG_SYNC_LIMIT)).await;
    waiter_client.create("/l").await.unwrap();
    let follower_address = cluster.servers()[follower_index].connect_string();
    let holder_client = connect_client(follower_address, SESSION_TIMEOUT * 2).await;
    let initial_lease = holder_client
        .session()
        .await
        .unwrap()
        .leased()
        .await
        .unwrap();
    cluster.block_follower(follower_index, Direction::ToClient);
    await_with_timeout(initial_lease.ended()).await;

    let holder_lock = LockType::Mutex.create_lock(&holder_client, "/l");
    let holder_task = tokio::spawn(holder_lock.acquire_owned());
    wait_until(async || !waiter_client.get_children("/l").await.unwrap().is_empty()).await;
    cluster.block_follower(follower_index, Direction::ToServer);

    let waiter_lock = LockType::Mutex.create_lock(&waiter_client, "/l");
    let _waiter_guard = await_with_timeout(waiter_lock.acquire_owned()).await;
    if holder_task.is_finished() {
        assert!(!holder_task.await.unwrap().is_held());
    }
}

#[tokio::test]
async fn unacknowledged_create_leaves_one_node_after_server_change() {
    const SERVER_CHANGE_COUNT: usize = 10;

    let cluster = TestingCluster::start().await.unwrap();
    let proxies: Vec<_> = cluster
        .servers()
        .iter()
        .map(|server| FaultyLink::start(server.address()).unwrap())
        .collect();
    let addresses: Vec<_> = proxies.iter().map(FaultyLink::connect_string).collect();
    let client = connect_client(addresses.join(","), SESSION_TIMEOUT * 5).await;
    client.create("/l").await.unwrap();
    let mutex = InterProcessMutex::new(&client, "/l").unwrap();
    let list_connected_proxies = || proxies.iter().filter(|proxy| proxy.connections() > 0);
    for _ in 0..SERVER_CHANGE_COUNT {
        wait_until(async || list_connected_proxies().count() == 1).await;
        let proxy = list_connected_proxies().next().unwrap();
        // The proxy forwards the create and closes the connection at the subsequent `GetChildren`
        // request, before any server has applied the create.
        proxy.refuse_connections();
        let fault_handle =
            proxy.drop_request(|request| request.operation == Operation::GetChildren);
        let guard = await_with_timeout(mutex.acquire()).await.unwrap();
        assert!(fault_handle.caught().is_some() && mutex.participants().await.unwrap().len() == 1);
        guard.release().await.unwrap();
        proxy.heal();
    }
}
