//! Tests connecting, connection state notifications, session replacement and `close`.

use std::time::Duration;

use futures::StreamExt;
use futures::channel::mpsc;
use futures::future::join_all;
use test_support::{
    LockType, SHORT_TIMEOUT, TestFixture, await_with_timeout, create_ephemeral_node,
    expect_error_kind, wait_until,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use zk_curator_recipes::ConnectionState::{Connected, Lost, Reconnected, Suspended};
use zk_curator_recipes::{
    Acl, AuthId, ConnectionState, ConnectionStateListener, Curator, ErrorKind, InterProcessMutex,
    Loss, Permission, async_trait,
};
use zk_curator_test::{Direction, FaultyLink, Operation};

fn create_recording_listener() -> (
    impl ConnectionStateListener,
    mpsc::UnboundedReceiver<ConnectionState>,
) {
    let (sender, receiver) = mpsc::unbounded();
    (move |state| drop(sender.unbounded_send(state)), receiver)
}

async fn assert_next_states(
    states: &mut (impl futures::Stream<Item = ConnectionState> + Unpin),
    expected_states: &[ConnectionState],
) {
    assert_eq!(
        await_with_timeout(states.take(expected_states.len()).collect::<Vec<_>>()).await,
        expected_states
    );
}

#[tokio::test]
async fn client_starts_before_server_is_reachable() {
    let proxy = FaultyLink::start(TestFixture::new().await.server.address()).unwrap();
    proxy.cut();
    let create_builder =
        || Curator::builder(proxy.connect_string()).connection_timeout(SHORT_TIMEOUT);
    let error = create_builder().connect().await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::ConnectionLoss
            && error.to_string().contains(&proxy.connect_string())
    );

    let (listener, mut states) = create_recording_listener();
    let client = create_builder().listener(listener).start().unwrap();
    assert_eq!(
        (client.connection_state(), client.session_id()),
        (None, None)
    );
    proxy.heal();
    await_with_timeout(client.wait_until_connected())
        .await
        .unwrap();
    assert_next_states(&mut states, &[Connected]).await;
}

#[tokio::test]
async fn connect_fails_on_invalid_settings() {
    for builder in [
        Curator::builder("tcp+tls://127.0.0.1:1"),
        Curator::builder("127.0.0.1:1").namespace("a//b"),
        Curator::builder("127.0.0.1:1").namespace("orders "),
        Curator::builder("127.0.0.1:1").namespace("/ orders/"),
        Curator::builder("127.0.0.1:1").session_timeout(Duration::ZERO),
    ] {
        assert_eq!(
            expect_error_kind(builder.connect().await),
            ErrorKind::InvalidInput
        );
    }
}

#[tokio::test]
async fn state_changes_are_delivered_in_order_when_listeners_block_or_panic() {
    const RESET_COUNT: usize = 30;

    struct BlockedListener;
    #[async_trait]
    impl ConnectionStateListener for BlockedListener {
        async fn state_changed(&self, _: &Curator, _: ConnectionState) {
            std::future::pending().await
        }
    }
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.listener(BlockedListener))
        .await;
    let mut polled_states = client.connection_states();
    let mut lagging_states = client.connection_states();
    let errors = client.background_errors();
    client
        .add_listener(|state| {
            if state == Suspended {
                std::panic::resume_unwind(Box::new("injected listener panic"))
            }
        })
        .unwrap();
    let (registered_listener, mut registered_listener_states) = create_recording_listener();
    let (removed_listener, mut removed_listener_states) = create_recording_listener();
    client.add_listener(registered_listener).unwrap();
    client.add_listener(removed_listener).unwrap().remove();

    let session_id = client.session_id();
    for _ in 0..RESET_COUNT {
        proxy.reset();
        assert_next_states(&mut polled_states, &[Suspended, Reconnected]).await;
    }
    assert_eq!(client.session_id(), session_id);
    let expected_states = [Suspended, Reconnected].repeat(RESET_COUNT);
    assert_next_states(&mut lagging_states, &expected_states).await;
    assert_next_states(&mut registered_listener_states, &expected_states).await;
    let are_all_errors_panics = await_with_timeout(
        errors
            .take(RESET_COUNT)
            .all(async |error| error.to_string().contains("panicked")),
    )
    .await;
    assert!(are_all_errors_panics);
    assert_eq!(
        await_with_timeout(removed_listener_states.next()).await,
        None
    );
}

