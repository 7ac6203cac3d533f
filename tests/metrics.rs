//! Tests the `metrics` feature. The recorder is process-global, so this file is a separate test
//! binary.

use metrics_util::CompositeKey;
use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use test_support::{LockType, TestFixture, await_with_timeout};
use zk_curator_test::Operation;

/// Formats `key` and `value` as `NAME LABELS COUNT`. For a histogram, `COUNT` is the number of
/// samples.
fn format_metric(key: &CompositeKey, value: DebugValue) -> String {
    let labels: Vec<_> = key
        .key()
        .labels()
        .map(|label| format!("{}={}", label.key(), label.value()))
        .collect();
    let event_count = match value {
        DebugValue::Counter(counter_value) => counter_value as usize,
        DebugValue::Histogram(samples) => samples.len(),
        DebugValue::Gauge(_) => 0,
    };
    format!("{} {} {event_count}", key.key().name(), labels.join(","))
}

#[tokio::test]
async fn metrics_record_waits_grants_losses_retries_and_states_without_path_labels() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let recorder = DebuggingRecorder::new();
    let snapshotter = recorder.snapshotter();
    recorder.install().unwrap();

    for path in ["/a", "/b"] {
        drop(
            LockType::Semaphore
                .create_lock(&client, path)
                .acquire_owned()
                .await,
        );
    }
    let guard = LockType::Mutex
        .create_lock(&client, "/c")
        .acquire_owned()
        .await;
    fixture.admin.delete(&guard.node_paths()[0]).await.unwrap();
    await_with_timeout(guard.lost()).await;
    drop(guard);
    proxy.drop_reply(|request| request.operation == Operation::GetChildren);
    client.get_children("/").await.unwrap();

    let mut metric_lines: Vec<_> = snapshotter
        .snapshot()
        .into_vec()
        .into_iter()
        .map(|(key, _unit, _description, value)| format_metric(&key, value))
        .collect();
    metric_lines.sort();
    assert_eq!(
        metric_lines,
        [
            "zk_curator_hold_seconds kind=Lease 4",
            "zk_curator_hold_seconds kind=Lock 1",
            "zk_curator_losses_total kind=Lock,reason=NodeDeleted 1",
            "zk_curator_retries_total error=ConnectionLoss 1",
            "zk_curator_state_changes_total state=Reconnected 1",
            "zk_curator_state_changes_total state=Suspended 1",
            "zk_curator_wait_seconds kind=Lease 4",
            "zk_curator_wait_seconds kind=Lock 1",
        ]
    );
}
