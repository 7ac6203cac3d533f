//! Tests the checkers with workers that deliberately violate each guarantee.

use std::fs;
use std::time::Instant;

use fastrand::Rng;
use test_support::await_with_timeout;
use zk_curator_test::TestingServer;

use crate::checkers::find_history_violations;
use crate::checkers::resources::compute_trends;
use crate::deployment::Deployment;
use crate::fault_log::FaultLog;
use crate::history::History;
use crate::setup::Setup;
use crate::worker_process::Language;
use crate::workloads::Behavior;

/// The texts that the checkers must report, for the defects of `Behavior::Defective`.
const EXPECTED_VIOLATIONS: [&str; 14] = [
    "overlap",
    "counter: no call can have written",
    "succeeded while the barrier was set",
    "double barrier: entered after",
    "double barrier: left before",
    "\"cache events\" has not converged",
    "orphaned node",
    "HeapKib",
    "ResidentKib",
    "Threads",
    "Descriptors",
    "ServerWatches",
    "ServerNodes",
    "ReadyNodes",
];

pub async fn checkers_detect_defective_workers() {
    let setup = Setup::new();
    let servers = [TestingServer::start_with(setup.build_server_options())
        .await
        .unwrap()];
    let fault_log = FaultLog::new(&setup.directory);
    let languages = [Language::Rust; 4];
    let mut deployment = Deployment::start(
        &setup,
        &servers,
        &languages,
        Behavior::Defective,
        &mut Rng::new(),
    )
    .await;
    let mut missing_texts = EXPECTED_VIOLATIONS.to_vec();
    let mut samples = Vec::new();
    await_with_timeout(async {
        while !missing_texts.is_empty() {
            // With a deadline in the past, each task runs one iteration, and no fault is injected.
            deployment.run_phase(Instant::now(), &fault_log).await;
            samples.push(deployment.measure_usage().await);
            let mut violations = deployment.find_state_violations().await;
            violations.extend(find_history_violations(&History::from_directory(
                &setup.directory,
            )));
            let trends = compute_trends(&samples).into_iter();
            violations.extend(
                trends
                    .filter(|trend| trend.is_growing())
                    .map(|trend| format!("{trend:?}")),
            );
            missing_texts.retain(|text| !violations.concat().contains(text));
        }
    })
    .await;
    drop(deployment);
    fs::remove_dir_all(&setup.directory).unwrap();
}
