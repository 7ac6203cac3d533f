//! Tests server selection, and session resumption after a disconnect.

use std::net::Ipv4Addr;
use std::ops::Range;
use std::time::Duration;

use futures::future::join_all;
use futures::{FutureExt, StreamExt};
use test_support::{
    LONG_SYNC_LIMIT, LockType, TestFixture, await_with_timeout, spawn_relay, wait_until,
};
use tokio::time::timeout;
use zk_curator_recipes::{Acl, AuthId, ConnectionState, Curator, Guard, Permission};
use zk_curator_test::{Direction, FaultyLink, ServerOptions, TestingCluster};

use super::outages::{SESSION_TIMEOUT, assert_locks_survive, assert_loss_margin};

/// The byte ranges of the session timeout and the session ID in the body of a connect request.
const TIMEOUT_FIELD_RANGE: Range<usize> = 12..16;
const SESSION_ID_FIELD_RANGE: Range<usize> = 16..24;
const SHORTENED_TIMEOUT_MS: i32 = 2_000;

async fn assert_lock_held_for(guard: &Guard, duration: Duration) {
    let loss_result = timeout(duration, guard.lost()).await;
    assert!(
        loss_result.is_err(),
        "the lock was lost within {duration:?}: {loss_result:?}"
    );
}

fn join_addresses(proxies: &[FaultyLink]) -> String {
    let addresses: Vec<_> = proxies.iter().map(FaultyLink::connect_string).collect();
    addresses.join(",")
}

async fn connect_client(connect_string: String) -> Curator {
    let builder = TestFixture::builder_with_retries(connect_string);
    builder
        .session_timeout(SESSION_TIMEOUT)
        .connect()
        .await
        .unwrap()
}

async fn assert_margin_with_edited_handshake(scenario: &str, edit_request: fn(&mut [u8])) {
    let fixture = TestFixture::new().await;
    let bind_address = (Ipv4Addr::LOCALHOST, 0).into();
    let relay_address = spawn_relay(bind_address, fixture.server.address(), edit_request).await;
    let proxy = FaultyLink::start(relay_address).unwrap();
    let holder = connect_client(proxy.connect_string() + &fixture.chroot).await;
    let session = holder.session().await.unwrap();
    assert_loss_margin(scenario, &holder, &fixture.admin, async || proxy.reset()).await;
    await_with_timeout(session.ended()).await;
    await_with_timeout(holder.sync("/")).await.unwrap();
    assert_ne!(holder.session_id(), Some(session.id()));
}

#[tokio::test]
async fn loss_margin_holds_when_reconnect_returns_new_session() {
    let request_new_session = |request: &mut [u8]| request[SESSION_ID_FIELD_RANGE].fill(0);
    assert_margin_with_edited_handshake("reconnect returns a new session", request_new_session)
        .await;
}

#[tokio::test]
async fn loss_margin_holds_when_reconnect_shortens_session_timeout() {
    let shorten_timeout = |request: &mut [u8]| {
        if request[SESSION_ID_FIELD_RANGE] != [0; 8] {
            request[TIMEOUT_FIELD_RANGE].copy_from_slice(&SHORTENED_TIMEOUT_MS.to_be_bytes());
        }
    };
    assert_margin_with_edited_handshake("reconnect shortens the session timeout", shorten_timeout)
        .await;
}

#[tokio::test]
async fn lock_survives_outage_of_two_fifths_of_session_timeout() {
    let fixture = TestFixture::new().await;
    let session_timeout = Duration::from_secs(10);
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.session_timeout(session_timeout))
        .await;
    let guard = LockType::Mutex
        .create_lock(&client, "/l")
        .acquire_owned()
        .await;
    assert_lock_held_for(&guard, session_timeout / 4).await;
    proxy.cut();
    assert_lock_held_for(&guard, session_timeout * 2 / 5).await;
    proxy.heal();
    assert_lock_held_for(&guard, session_timeout / 2).await;
}

