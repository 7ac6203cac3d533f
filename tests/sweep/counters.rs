//! Sweeps the counters: an update is applied at most once, and no value is returned twice.

use std::time::Duration;

use futures::future::{try_join, try_join_all};
use zk_curator_recipes::{CachedAtomic, DistributedAtomicLong, Result};
use zk_curator_test::sweep::{Fault, Scenario, ScenarioResult, Trial};

use crate::outcomes::{assert_applied_once, ignore_expected_error, run_fallible_operation};

const COUNTER_PATH: &str = "/counters/orders";
const PROMOTION_TIMEOUT: Duration = Duration::from_secs(60);

pub fn list_scenarios() -> Vec<Scenario> {
    vec![
        build_write_scenario("increment", async |counter| {
            counter.increment().await.map(drop)
        }),
        build_write_scenario("force-set", async |counter| counter.force_set(1).await),
        build_write_scenario("initialize", async |counter| {
            counter.initialize(1).await.map(assert_no_conflict)
        }),
        build_write_scenario("compare-and-set", async |counter| {
            counter.compare_and_set(0, 1).await.map(assert_no_conflict)
        }),
        Scenario::new("counter/contended", async |trial| {
            sweep_contended_adds(trial, Ok).await
        }),
        Scenario::new("counter/promoted", async |trial| {
            sweep_contended_adds(trial, |counter| {
                counter.promoted_to_lock("/lock", PROMOTION_TIMEOUT)
            })
            .await
        }),
        Scenario::new("counter/cached", sweep_cached_counter),
    ]
}

/// A resent write would conflict with its own first attempt.
fn assert_no_conflict(is_written: bool) {
    assert!(
        is_written,
        "the write reported a conflict, but had no competing write"
    );
}

/// `write_value` must change the counter's value from 0 to 1.
fn build_write_scenario(
    variant: &str,
    write_value: impl AsyncFn(&DistributedAtomicLong) -> Result<()> + 'static,
) -> Scenario {
    Scenario::new(format!("counter/{variant}"), async move |trial| {
        let counter = DistributedAtomicLong::new(trial.client(), COUNTER_PATH)?;
        let output = run_fallible_operation(trial, write_value(&counter)).await?;
        let value = DistributedAtomicLong::new(trial.peer(), COUNTER_PATH)?
            .get()
            .await?;
        assert_applied_once(trial, &output, value as usize);
        Ok(())
    })
}

/// Each call adds a different power of 4, so each base-4 digit counts the applications of one call.
async fn sweep_contended_adds(
    trial: &Trial<'_>,
    configure_counter: fn(DistributedAtomicLong) -> Result<DistributedAtomicLong>,
) -> ScenarioResult {
    let counter = configure_counter(DistributedAtomicLong::new(trial.client(), COUNTER_PATH)?)?;
    let peer_counter = configure_counter(DistributedAtomicLong::new(trial.peer(), COUNTER_PATH)?)?;
    peer_counter.initialize(0).await?;
    let add_digit = async |counter: &DistributedAtomicLong, digit_index: u32| {
        ignore_expected_error(trial, counter.add(4_i64.pow(digit_index)).await)
    };
    let client_adds = try_join_all((0..3).map(|digit_index| add_digit(&counter, digit_index)));
    let (client_outputs, peer_output) = try_join(
        run_fallible_operation(trial, client_adds),
        add_digit(&peer_counter, 3),
    )
    .await?;
    let outputs = client_outputs
        .unwrap_or(vec![None; 3])
        .into_iter()
        .chain([peer_output]);
    let value = peer_counter.get().await?;
    for (digit_index, output) in (0..).zip(outputs) {
        assert_applied_once(
            trial,
            &output,
            (value / 4_i64.pow(digit_index) % 4) as usize,
        );
    }
    Ok(())
}

async fn sweep_cached_counter(trial: &Trial<'_>) -> ScenarioResult {
    let take_values = async |client| {
        let counter = CachedAtomic::new(DistributedAtomicLong::new(client, COUNTER_PATH)?, 2)?;
        let mut values = Vec::new();
        for _ in 0..3 {
            values.extend(ignore_expected_error(trial, counter.next().await)?);
        }
        Ok(values)
    };
    let (client_values, peer_values) = try_join(
        run_fallible_operation(trial, take_values(trial.client())),
        take_values(trial.peer()),
    )
    .await?;
    let mut values = [client_values.unwrap_or_default(), peer_values].concat();
    values.sort();
    assert!(
        values.windows(2).all(|pair| pair[0] != pair[1]) || trial.has_fault(Fault::DeleteNode),
        "a value was returned twice: {values:?}"
    );
    Ok(())
}
