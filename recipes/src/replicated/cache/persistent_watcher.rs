//! A persistent watch that is set again after each reconnect and on each new session.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use futures::{Stream, StreamExt};
use zk_curator::session::Session;
use zk_curator::{Curator, Result, WatchEvent};

use crate::common::{
    self, BackgroundTask, Backoff, RecipeContext, RetryLimit, SessionAccess, TaskState,
};

/// The number of unread events beyond which one `Reset` replaces the backlog.
const MAX_BACKLOG_LENGTH: usize = 4096;
/// The capacity, in events, that an empty backlog retains.
const EMPTY_BACKLOG_CAPACITY: usize = 16;

/// A stream of the changes to a node or a subtree. The stream continues across reconnects and new
/// sessions.
///
/// ```no_run
/// use futures::TryStreamExt;
/// use zk_curator_recipes::{Curator, PersistentEvent, PersistentWatcher, Result};
///
/// # async fn run_example(client: Curator) -> Result<()> {
/// let mut events = PersistentWatcher::recursive(&client, "/config")?;
/// while let Some(event) = events.try_next().await? {
///     match event {
///         PersistentEvent::Reset => println!("reload all nodes"),
///         PersistentEvent::Changed(change, path) => println!("{path:?}: {change:?}"),
///     }
/// }
/// # Ok(())
/// # }
/// ```
///
/// The node need not exist. The stream ends after an error, such as a closed client, and dropping
/// the stream removes the watch. To receive the nodes' data as well, use a
/// [`CuratorCache`](crate::CuratorCache).
#[must_use = "dropping a `PersistentWatcher` removes its watch"]
pub struct PersistentWatcher {
    task: BackgroundTask<UnreadEvents>,
    has_ended: bool,
}

#[derive(Default)]
struct UnreadEvents {
    events: VecDeque<PersistentEvent>,
    /// Whether `events` exceeded `MAX_BACKLOG_LENGTH` and was discarded. Later events are discarded
    /// too, until the consumer has received the `Reset` that replaces all discarded events.
    has_overflowed: bool,
    waker: Option<Waker>,
}

impl UnreadEvents {
    fn push(&mut self, event: PersistentEvent) {
        self.has_overflowed |= self.events.len() == MAX_BACKLOG_LENGTH;
        if self.has_overflowed {
            self.events = VecDeque::new();
        } else {
            self.events.push_back(event);
        }
        self.wake_consumer();
    }

    fn pop(&mut self) -> Option<PersistentEvent> {
        if std::mem::take(&mut self.has_overflowed) {
            return Some(PersistentEvent::Reset);
        }
        let event = self.events.pop_front();
        if self.events.is_empty() {
            self.events.shrink_to(EMPTY_BACKLOG_CAPACITY);
        }
        event
    }

    fn wake_consumer(&mut self) {
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}

/// An event of a [`PersistentWatcher`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PersistentEvent {
    /// The watch is set, and earlier changes may have been missed. `Reset` is the first event, and
    /// is repeated after each reconnect, and when the consumer has more than 4,096 unread events.
    #[doc(alias = "getResetListenable")]
    Reset,
    /// A change, and the path of its node.
    Changed(WatchEvent, String),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum WatchScope {
    Node,
    Subtree,
}

impl PersistentWatcher {
    /// Watches the node at `path` for its creation, its deletion, and changes to its data or
    /// children.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `path` is invalid.
    pub fn node(client: &Curator, path: impl AsRef<str>) -> Result<Self> {
        Self::start_watcher(RecipeContext::new(client, path.as_ref())?, WatchScope::Node)
    }

    /// Watches the node at `path` and its subtree for creations, data changes and deletions.
    pub fn recursive(client: &Curator, path: impl AsRef<str>) -> Result<Self> {
        Self::start_watcher(
            RecipeContext::new(client, path.as_ref())?,
            WatchScope::Subtree,
        )
    }

    fn start_watcher(context: RecipeContext, scope: WatchScope) -> Result<Self> {
        let state = TaskState::with_end_hook(UnreadEvents::default(), |unread_events, _| {
            unread_events.wake_consumer()
        });
        let task = BackgroundTask::spawn(&context, state, |unread_events| {
            forward_events(context.clone(), scope, unread_events)
        })?;
        Ok(Self {
            task,
            has_ended: false,
        })
    }
}

async fn forward_events(
    context: RecipeContext,
    scope: WatchScope,
    unread_events: Arc<TaskState<UnreadEvents>>,
) -> Result<()> {
    let backoff = Backoff::new(SessionAccess::Read);
    let run_attempt = |session: Session| {
        let path = context.path.clone();
        let unread_events = unread_events.clone();
        let backoff = backoff.clone();
        common::run_on_session_thread(session.clone(), &context, async move {
            loop {
                session.connected().await?;
                let mut watch = session
                    .watch_persistently(&path, scope == WatchScope::Subtree)
                    .await?;
                backoff.reset_failures();
                unread_events.lock().push(PersistentEvent::Reset);
                while let Some((change, path)) = watch.next().await {
                    unread_events
                        .lock()
                        .push(PersistentEvent::Changed(change, path));
                }
            }
        })
    };
    common::retry_across_sessions(&context, RetryLimit::Unlimited(&backoff), run_attempt).await
}

impl Stream for PersistentWatcher {
    type Item = Result<PersistentEvent>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.has_ended {
            return Poll::Ready(None);
        }
        let mut unread_events = self.task.state.lock();
        if let Some(event) = unread_events.pop() {
            return Poll::Ready(Some(Ok(event)));
        }
        let Err(error) = self.task.state.ensure_running() else {
            unread_events.waker = Some(cx.waker().clone());
            return Poll::Pending;
        };
        drop(unread_events);
        self.has_ended = true;
        Poll::Ready(Some(Err(error)))
    }
}

impl fmt::Debug for PersistentWatcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PersistentWatcher").finish_non_exhaustive()
    }
}
