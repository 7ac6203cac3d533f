//! Records the outcome of a create independently of its caller.
//!
//! The cleanup after a cancelled create can then delete the node by name, or do nothing. A search
//! for the node would cost one listing of the parent for each cancelled call.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::clock;
use crate::error::{Error, ErrorKind, Result};
use crate::path::NodePath;

#[derive(Clone, Default)]
pub(crate) enum CreateOutcome {
    /// The create has not been sent, or was rejected.
    #[default]
    Absent,
    Created(NodePath),
    Unacknowledged,
}

pub(crate) struct CreateTracker {
    /// The requested path, which lacks the sequence number.
    pub prefix: NodePath,
    pub requested_at: Duration,
    state: Mutex<TrackerState>,
    attempt_finished: Notify,
}

#[derive(Default)]
struct TrackerState {
    outcome: CreateOutcome,
    is_in_flight: bool,
    is_cancelled: bool,
}

impl CreateTracker {
    pub fn new(prefix: NodePath) -> Arc<Self> {
        Arc::new(Self {
            prefix,
            requested_at: clock::now(),
            state: Mutex::default(),
            attempt_finished: Notify::new(),
        })
    }

    /// Records an attempt as in flight, immediately before the create is sent. Fails if the create
    /// has been cancelled.
    pub fn start_attempt(self: &Arc<Self>) -> Result<CreateAttempt> {
        let mut state = self.state.lock();
        if state.is_cancelled {
            let message = "the create was cancelled before it was sent";
            return Err(Error::without_path(ErrorKind::Other, message));
        }
        state.is_in_flight = true;
        Ok(CreateAttempt {
            tracker: self.clone(),
            outcome: CreateOutcome::Unacknowledged,
        })
    }

    /// Prevents further attempts, and returns whether an earlier attempt may have created the node.
    pub fn cancel_create(&self) -> bool {
        let mut state = self.state.lock();
        state.is_cancelled = true;
        state.is_in_flight || !matches!(state.outcome, CreateOutcome::Absent)
    }

    pub fn is_cancelled(&self) -> bool {
        self.state.lock().is_cancelled
    }

    /// Waits until no attempt is in flight, and returns the outcome of the latest attempt.
    pub async fn wait_for_outcome(&self) -> CreateOutcome {
        loop {
            let attempt_finished = self.attempt_finished.notified();
            if let TrackerState {
                outcome,
                is_in_flight: false,
                ..
            } = &*self.state.lock()
            {
                return outcome.clone();
            }
            attempt_finished.await;
        }
    }
}

/// A create in flight. Dropping a `CreateAttempt` without a call of `record_outcome` records the
/// outcome `Unacknowledged`.
pub(crate) struct CreateAttempt {
    tracker: Arc<CreateTracker>,
    outcome: CreateOutcome,
}

impl CreateAttempt {
    pub fn record_outcome(mut self, result: Result<&NodePath, &Error>) {
        self.outcome = match result {
            Ok(path) => CreateOutcome::Created(path.clone()),
            Err(error) if error.is_unacknowledged() => CreateOutcome::Unacknowledged,
            Err(_) => CreateOutcome::Absent,
        };
    }
}

impl Drop for CreateAttempt {
    fn drop(&mut self) {
        let mut state = self.tracker.state.lock();
        state.outcome = std::mem::take(&mut self.outcome);
        state.is_in_flight = false;
        drop(state);
        self.tracker.attempt_finished.notify_waiters();
    }
}
