//! `CuratorCache`: a service reads its settings from a local cache, and receives an event when an
//! operator changes a setting.

mod support;

use futures::StreamExt;
use support::{ExampleResult, ZooKeeper};
use zk_curator_recipes::{CacheEvent, CuratorCache};

#[tokio::main]
async fn main() -> ExampleResult {
    let zookeeper = ZooKeeper::find_or_start_servers().await?;
    let operator_client = zookeeper.connect_client().await?;
    let service_client = zookeeper.connect_client().await?;
    for (path, value) in [("/config/timeout", "30"), ("/config/database/host", "db-1")] {
        operator_client
            .create(path)
            .data(value)
            .or_set_data()
            .creating_parents_if_needed()
            .await?;
    }

    let config_cache = CuratorCache::builder(&service_client, "/config").start()?;
    let mut events = config_cache.events();
    while let Some(event) = events.next().await {
        match event {
            CacheEvent::Created(node) => {
                println!("{} = \"{}\"", node.path(), node.data().escape_ascii())
            }
            CacheEvent::Initialized => {
                operator_client
                    .set_data("/config/database/host", "db-2")
                    .await?;
            }
            CacheEvent::Changed {
                old: old_node,
                new: new_node,
            } => {
                println!(
                    "{} changed from {} to {}",
                    new_node.path(),
                    old_node.data().escape_ascii(),
                    new_node.data().escape_ascii()
                );
                break;
            }
            CacheEvent::Deleted(node) => println!("{} was deleted", node.path()),
        }
    }
    assert!(
        config_cache
            .get("/config/database/host")
            .is_some_and(|node| node.data() == b"db-2")
    );

    operator_client
        .delete("/config")
        .deleting_children_if_needed()
        .await?;
    tokio::join!(operator_client.close(), service_client.close());
    Ok(())
}
