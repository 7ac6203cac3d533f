//! Sweeps the elections: there is at most one leader, and an observer converges on that leader.

use futures::StreamExt;
use futures::future::try_join;
use zk_curator_recipes::{Curator, LeaderLatch, LeaderObserver, LeaderSelector};
use zk_curator_test::sweep::{Scenario, ScenarioResult, Trial};

use crate::grants::GrantLog;
use crate::outcomes::{ignore_expected_error, run_fallible_operation};

const ELECTION_PATH: &str = "/election";

pub fn list_scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("latch", sweep_latch),
        Scenario::new("selector", sweep_selector),
        Scenario::new("observer", sweep_observer),
    ]
}

/// The client and the peer each lead twice, with a resignation in between.
async fn sweep_latch(trial: &Trial<'_>) -> ScenarioResult {
    let grant_log = GrantLog::new(trial);
    let run_latch = async |client: &Curator| {
        let latch = LeaderLatch::start(client, ELECTION_PATH, "")?;
        let leadership = latch.await_leadership().await?;
        grant_log.run_critical_section(&leadership).await?;
        latch.resign().await?;
        let leadership = latch.await_leadership().await?;
        grant_log.run_critical_section(&leadership).await?;
        latch.close().await
    };
    let run_peer = async { ignore_expected_error(trial, run_latch(trial.peer()).await) };
    try_join(
        run_fallible_operation(trial, run_latch(trial.client())),
        run_peer,
    )
    .await?;
    Ok(grant_log.assert_writes_ordered().await?)
}

async fn sweep_selector(trial: &Trial<'_>) -> ScenarioResult {
    let grant_log = GrantLog::new(trial);
    let run_selector = async |client: &Curator| {
        let selector = LeaderSelector::new(client, ELECTION_PATH, "")?;
        selector
            .lead(async |held_lock| grant_log.run_critical_section(&held_lock).await)
            .await?;
        selector.leader().await
    };
    let run_peer = async { ignore_expected_error(trial, run_selector(trial.peer()).await) };
    try_join(
        run_fallible_operation(trial, run_selector(trial.client())),
        run_peer,
    )
    .await?;
    Ok(grant_log.assert_writes_ordered().await?)
}

async fn sweep_observer(trial: &Trial<'_>) -> ScenarioResult {
    let observer = LeaderObserver::of_latches(trial.client(), ELECTION_PATH)?;
    run_fallible_operation(trial, async {
        let mut changes = observer.changes();
        for leader_id in ["first", "second"] {
            let latch = LeaderLatch::start(trial.peer(), ELECTION_PATH, leader_id)?;
            while changes
                .next()
                .await
                .unwrap()?
                .is_none_or(|leader| leader.id() != leader_id)
            {}
            latch.close().await?;
        }
        while changes.next().await.unwrap()?.is_some() {}
        assert!(observer.participants().await?.is_empty());
        Ok(())
    })
    .await?;
    Ok(())
}
