//! The task that creates, updates and deletes a persistent node. One task performs all three
//! operations, so that a create is never sent after the delete that closes the node.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use zk_curator::session::Session;
use zk_curator::{CreateMode, Error, ErrorKind, Result, SessionId, Stat, Watch};

use crate::common::{
    AttemptError, AttemptResult, Backoff, Cancellation, RecipeContext, RetryLimit, SessionAccess,
    TaskState, catch_panic, ignore_no_node, limit_resends, retry_across_sessions,
};

#[derive(Clone, Debug)]
pub(super) struct NodeSpec {
    pub context: RecipeContext,
    /// The path as the caller passed it. A trailing slash makes a sequential node a child of
    /// `context.path`.
    pub requested_path: String,
    pub mode: CreateMode,
    pub is_protected: bool,
    pub ttl: Option<Duration>,
    pub creates_parents: bool,
    pub deletes_on_close: bool,
}

/// The state that a `PersistentNode` shares with its task.
#[derive(Default)]
pub(super) struct NodeState {
    pub desired_data: Arc<[u8]>,
    /// How many times `desired_data` has been set.
    pub revision: u64,
    /// The `revision` that was last written to the node.
    pub written_revision: Option<u64>,
    /// The last `revision` whose write failed with `ErrorKind::LimitExceeded`, and that error. The
    /// write is retried.
    pub rejected_write: Option<(u64, Error)>,
    pub path: Option<String>,
    pub creation_count: u64,
    /// The result of the delete, once the node is closed.
    pub close_result: Option<Result<()>>,
}

struct NodeReconciler<'a> {
    spec: &'a NodeSpec,
    state: &'a TaskState<NodeState>,
    backoff: &'a Backoff,
    /// Set before the first write is sent, because a write may be applied even if it returns an
    /// error.
    node_may_exist: bool,
    /// Set while the outcome of the last create is unknown.
    is_create_unacknowledged: bool,
    last_write: Option<LastWrite>,
}

/// The node's state after this client's last write.
struct LastWrite {
    stat: Stat,
    /// The client's session before the write.
    session_id: SessionId,
}

impl LastWrite {
    /// Whether `node_stat` predates this write, as it does after the servers' data was restored
    /// from a backup.
    fn is_newer_than(&self, node_stat: &Stat) -> bool {
        let is_same_node = (node_stat.czxid, node_stat.ctime) == (self.stat.czxid, self.stat.ctime);
        node_stat.mtime < self.stat.mtime || (is_same_node && node_stat.mzxid < self.stat.mzxid)
    }
}

/// Maintains the node that `spec` describes until `cancellation` resolves, and then deletes the
/// node.
pub(super) async fn run_reconciler(
    spec: NodeSpec,
    state: Arc<TaskState<NodeState>>,
    cancellation: Cancellation,
) -> Result<()> {
    let context = &spec.context;
    let backoff = Backoff::new(SessionAccess::Write);
    let mut reconciler = Mutex::new(NodeReconciler {
        spec: &spec,
        state: &state,
        backoff: &backoff,
        node_may_exist: false,
        is_create_unacknowledged: false,
        last_write: None,
    });
    if let Err(error) = catch_panic(
        &context.path,
        maintain_node(context, &state, &backoff, &reconciler),
    )
    .await
    {
        // After a rejected request, delete only a node that this task created or overwrote.
        reconciler.get_mut().node_may_exist &=
            state.lock().path.is_some() || error.kind() == ErrorKind::Closed;
        state.fail_recipe(context, error);
    }
    cancellation.wait_until_cancelled().await;
    let is_ephemeral = matches!(
        spec.mode,
        CreateMode::Ephemeral | CreateMode::EphemeralSequential
    );
    let result = match catch_panic(&context.path, reconciler.get_mut().delete_node()).await {
        // The node was deleted with the client's session.
        Err(error) if error.kind() == ErrorKind::Closed && is_ephemeral => Ok(()),
        result => result.inspect_err(|error| context.report_error(error)),
    };
    state.update_and_notify(|state| state.close_result = Some(result));
    Ok(())
}

/// Reconciles the node after each change, until the recipe has ended.
async fn maintain_node(
    context: &RecipeContext,
    state: &TaskState<NodeState>,
    backoff: &Backoff,
    reconciler: &Mutex<NodeReconciler<'_>>,
) -> Result<()> {
    while state.ensure_running().is_ok() {
        let revision = state.lock().revision;
        // An attempt holds the `reconciler` mutex, so a new revision does not interrupt the
        // attempt: `delete_node` requires the outcome of each create, and the created node's name.
        let interruption = async {
            let _ = state
                .wait_until(|state| (state.revision != revision).then_some(()))
                .await;
            drop(reconciler.lock().await);
        };
        let attempt = async |session| reconciler.lock().await.reconcile_node(&session).await;
        let node_change = async {
            let watch =
                retry_across_sessions(context, RetryLimit::Unlimited(backoff), attempt).await?;
            backoff.reset_failures();
            watch.await;
            Ok::<_, Error>(())
        };
        tokio::select! {
            biased;
            () = interruption => {}
            result = node_change => result?,
        }
    }
    Ok(())
}

