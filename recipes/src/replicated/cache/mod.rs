//! Local caches of nodes, and the persistent watcher.

mod audit;
mod backlog;
mod changed_paths;
mod event;
mod persistent_watcher;
mod settings;
mod store;
mod synchronizer;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, stream};
use zk_curator::{Curator, Result, path};

pub use self::event::{CacheEvent, ChildData};
pub use self::persistent_watcher::{PersistentEvent, PersistentWatcher};
use self::settings::{CacheDepth, CacheSettings};
use self::store::Store;
use self::synchronizer::synchronize_cache;
use crate::common::{BackgroundTask, Deadline, RecipeContext, TaskState};

/// A local copy of one node, its children or its subtree, which is kept synchronized with the
/// server.
///
/// ```no_run
/// use futures::StreamExt;
/// use zk_curator_recipes::{Curator, CuratorCache, Result};
///
/// # async fn run_example(client: Curator) -> Result<()> {
/// let cache = CuratorCache::builder(&client, "/config").start()?;
/// cache.initialized().await?;
/// println!("{:?}", cache.get("/config/limit").map(|node| node.data().len()));
///
/// let mut events = cache.events();
/// while let Some(event) = events.next().await {
///     println!("{event:?}");
/// }
/// # Ok(())
/// # }
/// ```
///
/// The cache creates no nodes, and its path need not exist. Reads are local and lag the server
/// slightly; during an outage, reads return the last synchronized state. After an outage the cache
/// reads all nodes again and reports the differences. A node that the client may not read, or that
/// cannot be decompressed, is omitted and reported as a
/// [background error](Curator::background_errors). Under an unreadable node, the cache finds only
/// the nodes that change while the client is connected. On a read-only session, the cache has the
/// state of the connected server, which may be stale.
///
/// The cache stops when it is dropped, or after a [permanent failure](crate#background-recipes). A
/// stopped cache is empty, its [`events`](Self::events) end, and [`initialized`](Self::initialized)
/// returns the error that stopped the cache.
///
/// The server reports no ACL change, and no event of a node that the client may not read. To detect
/// those changes, the cache compares one node and one parent with the server each second, in
/// round-robin order. A node that was created unreadable and later becomes readable appears at its
/// next change or at the next reconnect.
#[must_use = "dropping a `CuratorCache` stops its synchronization"]
#[doc(alias = "NodeCache", alias = "PathChildrenCache", alias = "TreeCache")]
pub struct CuratorCache {
    task: BackgroundTask<Store>,
}

/// The settings of a [`CuratorCache`].
#[must_use = "a builder does nothing until `start` is called"]
pub struct CuratorCacheBuilder(Result<CacheSettings>);

impl CuratorCacheBuilder {
    /// Caches only the root node, as Java Curator's `NodeCache` does.
    #[doc(alias = "SINGLE_NODE_CACHE")]
    pub fn single_node(self) -> Self {
        Self(self.0.map(|settings| CacheSettings {
            depth: CacheDepth::Node,
            ..settings
        }))
    }

    /// Caches the root node's direct children and not the root node, as Java Curator's
    /// `PathChildrenCache` does.
    pub fn children_only(self) -> Self {
        Self(self.0.map(|settings| CacheSettings {
            depth: CacheDepth::Children,
            ..settings
        }))
    }

    /// Excludes each path below the root for which `predicate` returns false, with its subtree.
    ///
    /// `predicate` runs in a thread pool, so a slow `predicate` delays only this cache. A panic in
    /// `predicate` stops the cache.
    #[doc(alias = "TreeCacheSelector", alias = "maxDepth")]
    pub fn filter(self, predicate: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        Self(self.0.map(|settings| CacheSettings {
            filter: Some(Box::new(predicate)),
            ..settings
        }))
    }

    /// Decompresses data that was written with `compressed()`. Nodes without data stay empty.
    #[doc(alias = "COMPRESSED_DATA")]
    pub fn decompressed(self) -> Self {
        Self(self.0.map(|settings| CacheSettings {
            is_compressed: true,
            ..settings
        }))
    }

    /// Starts the cache, which loads its nodes in the background.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the `path` passed to
    /// [`CuratorCache::builder`] is invalid.
    pub fn start(self) -> Result<CuratorCache> {
        let settings = Arc::new(self.0?);
        let store = TaskState::with_end_hook(Store::default(), |store, _| store.stop_caching());
        let task = BackgroundTask::spawn(&settings.context, store, |store| {
            synchronize_cache(settings.clone(), store)
        })?;
        Ok(CuratorCache { task })
    }
}