#[tokio::test]
async fn connect_succeeds_when_most_servers_are_unresponsive() {
    // Each client selects its first server at random, so the test runs `CLIENT_COUNT` clients.
    const CLIENT_COUNT: usize = 12;

    let fixture = TestFixture::new().await;
    let proxies = [(); 4].map(|()| FaultyLink::start(fixture.server.address()).unwrap());
    proxies[1..]
        .iter()
        .for_each(|proxy| proxy.silence(Direction::Both));
    let connect_futures = (0..CLIENT_COUNT).map(|_| {
        let builder = Curator::builder(join_addresses(&proxies));
        builder.connection_timeout(Duration::from_secs(4)).connect()
    });
    let _clients: Vec<_> = join_all(connect_futures)
        .await
        .into_iter()
        .map(Result::unwrap)
        .collect();
}

#[tokio::test]
async fn surplus_sessions_are_closed_after_overlapping_connects() {
    let fixture = TestFixture::with_dedicated_server().await;
    let proxies = [(); 3].map(|()| FaultyLink::start(fixture.server.address()).unwrap());
    proxies
        .iter()
        .for_each(|proxy| proxy.silence(Direction::Both));
    let client = Curator::builder(join_addresses(&proxies)).start().unwrap();
    wait_until(async || proxies.iter().all(|proxy| proxy.connections() == 1)).await;
    proxies.iter().for_each(FaultyLink::heal);
    await_with_timeout(client.wait_until_connected())
        .await
        .unwrap();
    let count_connections = || proxies.iter().map(FaultyLink::connections).sum::<usize>();
    wait_until(async || count_connections() == 1).await;
    // The server has two sessions: one for `client` and one for `fixture.admin`.
    let report = fixture.server.command("mntr").await.unwrap();
    assert!(
        report.contains("zk_global_sessions\t2\n"),
        "expected zk_global_sessions to be 2 in the mntr report: {report}"
    );
}

#[tokio::test]
async fn lock_is_granted_and_held_when_round_trip_is_tenth_of_session_timeout() {
    let fixture = TestFixture::new().await;
    let proxy = FaultyLink::start(fixture.server.address()).unwrap();
    proxy.set_delay(SESSION_TIMEOUT / 20);
    let client = connect_client(proxy.connect_string() + &fixture.chroot).await;
    let mut states = client.connection_states();
    let guard =
        await_with_timeout(LockType::Mutex.create_lock(&client, "/l").acquire_owned()).await;
    assert_lock_held_for(&guard, SESSION_TIMEOUT * 2).await;
    assert_eq!(states.next().now_or_never(), None);
}

#[tokio::test]
async fn session_survives_when_round_trip_exceeds_read_timeout() {
    // The reconnect takes most of `session_timeout`, and the remaining time must be sufficient on a
    // slow machine.
    let session_timeout = 2 * SESSION_TIMEOUT;
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.session_timeout(session_timeout))
        .await;
    let session = client.session().await.unwrap();
    // A round trip takes 0.15 of `session_timeout`, and the read timeout is `session_timeout / 8`.
    proxy.set_delay(session_timeout.mul_f64(0.075));
    let end_result = timeout(session_timeout * 2, session.ended()).await;
    assert!(
        end_result.is_err(),
        "the session ended within 2 * session_timeout ({session_timeout:?}): {end_result:?}"
    );
    await_with_timeout(client.sync("/")).await.unwrap();
}

#[tokio::test]
async fn locks_survive_connection_that_drops_requests_and_delivers_events() {
    const EVENTS_PER_SESSION_TIMEOUT: u32 = 60;

    let fixture = TestFixture::new().await;
    let proxies = [(); 2].map(|()| FaultyLink::start(fixture.server.address()).unwrap());
    let client = connect_client(join_addresses(&proxies) + &fixture.chroot).await;
    fixture.admin.create("/watched").await.unwrap();
    let session = client.session().await.unwrap();
    let _events = session.watch_persistently("/watched", false).await.unwrap();
    let drop_requests = async || {
        let mut connected_proxies = proxies.iter().filter(|proxy| proxy.connections() > 0);
        connected_proxies
            .next()
            .unwrap()
            .silence(Direction::ToServer);
        let mut interval = tokio::time::interval(SESSION_TIMEOUT / EVENTS_PER_SESSION_TIMEOUT);
        for _ in 0..EVENTS_PER_SESSION_TIMEOUT {
            interval.tick().await;
            fixture.admin.set_data("/watched", "").await.unwrap();
        }
    };
    assert_locks_survive(&client, drop_requests).await;
}

