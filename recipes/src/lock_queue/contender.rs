//! One contender's node and loss state.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{Either, OptionFuture, select};
use parking_lot::Mutex;
use tokio::sync::SetOnce;
use zk_curator::session::{OwnedNode, Session};
use zk_curator::{Error, ErrorKind, ExitDelay, Result, Watch};

use super::Loss;
use crate::common::{ignore_no_node, push_and_prune};

/// The node data that requests a holder to release its lock, as Curator's `Revoker` writes it.
pub(crate) const REVOCATION_DATA: &[u8] = b"__REVOKE__";

/// A holder watches its own node only after this delay, so that a short grant costs no extra
/// request.
pub(crate) const WATCH_DELAY: Duration = Duration::from_millis(25);

/// A contender's id, which increases with each new contender and is never 0.
pub(super) type ContenderId = u64;

/// A contender's node and loss state, shared between the caller and the session thread.
pub(crate) struct ContenderNode {
    pub(super) id: ContenderId,
    state: Mutex<ContenderState>,
    pub loss: SetOnce<Loss>,
    /// Whether revocation was requested. The cell is allocated on first use, because most
    /// contenders never use it.
    pub revocation_request: LazyLock<Box<SetOnce<()>>>,
    /// Whether the contender is a holder that reads neither `loss` nor `revocation_request`, and so
    /// needs no watch and no queue.
    pub ignores_loss: AtomicBool,
    /// A permit is granted while fewer than `permit_limit` nodes precede it.
    permit_limit: AtomicU32,
}

struct ContenderState {
    node: NodeState,
    /// The contender nodes to which a loss or a revocation request is forwarded.
    #[expect(
        clippy::box_collection,
        reason = "most contenders have no vector, and save 16 bytes"
    )]
    observers: Option<Box<Vec<Weak<ContenderNode>>>>,
}

enum NodeState {
    /// A custom guard has no node.
    Absent,
    /// The create has no result yet. The sender receives the node's path when the create succeeds.
    Pending(Option<oneshot::Sender<String>>),
    Created(Arc<OwnedNode>),
    Released {
        /// The exit delay, if the create had no result at the release. The queue keeps this
        /// contender node until it has requested the delete of the created node.
        _exit_delay: Option<ExitDelay>,
    },
}

impl ContenderNode {
    pub fn new() -> Arc<Self> {
        Self::with_state(NodeState::Pending(None))
    }

    pub fn without_node() -> Arc<Self> {
        Self::with_state(NodeState::Absent)
    }

    fn with_state(node: NodeState) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            state: Mutex::new(ContenderState {
                node,
                observers: None,
            }),
            loss: SetOnce::new(),
            revocation_request: LazyLock::new(Box::default),
            ignores_loss: AtomicBool::new(false),
            permit_limit: AtomicU32::new(0),
        })
    }

    pub(super) fn permit_limit(&self) -> usize {
        self.permit_limit.load(Relaxed) as usize
    }

    pub fn set_permit_limit(&self, permit_limit: usize) {
        self.permit_limit
            .store(permit_limit.try_into().unwrap_or(u32::MAX), Relaxed);
    }

    pub fn node(&self) -> Option<Arc<OwnedNode>> {
        match &self.state.lock().node {
            NodeState::Created(node) => Some(node.clone()),
            _ => None,
        }
    }

    /// Resolves with the node's path once its create has succeeded, or with `None` if the contender
    /// is released first.
    pub fn wait_for_node_path(&self) -> impl Future<Output = Option<String>> + Send + use<> {
        let (sender, receiver) = oneshot::channel();
        match &mut self.state.lock().node {
            NodeState::Pending(path_sender) => *path_sender = Some(sender),
            NodeState::Created(node) => _ = sender.send(node.path().into()),
            NodeState::Absent | NodeState::Released { .. } => {}
        }
        receiver.map(Result::ok)
    }

    /// Takes ownership of `node`, and deletes the previous node. If the contender has been
    /// released, deletes `node` and returns false.
    pub fn adopt_node(&self, node: OwnedNode) -> bool {
        let state = &mut self.state.lock().node;
        let is_active = !matches!(*state, NodeState::Released { .. });
        if is_active {
            if let NodeState::Pending(sender) = &mut *state
                && let Some(sender) = sender.take()
            {
                let _ = sender.send(node.path().into());
            }
            *state = NodeState::Created(Arc::new(node));
        }
        is_active
    }

    pub(super) fn is_released(&self) -> bool {
        matches!(self.state.lock().node, NodeState::Released { .. })
    }

    /// Awaits `future`, or drops it and returns `None` when this contender is released. Dropping
    /// `future` cancels its unsent requests.
    pub(super) async fn run_until_released<F: Future>(&self, future: F) -> Option<F::Output> {
        let mut future = pin!(future);
        match select(&mut future, pin!(self.loss.wait())).await {
            Either::Left((output, _)) => Some(output),
            Either::Right(_) if self.is_released() => None,
            Either::Right((_, future)) => Some(future.await),
        }
    }

    /// Records `loss`, unless an earlier loss is recorded.
    pub fn record_loss(&self, loss: Loss) {
        let _ = self.loss.set(loss);
        self.forward_signals();
    }

    pub fn request_revocation(&self) {
        let _ = self.revocation_request.set(());
        self.forward_signals();
    }

    /// Forwards this contender's loss and revocation request to `observer`, including those that
    /// are already recorded.
    pub fn forward_signals_to(&self, observer: &Arc<Self>) {
        let mut state = self.state.lock();
        let observers = state.observers.get_or_insert_default();
        push_and_prune(observers, Arc::downgrade(observer), |observer| {
            observer.strong_count() > 0
        });
        drop(state);
        self.forward_signals();
    }

    fn forward_signals(&self) {
        let observers = self.state.lock().observers.clone();
        for observer in observers
            .iter()
            .flat_map(|observers| observers.iter().filter_map(Weak::upgrade))
        {
            if let Some(&loss) = self.loss.get() {
                observer.record_loss(loss);
            }
            if LazyLock::get(&self.revocation_request).is_some_and(|request| request.initialized())
            {
                observer.request_revocation();
            }
        }
    }

    /// Records the release, and returns the node to delete if it was created.
    pub(super) fn mark_released(&self) -> Option<Arc<OwnedNode>> {
        let mut state = self.state.lock();
        let _exit_delay = matches!(state.node, NodeState::Pending(_)).then(ExitDelay::start);
        let _ = self.loss.set(Loss::Released);
        let previous_state =
            std::mem::replace(&mut state.node, NodeState::Released { _exit_delay });
        drop(state);
        self.forward_signals();
        match previous_state {
            NodeState::Created(node) => Some(node),
            _ => None,
        }
    }

    /// Reads and watches the node, and records a revocation request in its data.
    /// Returns `None` if the node was deleted or released.
    pub(super) async fn watch_node(&self, session: &Session) -> Result<Option<Watch>> {
        let read_node =
            || OptionFuture::from(self.node().map(|node| node.watch())).map(Option::transpose);
        let Some(((data, _), watch)) = ignore_no_node(session.persist(read_node).await)?.flatten()
        else {
            return Ok(None);
        };
        if data == REVOCATION_DATA {
            self.request_revocation();
        }
        Ok(Some(watch))
    }
}

pub(super) fn log_watch_failure(error: &Error) {
    if error.kind() == ErrorKind::NoAuth {
        tracing::warn!(
            %error,
            "a contender cannot read its own node, so a deletion will not be detected"
        );
    }
}
