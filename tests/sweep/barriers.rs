//! Sweeps the barriers: each barrier opens for every member, and never before its condition holds.

use std::cell::Cell;

use futures::future::try_join;
use tokio::sync::SetOnce;
use zk_curator_recipes::{DistributedBarrier, DistributedDoubleBarrier, Error};
use zk_curator_test::sweep::{Fault, Scenario, ScenarioResult, Trial};

use crate::outcomes::{read_optional_data, run_fallible_operation};

const BARRIER_PATH: &str = "/barrier";

pub fn list_scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("barrier", sweep_barrier),
        Scenario::new("double-barrier/first", async |trial| {
            sweep_double_barrier(trial, Arrival::First).await
        }),
        Scenario::new("double-barrier/last", async |trial| {
            sweep_double_barrier(trial, Arrival::Last).await
        }),
    ]
}

async fn sweep_barrier(trial: &Trial<'_>) -> ScenarioResult {
    let barrier = DistributedBarrier::new(trial.client(), BARRIER_PATH)?;
    let is_removal_requested = Cell::new(false);
    run_fallible_operation(trial, async {
        barrier.set_barrier().await?;
        let wait_for_removal = async {
            barrier.wait_on_barrier().await?;
            assert!(
                is_removal_requested.get() || trial.has_fault(Fault::DeleteNode),
                "`wait_on_barrier` returned before `remove_barrier` was called"
            );
            Ok(())
        };
        let remove_barrier = async {
            trial.client().sync("/").await?;
            is_removal_requested.set(true);
            barrier.remove_barrier().await
        };
        try_join(wait_for_removal, remove_barrier).await?;
        assert_eq!(read_optional_data(trial.peer(), BARRIER_PATH).await, None);
        Ok(())
    })
    .await?;
    Ok(())
}

/// The order in which the client under test enters, relative to the peer.
#[derive(Clone, Copy, PartialEq)]
enum Arrival {
    First,
    Last,
}

impl Arrival {
    fn to_opposite(self) -> Self {
        match self {
            Self::First => Self::Last,
            Self::Last => Self::First,
        }
    }
}

async fn sweep_double_barrier(trial: &Trial<'_>, arrival: Arrival) -> ScenarioResult {
    let enter_count = Cell::new(0);
    let leave_count = Cell::new(0);
    // A member that has lost its node counts as having left.
    let may_lose_node = trial.has_fault(Fault::Expire) || trial.has_fault(Fault::DeleteNode);
    let enter_and_leave_barrier = async |client| {
        enter_count.update(|call_count| call_count + 1);
        let member = DistributedDoubleBarrier::new(client, BARRIER_PATH, 2)?
            .enter()
            .await?;
        assert!(
            enter_count.get() >= 2,
            "`enter` returned with enter_count = {}, expected at least 2",
            enter_count.get()
        );
        leave_count.update(|call_count| call_count + 1);
        member.leave().await?;
        assert!(
            leave_count.get() >= 2 || may_lose_node,
            "`leave` returned with leave_count = {}, expected at least 2",
            leave_count.get()
        );
        Ok::<_, Error>(())
    };
    let wait_for_arrival = async |own_arrival| {
        let list_members = || trial.peer().get_children(BARRIER_PATH);
        let has_member = async || list_members().await.is_ok_and(|names| !names.is_empty());
        trial
            .wait_until(async || own_arrival == Arrival::First || has_member().await)
            .await;
    };
    let has_client_left = SetOnce::new();
    let run_client = async {
        wait_for_arrival(arrival).await;
        enter_and_leave_barrier(trial.client()).await?;
        has_client_left.set(()).unwrap();
        Ok(())
    };
    let run_peer = async {
        wait_for_arrival(arrival.to_opposite()).await;
        enter_and_leave_barrier(trial.peer()).await?;
        // A waiting member that has lost its node can miss the barrier's opening, so the peer
        // reopens the barrier until `has_client_left` is set.
        while may_lose_node && !has_client_left.initialized() {
            tokio::select! {
                result = enter_and_leave_barrier(trial.peer()) => result?,
                () = has_client_left.wait() => {}
            }
        }
        Ok(())
    };
    run_fallible_operation(trial, try_join(run_client, run_peer)).await?;
    Ok(())
}
