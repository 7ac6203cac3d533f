//! Sweeps the cache and the persistent watcher: each recipe converges on the server's nodes.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use futures::{FutureExt, StreamExt};
use zk_curator_recipes::{
    CacheEvent, ChildData, Curator, CuratorCache, CuratorCacheBuilder, PersistentEvent,
    PersistentWatcher, Result, path,
};
use zk_curator_test::sweep::{Scenario, ScenarioResult, Trial};

use crate::outcomes::{ignore_expected_error, read_optional_data, run_fallible_operation};

const ROOT_PATH: &str = "/tree";
const CHANGE_COUNT: usize = 3;

type DataByPath = BTreeMap<String, Vec<u8>>;

pub fn list_scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("cache/tree", async |trial| {
            sweep_cache(trial, |builder| builder, 0..=2).await
        }),
        Scenario::new("cache/children", async |trial| {
            sweep_cache(trial, CuratorCacheBuilder::children_only, 1..=1).await
        }),
        Scenario::new("cache/node", async |trial| {
            sweep_cache(trial, CuratorCacheBuilder::single_node, 0..=0).await
        }),
        Scenario::new("persistent-watcher", sweep_persistent_watcher),
    ]
}

/// Reads the node at `root_path` and its descendants.
async fn read_tree(peer: &Curator, root_path: &str) -> DataByPath {
    let root_data = read_optional_data(peer, root_path).await;
    let mut nodes = DataByPath::from_iter(root_data.map(|data| (root_path.into(), data)));
    for name in peer.get_children(root_path).await.unwrap_or_default() {
        nodes.extend(Box::pin(read_tree(peer, &path::join(root_path, &name))).await);
    }
    nodes
}

/// Applies the change with the index `change_index` to the tree.
async fn change_tree(trial: &Trial<'_>, change_index: usize) -> Result<()> {
    let peer = trial.peer();
    let write_node = async |path| {
        let create = peer.create(path).data(change_index.to_string());
        create
            .creating_parents_if_needed()
            .or_set_data()
            .await
            .map(drop)
    };
    let result = match change_index {
        0 => write_node("/tree/a/b").await,
        1 => write_node(ROOT_PATH).await.and(write_node("/tree/c").await),
        _ => peer
            .delete(ROOT_PATH)
            .deleting_children_if_needed()
            .await
            .and(write_node("/tree/a").await),
    };
    ignore_expected_error(trial, result).map(drop)
}

/// Applies `event` to `nodes`, and asserts that `event` follows from the earlier events.
fn replay_event(nodes: &mut BTreeMap<String, ChildData>, event: CacheEvent) {
    let (previous_node, expected_node) = match event {
        CacheEvent::Created(node) => (nodes.insert(node.path().into(), node), None),
        CacheEvent::Changed { old, new } => (nodes.insert(new.path().into(), new), Some(old)),
        CacheEvent::Deleted(node) => (nodes.remove(node.path()), Some(node)),
        CacheEvent::Initialized => return,
    };
    // A reload can change the child counts in a node's stat, which is not an event.
    let get_mzxid = |node: ChildData| node.stat().mzxid;
    assert_eq!(previous_node.map(get_mzxid), expected_node.map(get_mzxid));
}

fn collect_data(nodes: impl IntoIterator<Item = ChildData>) -> DataByPath {
    nodes
        .into_iter()
        .map(|node| (node.path().into(), node.data().into()))
        .collect()
}

/// `depth_range` contains the depths below `ROOT_PATH` of the nodes that the cache stores.
async fn sweep_cache(
    trial: &Trial<'_>,
    configure_builder: fn(CuratorCacheBuilder) -> CuratorCacheBuilder,
    depth_range: RangeInclusive<usize>,
) -> ScenarioResult {
    change_tree(trial, 0).await?;
    run_fallible_operation(trial, async {
        let cache = configure_builder(CuratorCache::builder(trial.client(), ROOT_PATH)).start()?;
        let mut events = cache.events();
        let mut replayed_nodes = BTreeMap::new();
        cache.initialized().await?;
        for change_index in 1..CHANGE_COUNT {
            change_tree(trial, change_index).await?;
            trial
                .wait_until(async || {
                    let mut expected_nodes = read_tree(trial.peer(), ROOT_PATH).await;
                    expected_nodes.retain(|node_path, _| {
                        depth_range.contains(&(node_path.matches('/').count() - 1))
                    });
                    while let Some(Some(event)) = events.next().now_or_never() {
                        replay_event(&mut replayed_nodes, event);
                    }
                    collect_data(cache.nodes()) == expected_nodes
                        && collect_data(replayed_nodes.values().cloned()) == expected_nodes
                })
                .await;
        }
        Ok(())
    })
    .await?;
    Ok(())
}

/// A change must be followed by its event, or by `PersistentEvent::Reset`.
async fn sweep_persistent_watcher(trial: &Trial<'_>) -> ScenarioResult {
    run_fallible_operation(trial, async {
        let mut watcher = PersistentWatcher::recursive(trial.client(), ROOT_PATH)?;
        assert_eq!(watcher.next().await.unwrap()?, PersistentEvent::Reset);
        trial.client().sync("/").await?;
        change_tree(trial, 0).await?;
        while let PersistentEvent::Changed(_, changed_path) = watcher.next().await.unwrap()?
            && changed_path != "/tree/a/b"
        {}
        Ok(())
    })
    .await?;
    Ok(())
}
