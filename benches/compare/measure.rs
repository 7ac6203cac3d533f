//! Measures one run of one workload with one library.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures::future::join_all;
use test_support::ChildProcess;
use tokio::time::sleep;
use zk_curator_recipes::Curator;
use zk_curator_test::TestingServer;
use zookeeper_client as zk;

use crate::iterations::{
    Iteration, RunState, create_baseline_iteration, create_zk_curator_iteration,
    create_zookeeper_client_iteration,
};
use crate::workload::Workload;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    JavaCurator,
    ZkCurator,
    /// The lock that `zookeeper-client` provides.
    ZookeeperClientLock,
    /// Sequential writes through `zookeeper-client`, with no lock.
    Baseline,
}

#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub rate_per_second: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub requests_per_iteration: f64,
}

/// The address that a run's clients connect to, and the servers that count their requests.
pub struct Route<'a> {
    pub connect_string: String,
    pub servers: &'a [TestingServer],
}

impl Route<'_> {
    async fn get_request_count(&self) -> f64 {
        let mut request_count = 0.0;
        for server in self.servers {
            let server_report = server.command("srvr").await.unwrap();
            request_count += server_report
                .lines()
                .find_map(|line| line.strip_prefix("Received: "))
                .unwrap()
                .parse::<f64>()
                .unwrap();
        }
        request_count
    }
}

/// The counts and latency percentiles of one measurement window.
struct RunResult {
    iteration_count: f64,
    request_count: f64,
    window_ns: f64,
    p50_ns: f64,
    p99_ns: f64,
}

pub async fn measure_workload(
    library: Library,
    workload: &Workload,
    route: &Route<'_>,
    java_process: &mut ChildProcess,
    window_duration: Duration,
) -> Sample {
    let admin = connect_client(route).await;
    let run_state = RunState::new(
        format!("/bench/{:08x}", fastrand::u32(..)),
        workload.hold_duration_ms,
    );
    admin
        .create(&run_state.root_path)
        .creating_parents_if_needed()
        .await
        .unwrap();
    let run_result = match library {
        Library::JavaCurator => {
            run_java_workload(
                workload,
                route,
                &run_state.root_path,
                java_process,
                window_duration,
            )
            .await
        }
        Library::ZkCurator => {
            let mut clients = Vec::new();
            for _ in 0..workload.client_count {
                clients.push(connect_client(route).await);
            }
            let clients_per_iteration = if workload.kind.uses_all_clients() {
                workload.client_count
            } else {
                1
            };
            let iterations = std::iter::repeat_n(
                clients.chunks(clients_per_iteration),
                workload.tasks_per_client,
            )
            .flatten()
            .map(|client_group| {
                create_zk_curator_iteration(workload.kind, client_group, &run_state)
            })
            .collect();
            let run_result = run_iterations(iterations, route, window_duration).await;
            join_all(clients.iter().map(Curator::close)).await;
            run_result
        }
        Library::ZookeeperClientLock => {
            let mut clients = Vec::new();
            for _ in 0..workload.client_count {
                clients.push(connect_zookeeper_client(route).await);
            }
            let iterations = clients
                .iter()
                .cycle()
                .take(workload.total_task_count())
                .map(|client| create_zookeeper_client_iteration(client, &run_state))
                .collect();
            run_iterations(iterations, route, window_duration).await
        }
        Library::Baseline => {
            let client = connect_zookeeper_client(route).await;
            let iteration = create_baseline_iteration(&client, &run_state);
            run_iterations(vec![iteration], route, window_duration).await
        }
    };
    admin
        .delete(&run_state.root_path)
        .deleting_children_if_needed()
        .await
        .unwrap();
    admin.close().await;

    let rate_per_second = if workload.kind.has_untimed_setup() && library != Library::Baseline {
        1e9 / run_result.p50_ns
    } else {
        run_result.iteration_count * 1e9 / run_result.window_ns
    };
    Sample {
        rate_per_second,
        p50_ms: run_result.p50_ns / 1e6,
        p99_ms: run_result.p99_ns / 1e6,
        requests_per_iteration: run_result.request_count / run_result.iteration_count,
    }
}

