//! The single task that runs all of a session's queues, on the session thread.
//!
//! Each iteration handles every ready event before any queue runs its actions. The server sends
//! events in order, so a contender whose own node was deleted before its predecessor's is never
//! granted.

use std::collections::HashMap;
use std::sync::OnceLock;

use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use zk_curator::LockKind;
use zk_curator::session::Session;

use super::event::{Event, PendingEvent};
use super::listing::QueueFamily;
use super::message::{Message, QueueKey};
use super::queue::{Queue, WatchMode};
use crate::common::{RecipeContext, shrink_map_if_sparse};

/// `MAX_MESSAGES_PER_ITERATION` and `ITERATIONS_PER_YIELD` prevent a burst of callers from delaying
/// the session's heartbeat.
const MAX_MESSAGES_PER_ITERATION: usize = 64;
const ITERATIONS_PER_YIELD: usize = 16;

/// A session's waiting queues beyond this count use [`WatchMode::Minimal`], which bounds the memory
/// of a waiter and the watches that a reconnect has to restore.
pub(crate) const MAX_EAGERLY_WATCHING_QUEUES: usize = 256;

type MessageSender = UnboundedSender<(QueueKey, Message)>;

/// Sends a contender's messages to its queue, through the dispatcher.
pub(super) struct QueueAddress {
    sender: MessageSender,
    key: QueueKey,
}

impl QueueAddress {
    pub fn new(session: &Session, context: &RecipeContext, kind: LockKind) -> Self {
        let start_dispatcher = || {
            let (sender, receiver) = unbounded();
            session.spawn(Dispatcher::default().run_event_loop(receiver));
            sender
        };
        let sender = session
            .local::<OnceLock<MessageSender>>()
            .get_or_init(start_dispatcher)
            .clone();
        Self {
            sender,
            key: QueueKey {
                server_path: context.server_path.clone(),
                family: QueueFamily::from_kind(kind),
            },
        }
    }

    pub fn server_path(&self) -> &str {
        &self.key.server_path
    }

    pub fn send_message(&self, message: Message) {
        // The send fails only after the session has ended, when the queue no longer exists.
        let _ = self.sender.unbounded_send((self.key.clone(), message));
    }
}

#[derive(Default)]
struct Dispatcher {
    queues: HashMap<QueueKey, Box<Queue>>,
    pending_events: FuturesUnordered<PendingEvent>,
    /// The queues that have received a message or an event in this iteration.
    dirty_queues: Vec<QueueKey>,
    /// The number of queues that watch a predecessor.
    waiting_queue_count: usize,
}

impl Dispatcher {
    async fn run_event_loop(mut self, mut receiver: UnboundedReceiver<(QueueKey, Message)>) {
        for iteration in (1..=ITERATIONS_PER_YIELD).cycle() {
            tokio::select! {
                biased;
                Some(message) = receiver.next() => self.handle_message(message),
                Some(event) = self.pending_events.next() => self.handle_event(event),
                else => return,
            }
            for _ in 0..MAX_MESSAGES_PER_ITERATION {
                let Some(Some(message)) = receiver.next().now_or_never() else {
                    break;
                };
                self.handle_message(message);
            }
            while let Some(Some(event)) = self.pending_events.next().now_or_never() {
                self.handle_event(event);
            }
            self.advance_dirty_queues();
            if iteration == ITERATIONS_PER_YIELD {
                tokio::task::yield_now().await;
            }
        }
    }

    fn handle_message(&mut self, (key, message): (QueueKey, Message)) {
        if let Message::Enqueue(request) = &message {
            let create_queue =
                || Queue::new(request.session.clone(), request.parent.clone(), key.clone());
            self.queues.entry(key.clone()).or_insert_with(create_queue);
        }
        self.update_queue(key, |queue| queue.handle_message(message));
    }

    fn handle_event(&mut self, (key, event): (QueueKey, Event)) {
        self.update_queue(key, |queue| {
            queue.pending_event_count -= 1;
            queue.handle_event(event);
        });
    }

    fn update_queue(&mut self, key: QueueKey, update: impl FnOnce(&mut Queue)) {
        let Some(queue) = self.queues.get_mut(&key) else {
            return;
        };
        update(queue);
        self.pending_events
            .extend(std::mem::take(&mut queue.new_pending_events));
        if !std::mem::replace(&mut queue.is_dirty, true) {
            self.dirty_queues.push(key);
        }
    }

    fn advance_dirty_queues(&mut self) {
        for key in std::mem::take(&mut self.dirty_queues) {
            let Some(queue) = self.queues.get_mut(&key) else {
                continue;
            };
            self.waiting_queue_count -= usize::from(queue.is_waiting);
            let watch_mode = if self.waiting_queue_count < MAX_EAGERLY_WATCHING_QUEUES {
                WatchMode::Eager
            } else {
                WatchMode::Minimal
            };
            queue.run_next_actions(watch_mode);
            self.waiting_queue_count += usize::from(queue.is_waiting);
            queue.is_dirty = false;
            queue.iteration = queue.iteration.wrapping_add(1);
            self.pending_events
                .extend(std::mem::take(&mut queue.new_pending_events));
            if queue.is_idle() {
                self.queues.remove(&key);
            }
        }
        // Frees the table's memory after a burst. A small or densely populated table is not
        // reallocated.
        shrink_map_if_sparse(&mut self.queues);
    }
}
