//! `InterProcessSemaphore`: several clients share three database connections, and a migration
//! acquires all three permits.

mod support;

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use support::{ExampleResult, ZooKeeper};
use zk_curator_recipes::InterProcessSemaphore;

const MAX_CONNECTIONS: usize = 3;

#[tokio::main]
async fn main() -> ExampleResult {
    let zookeeper = ZooKeeper::find_or_start_servers().await?;
    let used_connection_count = AtomicUsize::new(0);
    let run_job = async |(job_name, permit_count)| -> ExampleResult {
        let client = zookeeper.connect_client().await?;
        let semaphore = InterProcessSemaphore::new(&client, "/limits/database", MAX_CONNECTIONS)?
            .leases(permit_count)?;
        semaphore
            .with_lock(async |_| -> ExampleResult {
                let used_count =
                    used_connection_count.fetch_add(permit_count, SeqCst) + permit_count;
                println!(
                    "{job_name} acquired {permit_count} of {MAX_CONNECTIONS} permits; \
                     permits in use: {used_count}"
                );
                assert!(used_count <= MAX_CONNECTIONS);
                tokio::time::sleep(Duration::from_millis(50)).await;
                used_connection_count.fetch_sub(permit_count, SeqCst);
                Ok(())
            })
            .await?;
        client.close().await;
        Ok(())
    };
    let jobs = [
        ("report", 1),
        ("export", 1),
        ("migration", MAX_CONNECTIONS),
        ("audit", 1),
        ("backup", 2),
    ];
    futures::future::try_join_all(jobs.map(run_job))
        .await
        .map(drop)
}
