//! Measures the time and memory of a cache's initial load, for zk-curator and for Java Curator's
//! `CuratorCache`. Each library runs in a separate process.

use std::alloc::System;
use std::time::{Duration, Instant};

use cap::Cap;
use test_support::{ChildProcess, LockType, spawn_java};
use tokio::process::Command;
use zk_curator_recipes::{Curator, CuratorCache, Result};
use zk_curator_test::{FaultyLink, ServerOptions, TestingServer};

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

const NODE_DATA: [u8; 100] = [b'x'; 100];
/// The maximum and minimum session timeouts that a default server allows. With a longer session
/// timeout, the client allows more data reads in flight without first reading each node's size.
const SESSION_TIMEOUT_SECONDS: [u64; 2] = [40, 4];
/// The number of untimed runs that warm up the JVMs of the server and of `CacheBench`.
const WARM_UP_RUN_COUNT: usize = 3;
const RUN_COUNT: usize = 5;
const NODES_PER_SUBTREE: usize = 1000;

const TABLE_HEADER: &str = "\
| Nodes | Network | Session timeout, s | First load, ms | Ratio | Process growth, MiB | Live heap, MiB |
|--:|---|--:|--:|--:|--:|--:|";

#[derive(Clone, Copy, Default)]
struct MemoryUsage {
    peak_resident_mib: f64,
    live_heap_mib: f64,
}

struct LoadResult {
    median_load_ms: f64,
    /// The increase in memory usage during the process's first load.
    memory_growth: MemoryUsage,
}

#[tokio::main]
async fn main() {
    if let Ok(connect_string) = std::env::var("CACHE_SERVERS") {
        return serve_commands(connect_string).await;
    }
    let server = TestingServer::start_with(ServerOptions::default().for_benchmarks())
        .await
        .unwrap();
    let admin = Curator::builder(server.connect_string())
        .connect()
        .await
        .unwrap();
    println!("{TABLE_HEADER}");
    for subtree_count in [10, 100] {
        let root_path = format!("/{subtree_count}");
        admin.create(&root_path).await.unwrap();
        for parent in (0..subtree_count).map(|index| format!("{root_path}/tree-root-{index}")) {
            let transaction = admin.transaction().create(&parent, NODE_DATA);
            (1..NODES_PER_SUBTREE)
                .fold(transaction, |transaction, index| {
                    transaction.create(format!("{parent}/node-{index}"), NODE_DATA)
                })
                .await
                .unwrap();
        }
        let node_count = subtree_count * NODES_PER_SUBTREE;
        let proxy = FaultyLink::start(server.address()).unwrap();
        proxy.set_delay(Duration::from_millis(1));
        let routes = [
            ("loopback", server.connect_string()),
            ("2 ms", proxy.connect_string()),
        ];
        let configurations = routes.iter().flat_map(|route| {
            SESSION_TIMEOUT_SECONDS.map(|session_timeout_seconds| (route, session_timeout_seconds))
        });
        for ((route_name, connect_string), session_timeout_seconds) in configurations {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command
                .env("CACHE_SERVERS", connect_string)
                .env("CACHE_SESSION_SECONDS", session_timeout_seconds.to_string());
            let rust_process = ChildProcess::spawn(&mut command);
            let java_process = spawn_java(&["CacheBench", connect_string]).await;
            let [java_result, rust_result] =
                measure_loads([java_process, rust_process], &root_path, node_count + 1).await;
            let cells = [
                node_count.to_string(),
                route_name.to_string(),
                session_timeout_seconds.to_string(),
                format!(
                    "{:.0} / {:.0}",
                    java_result.median_load_ms, rust_result.median_load_ms
                ),
                format!(
                    "**{:.1}**",
                    java_result.median_load_ms / rust_result.median_load_ms
                ),
                format!(
                    "{:.1} / {:.1}",
                    java_result.memory_growth.peak_resident_mib,
                    rust_result.memory_growth.peak_resident_mib
                ),
                format!(
                    "{:.1} / {:.1}",
                    java_result.memory_growth.live_heap_mib,
                    rust_result.memory_growth.live_heap_mib
                ),
            ];
            println!("| {} |", cells.join(" | "));
        }
    }
}

async fn measure_memory(process: &mut ChildProcess) -> MemoryUsage {
    let heap_bytes: f64 = process.send_request("get-heap-size").await.parse().unwrap();
    let process_status = std::fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
    let peak_kib = process_status.lines().find_map(|line| {
        line.strip_prefix("VmHWM:")?
            .trim()
            .strip_suffix(" kB")?
            .parse::<f64>()
            .ok()
    });
    MemoryUsage {
        peak_resident_mib: peak_kib.unwrap() / 1024.0,
        live_heap_mib: heap_bytes / 1024.0 / 1024.0,
    }
}

/// Loads the tree at `root_path` in each of `processes` alternately, and returns one result per
/// process. Panics if the size of a cache differs from `expected_node_count`.
async fn measure_loads(
    mut processes: [ChildProcess; 2],
    root_path: &str,
    expected_node_count: usize,
) -> [LoadResult; 2] {
    let mut load_times = [Vec::new(), Vec::new()];
    let mut memory_growth = [MemoryUsage::default(); 2];
    for run_index in 0..WARM_UP_RUN_COUNT + RUN_COUNT {
        for (process_index, process) in processes.iter_mut().enumerate() {
            let initial_usage = measure_memory(process).await;
            let started_at = Instant::now();
            let cache_size = process
                .send_request(format!("load-cache {root_path}"))
                .await;
            assert_eq!(cache_size, expected_node_count.to_string());
            if run_index >= WARM_UP_RUN_COUNT {
                load_times[process_index].push(started_at.elapsed());
            }
            if run_index == 0 {
                let usage_after_load = measure_memory(process).await;
                memory_growth[process_index] = MemoryUsage {
                    peak_resident_mib: usage_after_load.peak_resident_mib
                        - initial_usage.peak_resident_mib,
                    live_heap_mib: usage_after_load.live_heap_mib - initial_usage.live_heap_mib,
                };
            }
            process.send_request("close-cache").await;
        }
    }
    [0, 1].map(|process_index| {
        let median_load_time = *load_times[process_index]
            .select_nth_unstable(RUN_COUNT / 2)
            .1;
        LoadResult {
            median_load_ms: median_load_time.as_secs_f64() * 1e3,
            memory_growth: memory_growth[process_index],
        }
    })
}

/// Runs the Rust counterpart of `CacheBench.java`, with the same commands, on a client of
/// `connect_string`. The client holds a lock throughout. Panics if a load causes the loss of that
/// lock.
async fn serve_commands(connect_string: String) {
    let session_timeout_seconds = std::env::var("CACHE_SESSION_SECONDS").unwrap();
    let session_timeout = Duration::from_secs(session_timeout_seconds.parse().unwrap());
    let client = Curator::builder(connect_string)
        .session_timeout(session_timeout)
        .connect()
        .await
        .unwrap();
    let guard = LockType::Mutex
        .create_lock(&client, &format!("/locks/{}", std::process::id()))
        .acquire_owned()
        .await;
    let mut cache = None;
    for line in std::io::stdin().lines().map(Result::unwrap) {
        match line.split_once(' ') {
            Some((_, path)) => {
                let cache = cache.insert(CuratorCache::builder(&client, path).start().unwrap());
                cache.initialized().await.unwrap();
                guard.ensure_held().unwrap();
                println!("{}", cache.size());
            }
            None if line == "close-cache" => println!("{}", cache.take().is_some()),
            None => println!("{}", HEAP.allocated()),
        }
    }
}
