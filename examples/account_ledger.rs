//! `ReentrantMutex`: each ledger operation acquires the lock, and can call other operations that
//! acquire the same lock again.

mod support;

use support::{ExampleResult, ZooKeeper};
use zk_curator_recipes::{Curator, ReentrantMutex};

struct Account {
    client: Curator,
    lock: ReentrantMutex,
}

impl Account {
    async fn read_balance(&self) -> ExampleResult<i64> {
        self.lock
            .with_lock(async |_| {
                Ok(str::from_utf8(&self.client.get_data("/balance").await?.0)?.parse()?)
            })
            .await
    }

    async fn deposit_funds(&self, amount: i64) -> ExampleResult {
        let balance_update = self.lock.with_lock(async |held_lock| {
            let balance = self.read_balance().await? + amount;
            held_lock
                .transaction()
                .set_data("/balance", balance.to_string())
                .await?;
            println!(
                "deposited {amount} with hold count {}",
                held_lock.hold_count()
            );
            Ok(())
        });
        balance_update.await
    }

    /// Adds 10% to the balance.
    async fn pay_interest(&self) -> ExampleResult {
        self.lock
            .with_lock(async |_| self.deposit_funds(self.read_balance().await? / 10).await)
            .await
    }
}

#[tokio::main]
async fn main() -> ExampleResult {
    let zookeeper = ZooKeeper::find_or_start_servers().await?;
    let client = zookeeper.connect_client().await?;
    client.create("/balance").data("1000").or_set_data().await?;
    let account = Account {
        lock: ReentrantMutex::new(&client, "/locks/account")?,
        client,
    };

    tokio::try_join!(account.pay_interest(), account.pay_interest())?;
    assert_eq!(account.read_balance().await?, 1210);
    account.client.delete("/balance").await?;
    account.client.close().await;
    Ok(())
}
