//! The latch's background task, which rejoins the election after each loss, and the state that it
//! shares with the latch.

use std::sync::{Arc, Weak};

use futures::channel::mpsc::UnboundedSender;
use zk_curator::clock::timeout;
use zk_curator::{Error, ErrorKind, LockKind, Result};

use super::{Leadership, Rejoin, wait_for_leadership};
use crate::common::{RecipeContext, TaskState};
use crate::lock_queue::ContenderNode;
use crate::{Guard, Held, Loss};

#[derive(Default)]
pub(super) struct LatchState {
    pub guard: Option<Guard>,
    /// The node of the latest attempt, so that `close` can wait for the deletion of a waiter's
    /// node.
    pub contender_node: Weak<ContenderNode>,
    pub subscribers: Vec<UnboundedSender<Leadership>>,
    /// The reason why the latch has permanently left the election.
    pub end_reason: Option<Error>,
}

impl LatchState {
    fn notify_subscribers(&mut self, change: &Leadership) {
        self.subscribers
            .retain(|subscriber| subscriber.unbounded_send(change.clone()).is_ok());
    }

    /// Ends the leadership and notifies the subscribers. The node is deleted only when the caller
    /// releases the returned guard.
    pub fn end_leadership(&mut self) -> Option<Guard> {
        let guard = self.guard.take()?;
        guard.mark_released();
        self.notify_subscribers(&Leadership::Lost(guard.loss().unwrap_or(Loss::Released)));
        Some(guard)
    }

    pub fn leave_election(&mut self, reason: Error) -> Option<Guard> {
        let guard = self.end_leadership();
        self.end_reason.get_or_insert(reason);
        self.subscribers.clear();
        guard
    }

    fn ensure_in_election(&self) -> Result<()> {
        self.end_reason.clone().map_or(Ok(()), Err)
    }

    fn create_contender_node(&mut self) -> Result<Arc<ContenderNode>> {
        self.ensure_in_election()?;
        let contender_node = ContenderNode::new();
        self.contender_node = Arc::downgrade(&contender_node);
        Ok(contender_node)
    }

    fn start_leadership(&mut self, guard: Guard) -> Result<()> {
        self.ensure_in_election()?;
        self.notify_subscribers(&Leadership::Gained(Held::clone(&guard)));
        self.guard = Some(guard);
        Ok(())
    }
}

/// Joins the election, and joins it again after each loss unless `rejoin` is `Rejoin::Never`.
pub(super) async fn run_election(
    context: RecipeContext,
    state: Arc<TaskState<LatchState>>,
    rejoin: Rejoin,
) -> Result<()> {
    loop {
        let create_contender_node = || state.lock().create_contender_node();
        let guard = wait_for_leadership(&context, LockKind::Latch, create_contender_node).await?;
        let leadership_loss = guard.lost();
        state.lock().start_leadership(guard)?;
        let loss = leadership_loss.await;
        // Dropping the guard lets a successor be elected.
        let guard = state.lock().end_leadership();
        drop(guard);
        match rejoin {
            Rejoin::AtOnce => {}
            Rejoin::After(delay) => timeout(delay, context.client.closed())
                .await
                .map_or(Ok(()), Err)?,
            Rejoin::Never => {
                // The caller has set `Rejoin::Never`, so the end of the recipe is not a background
                // error.
                state.end_recipe(Error::new(
                    ErrorKind::LockLost,
                    "rejoin the election at",
                    &context.path,
                    loss,
                ));
                return Ok(());
            }
        }
    }
}
