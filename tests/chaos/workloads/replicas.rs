//! Runs the recipes that replicate state, writes to their nodes, and replays their events.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures::future::try_join_all;
use futures::{Stream, StreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use zk_curator_recipes::{
    CacheEvent, ChildData, CreateMode, Curator, CuratorCache, ErrorKind, GroupMember,
    PersistentEvent, PersistentNode, PersistentTtlNode, PersistentWatcher, Result, SharedCount,
    SharedValue, path,
};

use super::Behavior;

/// The parent of all nodes that the convergence check compares.
pub const REPLICATED_PATH: &str = "/replicated";
const TREE_PATH: &str = "/replicated/tree";
const COUNT_PATH: &str = "/replicated/count";
const VALUE_PATH: &str = "/replicated/value";
/// The number of names at each of the two levels below `TREE_PATH`.
const TREE_WIDTH: u8 = 4;
const NODE_TTL: Duration = Duration::from_secs(3);
const CREATIONS_VIEW_NAME: &str = "node creations";

/// The data of nodes, by path.
pub type NodeMap = BTreeMap<String, Vec<u8>>;

/// A replica's state. `nodes` must equal the servers' nodes whose paths start with `path_prefix`.
#[derive(Clone, Serialize, Deserialize)]
pub struct View {
    pub name: String,
    pub path_prefix: String,
    pub nodes: NodeMap,
}

/// Reads the subtree at `root`, except the `touch` child of a `PersistentTtlNode`.
pub async fn read_subtree(client: &Curator, root: &str) -> Result<NodeMap> {
    let mut nodes = NodeMap::new();
    let mut paths = vec![root.to_owned()];
    while !paths.is_empty() {
        let read_node = async |path: String| match futures::try_join!(
            client.get_data(&path).into_future(),
            client.get_children(&path).into_future()
        ) {
            Err(error) if error.kind() == ErrorKind::NoNode => Ok(None),
            result => result.map(|((data, _), names)| Some((path, data, names))),
        };
        let reads = try_join_all(std::mem::take(&mut paths).into_iter().map(read_node));
        for (parent, data, names) in reads.await?.into_iter().flatten() {
            let names = names.iter().filter(|name| *name != "touch");
            paths.extend(names.map(|name| path::join(&parent, name)));
            nodes.insert(parent, data);
        }
    }
    Ok(nodes)
}

pub struct Replicas {
    client: Curator,
    group_path: String,
    /// The parent of `ephemeral_node` and `ttl_node`.
    owner_path: String,
    cache: CuratorCache,
    shared_count: SharedCount,
    shared_value: SharedValue,
    member: GroupMember,
    ephemeral_node: PersistentNode,
    ttl_node: PersistentTtlNode,
    replays: Replays,
}

impl Replicas {
    /// Starts the recipes on `client`, with the group and the persistent nodes under `root`.
    pub async fn start(client: &Curator, root: &str, behavior: Behavior) -> Result<Self> {
        let owner_id = format!("{}-{}", std::process::id(), fastrand::u32(..));
        let group_path = format!("{root}/group");
        let owner_path = format!("{root}/owners/{owner_id}");
        let mut replicas = Self {
            client: client.clone(),
            cache: CuratorCache::builder(client, TREE_PATH).start()?,
            shared_count: SharedCount::start(client, COUNT_PATH, 0).await?,
            shared_value: SharedValue::start(client, VALUE_PATH, Vec::new()).await?,
            member: GroupMember::start(client, &group_path, &owner_id, &owner_id)?,
            ephemeral_node: PersistentNode::builder(
                client,
                format!("{owner_path}/node/"),
                &owner_id,
            )
            .mode(CreateMode::EphemeralSequential)
            .with_protection()
            .start()?,
            ttl_node: PersistentTtlNode::start(
                client,
                format!("{owner_path}/ttl"),
                NODE_TTL,
                &owner_id,
            )?,
            replays: Replays::default(),
            group_path,
            owner_path,
        };
        replicas.start_replays(behavior)?;
        replicas.cache.initialized().await?;
        replicas.member.joined().await?;
        replicas.ephemeral_node.wait_for_initial_create().await?;
        replicas.ttl_node.wait_for_initial_create().await?;
        Ok(replicas)
    }

    fn start_replays(&mut self, behavior: Behavior) -> Result<()> {
        let is_delivered = move |event: &CacheEvent| {
            std::future::ready(
                behavior == Behavior::Correct || !matches!(event, CacheEvent::Deleted(_)),
            )
        };
        let replays = &mut self.replays;
        let cache_events = self.cache.events().filter(is_delivered);
        replays.start_replay("cache events", TREE_PATH, cache_events, apply_cache_event);
        let group_prefix = format!("{}/", self.group_path);
        replays.start_replay(
            "group events",
            &group_prefix,
            self.member.events(),
            apply_cache_event,
        );
        replays.start_replay(
            "count changes",
            COUNT_PATH,
            self.shared_count.changes(),
            apply_count_change,
        );
        replays.start_replay(
            "value changes",
            VALUE_PATH,
            self.shared_value.changes(),
            |nodes, value| {
                nodes.insert(VALUE_PATH.into(), value.unwrap());
            },
        );
        let creations = self.ephemeral_node.creations();
        // The node may have been created before the call of `creations`.
        let created_paths = stream::iter(self.ephemeral_node.actual_path()).chain(creations);
        let node_prefix = format!("{}/node/", self.owner_path);
        replays.start_replay(
            CREATIONS_VIEW_NAME,
            &node_prefix,
            created_paths,
            |nodes, node_path| {
                *nodes = [(node_path, Vec::new())].into();
            },
        );
        let client = self.client.clone();
        let subtrees = PersistentWatcher::recursive(&client, TREE_PATH)?
            .then(move |event| read_changed_subtree(client.clone(), event.unwrap()));
        replays.start_replay(
            "watcher events",
            TREE_PATH,
            subtrees,
            |nodes, (root, subtree)| {
                nodes.retain(|path, _| !path.starts_with(&root));
                nodes.extend(subtree);
            },
        );
        Ok(())
    }

    /// Makes one random change. The data is unique, so a replica with older data differs.
    pub async fn write_random_value(&self, rng: &mut Rng) -> Result<()> {
        let client = &self.client;
        let data = rng.u64(..).to_string();
        let mut tree_path = TREE_PATH.to_owned();
        for _ in 0..rng.u8(1..=2) {
            tree_path += &format!("/{}", rng.u8(..TREE_WIDTH));
        }
        let result = match rng.u8(..12) {
            0 => self.shared_value.set(data.into()).await,
            1 => {
                let previous_count = self.shared_count.versioned()?;
                self.shared_count
                    .try_set(&previous_count, previous_count.value + 1)
                    .await
                    .map(drop)
            }
            2 => self.member.set_data(data).await,
            3 => self.ephemeral_node.set_data(data).await,
            4 => self.ttl_node.set_data(data).await,
            // The owner of the deleted member node must create the node again.
            5 => {
                let member_id = rng
                    .choice(self.member.current_members().into_keys())
                    .unwrap();
                client
                    .delete(path::join(&self.group_path, &member_id))
                    .await
            }
            6 => {
                client
                    .delete(self.ephemeral_node.actual_path().unwrap())
                    .await
            }
            7 => client.delete(tree_path).deleting_children_if_needed().await,
            _ => {
                let create_builder = client.create(tree_path).data(data).or_set_data();
                create_builder.creating_parents_if_needed().await.map(drop)
            }
        };
        match result {
            Err(error) if error.kind() == ErrorKind::NoNode => Ok(()),
            result => result,
        }
    }

    pub fn read_views(&self) -> Vec<View> {
        let create_view = |name: &str, path_prefix: &str, nodes| View {
            name: name.into(),
            path_prefix: path_prefix.into(),
            nodes,
        };
        let create_node_view = |name, path: &str, data: &[u8]| {
            create_view(name, path, [(path.into(), data.into())].into())
        };
        let cached_nodes = self.cache.nodes().iter().map(to_entry).collect();
        let members = self.member.current_members().into_iter();
        let members = members.map(|(id, data)| (path::join(&self.group_path, &id), data));
        let ephemeral_entry = (
            self.ephemeral_node.actual_path().unwrap(),
            self.ephemeral_node.data().to_vec(),
        );
        let mut views = vec![
            create_view("cache", TREE_PATH, cached_nodes),
            create_view("group", &format!("{}/", self.group_path), members.collect()),
            create_node_view(
                "count",
                COUNT_PATH,
                &self.shared_count.get().unwrap().to_be_bytes(),
            ),
            create_node_view("value", VALUE_PATH, &self.shared_value.get().unwrap()),
            create_view(
                "node",
                &format!("{}/node/", self.owner_path),
                [ephemeral_entry].into(),
            ),
            create_node_view(
                "TTL node",
                &format!("{}/ttl", self.owner_path),
                &self.ttl_node.data(),
            ),
        ];
        views.extend(self.replays.views.iter().map(|view| view.lock().clone()));
        // A creation event has only a path, so the node's data is taken from its owner.
        for view in views
            .iter_mut()
            .filter(|view| view.name == CREATIONS_VIEW_NAME)
        {
            view.nodes
                .values_mut()
                .for_each(|data| *data = self.ephemeral_node.data().to_vec());
        }
        views
    }
}

/// The views that result from applying each event of a stream.
#[derive(Default)]
struct Replays {
    views: Vec<Arc<Mutex<View>>>,
    tasks: JoinSet<()>,
}

impl Replays {
    fn start_replay<T: 'static>(
        &mut self,
        name: &str,
        path_prefix: &str,
        events: impl Stream<Item = T> + Send + 'static,
        apply_event: fn(&mut NodeMap, T),
    ) {
        let view = Arc::new(Mutex::new(View {
            name: name.into(),
            path_prefix: path_prefix.into(),
            nodes: NodeMap::new(),
        }));
        self.views.push(view.clone());
        self.tasks.spawn(events.for_each(move |event| {
            apply_event(&mut view.lock().nodes, event);
            std::future::ready(())
        }));
    }
}

