//! Fencing: a holder is paused between checking its lock and writing. The store rejects the write,
//! because the holder's fencing token is stale.

mod support;

use std::time::Duration;

use support::{ExampleResult, ZooKeeper};
use zk_curator_recipes::{FencingToken, InterProcessMutex};

/// A store that rejects a write whose token is lower than the highest token that it has accepted.
/// The SQL equivalent is `UPDATE doc SET text = $1, token = $2 WHERE token <= $2`.
#[derive(Default)]
struct FencedStore {
    text: &'static str,
    highest_token: Option<FencingToken>,
}

impl FencedStore {
    fn write_text(&mut self, token: FencingToken, text: &'static str) {
        let is_accepted = Some(token) >= self.highest_token;
        if is_accepted {
            *self = Self {
                text,
                highest_token: Some(token),
            };
        }
        println!(
            "store: {text:?} with token {token} is {}",
            if is_accepted { "accepted" } else { "rejected" }
        );
    }
}

#[tokio::main]
async fn main() -> ExampleResult {
    let zookeeper = ZooKeeper::find_or_start_servers().await?;
    let first_client = zookeeper.connect_client().await?;
    let second_client = zookeeper.connect_client().await?;
    let mut store = FencedStore::default();

    let stale_guard = InterProcessMutex::new(&first_client, "/locks/document")?
        .acquire()
        .await?;
    stale_guard.ensure_held()?;
    println!("the first holder has checked its lock, and is paused until its session ends");
    first_client.close().await;

    let current_guard = InterProcessMutex::new(&second_client, "/locks/document")?
        .acquire_timeout(Duration::from_secs(60))
        .await?;
    store.write_text(current_guard.fencing_token(), "new");

    println!("the first holder resumes, and writes with its stale token");
    store.write_text(stale_guard.fencing_token(), "stale");
    assert_eq!(store.text, "new");
    second_client.close().await;
    Ok(())
}
