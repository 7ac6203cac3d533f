//! Tests the events of `PersistentWatcher`, and the conditions that cause a `Reset`.

use futures::StreamExt;
use futures::future::join;
use test_support::{TestFixture, await_with_timeout, expect_error_kind, wait_until};
use zk_curator_recipes::{ErrorKind, PersistentEvent, PersistentWatcher, WatchEvent};
use zk_curator_test::Operation;

/// A watcher's `MAX_BACKLOG_LENGTH` is 4,096 events. `WRITES_PER_TRANSACTION` is below that limit,
/// and `TRANSACTION_COUNT * WRITES_PER_TRANSACTION` exceeds it.
const WRITES_PER_TRANSACTION: usize = 1000;
const TRANSACTION_COUNT: usize = 5;

#[tokio::test]
async fn persistent_watcher_emits_reset_and_resumes_after_restart_or_expiry() {
    use PersistentEvent::{Changed, Reset};
    use WatchEvent::{Created, Deleted};

    #[derive(Debug)]
    enum ResetCause {
        WatcherStart,
        ServerRestart,
        SessionExpiry,
    }

    let fixture = TestFixture::with_dedicated_server().await;
    let client = fixture.builder().namespace("ns").connect().await.unwrap();
    client.sync("/").await.unwrap();
    let mut watchers = [
        PersistentWatcher::node(&client, "/w").unwrap(),
        PersistentWatcher::recursive(&client, "/t").unwrap(),
    ];
    for reset_cause in [
        ResetCause::WatcherStart,
        ResetCause::ServerRestart,
        ResetCause::SessionExpiry,
    ] {
        match reset_cause {
            ResetCause::WatcherStart => {}
            ResetCause::ServerRestart => fixture.server.restart().await.unwrap(),
            ResetCause::SessionExpiry => fixture.expire_session(&client).await,
        }
        for watcher in &mut watchers {
            let event = await_with_timeout(watcher.next()).await.unwrap().unwrap();
            assert_eq!(event, Reset);
        }
        // A session expiry can cause several disconnects, and each disconnect causes a `Reset`.
        wait_until(async || fixture.list_watched_paths().await.len() == 2).await;
        client
            .transaction()
            .create("/w", "")
            .create("/t", "")
            .create("/t/x", "")
            .delete("/t/x")
            .delete("/t")
            .delete("/w")
            .await
            .unwrap();
        let expected_events_per_watcher = [
            &[(Created, "/w"), (Deleted, "/w")][..],
            &[
                (Created, "/t"),
                (Created, "/t/x"),
                (Deleted, "/t/x"),
                (Deleted, "/t"),
            ],
        ];
        for (watcher, expected_events) in watchers.iter_mut().zip(expected_events_per_watcher) {
            let mut watcher =
                watcher.skip_while(|event| std::future::ready(matches!(event, Ok(Reset))));
            for &(change, path) in expected_events {
                let event = await_with_timeout(watcher.next()).await.unwrap().unwrap();
                assert_eq!(
                    event,
                    Changed(change, path.into()),
                    "event after the reset for {reset_cause:?}"
                );
            }
        }
    }
    let [mut node_watcher, recursive_watcher] = watchers;
    drop(recursive_watcher);
    wait_until(async || fixture.list_watched_paths().await == ["/ns/w"]).await;
    client.close().await;
    let result = await_with_timeout(node_watcher.next()).await.unwrap();
    assert_eq!(expect_error_kind(result), ErrorKind::Closed);
    assert!(await_with_timeout(node_watcher.next()).await.is_none());
}

#[tokio::test]
async fn persistent_watcher_emits_reset_when_subscriber_lags() {
    let client = TestFixture::new().await.admin;
    let [mut lagging_watcher, mut up_to_date_watcher] =
        [(); 2].map(|()| PersistentWatcher::node(&client, "/w").unwrap());
    await_with_timeout(join(lagging_watcher.next(), up_to_date_watcher.next())).await;
    client.create("/w").await.unwrap();
    for _ in 0..TRANSACTION_COUNT {
        (0..WRITES_PER_TRANSACTION)
            .fold(client.transaction(), |transaction, _| {
                transaction.set_data("/w", "")
            })
            .await
            .unwrap();
        let has_no_reset = (&mut up_to_date_watcher)
            .take(WRITES_PER_TRANSACTION)
            .all(async |event| event.unwrap() != PersistentEvent::Reset);
        assert!(await_with_timeout(has_no_reset).await);
    }
    let result = await_with_timeout(lagging_watcher.next()).await.unwrap();
    assert_eq!(result.unwrap(), PersistentEvent::Reset);
}

#[tokio::test]
async fn persistent_watcher_resumes_changes_after_subscriber_lagged() {
    const MAX_EXPECTED_RESET_COUNT: usize = 2;
    // `MAX_READ_COUNT` ends the loop if the watcher emits only resets.
    const MAX_READ_COUNT: usize = 50;
    const WRITES_PER_RELOAD: usize = 2;

    let client = TestFixture::new().await.admin;
    client.create("/w").await.unwrap();
    let [mut lagging_watcher, mut up_to_date_watcher] =
        [(); 2].map(|()| PersistentWatcher::node(&client, "/w").unwrap());
    await_with_timeout(join(lagging_watcher.next(), up_to_date_watcher.next())).await;
    for _ in 0..TRANSACTION_COUNT {
        (0..WRITES_PER_TRANSACTION)
            .fold(client.transaction(), |transaction, _| {
                transaction.set_data("/w", "")
            })
            .await
            .unwrap();
        await_with_timeout(
            (&mut up_to_date_watcher)
                .take(WRITES_PER_TRANSACTION)
                .count(),
        )
        .await;
    }
    let mut reset_count = 0;
    while reset_count < MAX_READ_COUNT {
        let result = await_with_timeout(lagging_watcher.next()).await.unwrap();
        if result.unwrap() != PersistentEvent::Reset {
            break;
        }
        reset_count += 1;
        // The loop simulates the writes that occur while the subscriber reloads its state after the
        // `Reset`.
        for _ in 0..WRITES_PER_RELOAD {
            client.set_data("/w", "").await.unwrap();
            await_with_timeout(up_to_date_watcher.next()).await;
        }
    }
    assert!(
        reset_count <= MAX_EXPECTED_RESET_COUNT,
        "received {reset_count} consecutive resets, expected at most {MAX_EXPECTED_RESET_COUNT}"
    );
}

#[tokio::test]
async fn persistent_watcher_leaves_no_watch_when_removal_is_throttled() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let session_id = client.session_id();
    let mut watcher = PersistentWatcher::recursive(&client, "/tree").unwrap();
    await_with_timeout(watcher.next()).await.unwrap().unwrap();
    assert_eq!(fixture.list_watched_paths().await, ["/tree"]);

    let fault = proxy.throttle_request(|request| request.operation == Operation::Other);
    drop(watcher);
    await_with_timeout(fault.sprung()).await;
    fixture.wait_for_cleanup().await;
    client.sync("/").await.unwrap();
    assert_eq!(client.session_id(), session_id);
}