/// `zookeeper_client` reports the connected state after the first half of the handshake (the
/// connect request), although the second half (a ping) can still fail.
#[tokio::test]
async fn incomplete_handshake_is_not_reported_as_reconnect() {
    let (client, proxy) = TestFixture::new().await.connect_through_proxy().await;
    let states = client.connection_states();
    let handshake_ping_fault = proxy.drop_request(|request| {
        request.operation == Operation::Heartbeat && request.path.is_empty()
    });
    proxy.reset();
    await_with_timeout(handshake_ping_fault.sprung()).await;
    client.sync("/").await.unwrap();
    client.close().await;
    assert_eq!(states.collect::<Vec<_>>().await, [Suspended, Reconnected]);
}

#[tokio::test]
async fn listener_can_acquire_lock() {
    struct LockingListener(mpsc::UnboundedSender<bool>);
    #[async_trait]
    impl ConnectionStateListener for LockingListener {
        async fn state_changed(&self, client: &Curator, _: ConnectionState) {
            let guard = InterProcessMutex::new(client, "/l")
                .unwrap()
                .acquire()
                .await
                .unwrap();
            self.0
                .unbounded_send(guard.release().await.is_ok())
                .unwrap();
        }
    }
    let (sender, mut release_results) = mpsc::unbounded();
    let (_client, proxy) = TestFixture::new()
        .await
        .connect_through_proxy_with(|builder| builder.listener(LockingListener(sender)))
        .await;
    proxy.reset();
    // The listener is called for `Connected`, `Suspended` and `Reconnected`.
    assert_eq!(
        await_with_timeout((&mut release_results).take(3).collect::<Vec<_>>()).await,
        [true; 3]
    );
}

#[tokio::test]
async fn new_session_keeps_configuration_after_expiry() {
    let fixture = TestFixture::new().await;
    let creator_acl_provider = |_: &str| vec![Acl::new(Permission::ALL, AuthId::authed())];
    let builder = fixture
        .builder()
        .namespace("ns")
        .session_timeout(Duration::from_secs(30))
        .acl_provider(creator_acl_provider);
    let client = builder
        .digest_auth("user", "secret")
        .connect()
        .await
        .unwrap();
    client.create("/private").data("x").await.unwrap();
    let initial_session_id = client.session_id();
    let states = client.connection_states();

    fixture.expire_session(&client).await;
    assert_eq!(client.get_data("/private").await.unwrap().0, b"x");
    assert!(
        client.session_id() != initial_session_id
            && client.session_timeout() == Some(Duration::from_secs(30))
    );
    assert_next_states(
        &mut states.skip_while(|&state| std::future::ready(state != Lost)),
        &[Lost, Reconnected],
    )
    .await;

    let unauthorized_builder = fixture.builder().digest_auth("user", "invalid-password");
    assert!(!format!("{unauthorized_builder:?}").contains("invalid-password"));
    let unauthorized_client = unauthorized_builder.connect().await.unwrap();
    assert!(!format!("{unauthorized_client:?}").contains("invalid-password"));
    assert_eq!(
        expect_error_kind(unauthorized_client.get_data("/ns/private").await),
        ErrorKind::NoAuth
    );
    for lock_type in LockType::ALL {
        let lock = lock_type.create_lock(&unauthorized_client, "/ns/locks/l");
        let result = await_with_timeout(lock.acquire()).await;
        assert_eq!(expect_error_kind(result), ErrorKind::NoAuth);
    }
}

#[tokio::test]
async fn client_abandons_unresponsive_session_and_uses_new_server_list() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.session_timeout(Duration::from_secs(3)))
        .await;
    assert_eq!(
        expect_error_kind(client.set_servers(&(fixture.connect_string() + "x"))),
        ErrorKind::InvalidInput
    );
    client
        .set_servers(&fixture.server.connect_string())
        .unwrap();
    let mut states = client
        .connection_states()
        .skip_while(|&state| std::future::ready(state != Lost));
    proxy.silence(Direction::Both);
    assert_next_states(&mut states, &[Lost, Reconnected]).await;
    client.create("/inside-chroot").await.unwrap();
    assert_eq!(
        fixture.admin.get_children("/").await.unwrap(),
        ["inside-chroot"]
    );
}

