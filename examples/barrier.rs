//! Barriers: three workers wait until the input is ready, and then enter and leave each of two
//! phases together.

mod support;

use std::time::Duration;

use support::{ExampleResult, ZooKeeper};
use zk_curator_recipes::{DistributedBarrier, DistributedDoubleBarrier, path};

const WORKER_NAMES: [&str; 3] = ["ann", "bob", "cat"];
const BARRIER_TIMEOUT: Duration = Duration::from_secs(60);

#[tokio::main]
async fn main() -> ExampleResult {
    let zookeeper = ZooKeeper::find_or_start_servers().await?;
    let loader_client = zookeeper.connect_client().await?;
    let input_barrier = DistributedBarrier::new(&loader_client, "/barriers/input")?;
    input_barrier.set_barrier().await?;

    let run_worker = async |worker_name| -> ExampleResult {
        let client = zookeeper.connect_client().await?;
        DistributedBarrier::new(&client, "/barriers/input")?
            .wait_on_barrier_timeout(BARRIER_TIMEOUT)
            .await?;
        for phase in ["map", "reduce"] {
            let phase_barrier = DistributedDoubleBarrier::new(
                &client,
                path::join("/barriers", &path::escape_segment(phase)),
                WORKER_NAMES.len(),
            )?;
            let member = phase_barrier.enter_timeout(BARRIER_TIMEOUT).await?;
            println!("{worker_name} runs its part of the {phase} phase");
            member.leave_timeout(BARRIER_TIMEOUT).await?;
        }
        client.close().await;
        Ok(())
    };
    let load_input = async {
        println!("the input is ready");
        Ok(input_barrier.remove_barrier().await?)
    };
    tokio::try_join!(
        futures::future::try_join_all(WORKER_NAMES.map(run_worker)),
        load_input
    )?;
    loader_client.close().await;
    Ok(())
}
