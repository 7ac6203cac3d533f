//! `InterProcessSemaphoreMutex`: every host schedules the report, and a host skips the report if
//! another host holds the lock.
//!
//! Use this lock when Java hosts protect the same job with Curator's `InterProcessSemaphoreMutex`.

mod support;

use support::{ExampleResult, ZooKeeper};
use zk_curator_recipes::{Curator, ErrorKind, Guard, InterProcessSemaphoreMutex};

async fn try_start_report(client: &Curator, host_name: &str) -> ExampleResult<Option<Guard>> {
    let lock =
        InterProcessSemaphoreMutex::new(client, "/locks/nightly-report")?.with_data(host_name);
    match lock.try_acquire().await {
        Ok(guard) => Ok(Some(guard)),
        Err(error) if error.kind() == ErrorKind::TimedOut => {
            for holder in lock.participants().await? {
                println!(
                    "{host_name} skips the report: {} holds the lock",
                    holder.data.escape_ascii()
                );
            }
            Ok(None)
        }
        // Any other error, such as unreachable servers, does not mean that another host holds the
        // lock.
        Err(error) => Err(error.into()),
    }
}

#[tokio::main]
async fn main() -> ExampleResult {
    let zookeeper = ZooKeeper::find_or_start_servers().await?;
    let first_client = zookeeper.connect_client().await?;
    let second_client = zookeeper.connect_client().await?;
    let report_guard = try_start_report(&first_client, "host-1").await?;
    assert!(report_guard.is_some() && try_start_report(&second_client, "host-2").await?.is_none());
    tokio::join!(first_client.close(), second_client.close());
    Ok(())
}
