//! Implements the standard ZooKeeper lock recipe with only the framework's node operations: create
//! a node, list the queue, watch the predecessor, and delete the node.
//!
//! This lock can share a path with `InterProcessMutex`, which additionally notifies a holder when
//! the lock is lost, and deletes its node when an acquire is cancelled.

mod support;

use support::{ExampleResult, ZooKeeper};
use zk_curator::{CreateMode, Curator, ErrorKind, LockKind, LockName, path};

const PARENT_PATH: &str = "/locks/by-hand";

/// Waits until the lock is acquired, and returns the path of the holder's node.
async fn acquire_lock(client: &Curator) -> ExampleResult<String> {
    let create_request = client
        .create(path::join(PARENT_PATH, LockKind::Lock.marker()))
        .mode(CreateMode::EphemeralSequential);
    let own_node = create_request
        .with_protection()
        .creating_parent_containers_if_needed()
        .await?;
    loop {
        let mut queue: Vec<_> = client
            .get_children(PARENT_PATH)
            .await?
            .into_iter()
            .filter_map(LockName::parse)
            .collect();
        queue.sort();
        let own_index = queue
            .iter()
            .position(|name| name.as_str() == path::split(&own_node.path).1);
        // After a session expires, its node can briefly remain in the new session's listings, so
        // also check `ephemeral_owner`.
        let is_owned_by_session = client
            .session_id()
            .is_some_and(|session_id| session_id.0 == own_node.stat.ephemeral_owner);
        let own_index = own_index.filter(|_| is_owned_by_session).ok_or_else(|| {
            format!(
                "the lock node {:?} was deleted or its session expired",
                own_node.path
            )
        })?;
        let Some(predecessor) = queue[..own_index].last() else {
            return Ok(own_node.path);
        };
        match client
            .get_data(path::join(PARENT_PATH, predecessor.as_str()))
            .watched()
            .await
        {
            Ok((_, watch)) => drop(watch.await),
            Err(error) if error.kind() == ErrorKind::NoNode => {}
            Err(error) => return Err(error.into()),
        }
    }
}

#[tokio::main]
async fn main() -> ExampleResult {
    let zookeeper = ZooKeeper::find_or_start_servers().await?;
    let run_contender = async |contender_name| -> ExampleResult {
        let client = zookeeper.connect_client().await?;
        let node_path = acquire_lock(&client).await?;
        println!("{contender_name} holds {node_path}");
        client.delete(node_path).guaranteed().await?;
        client.close().await;
        Ok(())
    };
    futures::future::try_join_all(["ann", "bob", "cat"].map(run_contender))
        .await
        .map(drop)
}
