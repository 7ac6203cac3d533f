//! `InterProcessReadWriteLock`: an indexer rebuilds a catalog under the write lock, then downgrades
//! to the read lock to verify the catalog while searches resume.

mod support;

use support::{ExampleResult, ZooKeeper};
use zk_curator_recipes::{ErrorKind, InterProcessReadWriteLock};

#[tokio::main]
async fn main() -> ExampleResult {
    let zookeeper = ZooKeeper::find_or_start_servers().await?;
    let indexer_client = zookeeper.connect_client().await?;
    let searcher_client = zookeeper.connect_client().await?;
    let indexer_lock = InterProcessReadWriteLock::new(&indexer_client, "/locks/catalog")?;
    let searcher_lock = InterProcessReadWriteLock::new(&searcher_client, "/locks/catalog")?;

    let write_guard = indexer_lock.write_lock().acquire().await?;
    let search_result = searcher_lock.read_lock().try_acquire().await;
    assert!(search_result.is_err_and(|error| error.kind() == ErrorKind::TimedOut));
    println!("rebuilding: the write lock blocks searches");

    let read_guard = write_guard.downgrade()?;
    searcher_lock.read_lock().acquire().await?.release().await?;
    assert!(searcher_lock.write_lock().try_acquire().await.is_err());
    println!("verifying: the read lock allows searches and blocks another rebuild");

    read_guard.release().await?;
    tokio::join!(indexer_client.close(), searcher_client.close());
    Ok(())
}
