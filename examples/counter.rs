//! Counters: hosts allocate consecutive invoice numbers one at a time, and request ids in blocks.

mod support;

use support::{ExampleResult, ZooKeeper};
use zk_curator_recipes::{CachedAtomic, DistributedAtomicLong};

const REQUEST_ID_BLOCK_SIZE: i64 = 1000;
const REQUESTS_PER_HOST: usize = 3;

#[tokio::main]
async fn main() -> ExampleResult {
    let zookeeper = ZooKeeper::find_or_start_servers().await?;
    let run_host = async |host_name| -> ExampleResult {
        let client = zookeeper.connect_client().await?;
        let invoice_counter = DistributedAtomicLong::new(&client, "/counters/invoice")?;
        let request_id_allocator = CachedAtomic::new(
            DistributedAtomicLong::new(&client, "/counters/request")?,
            REQUEST_ID_BLOCK_SIZE,
        )?;
        for _ in 0..REQUESTS_PER_HOST {
            // After `OutcomeUnknown`, the increment may have been applied. The application must
            // decide how to handle the possible gap in the invoice numbers.
            let invoice_number = invoice_counter.increment().await?.post;
            println!(
                "{host_name}: allocated request id {} and invoice number {invoice_number}",
                request_id_allocator.next().await?
            );
        }
        client.close().await;
        Ok(())
    };
    futures::future::try_join_all(["host-1", "host-2"].map(run_host))
        .await
        .map(drop)
}
