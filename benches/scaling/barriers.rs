//! Scenarios for the barrier and the double barrier.

use zk_curator_recipes::{Curator, DistributedBarrier, DistributedDoubleBarrier};

use crate::harness::Trial;
use crate::scenario::{
    CANCELLED_CALLS, CLIENTS, Cost, LISTING_PER_CLIENT, MEMBERS, Scenario, TASKS,
};
use crate::tasks::{WaitOutcome, measure_queue, measure_stalled_calls, spawn_tasks};

const PATH: &str = "/barrier";

pub fn list_scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("Barrier: wait", &[TASKS, CLIENTS], async |trial| {
            measure_waiters(trial, WaitOutcome::Completed).await
        }),
        Scenario::new(
            "Barrier: cancel while waiting",
            &[CANCELLED_CALLS],
            async |trial| measure_waiters(trial, WaitOutcome::Cancelled).await,
        ),
        Scenario::new(
            "Barrier: cancel while stalled",
            &[CANCELLED_CALLS],
            async |trial| measure_stalled_calls(trial, wait_on_barrier).await,
        ),
        Scenario::new(
            "Double barrier: enter and leave",
            &[MEMBERS, CLIENTS],
            async |trial| {
                let clients = trial.connect_clients().await;
                let section = async {
                    spawn_tasks(clients, |client| {
                        enter_and_leave_barrier(client, trial.size)
                    })
                    .join_tasks()
                    .await;
                };
                trial.measure_cost_with_cleanup(trial.size, section).await
            },
        )
        .with_explanation(LISTING_PER_CLIENT),
        Scenario::new(
            "Double barrier: cancel while waiting",
            &[CANCELLED_CALLS],
            async |trial| {
                // The barrier never opens, because `member_count` exceeds the number of callers by
                // one.
                let enter_barrier = |client| enter_and_leave_barrier(client, trial.size + 1);
                measure_queue(trial, (), WaitOutcome::Cancelled, enter_barrier).await
            },
        ),
    ]
}

async fn wait_on_barrier(client: Curator) {
    let barrier = DistributedBarrier::new(&client, PATH).unwrap();
    barrier.wait_on_barrier().await.unwrap();
}

async fn measure_waiters(trial: &Trial, outcome: WaitOutcome) -> Cost {
    let barrier = DistributedBarrier::new(trial.admin(), PATH).unwrap();
    barrier.set_barrier().await.unwrap();
    let clients = trial.connect_clients().await;
    let section = async {
        let waiters = spawn_tasks(clients, wait_on_barrier);
        trial.wait_until_idle().await;
        match outcome {
            WaitOutcome::Completed => {
                barrier.remove_barrier().await.unwrap();
                waiters.join_tasks().await;
            }
            WaitOutcome::Cancelled => waiters.cancel_tasks().await,
        }
    };
    trial.measure_cost_with_cleanup(trial.size, section).await
}

async fn enter_and_leave_barrier(client: Curator, member_count: usize) {
    let barrier = DistributedDoubleBarrier::new(&client, PATH, member_count).unwrap();
    barrier.enter().await.unwrap().leave().await.unwrap();
}
