//! Times the same workloads with zk-curator and with Java Curator, against the same servers.
//!
//! `cargo bench --bench compare [-- TEXT...]` runs the workloads whose name contains any `TEXT`.
//! The arguments `loopback` and `2ms` select a network. `BENCH_RUNS` sets the number of runs, and
//! `BENCH_WINDOW_MS` sets the duration of their measurement window.

mod iterations;
mod measure;
mod report;
mod workload;

use std::time::{Duration, Instant};
use std::{env, fs, slice};

use test_support::{ChildProcess, spawn_java};
use zk_curator_test::{FaultyLink, ServerOptions, TestingCluster, TestingServer};

use crate::measure::{Library, Route, Sample, connect_client, measure_workload};
use crate::report::Row;
use crate::workload::{Network, WORKLOADS, Workload, WorkloadKind};

const ADDED_ROUND_TRIP_TIME: Duration = Duration::from_millis(2);
const LATENCY_SAMPLE_COUNT: usize = 301;
const DEFAULT_RUN_COUNT: u64 = 5;
const HEADLINE_RUN_COUNT: u64 = 9;
const DEFAULT_WINDOW_MS: u64 = 1000;
const BASELINE_WINDOW_DURATION: Duration = Duration::from_secs(2);
const WARM_UP_WINDOW_DURATION: Duration = Duration::from_secs(1);
const WARM_UP_TASK_COUNT_LIMIT: usize = 100;

fn read_env_setting(name: &str, default_value: u64) -> u64 {
    env::var(name).map_or(default_value, |value| {
        value
            .parse()
            .unwrap_or_else(|_| panic!("{name} must be a non-negative integer, but is {value:?}"))
    })
}

#[tokio::main]
async fn main() {
    let (network_filters, name_filters): (Vec<_>, Vec<_>) = env::args()
        .skip(1)
        .filter(|argument| argument != "--bench")
        .partition(|argument| {
            Network::ALL
                .iter()
                .any(|network| network.name() == argument)
        });
    let is_selected = |workload: &&Workload| {
        name_filters.is_empty()
            || name_filters
                .iter()
                .any(|name| workload.name.contains(name.as_str()))
    };
    let workloads: Vec<_> = WORKLOADS.iter().filter(is_selected).collect();

    // Disable the server's container deletion, so that no run includes the cost of deleting the
    // containers of an earlier run.
    let options = ServerOptions::default()
        .for_benchmarks()
        .property("znode.container.checkIntervalMs", i32::MAX);
    let server = TestingServer::start_with(options.clone()).await.unwrap();
    let mut java_process = spawn_java(&["CompareBench"]).await;
    let direct_route = Route {
        connect_string: server.connect_string(),
        servers: slice::from_ref(&server),
    };
    warm_up_jvms(&direct_route, &mut java_process, &workloads).await;
    let calibrated_delay = calibrate_proxy_delay(&server).await;

    let networks = Network::ALL.into_iter().filter(|network| {
        network_filters.is_empty() || network_filters.iter().any(|name| name == network.name())
    });
    let mut cluster = None;
    let mut rows = Vec::new();
    for network in networks {
        let proxy_delay = (network == Network::Delayed).then_some(calibrated_delay);
        let (route, _proxy) = create_route(slice::from_ref(&server), proxy_delay);
        let baseline_sample = measure_workload(
            Library::Baseline,
            &WORKLOADS[0],
            &route,
            &mut java_process,
            BASELINE_WINDOW_DURATION,
        )
        .await;
        let read_latency = measure_read_latency(&route).await;
        let baseline_rate = baseline_sample.rate_per_second;
        println!(
            "\n{}: a read takes {read_latency:.2?}, and the baseline is {baseline_rate:.0} writes \
             a second.\n\n{}",
            network.name(),
            report::COMPARISON_HEADER
        );
        for &workload in &workloads {
            if workload.uses_ensemble && cluster.is_none() {
                let started_cluster =
                    cluster.insert(TestingCluster::start_with(options.clone()).await.unwrap());
                let (route, _proxy) = create_route(started_cluster.servers(), None);
                warm_up_jvms(&route, &mut java_process, &[]).await;
            }
            let servers = cluster
                .as_ref()
                .filter(|_| workload.uses_ensemble)
                .map_or(direct_route.servers, TestingCluster::servers);
            let (route, _proxy) = create_route(servers, proxy_delay);
            let row = compare_libraries(workload, network, &route, &mut java_process).await;
            if !row.java_curator_samples.is_empty() {
                println!("{}", row.to_markdown());
            }
            rows.push(row);
        }
    }
    print!("{}", report::format_long_queue_table(&rows));
    if name_filters.is_empty() && network_filters.is_empty() {
        fs::write("docs/performance.svg", report::render_chart(&rows)).unwrap();
    }
}

