//! Handles a write that a server applies after the client has checked for the write and found no
//! effect.
//!
//! The leader rejects a write from any server except the one that handled the session's last
//! handshake. But the leader processes a handshake immediately and queues a write, so a handshake
//! that follows a delayed write can be processed before that write. The server that received the
//! write then owns the session again, and the write commits. The client cannot choose which servers
//! receive its handshakes.

use std::sync::Arc;
use std::time::Duration;

use crate::clock::{self, timeout};
use crate::driver::CreateTracker;
use crate::error::Result;
use crate::path::NodePath;
use crate::session::context::PendingDelete;
use crate::session::lease::{LeaseRenewal, LeaseTracker};
use crate::session::requests::{RequestQueue, find_node_by_prefix};

/// A delayed request is discarded with its connection, or with its follower's connection to the
/// leader, long before `LATE_CREATE_TIMEOUT` elapses.
const LATE_CREATE_TIMEOUT: Duration = Duration::from_secs(600);

/// Polls for the node of the unacknowledged create that `tracker` records. If the node appears, or
/// if the session ends first, `pending_delete` is dropped and so returns to the cleanup queue.
pub(super) fn poll_for_late_create(
    queue: Arc<RequestQueue>,
    lease: &Arc<LeaseTracker>,
    tracker: Arc<CreateTracker>,
    mut pending_delete: PendingDelete,
) -> impl Future<Output = ()> + use<> {
    // If the session has moved to another server, the next write closes the current connection,
    // which triggers a check. The heartbeats must therefore be writes.
    let lease_renewal = LeaseRenewal::new(lease);
    pending_delete.set_exit_delay(None);
    let deadline = tracker.requested_at + LATE_CREATE_TIMEOUT;
    async move {
        let _lease_renewal = lease_renewal;
        match timeout(
            deadline.saturating_sub(clock::now()),
            wait_for_node(&queue, &tracker.prefix),
        )
        .await
        {
            Ok(Ok(())) => {}
            Ok(Err(error)) if error.kind().is_transient() => {}
            _ => pending_delete.cancel_delete(),
        }
    }
}

async fn wait_for_node(queue: &Arc<RequestQueue>, prefix: &NodePath) -> Result<()> {
    let status = queue.status();
    loop {
        // An earlier session's create commits without disconnecting this session, so the poll also
        // checks once per session timeout. All polls of a session wake at the same instants, so
        // that they share their listings.
        let poll_period = queue.parameters().timeout;
        let elapsed_in_period =
            Duration::from_nanos_u128(clock::now().as_nanos() % poll_period.as_nanos().max(1));
        let _ = timeout(
            poll_period - elapsed_in_period,
            status.wait_until_disconnected(),
        )
        .await;
        if status
            .retry_transient_errors(|| find_node_by_prefix(queue, prefix))
            .await?
            .is_some()
        {
            return Ok(());
        }
    }
}