impl CuratorCache {
    /// Returns a builder for a cache of `path` and, by default, its whole subtree.
    pub fn builder(client: &Curator, path: impl AsRef<str>) -> CuratorCacheBuilder {
        CuratorCacheBuilder(RecipeContext::new(client, path.as_ref()).map(|context| {
            CacheSettings {
                context,
                depth: CacheDepth::Subtree,
                filter: None,
                is_compressed: false,
            }
        }))
    }

    /// Waits until the first load is complete. An outage does not end the wait.
    ///
    /// # Errors
    /// The error that has stopped the cache, before or after the first load:
    /// [`Closed`](crate::ErrorKind::Closed), [`NoAuth`](crate::ErrorKind::NoAuth) on the cache's
    /// root, or [`Other`](crate::ErrorKind::Other) after a panic in the filter.
    pub async fn initialized(&self) -> Result<()> {
        self.task.ensure_running()?;
        self.task
            .state
            .wait_until(|store| store.is_loaded().then_some(()))
            .await
    }

    /// Like [`initialized`](Self::initialized), but waits for at most `timeout`.
    pub async fn initialized_timeout(&self, timeout: Duration) -> Result<()> {
        Deadline::after(timeout)
            .run_operation(&self.task.context, "load", self.initialized())
            .await
    }

    /// Returns the cached node at `path`. `path` is a full path and is not relative to the cache's
    /// root.
    ///
    /// Until the cache is [`initialized`](Self::initialized), a node may be missing only because it
    /// is not loaded yet. A cache that has stopped has no nodes.
    #[doc(alias = "getCurrentData")]
    pub fn get(&self, path: &str) -> Option<ChildData> {
        self.task
            .state
            .lock()
            .query_node(path::normalize(path).ok()?)
    }

    /// Returns the cached direct children of `path`, ordered by name.
    #[doc(alias = "getCurrentChildren")]
    pub fn children(&self, path: &str) -> Vec<ChildData> {
        let Ok(path) = path::normalize(path) else {
            return Vec::new();
        };
        self.task.state.lock().query_children(path)
    }

    /// Returns every cached node, ordered by path.
    #[doc(alias = "stream")]
    pub fn nodes(&self) -> Vec<ChildData> {
        self.task.state.lock().query_all_nodes()
    }

    /// The number of cached nodes.
    pub fn size(&self) -> usize {
        self.task.state.lock().len()
    }

    /// Returns a stream that yields `Created` for each currently cached node, `Initialized` once
    /// the first load is complete, and an event for every later change.
    ///
    /// A subscriber that lags receives one event for the net change of each node, so the subscriber
    /// misses intermediate states but always converges on the cache's state. The stream ends when
    /// the cache stops.
    ///
    /// A node that [`get`](Self::get), [`children`](Self::children) or [`nodes`](Self::nodes) has
    /// returned yields `Created` and `Deleted` even if the node is deleted before the subscriber
    /// reads its creation. A subscriber's backlog stores at most 8 MiB of such nodes, or about
    /// 30,000 small nodes. If the backlog discarded a node, `Initialized` is repeated once the
    /// subscriber has read its whole backlog. After that event, compare any results retained from
    /// those queries with `nodes`.
    #[doc(alias = "listenable")]
    pub fn events(&self) -> impl Stream<Item = CacheEvent> + Send + Unpin + use<> {
        struct Subscription {
            store: Arc<TaskState<Store>>,
            subscriber_id: u64,
        }
        impl Drop for Subscription {
            fn drop(&mut self) {
                self.store.lock().remove_subscriber(self.subscriber_id);
            }
        }
        let subscription = Subscription {
            store: self.task.state.clone(),
            subscriber_id: self.task.state.lock().add_subscriber(),
        };
        stream::poll_fn(move |cx| {
            let Subscription {
                store,
                subscriber_id,
            } = &subscription;
            store.lock().poll_event(*subscriber_id, cx)
        })
    }
}

impl fmt::Debug for CuratorCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CuratorCache")
            .field("path", &self.task.context)
            .field("size", &self.size())
            .finish()
    }
}

impl fmt::Debug for CuratorCacheBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CuratorCacheBuilder")
            .field(
                &self
                    .0
                    .as_ref()
                    .map(|settings| (&settings.context, settings.depth)),
            )
            .finish()
    }
}