impl NodeReconciler<'_> {
    /// Returns a watch on the node if the node is up to date. Otherwise creates the node or writes
    /// its data, and returns `AttemptError::Restart`.
    async fn reconcile_node(&mut self, session: &Session) -> AttemptResult<Watch> {
        let path = self.known_path();
        let existing_node = match &path {
            Some(path) => ignore_no_node(session.watch_data(path).await)?,
            None => None,
        };
        let (data, revision) = {
            let state = self.state.lock();
            (state.desired_data.clone(), state.revision)
        };
        let result = match (path, existing_node) {
            (Some(_), Some(((_, stat), watch))) if self.is_up_to_date(session, &stat, revision) => {
                return Ok(watch);
            }
            // As in Curator, another session's node is overwritten, not recreated. The node is
            // recreated when that session ends.
            (Some(path), Some(_)) => self.write_node(session, path, &data, revision).await,
            (path, _) => self.create_node(session, path, &data, revision).await,
        };
        if let Err(error) = &result
            && error.kind() == ErrorKind::LimitExceeded
        {
            self.state
                .update_and_notify(|state| state.rejected_write = Some((revision, error.clone())));
        }
        result?;
        Err(AttemptError::Restart)
    }

    fn is_up_to_date(&self, session: &Session, stat: &Stat, revision: u64) -> bool {
        let is_write_lost = self
            .last_write
            .as_ref()
            .is_some_and(|write| write.session_id != session.id() && write.is_newer_than(stat));
        !is_write_lost && self.state.lock().written_revision == Some(revision)
    }

    async fn write_node(
        &mut self,
        session: &Session,
        path: String,
        data: &[u8],
        revision: u64,
    ) -> Result<()> {
        let context = &self.spec.context;
        self.node_may_exist = true;
        let write = context.client.set_data(&path, data).idempotent();
        if let Some(stat) = ignore_no_node(limit_resends(context, write).await)? {
            self.record_write(session, path, stat, revision);
        }
        Ok(())
    }

    fn record_write(&mut self, session: &Session, path: String, stat: Stat, revision: u64) {
        // The next revision can interrupt `maintain_node` before that function has read the node
        // again and reset `backoff`.
        self.backoff.reset_failures();
        self.last_write = Some(LastWrite {
            stat,
            session_id: session.id(),
        });
        let is_creation = std::mem::take(&mut self.is_create_unacknowledged);
        self.state.update_and_notify(|state| {
            state.path = Some(path);
            state.written_revision = Some(revision);
            state.creation_count += u64::from(is_creation);
        });
    }

    /// The node's path. A protected node's path is unknown until the first create, which extends
    /// the name.
    fn known_path(&self) -> Option<String> {
        let configured_path =
            || (!self.spec.is_protected).then(|| self.spec.context.path.to_string());
        self.state.lock().path.clone().or_else(configured_path)
    }

    async fn create_node(
        &mut self,
        session: &Session,
        path: Option<String>,
        data: &[u8],
        revision: u64,
    ) -> Result<()> {
        let NodeSpec {
            context,
            requested_path,
            mode,
            ttl,
            creates_parents,
            ..
        } = self.spec;

        let has_new_name = path.is_none();
        let mut create = match (path, mode) {
            (None, _) => context
                .client
                .create(requested_path)
                .mode(*mode)
                .with_protection(),
            (Some(path), CreateMode::EphemeralSequential) => {
                context.client.create(path).mode(CreateMode::Ephemeral)
            }
            (Some(path), CreateMode::PersistentSequential) => context.client.create(path),
            (Some(path), _) => context.client.create(path).mode(*mode),
        };
        create = ttl
            .iter()
            .fold(create, |create, ttl| create.ttl(*ttl))
            .data(data)
            .idempotent();
        if *creates_parents {
            create = create.creating_parent_containers_if_needed();
        }
        self.node_may_exist = true;
        self.is_create_unacknowledged = true;
        // The next attempt must write `desired_data` to any node that it finds.
        self.state.lock().written_revision = None;
        let result = limit_resends(context, create).await;
        if let Err(error) = &result {
            self.is_create_unacknowledged =
                error.kind().is_transient() || error.kind() == ErrorKind::OutcomeUnknown;
        }
        match result {
            Ok(node) => self.record_write(session, node.path, node.stat, revision),
            // A new name can conflict only if the path is the root, and then every attempt would
            // conflict.
            Err(error) if has_new_name || error.kind() != ErrorKind::NodeExists => {
                return Err(error);
            }
            Err(_) => {}
        }
        Ok(())
    }

    /// Deletes the node, unless it is an unprotected ephemeral node of another session. A protected
    /// name can only belong to this task. A session that this client has abandoned counts as
    /// another session: it could expire before the delete, which would then delete a successor's
    /// node.
    async fn delete_node(&self) -> Result<()> {
        let NodeSpec {
            context,
            is_protected,
            deletes_on_close,
            ..
        } = self.spec;
        let path = self.known_path();
        let Some(path) = path.filter(|_| *deletes_on_close && self.node_may_exist) else {
            return Ok(());
        };
        let backoff = Backoff::new(SessionAccess::Write);
        let retry_limit = RetryLimit::Unlimited(&backoff);
        let find_deletable_node = async |session: Session| {
            let stat = session.check_exists(&path).await?;
            Ok(stat.filter(|stat| {
                *is_protected || [0, session.id().0].contains(&stat.ephemeral_owner)
            }))
        };
        let Some(stat) = retry_across_sessions(context, retry_limit, find_deletable_node).await?
        else {
            return Ok(());
        };
        // The node is not read again, because a retry could then delete a successor's node.
        let delete = async |_| {
            Ok(context
                .client
                .delete(&path)
                .guaranteed_for(&stat)
                .quietly()
                .await?)
        };
        retry_across_sessions(context, retry_limit, delete).await
    }
}
