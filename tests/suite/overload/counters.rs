//! Tests concurrent updates of one counter from one client.

use std::time::Duration;

use futures::FutureExt;
use futures::future::{join, join_all, try_join_all};
use test_support::{TestFixture, await_with_timeout, count_requests, expect_error_kind};
use tokio::task::JoinSet;
use zk_curator_recipes::retry::RetryNTimes;
use zk_curator_recipes::{
    AtomicValue, Curator, DistributedAtomicLong, DistributedAtomicValue, ErrorKind,
};
use zk_curator_test::{Direction, Operation};

use super::{CALL_COUNT, start_calls};

/// Creates a counter at `path` on `client` without retries, so that any version conflict fails the
/// update.
fn create_counter(client: &Curator, path: &str) -> DistributedAtomicLong {
    let counter = DistributedAtomicLong::new(client, path).unwrap();
    counter.with_retry_policy(RetryNTimes::new(0, Duration::ZERO))
}

#[tokio::test(flavor = "multi_thread")]
async fn updates_through_different_objects_get_consecutive_values_without_conflict() {
    let fixture = TestFixture::new().await;
    let namespaced_client = fixture.admin.using_namespace("app").unwrap();
    let mut tasks = JoinSet::new();
    for index in 0..CALL_COUNT {
        let counter = match index % 2 {
            0 => create_counter(&fixture.admin, "/app/counter"),
            _ => create_counter(&namespaced_client, "/counter"),
        };
        tasks.spawn(async move {
            match index % 3 {
                0 => counter.increment().await.unwrap(),
                1 => counter.subtract(-1).await.unwrap(),
                _ => counter.update(|value| value + 1).await.unwrap(),
            }
        });
    }
    let mut changes = await_with_timeout(tasks.join_all()).await;
    changes.sort_by_key(|change| change.pre);
    let expected_changes = (0..).map(|previous_value| AtomicValue {
        pre: previous_value,
        post: previous_value + 1,
    });
    assert!(changes.into_iter().eq(expected_changes.take(CALL_COUNT)));
    assert_eq!(
        create_counter(&namespaced_client, "/counter")
            .get()
            .await
            .unwrap(),
        CALL_COUNT as i64
    );
}

#[tokio::test]
async fn concurrent_adds_share_one_write_and_omit_cancelled_adds() {
    const ADD_COUNT: usize = 20;

    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let counter = create_counter(&client, "/counter");
    counter.initialize(0).await.unwrap();
    proxy.silence(Direction::ToClient);
    let mut adds = start_calls(|| counter.add(5));
    adds.truncate(ADD_COUNT);
    proxy.heal();
    try_join_all(adds).await.unwrap();
    assert_eq!(count_requests(&proxy.take_traffic(), Operation::SetData), 1);
    assert_eq!(counter.get().await.unwrap(), 5 * ADD_COUNT as i64);
}

#[tokio::test]
async fn batch_with_lost_response_reports_unknown_outcome_to_every_caller() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let counter = create_counter(&client, "/counter");
    counter.initialize(0).await.unwrap();
    proxy.silence(Direction::ToClient);
    let mut increments = join_all([(); 3].map(|()| counter.increment()));
    assert!((&mut increments).now_or_never().is_none());
    proxy.heal();
    proxy.refuse_connections();
    let fault = proxy.drop_reply(|request| request.operation == Operation::SetData);
    let overwrite_and_reconnect = async {
        fault.sprung().await;
        // After the write of `other_counter`, `client` cannot determine from the node whether the
        // batch was applied.
        let other_counter = DistributedAtomicLong::new(&fixture.admin, "/counter").unwrap();
        other_counter.add(100).await.unwrap();
        proxy.heal();
    };
    let (results, ()) = await_with_timeout(join(increments, overwrite_and_reconnect)).await;
    let error_kinds: Vec<_> = results.into_iter().map(expect_error_kind).collect();
    assert_eq!(error_kinds, [ErrorKind::OutcomeUnknown; 3]);
    assert_eq!(counter.get().await.unwrap(), 103);
}

#[tokio::test(flavor = "multi_thread")]
async fn unbatched_writes_cause_no_conflict_for_updates() {
    let fixture = TestFixture::new().await;
    let counter = create_counter(&fixture.admin, "/counter");
    let mut tasks = JoinSet::new();
    for index in 0..8 {
        let counter = counter.clone();
        tasks.spawn(async move {
            for value in 0..50 {
                match index {
                    0 => counter.force_set(value).await.unwrap(),
                    1 => _ = counter.compare_and_set(value, 0).await.unwrap(),
                    2 => _ = counter.initialize(value).await.unwrap(),
                    _ => _ = counter.increment().await.unwrap(),
                }
            }
        });
    }
    await_with_timeout(tasks.join_all()).await;
}

#[tokio::test]
async fn unpolled_update_blocks_no_other_update() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let counter = create_counter(&client, "/counter");
    proxy.silence(Direction::ToClient);
    let mut unpolled_update = Box::pin(counter.add(10));
    assert!((&mut unpolled_update).now_or_never().is_none());
    proxy.heal();
    assert_eq!(
        await_with_timeout(counter.increment()).await.unwrap().post,
        1
    );
    assert_eq!(unpolled_update.await.unwrap().post, 11);
}

#[tokio::test]
async fn oversize_value_fails_only_its_own_update() {
    let fixture = TestFixture::new().await;
    let atomic_value = DistributedAtomicValue::new(&fixture.admin, "/value").unwrap();
    let oversize_data = vec![0; fixture.admin.max_request_size()];
    let (small_result, oversize_result) = join(
        atomic_value.try_set(b"small".into()),
        atomic_value.try_set(oversize_data),
    )
    .await;
    assert_eq!(expect_error_kind(oversize_result), ErrorKind::LimitExceeded);
    assert_eq!(
        small_result.unwrap().post,
        atomic_value.get().await.unwrap()
    );
}

#[tokio::test]
async fn callers_share_failing_read() {
    let fixture = TestFixture::new().await;
    fixture.admin.create("/counter").data("text").await.unwrap();
    let (client, proxy) = fixture.connect_through_proxy().await;
    let counter = create_counter(&client, "/counter");
    proxy.silence(Direction::ToClient);
    let increments = start_calls(|| counter.increment());
    proxy.heal();
    for result in join_all(increments).await {
        assert_eq!(expect_error_kind(result), ErrorKind::InvalidData);
    }
    assert!(count_requests(&proxy.take_traffic(), Operation::GetData) < CALL_COUNT / 20);
}
