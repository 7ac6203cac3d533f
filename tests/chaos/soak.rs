//! Implements the soak test: three workers use every recipe for `SOAK_SECONDS`, and their resource
//! usage must not grow. See `scripts/soak`.

use std::fs;
use std::time::{Duration, Instant};

use fastrand::Rng;
use zk_curator_test::TestingServer;

use crate::checkers::resources::compute_trends;
use crate::deployment::Deployment;
use crate::fault_log::FaultLog;
use crate::read_env_setting;
use crate::setup::Setup;
use crate::worker_process::{Language, WorkerFault};
use crate::workloads::Behavior;

const DEFAULT_DURATION_SECONDS: u64 = 1200;
/// The duration of the workloads between two measurements.
const PHASE_DURATION: Duration = Duration::from_secs(20);

pub async fn resource_usage_does_not_grow_under_churn() {
    let run_seconds = read_env_setting("SOAK_SECONDS", DEFAULT_DURATION_SECONDS);
    let setup = Setup::new();
    println!("soak: `scripts/soak {run_seconds}` uses {setup:?}");
    let servers = [TestingServer::start_with(setup.build_server_options())
        .await
        .unwrap()];
    let fault_log = FaultLog::new(&setup.directory);
    let languages = [Language::Rust; 3];
    let mut deployment = Deployment::start(
        &setup,
        &servers,
        &languages,
        Behavior::Correct,
        &mut Rng::new(),
    )
    .await;
    // The end of a process, a session or a connection frees resources, and can mask a leak. The
    // faults therefore preserve the connection of worker 0, the session of worker 1, and the
    // process of worker 2.
    deployment.workers[0].faults = vec![WorkerFault::CancelBurst];
    deployment.workers[1].faults = vec![
        WorkerFault::CancelBurst,
        WorkerFault::Reset,
        WorkerFault::DropResponse,
    ];
    deployment.workers[2]
        .faults
        .retain(|fault| *fault != WorkerFault::Kill);

    let started_at = Instant::now();
    let mut samples = Vec::new();
    while started_at.elapsed().as_secs() < run_seconds {
        deployment
            .run_phase(Instant::now() + PHASE_DURATION, &fault_log)
            .await;
        deployment.wait_for_convergence().await;
        let usages = deployment.measure_usage().await;
        println!("soak: {:.0?}: {usages:?}", started_at.elapsed());
        samples.push(usages);
    }
    println!("soak: {:.0?}, {fault_log}", started_at.elapsed());
    deployment.assert_history_is_valid().await;
    let trends = compute_trends(&samples);
    assert!(
        !trends.is_empty(),
        "SOAK_SECONDS ({run_seconds}) is too short: got {} measurements, expected at least 4",
        samples.len()
    );
    trends.iter().for_each(|trend| println!("soak: {trend:?}"));
    let growing_trends: Vec<_> = trends.iter().filter(|trend| trend.is_growing()).collect();
    assert!(
        growing_trends.is_empty(),
        "resource usage grows: {growing_trends:#?}"
    );
    drop(deployment);
    fs::remove_dir_all(&setup.directory).unwrap();
}
