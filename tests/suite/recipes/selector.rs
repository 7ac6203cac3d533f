//! Tests `LeaderSelector`.

use std::sync::{Arc, Mutex};

use futures::StreamExt;
use futures::channel::mpsc;
use test_support::{LockType, TestFixture, await_with_timeout, expect_error_kind};
use zk_curator_recipes::{ErrorKind, Held, LeaderObserver, LeaderSelector, Result};

#[tokio::test]
async fn leadership_rotates_among_candidates() {
    const CANDIDATE_IDS: [&str; 3] = ["a", "b", "c"];
    const LEADERSHIP_COUNT: usize = 3 * CANDIDATE_IDS.len();

    let fixture = TestFixture::new().await;
    let leader_ids = &Mutex::new(Vec::new());
    let fixture = &fixture;
    let run_candidate = async |id: &'static str| {
        let selector = LeaderSelector::new(&fixture.connect_client().await, "/e", id).unwrap();
        let run_as_leader = async |_| -> Result<(), Box<dyn std::error::Error>> {
            assert_eq!(selector.leader().await?.unwrap().id(), id);
            fixture.wait_for_node_count(CANDIDATE_IDS.len()).await;
            leader_ids.lock().unwrap().push(id);
            if leader_ids.lock().unwrap().len() == LEADERSHIP_COUNT {
                Err("reached LEADERSHIP_COUNT".into())
            } else {
                Ok(())
            }
        };
        selector.lead_repeatedly(run_as_leader).await
    };
    let (error, ..) = await_with_timeout(futures::future::select_all(
        CANDIDATE_IDS.map(|id| Box::pin(run_candidate(id))),
    ))
    .await;
    assert_eq!(error.to_string(), "reached LEADERSHIP_COUNT");
    let has_no_repeated_leader = |window: &[&str]| window[0] != window[1] && window[0] != window[2];
    assert!(
        leader_ids
            .lock()
            .unwrap()
            .windows(3)
            .all(has_no_repeated_leader)
    );
    fixture.wait_for_cleanup().await;
}

#[tokio::test]
async fn loss_cancels_leader_function_and_only_lead_repeatedly_requeues() {
    let fixture = TestFixture::new().await;
    let client = fixture.connect_client().await;
    let selector = LeaderSelector::new(&client, "/e", "").unwrap();
    let (sender, mut receiver) = mpsc::unbounded();
    let run_marker = Arc::new(());
    let run_as_leader = async |leadership: Held| {
        let _run_marker = run_marker.clone();
        sender.unbounded_send(leadership).unwrap();
        std::future::pending::<Result<()>>().await
    };
    let mut expire_leader_session = async || {
        let leadership: Held = receiver.next().await.unwrap();
        let marker_count = Arc::strong_count(&run_marker);
        let leader = selector.leader().await.unwrap().unwrap();
        assert_eq!((marker_count, &*leader.data), (2, &*client.default_data()));
        fixture.expire_session(&client).await;
        assert!(!leadership.is_held());
    };
    let result = await_with_timeout(async {
        tokio::join!(selector.lead(run_as_leader), expire_leader_session()).0
    })
    .await;
    assert_eq!(expect_error_kind(result), ErrorKind::LockLost);
    let expire_twice_and_close = async {
        expire_leader_session().await;
        expire_leader_session().await;
        client.close().await;
    };
    let lead_until_closed = async {
        tokio::join!(
            selector.lead_repeatedly(run_as_leader),
            expire_twice_and_close
        )
        .0
    };
    let error = await_with_timeout(lead_until_closed).await;
    assert_eq!(error.kind(), ErrorKind::Closed);
    assert_eq!(Arc::strong_count(&run_marker), 1);
}

#[tokio::test]
async fn lead_repeatedly_continues_when_fenced_write_finds_node_deleted() {
    let client = TestFixture::new().await.admin;
    let mut call_count = 0;
    let run_as_leader = |leadership: Held| {
        call_count += 1;
        let client = &client;
        let is_first_call = call_count == 1;
        async move {
            if is_first_call {
                client.delete(&leadership.node_paths()[0]).await?;
            }
            leadership.transaction().delete("/missing").await.map(drop)
        }
    };
    let selector = LeaderSelector::new(&client, "/e", "a").unwrap();
    let error = await_with_timeout(selector.lead_repeatedly(run_as_leader)).await;
    assert_eq!((error.kind(), call_count), (ErrorKind::NoNode, 2));
}

#[tokio::test]
async fn candidate_leaks_no_node_when_cancelled_during_outage() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let _mutex_guard = LockType::Mutex
        .create_lock(&fixture.admin, "/e")
        .acquire_owned()
        .await;
    let selector = LeaderSelector::new(&client, "/e", "waiting").unwrap();
    let candidate_task = fixture
        .spawn_contender(async move {
            selector
                .lead(async |_| -> Result<()> {
                    panic!("the selector became leader while the mutex was held")
                })
                .await
        })
        .await;
    let observer = LeaderObserver::of_selectors(&fixture.admin, "/e").unwrap();
    assert_eq!(observer.participants().await.unwrap()[1].id(), "waiting");
    proxy.cut();
    candidate_task.abort();
    assert!(candidate_task.await.unwrap_err().is_cancelled());
    proxy.heal();
    fixture.wait_for_node_count(1).await;
}
