//! Tests how the client applies retry policies.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use test_support::{LockType, SHORT_TIMEOUT, TestFixture, expect_error_kind, wait_until};
use zk_curator::retry::{FromBackoff, RetryForever};
use zk_curator_recipes::{CreateMode, Curator, Error, ErrorKind};
use zk_curator_test::{FaultyLink, Operation};

#[derive(Clone, Copy, Debug, PartialEq)]
struct PolicyCall {
    /// The number of earlier retries, as the client passed it to the policy.
    retry_count: u32,
    /// The number of earlier policy calls, as stored in the policy's state. `call_count` must
    /// restart at 0 for each client call.
    call_count: u32,
    error_kind: ErrorKind,
}

#[tokio::test]
async fn retry_count_and_policy_state_reset_once_per_call() {
    let policy_calls = Arc::new(Mutex::new(Vec::new()));
    let recorded_calls = policy_calls.clone();
    let mut call_count = 0;
    let policy = move |retry_count, _, error: &Error| {
        recorded_calls.lock().unwrap().push(PolicyCall {
            retry_count,
            call_count,
            error_kind: error.kind(),
        });
        call_count += 1;
        (retry_count < 2).then_some(Duration::ZERO)
    };
    let proxy = FaultyLink::start(TestFixture::new().await.server.address()).unwrap();
    proxy.cut();
    let builder = Curator::builder(proxy.connect_string())
        .connection_timeout(SHORT_TIMEOUT / 4)
        .retry_policy(policy);
    let client = builder.start().unwrap();

    let create = client
        .create("/a/n-")
        .mode(CreateMode::EphemeralSequential)
        .with_protection();
    let error = create.creating_parents_if_needed().await.unwrap_err();
    assert_eq!(
        (error.kind(), error.path()),
        (ErrorKind::ConnectionLoss, Some("/a/n-"))
    );
    assert_eq!(
        expect_error_kind(client.get_data("/a").await),
        ErrorKind::ConnectionLoss
    );
    for lock_type in LockType::ALL {
        assert_eq!(
            expect_error_kind(lock_type.create_lock(&client, "/l").acquire().await),
            ErrorKind::ConnectionLoss
        );
    }
    let expected_policy_calls = [0, 1, 2].map(|retry_count| PolicyCall {
        retry_count,
        call_count: retry_count,
        error_kind: ErrorKind::ConnectionLoss,
    });
    // The client calls are one `create`, one `get_data`, and one `acquire` for each lock type.
    assert_eq!(
        *policy_calls.lock().unwrap(),
        expected_policy_calls.repeat(2 + LockType::ALL.len())
    );
}

#[tokio::test]
async fn rejected_request_is_not_retried() {
    let panicking_policy =
        |_, _, error: &Error| panic!("the retry policy was called for a rejected request: {error}");
    let client = TestFixture::new()
        .await
        .builder()
        .retry_policy(panicking_policy)
        .connect()
        .await
        .unwrap();
    assert_eq!(
        expect_error_kind(client.get_data("/missing").await),
        ErrorKind::NoNode
    );
}

#[tokio::test]
async fn backoff_policy_retries_read_after_disconnect() {
    let policy = FromBackoff::new(|| backoff::backoff::Constant::new(SHORT_TIMEOUT));
    let (client, proxy) = TestFixture::new()
        .await
        .connect_through_proxy_with(|builder| builder.retry_policy(policy))
        .await;
    let fault = proxy.drop_reply(|request| request.operation == Operation::GetChildren);
    assert_eq!(client.get_children("/").await.unwrap(), [""; 0]);
    assert!(fault.caught().is_some());
}

#[tokio::test]
async fn maximum_timeouts_and_retry_delay_do_not_overflow() {
    const SERVER_MAX_SESSION_TIMEOUT: Duration = Duration::from_secs(120);

    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| {
            let builder = builder
                .session_timeout(Duration::MAX)
                .connection_timeout(Duration::MAX);
            builder.retry_policy(RetryForever::new(Duration::MAX).unwrap())
        })
        .await;
    assert_eq!(client.session_timeout(), Some(SERVER_MAX_SESSION_TIMEOUT));
    for lock_type in LockType::ALL {
        lock_type
            .create_lock(&client, "/l")
            .acquire_timeout(Duration::MAX)
            .await
            .unwrap()
            .release()
            .await
            .unwrap();
    }
    let fault = proxy.drop_reply(|request| request.operation == Operation::GetData);
    let (read_result, ()) = tokio::join!(client.get_data("/"), async {
        fault.sprung().await;
        wait_until(async || proxy.connections() == 1 && client.is_responsive()).await;
        client.close().await;
    });
    assert_eq!(expect_error_kind(read_result), ErrorKind::Closed);
}
