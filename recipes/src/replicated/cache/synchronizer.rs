//! Synchronizes a cache's store with the server, on one session.
//!
//! The synchronizer sets the persistent watch, reads all nodes, and then reads each changed node
//! again, once for all of its events that have arrived. The server responds in order, so a read
//! cannot restore an older state.

use std::pin::pin;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{join_all, try_join};
use zk_curator::session::{NodeData, Session};
use zk_curator::threads::run_callback;
use zk_curator::{Error, ErrorKind, Result, Stat, path};

use super::ChildData;
use super::audit::{self, Audit};
use super::changed_paths::{ChangedPaths, Refresh, collect_changes};
use super::settings::{CacheDepth, CacheSettings};
use super::store::Store;
use crate::common::{
    self, AttemptResult, Backoff, RetryLimit, SessionAccess, TaskState, ignore_no_node,
};

/// Bounds the number of nodes that are in memory twice, as a response and in the store.
const READ_BATCH_SIZE: usize = 8192;
const LISTING_BATCH_SIZE: usize = 64;

/// A node's data, or the error of its decompression, and its stat.
type ReadNode = (Result<Vec<u8>>, Stat);

/// Runs a `CacheSynchronizer` on each successive session, until a synchronizer fails permanently.
pub(super) async fn synchronize_cache(
    settings: Arc<CacheSettings>,
    store: Arc<TaskState<Store>>,
) -> Result<()> {
    let context = &settings.context;
    let backoff = Backoff::new(SessionAccess::Read);
    let run_attempt = |session: Session| {
        let synchronizer = CacheSynchronizer {
            settings: settings.clone(),
            store: store.clone(),
            session: session.clone(),
            audit: Audit::default(),
            is_loaded: false,
        };
        common::run_on_session_thread(
            session,
            context,
            synchronizer.synchronize_store(backoff.clone()),
        )
    };
    common::retry_across_sessions(context, RetryLimit::Unlimited(&backoff), run_attempt).await
}

struct CacheSynchronizer {
    settings: Arc<CacheSettings>,
    store: Arc<TaskState<Store>>,
    session: Session,
    audit: Audit,
    /// Whether the load that follows the current watch's registration is complete.
    is_loaded: bool,
}

impl CacheSynchronizer {
    async fn synchronize_store(mut self, backoff: Backoff) -> AttemptResult<()> {
        let root = self.settings.context.path.clone();
        let is_recursive = self.settings.depth != CacheDepth::Node;
        let store = self.store.clone();
        loop {
            self.session.connected().await?;
            let watch = self.session.watch_persistently(&root, is_recursive).await?;
            let changed_paths = TaskState::new(ChangedPaths::default());
            let event_collector = collect_changes(watch, &store, &changed_paths).map(Ok);
            try_join(
                event_collector,
                self.apply_changes(&changed_paths, &backoff),
            )
            .await?;
        }
    }

    /// Loads all nodes, and then reads the nodes that change, until the watch ends.
    async fn apply_changes(
        &mut self,
        changed_paths: &TaskState<ChangedPaths>,
        backoff: &Backoff,
    ) -> Result<()> {
        self.is_loaded = false;
        self.load_all_nodes().await?;
        self.is_loaded = true;
        self.store.update_and_notify(Store::mark_load_complete);
        backoff.reset_failures();

        let mut audit_step = pin!(audit::wait_for_next_step(self.session.clone()));
        loop {
            let change = changed_paths.wait_ignoring_end(|paths| (!paths.is_empty()).then_some(()));
            tokio::select! {
                biased;
                () = &mut audit_step => {
                    audit_step.set(audit::wait_for_next_step(self.session.clone()));
                    self.run_audit_step(changed_paths).await?;
                    continue;
                }
                () = change => {}
            }
            let refresh = changed_paths.lock().take_refresh();
            match refresh {
                Refresh::Paths(paths) => {
                    let paths = self
                        .settings
                        .retain_paths(paths, CacheSettings::is_in_scope)
                        .await;
                    self.refresh_nodes(paths).await?;
                }
                Refresh::AllNodes => self.load_all_nodes().await?,
                Refresh::WatchEnded => return Ok(()),
            }
        }
    }

    async fn load_all_nodes(&mut self) -> Result<()> {
        let root = vec![self.settings.context.path.to_string()];
        let parents = match self.settings.depth {
            CacheDepth::Children => root,
            CacheDepth::Node | CacheDepth::Subtree => self.refresh_nodes(root).await?,
        };
        self.load_descendants(parents).await
    }

    async fn run_audit_step(&mut self, changed_paths: &TaskState<ChangedPaths>) -> Result<()> {
        let root = &self.settings.context.path;
        let audit_result = self
            .audit
            .run_step(&self.session, &self.store, root)
            .await?;
        // `stale_parent` is listed only if `changed_paths` is empty: a pending event may already
        // remove the deleted children, and a listing can be large.
        if let Some(parent) = audit_result
            .stale_parent
            .filter(|_| changed_paths.lock().is_empty())
        {
            self.prune_children(&[parent]).await?;
        }
        self.reload_nodes(audit_result.stale_paths).await
    }

