//! `LeaderLatch`: three hosts elect a scheduler, and the next host becomes the leader when the
//! current leader shuts down.

mod support;

use std::time::Duration;

use futures::TryStreamExt;
use futures::future::try_join_all;
use support::{ExampleResult, ZooKeeper};
use zk_curator_recipes::{LeaderLatch, LeaderObserver};

const ELECTION_PATH: &str = "/election/scheduler";

#[tokio::main]
async fn main() -> ExampleResult {
    let zookeeper = ZooKeeper::find_or_start_servers().await?;
    let run_host = async |host_name| -> ExampleResult {
        let client = zookeeper.connect_client().await?;
        let latch = LeaderLatch::start(&client, ELECTION_PATH, host_name)?;
        let leadership = latch.await_leadership().await?;
        println!(
            "{host_name} is the leader, with fencing token {}",
            leadership.fencing_token()
        );
        tokio::select! {
            () = tokio::time::sleep(Duration::from_millis(200)) => {
                println!("{host_name} shuts down")
            }
            loss_reason = leadership.lost() => {
                println!("{host_name} stops scheduling, because {loss_reason}")
            }
        }
        latch.close().await?;
        client.close().await;
        Ok(())
    };
    let dashboard_client = zookeeper.connect_client().await?;
    let observe_leader = LeaderObserver::of_latches(&dashboard_client, ELECTION_PATH)?
        .changes()
        .try_for_each(async |leader| {
            println!(
                "    dashboard: the leader is {:?}",
                leader.as_ref().map(|leader| leader.id())
            );
            Ok(())
        });
    tokio::select! {
        result = try_join_all(["host-1", "host-2", "host-3"].map(run_host)) => drop(result?),
        result = observe_leader => result?,
    }
    dashboard_client.close().await;
    Ok(())
}
