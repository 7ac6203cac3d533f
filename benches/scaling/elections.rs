//! Scenarios for the leader latch, the leader selector and the observer.

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt};
use test_support::LockType;
use zk_curator_recipes::{Curator, Error, LeaderLatch, LeaderObserver, LeaderSelector, Leadership};

use crate::harness::Trial;
use crate::scenario::{
    CANCELLED_CALLS, CANDIDATES, CLIENTS, Cost, Dimension, Explanation, LISTENERS,
    LISTING_PER_CLIENT, Metric, Scenario,
};
use crate::tasks::{WaitOutcome, measure_queue, measure_stalled_calls};

const PATH: &str = "/election";
const OBSERVERS: Dimension = Dimension::new("local observers", 100);
/// The number of candidates in the scenario whose dimensions are `OBSERVERS` and `CLIENTS`.
const FIXED_CANDIDATE_COUNT: usize = 3;
const LISTING_PER_CALL: Explanation = Explanation {
    dimension: CANDIDATES,
    metrics: &[
        Metric::ResponseBytes,
        Metric::CpuMicroseconds,
        Metric::PeakHeapBytes,
    ],
    reason: "the call must list the candidates once to find the leader",
};

pub fn list_scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("Latch: queue", &[CANDIDATES, CLIENTS], async |trial| {
            queue_latches(trial, WaitOutcome::Completed).await
        })
        .with_explanation(LISTING_PER_CLIENT),
        Scenario::new(
            "Latch: cancel while queued",
            &[CANCELLED_CALLS],
            async |trial| queue_latches(trial, WaitOutcome::Cancelled).await,
        ),
        Scenario::new(
            "Latch: cancel while stalled",
            &[CANCELLED_CALLS],
            async |trial| measure_stalled_calls(trial, lead_with_latch).await,
        ),
        Scenario::new("Latch: `changes()`", &[LISTENERS], subscribe_to_latch),
        Scenario::new("Selector: queue", &[CANDIDATES, CLIENTS], async |trial| {
            queue_selectors(trial, WaitOutcome::Completed).await
        })
        .with_explanation(LISTING_PER_CLIENT),
        Scenario::new(
            "Selector: cancel while queued",
            &[CANCELLED_CALLS],
            async |trial| queue_selectors(trial, WaitOutcome::Cancelled).await,
        ),
        Scenario::new(
            "Selector: cancel while stalled",
            &[CANCELLED_CALLS],
            async |trial| measure_stalled_calls(trial, lead_with_selector).await,
        ),
        Scenario::new(
            "Observer: `leader()`, per call",
            &[CANDIDATES],
            async |trial| {
                measure_query(trial, 1, async |observer| {
                    assert!(observer.leader().await.unwrap().is_some());
                })
                .await
            },
        )
        .with_explanation(LISTING_PER_CALL),
        Scenario::new("Observer: `participants()`", &[CANDIDATES], async |trial| {
            measure_query(trial, trial.size, async |observer| {
                assert_eq!(observer.participants().await.unwrap().len(), trial.size);
            })
            .await
        }),
        Scenario::new(
            "Observer: `changes()`, per event",
            &[CANDIDATES],
            async |trial| {
                observe_leader_changes(trial, &[trial.connect_client().await], trial.size).await
            },
        ),
        Scenario::new(
            "Observer: `changes()`, per event",
            &[OBSERVERS, CLIENTS],
            async |trial| {
                observe_leader_changes(trial, &trial.connect_clients().await, FIXED_CANDIDATE_COUNT)
                    .await
            },
        ),
    ]
}

async fn lead_with_latch(client: Curator) {
    let latch = LeaderLatch::start(&client, PATH, "candidate").unwrap();
    latch.await_leadership().await.unwrap();
    latch.close().await.unwrap();
}

async fn lead_with_selector(client: Curator) {
    let selector = LeaderSelector::new(&client, PATH, "candidate").unwrap();
    selector.lead(async |_| Ok::<_, Error>(())).await.unwrap();
}

/// Starts `latch_count` latches whose ids are their indexes.
async fn start_latches(trial: &Trial, latch_count: usize) -> Vec<LeaderLatch> {
    let latches = (0..latch_count)
        .map(|index| LeaderLatch::start(trial.admin(), PATH, format!("{index:05}")).unwrap())
        .collect();
    trial.wait_for_ephemerals(latch_count).await;
    latches
}

async fn queue_latches(trial: &Trial, outcome: WaitOutcome) -> Cost {
    measure_queue(
        trial,
        start_latches(trial, 1).await,
        outcome,
        lead_with_latch,
    )
    .await
}

/// Measures a queue of selectors. A selector uses the nodes of a mutex, so a held mutex blocks the
/// selectors.
async fn queue_selectors(trial: &Trial, outcome: WaitOutcome) -> Cost {
    let holder = LockType::Mutex
        .create_lock(trial.admin(), PATH)
        .acquire_owned()
        .await;
    measure_queue(trial, holder, outcome, lead_with_selector).await
}

async fn subscribe_to_latch(trial: &Trial) -> Cost {
    let latch = start_latches(trial, 1).await.remove(0);
    latch.await_leadership().await.unwrap();
    let section = async {
        let subscribers: Vec<_> = (0..trial.size).map(|_| latch.changes()).collect();
        latch.close().await.unwrap();
        for mut changes in subscribers {
            assert!(matches!(changes.next().await, Some(Leadership::Gained(_))));
            assert!(matches!(changes.next().await, Some(Leadership::Lost(_))));
        }
    };
    trial.measure_cost_with_cleanup(trial.size, section).await
}

async fn measure_query(
    trial: &Trial,
    unit_count: usize,
    run_query: impl AsyncFnOnce(LeaderObserver),
) -> Cost {
    let _latches = start_latches(trial, trial.size).await;
    let observer = LeaderObserver::of_latches(&trial.connect_client().await, PATH).unwrap();
    trial.measure_cost(unit_count, run_query(observer)).await
}

/// Starts `candidate_count` latches and one observer for each of `clients`. Closes each leader's
/// latch when every observer has reported that leader.
async fn observe_leader_changes(
    trial: &Trial,
    clients: &[Curator],
    candidate_count: usize,
) -> Cost {
    let latches = start_latches(trial, candidate_count).await;
    let section = async {
        let mut leader_streams: Vec<_> = clients
            .iter()
            .map(|client| LeaderObserver::of_latches(client, PATH).unwrap().changes())
            .collect();
        for _ in 0..candidate_count {
            let leaders = try_join_all(leader_streams.iter_mut().map(TryStreamExt::try_next))
                .await
                .unwrap();
            let mut leader_indexes = leaders
                .into_iter()
                .map(|leader| leader.flatten().unwrap().id().parse::<usize>().unwrap());
            let leader_index = leader_indexes.next().unwrap();
            assert!(leader_indexes.all(|index| index == leader_index));
            latches[leader_index].close().await.unwrap();
        }
    };
    trial
        .measure_cost_with_cleanup(clients.len() * candidate_count, section)
        .await
}