    /// Reads `paths` again, and the subtree of each node that has become readable.
    async fn reload_nodes(&mut self, paths: Vec<String>) -> Result<()> {
        let previously_unreadable_paths: Vec<_> = paths
            .iter()
            .filter(|path| self.audit.unreadable_paths.contains(*path))
            .cloned()
            .collect();
        let mut parents = self.refresh_nodes(paths).await?;
        parents.retain(|path| {
            self.settings.depth == CacheDepth::Subtree && previously_unreadable_paths.contains(path)
        });
        self.load_descendants(parents).await
    }

    /// Reads the tree under `parents` level by level, and removes from the store the nodes that no
    /// longer exist.
    async fn load_descendants(&mut self, mut parents: Vec<String>) -> Result<()> {
        while !parents.is_empty() && self.settings.depth != CacheDepth::Node {
            let mut next_level_parents = Vec::new();
            for parent_batch in parents.chunks(LISTING_BATCH_SIZE) {
                let children = self.prune_children(parent_batch).await?;
                next_level_parents.extend(self.refresh_nodes(children).await?);
            }
            parents = if self.settings.depth == CacheDepth::Subtree {
                next_level_parents
            } else {
                Vec::new()
            };
        }
        Ok(())
    }

    /// Lists `parents`, removes their deleted children from the store, and returns the paths of the
    /// children that pass the filter.
    async fn prune_children(&self, parents: &[String]) -> Result<Vec<String>> {
        let listings = join_all(
            parents
                .iter()
                .map(|parent| self.session.get_children(parent)),
        )
        .await;
        let mut children = Vec::new();
        for (parent, listing) in parents.iter().zip(listings) {
            let mut names = match listing {
                // Events may have reported readable nodes under an unreadable node.
                Err(error) if self.is_skippable_no_auth(&error) => {
                    self.store.lock().list_child_names(parent)
                }
                listing => ignore_no_node(listing)?.unwrap_or_default(),
            };
            names.sort_unstable();
            self.store.lock().prune_descendants(parent, |name| {
                names
                    .binary_search_by(|listed_name| (**listed_name).cmp(name))
                    .is_ok()
            });
            children.extend(names.into_iter().map(|name| path::join(parent, &name)));
        }
        Ok(self
            .settings
            .retain_paths(children, CacheSettings::passes_filter)
            .await)
    }

    /// Reads `paths` into the store, and returns the paths of the nodes that may have children.
    async fn refresh_nodes(&mut self, paths: Vec<String>) -> Result<Vec<String>> {
        let mut parents = Vec::new();
        for chunk in paths.chunks(READ_BATCH_SIZE) {
            for (path, result) in chunk.iter().zip(self.read_nodes(chunk).await?) {
                let (node, is_unreadable) = match result {
                    Err(error) if self.is_skippable_no_auth(&error) => {
                        if self.audit.unreadable_paths.insert(path.clone()) {
                            self.settings.context.report_error(&error);
                        }
                        (None, true)
                    }
                    result => {
                        self.audit.unreadable_paths.remove(path);
                        (ignore_no_node(result)?, false)
                    }
                };
                if is_unreadable || node.as_ref().is_some_and(|(_, stat)| stat.num_children > 0) {
                    parents.push(path.clone());
                } else {
                    self.store.lock().prune_descendants(path, |_| false);
                }
                self.store_node(path, node);
            }
        }
        Ok(parents)
    }

    /// Reads `paths`, and decompresses their data if `is_compressed` is set.
    async fn read_nodes(&self, paths: &[String]) -> Result<Vec<Result<ReadNode>>> {
        let results = self.session.get_data_in_bulk(paths).await?.into_iter();
        if !self.settings.is_compressed {
            return Ok(results
                .map(|result| result.map(|(data, stat)| (Ok(data), stat)))
                .collect());
        }
        let client = self.settings.context.client.clone();
        let decompress_node = move |(result, path): (Result<NodeData>, String)| match result? {
            // Parent nodes are created without data, even among compressed nodes.
            (data, stat) if data.is_empty() => Ok((Ok(data), stat)),
            (data, stat) => Ok((client.decompress(&path, &data), stat)),
        };
        let nodes = results.zip(paths.to_vec());
        Ok(run_callback(|| nodes.map(decompress_node).collect()).await)
    }

    fn store_node(&self, path: &str, node: Option<ReadNode>) {
        match node {
            Some((Ok(data), stat)) => self
                .store
                .lock()
                .insert_node(ChildData::new(path, data, stat)),
            Some((Err(error), _)) => {
                self.settings.context.report_error(&error);
                self.store.lock().remove_node(path);
            }
            None => self.store.lock().remove_node(path),
        }
    }

    /// Whether `error` is a `NoAuth` that only omits the node from the cache. A `NoAuth` on the
    /// root during a load fails that load instead.
    fn is_skippable_no_auth(&self, error: &Error) -> bool {
        error.kind() == ErrorKind::NoAuth
            && (self.is_loaded || error.path() != Some(&self.settings.context.path))
    }
}