/// Returns a route to `servers[0]` and, if `proxy_delay` is set, a proxy that must not be dropped
/// while the route is in use. On an ensemble, all clients thus connect to the same follower, so
/// that the requests of both libraries take the same network path.
fn create_route(
    servers: &[TestingServer],
    proxy_delay: Option<Duration>,
) -> (Route<'_>, Option<FaultyLink>) {
    let proxy = proxy_delay.map(|proxy_delay| {
        let proxy = FaultyLink::start(servers[0].address()).unwrap();
        proxy.set_delay(proxy_delay);
        proxy
    });
    let connect_string = proxy
        .as_ref()
        .map_or(servers[0].connect_string(), FaultyLink::connect_string);
    let route = Route {
        connect_string,
        servers,
    };
    (route, proxy)
}

/// Runs the headline workloads and `extra_workloads`, so that the JVMs of the server and of Java
/// Curator compile their code paths. Skips workloads with `WARM_UP_TASK_COUNT_LIMIT` or more tasks.
async fn warm_up_jvms(
    route: &Route<'_>,
    java_process: &mut ChildProcess,
    extra_workloads: &[&Workload],
) {
    let needs_warm_up = |workload: &&Workload| {
        workload.is_headline
            || extra_workloads
                .iter()
                .any(|extra_workload| extra_workload.name == workload.name)
    };
    for workload in WORKLOADS
        .iter()
        .filter(needs_warm_up)
        .filter(|workload| workload.total_task_count() < WARM_UP_TASK_COUNT_LIMIT)
    {
        for library in [Library::JavaCurator, Library::ZkCurator] {
            measure_workload(
                library,
                workload,
                route,
                java_process,
                WARM_UP_WINDOW_DURATION,
            )
            .await;
        }
    }
}

/// Returns the one-way delay at which a proxy adds `ADDED_ROUND_TRIP_TIME` to a request to
/// `server`. `ADDED_ROUND_TRIP_TIME / 2` would be too long, because the proxy's sleeps exceed their
/// requested duration and relaying adds latency.
async fn calibrate_proxy_delay(server: &TestingServer) -> Duration {
    let servers = slice::from_ref(server);
    let direct_latency = measure_read_latency(&create_route(servers, None).0).await;
    let (route, _proxy) = create_route(servers, Some(ADDED_ROUND_TRIP_TIME / 2));
    let excess_latency = measure_read_latency(&route)
        .await
        .saturating_sub(direct_latency + ADDED_ROUND_TRIP_TIME);
    ADDED_ROUND_TRIP_TIME.saturating_sub(excess_latency) / 2
}

/// Returns the median latency of `LATENCY_SAMPLE_COUNT` sequential reads over `route`.
async fn measure_read_latency(route: &Route<'_>) -> Duration {
    let client = connect_client(route).await;
    let mut latencies = Vec::new();
    for _ in 0..LATENCY_SAMPLE_COUNT {
        let started_at = Instant::now();
        client.check_exists("/zookeeper").await.unwrap();
        latencies.push(started_at.elapsed());
    }
    *latencies.select_nth_unstable(LATENCY_SAMPLE_COUNT / 2).1
}

struct ScheduledRun<'a> {
    library: Library,
    workload: &'a Workload,
    samples: &'a mut Vec<Sample>,
}

/// Measures `workload` repeatedly with each library, and reverses the order of the libraries in
/// every second run.
async fn compare_libraries(
    workload: &'static Workload,
    network: Network,
    route: &Route<'_>,
    java_process: &mut ChildProcess,
) -> Row {
    let short_queue_workload = workload.with_short_queue();
    let window_duration =
        Duration::from_millis(read_env_setting("BENCH_WINDOW_MS", DEFAULT_WINDOW_MS))
            * workload.window_multiplier();
    let mut row = Row::new(workload, network);
    let default_run_count = if workload.is_headline {
        HEADLINE_RUN_COUNT
    } else {
        DEFAULT_RUN_COUNT
    };
    for run_index in 0..read_env_setting("BENCH_RUNS", default_run_count) {
        let is_even_run = run_index % 2 == 0;
        let mut schedule = vec![ScheduledRun {
            library: Library::ZkCurator,
            workload,
            samples: &mut row.zk_curator_samples,
        }];
        if let Some(short_queue_workload) = &short_queue_workload {
            schedule.push(ScheduledRun {
                library: Library::ZkCurator,
                workload: short_queue_workload,
                samples: &mut row.short_queue_samples,
            });
        }
        // Java Curator needs much longer than `window_duration` to fill and drain a long queue, so
        // it is measured only if `is_even_run`. With readers in a long queue, one run takes
        // minutes, so `WorkloadKind::ReadWrite` then omits Java Curator.
        if short_queue_workload.is_none()
            || (is_even_run && workload.kind != WorkloadKind::ReadWrite)
        {
            schedule.push(ScheduledRun {
                library: Library::JavaCurator,
                workload,
                samples: &mut row.java_curator_samples,
            });
        }
        if is_even_run {
            schedule.reverse();
            if workload.kind == WorkloadKind::Mutex {
                schedule.push(ScheduledRun {
                    library: Library::ZookeeperClientLock,
                    workload,
                    samples: &mut row.zookeeper_client_samples,
                });
            }
        }
        for run in schedule {
            let sample = measure_workload(
                run.library,
                run.workload,
                route,
                java_process,
                window_duration,
            )
            .await;
            run.samples.push(sample);
        }
    }
    row
}
