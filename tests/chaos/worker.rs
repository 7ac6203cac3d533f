//! Implements the Rust worker process, which runs the workloads and handles these commands:
//!
//! | Command | Action | Response |
//! |---|---|---|
//! | `resume` | starts one task for each entry of `TASK_WORKLOADS` | none |
//! | `cancel-burst` | starts `BURST_CALL_COUNT` calls with short random timeouts | none |
//! | `idle` | ends each task after its next successful iteration | `ok` |
//! | `views` | reads the replicas | a JSON list of `View` |
//! | `usage` | measures the process | a JSON `ResourceUsage` |

use std::alloc::System;
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use cap::Cap;
use fastrand::Rng;
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing_subscriber::fmt::format::Writer;
use zk_curator_recipes::ErrorKind;

use crate::checkers::resources::measure_own_process;
use crate::history::read_monotonic_nanos;
use crate::setup::{SESSION_TIMEOUT, Setup};
use crate::workloads::{Behavior, Worker, Workload};

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

const TASK_WORKLOADS: [Workload; 10] = [
    Workload::Locks,
    Workload::Locks,
    Workload::Locks,
    Workload::Counter,
    Workload::Counter,
    Workload::Barrier,
    Workload::DoubleBarrier,
    Workload::ReplicaWrites,
    Workload::ShortLivedRecipes,
    Workload::UniquePaths,
];
const BURST_CALL_COUNT: usize = 40;
const MAX_BURST_TIMEOUT: Duration = Duration::from_millis(50);

#[derive(Clone, Serialize, Deserialize)]
pub struct WorkerConfig {
    pub setup: Setup,
    pub connect_string: String,
    pub seed: u64,
    pub behavior: Behavior,
}

pub async fn run_worker(config: WorkerConfig) {
    install_diagnostics(&config.setup);
    let builder = config.setup.create_client_builder(&config.connect_string);
    let client = builder.session_timeout(SESSION_TIMEOUT).start().unwrap();
    let worker = Arc::new(Worker::new(
        client,
        &config.setup.directory,
        config.behavior,
    ));
    let should_stop = Arc::new(AtomicBool::new(false));
    let mut rng = Rng::with_seed(config.seed);
    let mut tasks = JoinSet::new();
    // `block_on` runs this future on the main thread, so the blocking read delays no task.
    for command in std::io::stdin().lines() {
        match command.unwrap().as_str() {
            "resume" => {
                should_stop.store(false, Ordering::SeqCst);
                for workload in TASK_WORKLOADS {
                    tasks.spawn(repeat_workload(
                        worker.clone(),
                        workload,
                        rng.fork(),
                        should_stop.clone(),
                    ));
                }
            }
            "cancel-burst" => {
                for _ in 0..BURST_CALL_COUNT {
                    tasks.spawn(run_cancelled_call(worker.clone(), rng.fork()));
                }
            }
            "idle" => {
                should_stop.store(true, Ordering::SeqCst);
                std::mem::take(&mut tasks).join_all().await;
                println!("ok");
            }
            "views" => println!(
                "{}",
                serde_json::to_string(&worker.read_views().await).unwrap()
            ),
            "usage" => {
                let usage = measure_own_process(HEAP.allocated());
                println!("{}", serde_json::to_string(&usage).unwrap());
            }
            command => panic!("unknown command: {command:?}"),
        }
    }
    std::process::exit(0);
}

/// Writes the client's log to `setup.directory`, and makes a panic on any thread abort the process.
fn install_diagnostics(setup: &Setup) {
    let log_path = setup
        .directory
        .join(format!("rust-{}.log", std::process::id()));
    let format_time: fn(&mut Writer<'_>) -> std::fmt::Result =
        |writer| write!(writer, "{}", read_monotonic_nanos());
    tracing_subscriber::fmt()
        .with_writer(File::create(log_path).unwrap())
        .with_timer(format_time)
        .with_ansi(false)
        .init();
    let print_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic_info| {
        print_panic(panic_info);
        std::process::abort();
    }));
}

/// Runs `workload` until an iteration succeeds after `should_stop` was set. The task therefore ends
/// only if its pending call completes and the recipe works after the faults.
async fn repeat_workload(
    worker: Arc<Worker>,
    workload: Workload,
    mut rng: Rng,
    should_stop: Arc<AtomicBool>,
) {
    loop {
        sleep(workload.max_delay().mul_f64(rng.f64())).await;
        if try_iteration(&worker, workload, &mut rng).await && should_stop.load(Ordering::SeqCst) {
            tracing::info!("the {workload:?} task has ended");
            return;
        }
    }
}

async fn run_cancelled_call(worker: Arc<Worker>, mut rng: Rng) {
    let workload = rng.choice(TASK_WORKLOADS).unwrap();
    let call_timeout = MAX_BURST_TIMEOUT.mul_f64(rng.f64());
    let _ = timeout(call_timeout, try_iteration(&worker, workload, &mut rng)).await;
}

/// Returns whether one iteration of `workload` succeeds. Panics on an error that no injected fault
/// can cause.
async fn try_iteration(worker: &Worker, workload: Workload, rng: &mut Rng) -> bool {
    let Err(error) = worker.run_iteration(workload, rng).await else {
        return true;
    };
    assert!(
        matches!(
            error.kind(),
            ErrorKind::TimedOut
                | ErrorKind::ConnectionLoss
                | ErrorKind::LockLost
                | ErrorKind::OutcomeUnknown
        ),
        "the {workload:?} workload failed with an unexpected error kind: {error:?}"
    );
    false
}