#[tokio::test]
async fn read_is_not_served_by_lagging_follower_after_reconnect() {
    let options = ServerOptions::default().setting("syncLimit", LONG_SYNC_LIMIT);
    let cluster = TestingCluster::start_with(options).await.unwrap();
    let leader_index = cluster.leader().await.unwrap();
    let follower_index = (leader_index + 1) % cluster.servers().len();
    let proxies = [leader_index, follower_index]
        .map(|index| FaultyLink::start(cluster.servers()[index].address()).unwrap());
    let [leader_proxy, follower_proxy] = &proxies;
    follower_proxy.refuse_connections();
    let client = connect_client(join_addresses(&proxies)).await;
    client.create("/n").data("old").await.unwrap();
    cluster.isolate(follower_index);
    client.set_data("/n", "new").await.unwrap();

    leader_proxy.cut();
    follower_proxy.heal();
    let heal_leader_proxy = async {
        wait_until(async || follower_proxy.connections() > 0).await;
        wait_until(async || follower_proxy.connections() == 0).await;
        leader_proxy.heal();
    };
    let (result, ()) = tokio::join!(await_with_timeout(client.get_data("/n")), heal_leader_proxy);
    assert_eq!(result.unwrap().0, b"new");
}

#[tokio::test]
async fn read_only_client_reconnects_to_writable_server() {
    let options = ServerOptions::default()
        .property("readonlymode.enabled", true)
        .setting("localSessionsEnabled", true)
        .setting("localSessionsUpgradingEnabled", true);
    let cluster = TestingCluster::start_with(options).await.unwrap();
    let remaining_server = &cluster.servers()[0];
    cluster.servers()[1..]
        .iter()
        .for_each(|server| server.stop().unwrap());
    wait_until(async || remaining_server.mode().await.as_deref() == Some("read-only")).await;
    // An unrelated server simulates the quorum, so that `remaining_server` keeps its connections.
    let writable_proxy = FaultyLink::start(TestFixture::new().await.server.address()).unwrap();
    writable_proxy.refuse_connections();
    let connect_string = format!(
        "{},{}",
        remaining_server.address(),
        writable_proxy.address()
    );
    let builder = Curator::builder(connect_string).can_be_read_only(true);
    let client = builder.connect().await.unwrap();
    assert_eq!(client.connection_state(), Some(ConnectionState::ReadOnly));

    writable_proxy.heal();
    wait_until(async || client.connection_state() == Some(ConnectionState::Connected)).await;
    client.transaction().check("/", -1).await.unwrap();
}

#[tokio::test]
async fn outage_is_not_published_as_background_error() {
    let fixture = TestFixture::new().await;
    let proxy = FaultyLink::start(fixture.server.address()).unwrap();
    let builder = Curator::builder(proxy.connect_string()).session_timeout(Duration::from_secs(2));
    let client = builder.connect().await.unwrap();
    let mut errors = client.background_errors();
    let session = client.session().await.unwrap();
    proxy.cut();
    await_with_timeout(session.ended()).await;
    assert!(
        timeout(Duration::from_secs(1), client.wait_until_connected())
            .await
            .is_err()
    );
    proxy.heal();
    await_with_timeout(client.wait_until_connected())
        .await
        .unwrap();
    client.close().await;
    let error = errors.next().await;
    assert!(error.is_none(), "unexpected background error: {error:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn slow_acl_provider_does_not_delay_heartbeat() {
    let fixture = TestFixture::new().await;
    let session_timeout = Duration::from_secs(3);
    let get_acl = move |path: &str| {
        if path.contains("lease-") {
            std::thread::sleep(session_timeout);
        }
        vec![Acl::new(Permission::ALL, AuthId::anyone())]
    };
    let builder = fixture.builder().session_timeout(session_timeout);
    let client = builder.acl_provider(get_acl).connect().await.unwrap();
    let guard = LockType::Mutex
        .create_lock(&client, "/l")
        .acquire_owned()
        .await;
    let semaphore = LockType::SemaphoreMutex.create_lock(&client, "/s");
    let permit = await_with_timeout(semaphore.acquire_owned()).await;
    assert!(guard.is_held() && permit.is_held());
}
