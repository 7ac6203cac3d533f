//! `InterProcessMutex`: four processes increment a counter in one file. One process is killed while
//! it holds the lock.

mod support;

use std::process::Stdio;
use std::time::{Duration, Instant};
use std::{env, fs};

use support::{ExampleResult, ZooKeeper};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use zk_curator_recipes::InterProcessMutex;

const WORKER_NAMES: [&str; 4] = ["ann", "bob", "cat", "dan"];
const UPDATES_PER_WORKER: usize = 4;
const KILLED_WORKER_NAME: &str = "bob";
const UPDATES_BEFORE_KILL: usize = 1;

#[tokio::main]
async fn main() -> ExampleResult {
    let zookeeper = ZooKeeper::find_or_start_servers().await?;
    match (env::var("WORKER_NAME"), env::var("COUNTER_FILE")) {
        (Ok(worker_name), Ok(counter_file)) => {
            run_worker(&zookeeper, &worker_name, &counter_file).await
        }
        _ => run_supervisor(&zookeeper).await,
    }
}

/// Increments the number in `counter_file` under the lock, `UPDATES_PER_WORKER` times.
async fn run_worker(zookeeper: &ZooKeeper, worker_name: &str, counter_file: &str) -> ExampleResult {
    // The lock of a killed holder is released when its session expires, so a short
    // `session_timeout` reduces that delay.
    let client = zookeeper
        .client_builder()
        .session_timeout(Duration::from_secs(4))
        .connect()
        .await?;
    let mutex = InterProcessMutex::new(&client, "/locks/counter")?.with_data(worker_name);
    for iteration in 0..UPDATES_PER_WORKER {
        let counter_update = mutex.with_lock(async |held_lock| -> ExampleResult {
            let counter_value: usize = fs::read_to_string(counter_file)?.parse()?;
            if worker_name == KILLED_WORKER_NAME && iteration == UPDATES_BEFORE_KILL {
                println!("hangs while it holds the lock");
                tokio::time::sleep(Duration::from_secs(60)).await;
            }
            // Without the lock, another process would read the same `counter_value` during this
            // sleep.
            tokio::time::sleep(Duration::from_millis(100)).await;
            fs::write(counter_file, (counter_value + 1).to_string())?;
            println!(
                "increments {counter_value} -> {} with token {}",
                counter_value + 1,
                held_lock.fencing_token()
            );
            Ok(())
        });
        counter_update.await?;
    }
    client.close().await;
    Ok(())
}

/// Starts the worker processes, kills the worker `KILLED_WORKER_NAME` when it hangs, and checks the
/// final counter value.
async fn run_supervisor(zookeeper: &ZooKeeper) -> ExampleResult {
    let counter_file = tempfile::NamedTempFile::new()?;
    let started_at = Instant::now();
    fs::write(&counter_file, "0")?;
    let supervise_worker = async |worker_name| -> ExampleResult {
        let mut command = Command::new(env::current_exe()?);
        command
            .env("ZK_SERVERS", &zookeeper.connect_string)
            .env("WORKER_NAME", worker_name)
            .env("COUNTER_FILE", counter_file.path());
        let mut worker = command.stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let pid = worker
            .id()
            .ok_or_else(|| format!("the process of worker {worker_name} has no pid"))?;
        let print_event = |message: &str| {
            println!(
                "{:5.1} s  {worker_name} (process {pid}) {message}",
                started_at.elapsed().as_secs_f64()
            )
        };
        let mut output_lines =
            BufReader::new(worker.stdout.take().ok_or_else(|| {
                format!("the process of worker {worker_name} has no stdout pipe")
            })?)
            .lines();
        while let Some(line) = output_lines.next_line().await? {
            print_event(&line);
            if line.starts_with("hangs") {
                worker.kill().await?;
                print_event("is killed; the lock is released when its session expires");
            }
        }
        Ok(())
    };
    futures::future::try_join_all(WORKER_NAMES.map(supervise_worker)).await?;

    let counter_value = fs::read_to_string(&counter_file)?;
    let expected_value = (WORKER_NAMES.len() - 1) * UPDATES_PER_WORKER + UPDATES_BEFORE_KILL;
    assert_eq!(
        counter_value,
        expected_value.to_string(),
        "a counter update was lost"
    );
    println!("{expected_value} updates, and the file contains {counter_value}: no update was lost");
    Ok(())
}
