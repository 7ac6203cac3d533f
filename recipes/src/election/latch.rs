//! The leader latch: a candidate that stays in the election until it is closed or dropped.

use std::fmt;
use std::time::Duration;

use async_trait::async_trait;
use futures::channel::mpsc::unbounded;
use futures::{Stream, StreamExt};
use zk_curator::threads::spawn_listener;
use zk_curator::{Curator, Error, ErrorKind, LockKind, Result};

use super::LeaderObserver;
use super::candidate::{LatchState, run_election};
use crate::common::{
    BackgroundTask, Deadline, RecipeContext, TaskState, catch_panic, push_and_prune,
};
use crate::{Guard, Held, Loss, Participant};

/// A candidate in an election, from when it is started until it is closed or dropped.
///
/// ```no_run
/// use zk_curator_recipes::{Curator, LeaderLatch, Result};
///
/// # async fn schedule_jobs() {}
/// # async fn run(client: Curator) -> Result<()> {
/// let latch = LeaderLatch::start(&client, "/election/scheduler", "host-1")?;
/// loop {
///     let leadership = latch.await_leadership().await?;
///     tokio::select! {
///         () = schedule_jobs() => break,
///         loss = leadership.lost() => println!("no longer the leader, because {loss}"),
///     }
/// }
/// latch.close().await
/// # }
/// ```
///
/// Candidates become the leader in the order in which they joined. Leadership is a [`Held`], as a
/// lock is: the leadership has a fencing token and fenced transactions, tolerates brief
/// disconnects, and ends before another candidate can become the leader. A candidate waits through
/// an outage of any length, regardless of the retry policy. A candidate also waits while a quota or
/// the limit on ephemeral paths, which is derived from `max_request_size`, rejects its node; see
/// [background recipes](crate#background-recipes).
///
/// A latch and a [`LeaderSelector`](crate::LeaderSelector) on the same path are in two separate
/// elections, as in Java Curator.
#[must_use = "dropping the latch leaves the election"]
pub struct LeaderLatch {
    task: BackgroundTask<LatchState>,
}

/// When a latch rejoins the election after it has lost the leadership or resigned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Rejoin {
    /// The latch rejoins immediately, as in Curator.
    #[default]
    AtOnce,
    /// The latch rejoins after this delay.
    After(Duration),
    /// The latch does not rejoin.
    Never,
}

/// A change in whether a latch is the leader.
#[derive(Clone, Debug)]
pub enum Leadership {
    /// The latch is the leader until this [`Held`] is lost.
    Gained(Held),
    /// The latch is no longer the leader.
    Lost(Loss),
}

/// Receives each change of a latch's leadership, in order, on a dedicated task.
///
/// Each call starts only after the previous call has returned, so a listener that does the leader's
/// work should stop when [`Held::lost`] resolves.
#[async_trait]
pub trait LeaderLatchListener: Send + Sync + 'static {
    /// Called when the latch has become the leader.
    async fn is_leader(&self, leadership: Held);

    /// Called when the latch is no longer the leader. Unlike Java Curator's default, `not_leader`
    /// is also called after a close.
    async fn not_leader(&self, loss: Loss);
}

impl LeaderLatch {
    /// Joins the election at `path` in the background. `id` identifies this candidate to other
    /// participants.
    ///
    /// The latch runs on the client's background thread, so it does not depend on the caller's
    /// runtime.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] for an invalid path.
    pub fn start(client: &Curator, path: impl AsRef<str>, id: impl AsRef<str>) -> Result<Self> {
        Self::start_with(client, path, id, Rejoin::AtOnce)
    }

    /// Like [`start`](Self::start). `rejoin` sets when the latch rejoins the election after a loss.
    pub fn start_with(
        client: &Curator,
        path: impl AsRef<str>,
        id: impl AsRef<str>,
        rejoin: Rejoin,
    ) -> Result<Self> {
        let context = RecipeContext::new(client, path.as_ref())?.with_data(id.as_ref());
        let state = TaskState::with_end_hook(LatchState::default(), |state, reason| {
            drop(state.leave_election(reason.clone()))
        });
        let task = BackgroundTask::spawn(&context, state, |state| {
            run_election(context.clone(), state, rejoin)
        })?;
        Ok(Self { task })
    }

    /// The current leadership, if this latch is the leader. The call does no I/O.
    pub fn leadership(&self) -> Option<Held> {
        self.task
            .state
            .lock()
            .guard
            .as_deref()
            .filter(|held_lock| held_lock.is_held())
            .cloned()
    }

    /// Whether this latch is the leader at this instant.
    pub fn has_leadership(&self) -> bool {
        self.leadership().is_some()
    }

    /// Waits until this latch is the leader.
    ///
    /// # Errors
    /// [`ErrorKind::Closed`], [`ErrorKind::NoAuth`], [`ErrorKind::Other`] after a panic in the ACL
    /// provider, or [`ErrorKind::LockLost`] once a latch with [`Rejoin::Never`] has left the
    /// election.
    #[doc(alias = "await")]
    pub async fn await_leadership(&self) -> Result<Held> {
        let mut changes = self.changes();
        while let Some(change) = changes.next().await {
            match change {
                Leadership::Gained(held_lock) if held_lock.is_held() => return Ok(held_lock),
                _ => {}
            }
        }
        Err(self
            .task
            .state
            .lock()
            .end_reason
            .clone()
            .unwrap_or_else(|| self.create_closed_error()))
    }