pub async fn connect_client(route: &Route<'_>) -> Curator {
    Curator::builder(&route.connect_string)
        .connect()
        .await
        .unwrap()
}

async fn connect_zookeeper_client(route: &Route<'_>) -> zk::Client {
    zk::Client::connector()
        .with_session_timeout(Duration::from_secs(60))
        .connect(&route.connect_string)
        .await
        .unwrap()
}

/// Runs `workload` in `java_process`, which executes `CompareBench.java`, and counts the requests
/// that `route.servers` receive during the measurement window.
async fn run_java_workload(
    workload: &Workload,
    route: &Route<'_>,
    root_path: &str,
    java_process: &mut ChildProcess,
    window_duration: Duration,
) -> RunResult {
    let Workload {
        kind,
        client_count,
        tasks_per_client,
        hold_duration_ms,
        ..
    } = workload;
    let kind_name = kind.java_name();
    let connect_string = &route.connect_string;
    let window_ms = window_duration.as_millis();
    let command = format!(
        "{kind_name} {connect_string} {root_path} {client_count} {tasks_per_client} \
         {hold_duration_ms} {window_ms}"
    );
    assert_eq!(java_process.send_request(command).await, "window-started");
    let initial_request_count = route.get_request_count().await;
    assert_eq!(java_process.read_line().await, "window-ended");
    let request_count = route.get_request_count().await - initial_request_count;
    let fields: Vec<f64> = java_process
        .read_line()
        .await
        .split(' ')
        .map(|field| field.parse().unwrap())
        .collect();
    RunResult {
        iteration_count: fields[0],
        request_count,
        window_ns: fields[1],
        p50_ns: fields[2],
        p99_ns: fields[3],
    }
}

#[derive(Default)]
struct WorkerControl {
    iteration_count: AtomicUsize,
    is_timing: AtomicBool,
    is_stopping: AtomicBool,
}

/// Repeats each of `iterations` in a separate task, as `CompareBench.java` does in threads. The
/// measurement window starts once the tasks have completed two iterations each on average.
async fn run_iterations(
    iterations: Vec<Iteration>,
    route: &Route<'_>,
    window_duration: Duration,
) -> RunResult {
    let worker_control = Arc::new(WorkerControl::default());
    let spawn_worker = |iteration: Iteration| {
        let worker_control = worker_control.clone();
        tokio::spawn(async move {
            let mut latencies = Vec::new();
            while !worker_control.is_stopping.load(Relaxed) {
                let latency = iteration().await;
                worker_control.iteration_count.fetch_add(1, Relaxed);
                latencies.extend(worker_control.is_timing.load(Relaxed).then_some(latency));
            }
            latencies
        })
    };
    let workers: Vec<_> = iterations.into_iter().map(spawn_worker).collect();
    sleep(window_duration / 4).await;
    while worker_control.iteration_count.load(Relaxed) < 2 * workers.len()
        && !workers.iter().any(|worker| worker.is_finished())
    {
        sleep(window_duration / 4).await;
    }

    let initial_request_count = route.get_request_count().await;
    worker_control.is_timing.store(true, Relaxed);
    let started_at = Instant::now();
    sleep(window_duration).await;
    worker_control.is_timing.store(false, Relaxed);
    let window_ns = started_at.elapsed().as_nanos() as f64;
    let request_count = route.get_request_count().await - initial_request_count;
    worker_control.is_stopping.store(true, Relaxed);

    let mut latencies: Vec<_> = join_all(workers)
        .await
        .into_iter()
        .flat_map(Result::unwrap)
        .collect();
    latencies.sort();
    let get_percentile_ns =
        |percent: usize| latencies[latencies.len() * percent / 100].as_nanos() as f64;
    RunResult {
        iteration_count: latencies.len() as f64,
        request_count,
        window_ns,
        p50_ns: get_percentile_ns(50),
        p99_ns: get_percentile_ns(99),
    }
}