fn to_entry(node: &ChildData) -> (String, Vec<u8>) {
    (node.path().into(), node.data().into())
}

/// Adds to `nodes` an entry that no server has, so that every later convergence check reports
/// `description`.
fn report_invalid_event(nodes: &mut NodeMap, description: String) {
    nodes.insert(format!("invalid event: {description}"), Vec::new());
}

fn apply_cache_event(nodes: &mut NodeMap, event: CacheEvent) {
    let is_consistent = match &event {
        CacheEvent::Created(node) => nodes
            .insert(node.path().into(), node.data().into())
            .is_none(),
        CacheEvent::Changed {
            old: old_node,
            new: new_node,
        } => {
            let old_data = nodes.insert(new_node.path().into(), new_node.data().into());
            old_data.as_deref() == Some(old_node.data())
                && old_node.stat().mzxid < new_node.stat().mzxid
        }
        CacheEvent::Deleted(node) => nodes.remove(node.path()).is_some(),
        CacheEvent::Initialized => true,
    };
    if !is_consistent {
        report_invalid_event(nodes, format!("{event:?}"));
    }
}

/// Stores `count` in `nodes`. The workers only increment the shared count, so `count` must be at
/// least the previous value. The big-endian bytes of positive values have the same order as the
/// values.
fn apply_count_change(nodes: &mut NodeMap, count: Result<i32>) {
    let data = count.unwrap().to_be_bytes().to_vec();
    let old_data = nodes.insert(COUNT_PATH.into(), data.clone());
    if old_data.as_ref() > Some(&data) {
        report_invalid_event(
            nodes,
            format!("the count reverted from {old_data:?} to {data:?}"),
        );
    }
}

/// Returns the path that `event` invalidates, and the current subtree at that path.
async fn read_changed_subtree(client: Curator, event: PersistentEvent) -> (String, NodeMap) {
    let root = match event {
        PersistentEvent::Reset => TREE_PATH.to_owned(),
        PersistentEvent::Changed(_, path) => path,
    };
    loop {
        match read_subtree(&client, &root).await {
            Err(error) if error.kind().is_transient() => {}
            result => return (root, result.unwrap()),
        }
    }
}
