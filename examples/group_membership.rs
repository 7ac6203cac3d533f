//! `GroupMember`: one host observes another host joining and leaving the group.

mod support;

use futures::StreamExt;
use support::{ExampleResult, ZooKeeper};
use zk_curator_recipes::GroupMember;

#[tokio::main]
async fn main() -> ExampleResult {
    let zookeeper = ZooKeeper::find_or_start_servers().await?;
    let first_client = zookeeper.connect_client().await?;
    let second_client = zookeeper.connect_client().await?;
    let first_member = GroupMember::start(&first_client, "/groups/api", "host-1", "port 8081")?;
    let wait_for_member_count = async |expected_count| {
        first_member
            .events()
            .any(async |_| first_member.current_members().len() == expected_count)
            .await;
        println!(
            "members in the cache of host-1: {:?}",
            first_member.current_members().keys()
        );
    };
    first_member.joined().await?;

    let _second_member = GroupMember::start(&second_client, "/groups/api", "host-2", "port 8082")?;
    wait_for_member_count(2).await;
    println!("host-2's session ends");
    second_client.close().await;
    wait_for_member_count(1).await;

    first_member.close().await?;
    first_client.close().await;
    Ok(())
}
