//! Delivers each event to every subscriber, in order, without blocking.

use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use parking_lot::Mutex;

use crate::error::Error;

/// The queues are unbounded, so no event is dropped. Events are rare: a few per outage.
pub(crate) struct Subscribers<T>(Mutex<Option<Vec<UnboundedSender<T>>>>);

impl<T: Clone> Subscribers<T> {
    pub fn new() -> Self {
        Self(Mutex::new(Some(Vec::new())))
    }

    pub fn subscribe(&self) -> UnboundedReceiver<T> {
        let (sender, receiver) = unbounded();
        if let Some(senders) = &mut *self.0.lock() {
            // Closed senders are removed only before the vector would grow, in amortized constant
            // time.
            if senders.len() == senders.capacity() {
                senders.retain(|sender| !sender.is_closed());
                senders.reserve(senders.len());
            }
            senders.push(sender);
        }
        receiver
    }

    pub fn publish_event(&self, event: &T) {
        if let Some(senders) = &mut *self.0.lock() {
            senders.retain(|sender| sender.unbounded_send(event.clone()).is_ok());
        }
    }

    /// Ends every stream after its queued events.
    pub fn close(&self) {
        self.0.lock().take();
    }
}

/// Logs and publishes an `error` that cannot be returned to a caller.
pub(crate) fn report_error(subscribers: &Subscribers<Error>, error: &Error) {
    tracing::warn!(%error, "background operation failed");
    subscribers.publish_event(error);
}
