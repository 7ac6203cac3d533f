//! Detects the changes that the server does not report to a cache.
//!
//! An ACL change fires no watch, and the server withholds the events of a node that the client may
//! not read. A cache therefore compares its store with the server, at a request rate that depends
//! neither on the cache's size nor on the number of caches.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::time::Duration;

use futures::future::OptionFuture;
use tokio::sync::Mutex;
use zk_curator::clock::sleep;
use zk_curator::session::Session;
use zk_curator::{ErrorKind, Result, Stat};

use super::store::Store;
use crate::common::TaskState;

/// The delay before each audit step of one cache.
const STEP_DELAY: Duration = Duration::from_millis(500);

/// A mutex that each step holds for an additional `STEP_DELAY`, so that all caches of a session
/// together run at most two steps per second.
#[derive(Default)]
struct SessionRateLimit(Mutex<()>);

/// The progress of a cache's audit: three cursors, each of which advances by one path per step.
#[derive(Default)]
pub(super) struct Audit {
    /// The nodes that exist and that the client may not read.
    pub unreadable_paths: BTreeSet<String>,
    node_cursor: String,
    parent_cursor: String,
    unreadable_cursor: String,
}

#[derive(Default)]
pub(super) struct AuditResult {
    /// Nodes whose state on the server differs from the cache's.
    pub stale_paths: Vec<String>,
    /// A node that has fewer children on the server than in the cache.
    pub stale_parent: Option<String>,
}

pub(super) async fn wait_for_next_step(session: Session) {
    sleep(STEP_DELAY).await;
    let rate_limit = session.local::<SessionRateLimit>();
    let _rate_limit_guard = rate_limit.0.lock().await;
    sleep(STEP_DELAY).await;
}

impl Audit {
    pub async fn run_step(
        &mut self,
        session: &Session,
        store: &TaskState<Store>,
        root: &str,
    ) -> Result<AuditResult> {
        let node = store.lock().find_next_node(&self.node_cursor).cloned();
        let parent = store.lock().find_next_parent(&self.parent_cursor, root);
        let range_after_cursor = (Bound::Excluded(&*self.unreadable_cursor), Bound::Unbounded);
        let mut later_paths = self.unreadable_paths.range::<str, _>(range_after_cursor);
        let unreadable_path = later_paths
            .next()
            .or(self.unreadable_paths.first())
            .cloned();

        let paths = [
            node.as_ref().map(|node| node.path()),
            parent.as_deref(),
            unreadable_path.as_deref(),
        ];
        let [node_check, parent_check, unreadable_check] =
            paths.map(|path| OptionFuture::from(path.map(|path| session.check_exists(path))));
        let mut audit_result = AuditResult::default();
        if let Some((node, result)) = node.zip(node_check.await) {
            self.node_cursor = node.path().into();
            if ignore_no_auth(result)?
                .flatten()
                .is_none_or(|stat| stat.mzxid != node.stat().mzxid)
            {
                audit_result.stale_paths.push(node.path().into());
            }
        }
        if let Some((parent, result)) = parent.zip(parent_check.await) {
            self.parent_cursor.clone_from(&parent);
            let child_count = ignore_no_auth(result)?
                .map(|stat| stat.map_or(0, |stat| stat.num_children as usize));
            let is_stale = child_count
                .is_some_and(|server_count| server_count < store.lock().child_count(&parent));
            audit_result.stale_parent = is_stale.then_some(parent);
        }
        if let Some((path, result)) = unreadable_path.zip(unreadable_check.await) {
            self.unreadable_cursor.clone_from(&path);
            audit_result
                .stale_paths
                .extend(ignore_no_auth(result)?.map(|_| path));
        }
        Ok(audit_result)
    }
}

/// Maps an [`ErrorKind::NoAuth`] error in `result` to `None`.
fn ignore_no_auth(result: Result<Option<Stat>>) -> Result<Option<Option<Stat>>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NoAuth => Ok(None),
        result => result.map(Some),
    }
}
