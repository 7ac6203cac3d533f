//! Tests that each check of the sweep detects a deliberate defect.

use std::cell::RefCell;
use std::future::pending;
use std::time::Duration;

use test_support::TestFixture;
use zk_curator_recipes::{CreateMode, Guard, InterProcessMutex};
use zk_curator_test::sweep::{Scenario, Sweep};

use crate::grants::GrantLog;
use crate::outcomes::assert_applied_once;

/// A leak is reported only after `TRIAL_TIMEOUT`.
const TRIAL_TIMEOUT: Duration = Duration::from_secs(10);

/// Runs `scenario` at the point `point_text`, and asserts that the failure message contains
/// `expected_text`.
async fn assert_point_fails(scenario: Scenario, point_text: &str, expected_text: &str) {
    let fixture = TestFixture::new().await;
    let sweep = Sweep::new([scenario]).point(point_text.parse().unwrap());
    let report = sweep
        .trial_timeout(TRIAL_TIMEOUT)
        .run_trials(&fixture.server)
        .await
        .unwrap();
    let [failure] = &report.failures[..] else {
        panic!("expected one failure, got {report:?}");
    };
    assert_eq!(failure.point.to_string(), point_text);
    assert!(
        failure.message.contains(expected_text),
        "expected a failure message that contains {expected_text:?}, got {failure:?}"
    );
}

#[tokio::test]
async fn sweep_detects_resent_write_after_lost_response() {
    let scenario = Scenario::new("append", async |trial| {
        let append_entry = || {
            trial
                .client()
                .create("/entry-")
                .mode(CreateMode::PersistentSequential)
        };
        let output = trial
            .run_with_faults(async { while append_entry().await.is_err() {} })
            .await;
        assert_applied_once(trial, &output, trial.peer().get_children("/").await?.len());
        Ok(())
    });
    let fixture = TestFixture::new().await;
    let report = Sweep::new([scenario])
        .run_trials(&fixture.server)
        .await
        .unwrap();
    let mut failures = report.failures.iter();
    assert!(
        failures.any(
            |failure| failure.point.to_string() == "append+0:DropResponse"
                && failure.message.contains("applied 2 times")
        ),
        "expected `applied 2 times` at the point `append+0:DropResponse`, got {report:?}"
    );
}

#[tokio::test]
async fn sweep_detects_leaked_node_after_cancel() {
    let scenario = Scenario::new("unprotected", async |trial| {
        trial
            .run_with_faults(trial.client().create("/node").mode(CreateMode::Ephemeral))
            .await;
        Ok(())
    });
    assert_point_fails(scenario, "unprotected+0:Cancel", "ephemeral nodes at").await;
}

#[tokio::test]
async fn sweep_detects_leaked_watch() {
    let leaked_watches = RefCell::new(Vec::new());
    let scenario = Scenario::new("watch", async move |trial| {
        let (_, watch) = trial.client().get_children("/").watched().await?;
        leaked_watches.borrow_mut().push(watch);
        Ok(())
    });
    assert_point_fails(scenario, "watch", "watches: 1").await;
}

#[tokio::test]
async fn sweep_detects_leaked_watch_on_server() {
    let leaked_watches = RefCell::new(Vec::new());
    let scenario = Scenario::new("peer-watch", async move |trial| {
        let (_, watch) = trial.peer().check_exists("/node").watched().await?;
        leaked_watches.borrow_mut().push(watch);
        Ok(())
    });
    assert_point_fails(scenario, "peer-watch", "the server has watches at").await;
}

#[tokio::test]
async fn sweep_detects_leaked_task() {
    let scenario = Scenario::new("task", async |trial| Ok(trial.client().spawn(pending())?));
    assert_point_fails(scenario, "task", "background_tasks: 1").await;
}

#[tokio::test]
async fn sweep_detects_holder_that_ignores_expiry() {
    let scenario = Scenario::new("lock", async |trial| {
        let grant_log = GrantLog::new(trial);
        let guard = InterProcessMutex::new(trial.client(), "/lock")?
            .acquire()
            .await?;
        // `outer_guard` never reports the loss of the wrapped `guard`.
        let (outer_guard, _control) = Guard::custom(guard.fencing_token(), guard);
        grant_log.record_grant(&outer_guard);
        trial.run_with_faults(trial.client().sync("/")).await;
        let peer_guard = InterProcessMutex::new(trial.peer(), "/lock")?
            .acquire()
            .await?;
        grant_log.record_grant(&peer_guard);
        Ok(())
    });
    assert_point_fails(scenario, "lock+0:Expire", "was granted while").await;
}
