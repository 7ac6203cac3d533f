//! The TTL node, which outlives its session, and outlives its process until `ttl` expires.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use zk_curator::clock::sleep;
use zk_curator::session::Session;
use zk_curator::{CreateMode, Curator, Error, ErrorKind, Result, path};

use super::PersistentNode;
use super::reconciler::NodeState;
use crate::common::{
    AttemptError, AttemptResult, BackgroundTask, Backoff, RecipeContext, RetryLimit, SessionAccess,
    TaskState, ignore_no_node, limit_resends, retry_across_sessions,
};

/// A node that persists across session changes while this value exists, and that the server deletes
/// once this value is dropped and `ttl` has expired.
///
/// The child node `touch` is written twice per `ttl`, so watches on the node itself do not fire.
/// Dropping this value deletes nothing: the server deletes the expired child and then the node. The
/// server requires `zookeeper.extendedTypesEnabled`, and checks for expired nodes once a minute by
/// default.
#[must_use = "the node expires after `ttl` once the `PersistentTtlNode` is dropped"]
pub struct PersistentTtlNode {
    node: PersistentNode,
    touch_task: BackgroundTask<()>,
}

impl PersistentTtlNode {
    /// Starts maintaining a node with `data` at `path` in the background, with the time to live
    /// `ttl`.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] for an invalid `path`, or a `ttl` under 2 ms.
    pub fn start(
        client: &Curator,
        path: impl AsRef<str>,
        ttl: Duration,
        data: impl AsRef<[u8]>,
    ) -> Result<Self> {
        let touch_context =
            RecipeContext::new(client, path.as_ref())?.create_child_context("touch");
        if ttl < Duration::from_millis(2) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "maintain",
                path.as_ref(),
                format!("ttl is {ttl:?}, but must be at least 2ms"),
            ));
        }
        let builder = PersistentNode::builder(client, path, data)
            .mode(CreateMode::Persistent)
            .ttl(ttl);
        let node = builder.without_delete_on_close().start()?;
        let touch_task = BackgroundTask::spawn(&touch_context, TaskState::new(()), |_| {
            run_touch_loop(touch_context.clone(), node.task.state.clone(), ttl)
        })?;
        Ok(Self { node, touch_task })
    }

    /// See [`PersistentNode::wait_for_initial_create`]. Fails with [`ErrorKind::Unsupported`] if
    /// the server does not support TTL nodes, and with the error that has stopped the writes to
    /// `touch`.
    pub async fn wait_for_initial_create(&self) -> Result<()> {
        self.node.wait_for_initial_create().await?;
        self.touch_task.ensure_running()
    }

    /// See [`PersistentNode::data`].
    pub fn data(&self) -> Arc<[u8]> {
        self.node.data()
    }

    /// See [`PersistentNode::set_data`].
    pub async fn set_data(&self, data: impl AsRef<[u8]>) -> Result<()> {
        self.node.set_data(data).await?;
        self.touch_task.ensure_running()
    }
}

impl fmt::Debug for PersistentTtlNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PersistentTtlNode")
            .field(&self.node.task.context)
            .finish()
    }
}

/// Writes the node at `context.path` twice per `ttl`, until the recipe of `parent_state` has ended.
async fn run_touch_loop(
    context: RecipeContext,
    parent_state: Arc<TaskState<NodeState>>,
    ttl: Duration,
) -> Result<()> {
    let backoff = Backoff::new(SessionAccess::Write);
    while parent_state
        .wait_until(|state| state.path.clone())
        .await
        .is_ok()
    {
        let attempt = |session| touch_node(&context, session, ttl);
        let touch_write = retry_across_sessions(&context, RetryLimit::Unlimited(&backoff), attempt);
        tokio::select! {
            result = touch_write => result?,
            _ = parent_state.wait_until(|_| None::<()>) => break,
        }
        backoff.reset_failures();
        sleep(ttl / 2).await;
    }
    Ok(())
}

async fn touch_node(context: &RecipeContext, session: Session, ttl: Duration) -> AttemptResult<()> {
    // Unlike a create, `set_data` does not call the ACL provider, which may take longer than `ttl`.
    let write = context
        .client
        .set_data(&context.path, &context.data)
        .idempotent();
    if ignore_no_node(limit_resends(context, write).await)?.is_some() {
        return Ok(());
    }
    let create = context
        .client
        .create(&context.path)
        .ttl(ttl)
        .or_set_data()
        .idempotent();
    if ignore_no_node(limit_resends(context, create).await)?.is_some() {
        return Ok(());
    }
    // The parent is missing, and its `PersistentNode` will recreate it.
    if let (None, creation_watch) = session.watch_exists(path::split(&context.path).0).await? {
        creation_watch.await;
    }
    Err(AttemptError::Restart)
}
