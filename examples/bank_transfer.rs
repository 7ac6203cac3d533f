//! `InterProcessMultiLock`: transfers in opposite directions lock both accounts, and cannot
//! deadlock.

mod support;

use support::{ExampleResult, ZooKeeper};
use zk_curator_recipes::{Curator, InterProcessMultiLock, path};

/// Builds the path of `account` under `parent`. The account name is escaped, because user input may
/// contain `/` or characters that ZooKeeper rejects.
fn build_account_path(parent: &str, account: &str) -> String {
    path::join(parent, &path::escape_segment(account))
}

async fn read_balance(client: &Curator, account: &str) -> ExampleResult<i64> {
    Ok(str::from_utf8(
        &client
            .get_data(build_account_path("/bank", account))
            .await?
            .0,
    )?
    .parse()?)
}

async fn transfer_funds(
    client: &Curator,
    source: &str,
    destination: &str,
    amount: i64,
) -> ExampleResult {
    let multi_lock = InterProcessMultiLock::new(
        client,
        [source, destination].map(|account| build_account_path("/locks/bank", account)),
    )?;
    multi_lock
        .with_lock(async |held_lock| {
            let source_balance = read_balance(client, source).await? - amount;
            let destination_balance = read_balance(client, destination).await? + amount;
            held_lock
                .transaction()
                .set_data(
                    build_account_path("/bank", source),
                    source_balance.to_string(),
                )
                .set_data(
                    build_account_path("/bank", destination),
                    destination_balance.to_string(),
                )
                .await?;
            println!(
                "balances: {source} = {source_balance}, {destination} = {destination_balance}"
            );
            Ok(())
        })
        .await
}

#[tokio::main]
async fn main() -> ExampleResult {
    let zookeeper = ZooKeeper::find_or_start_servers().await?;
    let east_client = zookeeper.connect_client().await?;
    let west_client = zookeeper.connect_client().await?;
    let ann_account = "ann";
    let bob_account = "bob/savings";
    for account in [ann_account, bob_account] {
        east_client
            .create(build_account_path("/bank", account))
            .data("100")
            .or_set_data()
            .creating_parents_if_needed()
            .await?;
    }
    for _ in 0..3 {
        tokio::try_join!(
            transfer_funds(&east_client, ann_account, bob_account, 30),
            transfer_funds(&west_client, bob_account, ann_account, 20)
        )?;
    }
    east_client.sync("/bank").await?;
    assert_eq!(
        (
            read_balance(&east_client, ann_account).await?,
            read_balance(&east_client, bob_account).await?
        ),
        (70, 130)
    );
    east_client
        .delete("/bank")
        .deleting_children_if_needed()
        .await?;
    tokio::join!(east_client.close(), west_client.close());
    Ok(())
}
