//! Implements the chaos test: Rust and Java workers use every recipe on an ensemble, under random
//! faults. `CHAOS_SECONDS` sets the duration, and `CHAOS_SEED` selects the setup and the faults.
//! See `scripts/chaos`.

use std::fs;
use std::time::{Duration, Instant};

use fastrand::Rng;
use test_support::await_with_timeout;
use zk_curator_test::TestingCluster;

use crate::deployment::Deployment;
use crate::fault_log::FaultLog;
use crate::history::History;
use crate::read_env_setting;
use crate::server_faults::inject_server_faults;
use crate::setup::{Feature, Setup};
use crate::worker_process::Language::{self, Java, Rust};
use crate::workloads::Behavior;
use crate::workloads::locks::RESOURCE_PATHS;

const WORKER_LANGUAGES: [Language; 5] = [Rust, Rust, Rust, Rust, Java];
const DEFAULT_DURATION_SECONDS: u64 = 15;
/// Selects the default server version, SASL with ACLs, and a chroot with a namespace.
const DEFAULT_SEED: u64 = 18;
/// The duration of the faults between two convergence checks.
const PHASE_DURATION: Duration = Duration::from_secs(25);

pub async fn guarantees_hold_under_random_faults() {
    let run_seconds = read_env_setting("CHAOS_SECONDS", DEFAULT_DURATION_SECONDS);
    let seed = read_env_setting("CHAOS_SEED", DEFAULT_SEED);
    let setup = Setup::from_seed(seed);
    println!("chaos: `scripts/chaos {run_seconds} {seed}` uses {setup:?}");
    let observer_count = setup.has_feature(Feature::Observer).into();
    let cluster_startup =
        TestingCluster::start_with_observers(setup.build_server_options(), observer_count);
    let cluster = cluster_startup.await.unwrap();
    let servers = cluster.servers();
    let server_report = servers[0].command("srvr").await.unwrap();
    println!("chaos: {}", server_report.lines().next().unwrap());

    let mut rng = Rng::with_seed(seed);
    let fault_log = FaultLog::new(&setup.directory);
    let mut deployment = Deployment::start(
        &setup,
        servers,
        &WORKER_LANGUAGES,
        Behavior::Correct,
        &mut rng,
    )
    .await;
    let started_at = Instant::now();
    let run_deadline = started_at + Duration::from_secs(run_seconds);
    let mut check_count = 0;
    let mut max_throttled_count = 0;
    while Instant::now() < run_deadline {
        let deadline = run_deadline.min(Instant::now() + PHASE_DURATION);
        tokio::join!(
            deployment.run_phase(deadline, &fault_log),
            inject_server_faults(&cluster, &setup, deadline, &mut rng, &fault_log)
        );
        deployment.wait_for_convergence().await;
        check_count += 1;
        // A restart resets `zk_throttled_ops`, so `max_throttled_count` is a lower bound of the
        // number of throttled requests.
        let throttled_counts = deployment.read_server_metrics("zk_throttled_ops").await;
        max_throttled_count = max_throttled_count.max(throttled_counts.iter().sum());
    }
    println!(
        "chaos: {:.0?}, {check_count} convergence checks, at least {max_throttled_count} throttled \
         requests, {fault_log}",
        started_at.elapsed()
    );
    // A short run can end before each recipe has been used. With a deadline in the past,
    // `run_phase` injects no fault.
    await_with_timeout(async {
        while !has_every_record_kind(&History::from_directory(&setup.directory)) {
            deployment.run_phase(Instant::now(), &fault_log).await;
        }
    })
    .await;
    deployment.assert_history_is_valid().await;
    drop(deployment);
    fs::remove_dir_all(&setup.directory).unwrap();
}

fn has_every_record_kind(history: &History) -> bool {
    let is_granted = |path| history.grants.iter().any(|grant| grant.resource == path);
    RESOURCE_PATHS.into_iter().all(is_granted)
        && history
            .members
            .iter()
            .any(|member| member.left_at.is_some())
        && !history.barrier_sets.is_empty()
        && history.java_record_count > 0
}