    /// Like [`await_leadership`](Self::await_leadership), but waits for at most `timeout`. After a
    /// timeout, the latch keeps its position in the queue.
    ///
    /// # Errors
    /// [`ErrorKind::TimedOut`], or [`ErrorKind::ConnectionLoss`] if the servers are not responding.
    pub async fn await_leadership_timeout(&self, timeout: Duration) -> Result<Held> {
        Deadline::after(timeout)
            .run_operation(
                &self.task.context,
                "become the leader at",
                self.await_leadership(),
            )
            .await
    }

    /// Returns a stream of the current leadership, if any, and then every change. The stream ends
    /// when the latch has permanently left the election.
    pub fn changes(&self) -> impl Stream<Item = Leadership> + Send + Unpin + use<> {
        let (subscriber, changes) = unbounded();
        let mut state = self.task.state.lock();
        if let Some(held_lock) = state.guard.as_deref() {
            let _ = subscriber.unbounded_send(Leadership::Gained(held_lock.clone()));
        }
        if state.end_reason.is_none() {
            push_and_prune(&mut state.subscribers, subscriber, |subscriber| {
                !subscriber.is_closed()
            });
        }
        changes
    }

    /// Calls `listener` for each of the [`changes`](Self::changes), on the current tokio runtime
    /// or, without a runtime, on a dedicated thread. A panic in `listener` is published as a
    /// [background error](Curator::background_errors), and `listener` still receives later changes.
    ///
    /// # Errors
    /// [`ErrorKind::Other`] if the listener's thread cannot be started.
    pub fn add_listener(&self, listener: impl LeaderLatchListener) -> Result<()> {
        let mut changes = self.changes();
        let context = self.task.context.clone();
        spawn_listener(async move {
            while let Some(change) = changes.next().await {
                let notification = async {
                    match change {
                        Leadership::Gained(held_lock) => listener.is_leader(held_lock).await,
                        Leadership::Lost(loss) => listener.not_leader(loss).await,
                    }
                    Ok(())
                };
                if let Err(error) = catch_panic(&context.path, notification).await {
                    context.report_error(&error);
                }
            }
        })
    }

    /// Releases the leadership, if this latch has it. The latch then rejoins the election according
    /// to its [`Rejoin`] setting.
    ///
    /// # Errors
    /// The errors of [`Guard::release`].
    pub async fn resign(&self) -> Result<()> {
        let guard = self.task.state.lock().end_leadership();
        release_guard(guard).await
    }

    /// Leaves the election, and waits until this candidate's node is deleted. Dropping the latch
    /// does not wait.
    ///
    /// # Errors
    /// The errors of [`Guard::release`].
    pub async fn close(&self) -> Result<()> {
        // The election task owns a waiter's node, so the task must run until an in-flight create
        // has a result.
        let task_cancel_guard = self.task.cancel_on_drop();
        let (guard, node_path_future) = {
            let mut state = self.task.state.lock();
            // A contender node with a recorded loss belongs to a lost leadership, and must not be
            // deleted before `Grant::remaining_margin` has elapsed.
            let contender_node = state
                .contender_node
                .upgrade()
                .filter(|contender_node| !contender_node.loss.initialized());
            (
                state.leave_election(self.create_closed_error()),
                contender_node.map(|contender_node| contender_node.wait_for_node_path()),
            )
        };
        let Some(node_path_future) = node_path_future.filter(|_| guard.is_none()) else {
            drop(task_cancel_guard);
            return release_guard(guard).await;
        };
        let node_deletion = async {
            let node_path = node_path_future.await;
            drop(task_cancel_guard);
            let Some(node_path) = node_path else {
                return Ok(());
            };
            match self.task.context.client.delete(node_path).quietly().await {
                // The node was deleted with the client's session.
                Err(error) if error.kind() == ErrorKind::Closed => Ok(()),
                result => result,
            }
        };
        Deadline::NoWait
            .run_operation(&self.task.context, "leave the election at", node_deletion)
            .await
    }

    /// The candidates in order, the leader first.
    pub async fn participants(&self) -> Result<Vec<Participant>> {
        self.create_observer().participants().await
    }

    /// The current leader, according to the server.
    pub async fn leader(&self) -> Result<Option<Participant>> {
        self.create_observer().leader().await
    }

    fn create_observer(&self) -> LeaderObserver {
        LeaderObserver::new(self.task.context.clone(), LockKind::Latch)
    }

    fn create_closed_error(&self) -> Error {
        Error::new(
            ErrorKind::Closed,
            "run the latch at",
            &self.task.context.path,
            "the latch is closed",
        )
    }
}

async fn release_guard(guard: Option<Guard>) -> Result<()> {
    futures::future::OptionFuture::from(guard.map(Guard::release))
        .await
        .unwrap_or(Ok(()))
}

impl fmt::Debug for LeaderLatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LeaderLatch")
            .field("path", &self.task.context)
            .field("has_leadership", &self.has_leadership())
            .finish()
    }
}