#[tokio::test]
async fn close_fails_pending_calls_while_disconnected() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.connection_timeout(Duration::from_secs(600)))
        .await;
    let guard = InterProcessMutex::new(&client, "/l")
        .unwrap()
        .acquire()
        .await
        .unwrap();
    let conflicting_lock = LockType::Mutex.create_lock(&client, "/l");
    let waiter = fixture
        .spawn_contender(async move { conflicting_lock.acquire().await })
        .await;
    let mut states = client.connection_states();
    proxy.cut();
    assert_next_states(&mut states, &[Suspended]).await;

    let pending_calls = async {
        tokio::join!(
            client.get_data("/"),
            client.create("/a"),
            client.wait_until_connected()
        )
    };
    let ((read_result, write_result, connect_result), ()) =
        await_with_timeout(async { tokio::join!(pending_calls, client.close()) }).await;
    let error_kinds = [
        expect_error_kind(read_result),
        expect_error_kind(write_result),
        expect_error_kind(connect_result),
        expect_error_kind(await_with_timeout(waiter).await.unwrap()),
    ];
    assert_eq!(error_kinds, [ErrorKind::Closed; 4]);
    assert_eq!(
        (guard.loss(), states.next().await),
        (Some(Loss::ClientClosed), None)
    );
    guard.release().await.unwrap();
}

#[tokio::test]
async fn session_of_dropped_client_ends_with_last_guard() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.listener(|_| {}))
        .await;
    create_ephemeral_node(&client, "/e").await;
    let guard = InterProcessMutex::new(&client, "/l")
        .unwrap()
        .acquire()
        .await
        .unwrap();
    drop(client);
    guard
        .transaction()
        .create("/after-client-drop", "")
        .await
        .unwrap();
    drop(guard);
    fixture.wait_for_cleanup().await;
    wait_until(async || proxy.connections() == 0).await;
}

#[tokio::test]
async fn disconnect_is_reported_immediately_after_handshake() {
    // A missed `Suspended` notification depends on a race between two threads of one client, so the
    // test runs `CLIENT_COUNT` clients.
    const CLIENT_COUNT: usize = 12;

    async fn forward_frame(source: &mut TcpStream, destination: &mut TcpStream) {
        let mut frame = vec![0; source.read_u32().await.unwrap() as usize];
        source.read_exact(&mut frame).await.unwrap();
        destination
            .write_all(&[&(frame.len() as u32).to_be_bytes()[..], &frame].concat())
            .await
            .unwrap();
    }
    let fixture = TestFixture::new().await;
    let record_first_states = async || {
        let tcp_listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (state_listener, mut states) = create_recording_listener();
        let builder = Curator::builder(tcp_listener.local_addr().unwrap().to_string());
        let builder = builder.listener(state_listener);
        let _client = builder
            .session_timeout(Duration::from_secs(40))
            .start()
            .unwrap();
        let (mut client_stream, _) = tcp_listener.accept().await.unwrap();
        let mut server_stream = TcpStream::connect(fixture.server.address()).await.unwrap();
        // The handshake consists of a connect request and a ping.
        for _ in 0..2 {
            forward_frame(&mut client_stream, &mut server_stream).await;
            forward_frame(&mut server_stream, &mut client_stream).await;
        }
        drop((client_stream, server_stream, tcp_listener));
        [states.next().await.unwrap(), states.next().await.unwrap()]
    };
    let states_per_client =
        await_with_timeout(join_all((0..CLIENT_COUNT).map(|_| record_first_states()))).await;
    let expected_states = [Connected, Suspended];
    assert!(
        states_per_client
            .iter()
            .all(|states| *states == expected_states),
        "expected the states {expected_states:?} for every client: {states_per_client:?}"
    );
}

#[tokio::test]
async fn connect_error_names_session_timeout_when_too_short_for_handshake() {
    let fixture = TestFixture::new().await;
    let proxy = FaultyLink::start(fixture.server.address()).unwrap();
    proxy.set_delay(SHORT_TIMEOUT);
    let builder = TestFixture::builder_with_retries(proxy.connect_string())
        .session_timeout(Duration::from_millis(30));
    let error = builder
        .connection_timeout(Duration::from_secs(1))
        .connect()
        .await
        .unwrap_err();
    assert!(
        error.to_string().contains("session timeout"),
        "the connect error does not name the session timeout: {error}"
    );
}
