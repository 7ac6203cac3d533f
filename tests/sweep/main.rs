//! Runs the fault sweep over every recipe and node operation. See `scripts/sweep`.

mod barriers;
mod caches;
mod checkers;
mod counters;
mod elections;
mod grants;
mod locks;
mod nodes;
mod operations;
mod outcomes;

use std::env;
use std::fmt::Write;

use test_support::LONG_SYNC_LIMIT;
use zk_curator_test::sweep::{Report, Sweep};
use zk_curator_test::{ServerOptions, TestingCluster, TestingServer};

/// The number of points with one fault, and with two faults, that `scripts/test` runs on each of
/// `SETUP_NAMES`.
const DEFAULT_SAMPLE_SIZE: usize = 150;
const SETUP_NAMES: [&str; 2] = ["standalone", "ensemble"];

/// Reads the environment variable `name`. Returns `None` if the variable is unset or empty.
fn read_env_variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn create_sweep() -> Sweep {
    let mut scenarios: Vec<_> = [
        barriers::list_scenarios(),
        caches::list_scenarios(),
        counters::list_scenarios(),
        elections::list_scenarios(),
        locks::list_scenarios(),
        nodes::list_scenarios(),
        operations::list_scenarios(),
    ]
    .into_iter()
    .flatten()
    .collect();
    let selection = read_env_variable("SWEEP_SELECTION").unwrap_or_default();
    if selection.contains('+') {
        return Sweep::new(scenarios).point(selection.parse().unwrap());
    }
    scenarios.retain(|scenario| scenario.name().contains(&selection));
    assert!(
        !scenarios.is_empty(),
        "no scenario's name contains SWEEP_SELECTION ({selection:?})"
    );
    let seed = read_env_variable("SWEEP_SEED").map_or(0, |seed| seed.parse().unwrap());
    let sweep = Sweep::new(scenarios).seed(seed);
    match read_env_variable("SWEEP_ALL") {
        Some(_) => sweep,
        None => sweep.sample_size(DEFAULT_SAMPLE_SIZE),
    }
}

async fn run_sweep(setup_name: &str) -> Report {
    // Frequent deletion of empty containers causes races between that deletion and a create.
    let options = ServerOptions::default()
        .setting("syncLimit", LONG_SYNC_LIMIT)
        .property("znode.container.checkIntervalMs", 500)
        .property("znode.container.maxPerMinute", 6_000_000);
    let sweep = create_sweep();
    if setup_name == "standalone" {
        let server = TestingServer::start_with(options).await.unwrap();
        return sweep.run_trials(&server).await.unwrap();
    }
    let cluster = TestingCluster::start_with(options).await.unwrap();
    let follower_index = (cluster.leader().await.unwrap() + 1) % cluster.servers().len();
    sweep
        .run_trials(&cluster.servers()[follower_index])
        .await
        .unwrap()
}

#[tokio::test]
async fn invariants_hold_at_every_fault_point() {
    let selected_setup = read_env_variable("SWEEP_SETUP");
    let mut point_count = 0;
    let mut failure_text = String::new();
    for setup_name in SETUP_NAMES {
        if selected_setup
            .as_ref()
            .is_some_and(|name| name != setup_name)
        {
            continue;
        }
        let report = run_sweep(setup_name).await;
        eprintln!(
            "{setup_name}: {} points, {} failures",
            report.point_count,
            report.failures.len()
        );
        point_count += report.point_count;
        for failure in report.failures {
            let command = format!("scripts/sweep {} {setup_name}", failure.point);
            writeln!(failure_text, "{command}\n{}\n", failure.message).unwrap();
        }
    }
    eprintln!("{failure_text}sweep: {point_count} points");
    assert!(
        failure_text.is_empty(),
        "the sweep has failed trials; each `scripts/sweep` command above repeats one trial"
    );
    assert!(
        point_count > 0,
        "no fault was injected; SWEEP_SETUP is {selected_setup:?}, valid values: {SETUP_NAMES:?}"
    );
}
