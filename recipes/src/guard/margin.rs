//! Delays the deletion of a lost grant's node, so that the holder's work has time to stop.
//!
//! A session lease expires a quarter of the session timeout before the servers can expire the
//! session. If the client reconnects within that margin, an immediate delete would start the next
//! holder while spawned or blocking work still runs.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{BoxFuture, OptionFuture};
use zk_curator::clock::{sleep, timeout};
use zk_curator::{Error, ErrorKind, ExitDelay, Result};

use super::Loss;
use super::grant::{Grant, GrantOrigin};

/// Deletes the node of `grant` on drop. The drop also happens if the session's tasks end before the
/// margin has elapsed.
struct DelayedRelease {
    grant: Arc<Grant>,
    deletion_sender: Option<oneshot::Sender<BoxFuture<'static, Option<Result<()>>>>>,
    _exit_delay: ExitDelay,
}

impl Drop for DelayedRelease {
    fn drop(&mut self) {
        let deletion = OptionFuture::from(self.grant.delete_node()).boxed();
        if let Some(deletion_sender) = self.deletion_sender.take() {
            let _ = deletion_sender.send(deletion);
        }
    }
}

/// Deletes the node of `grant` after `margin`, whether or not the returned future is polled.
pub(super) fn release_after_margin(
    margin: Duration,
    grant: &Arc<Grant>,
    origin: &GrantOrigin,
) -> BoxFuture<'static, Result<()>> {
    grant.record_loss(Loss::Released);
    // `margin` may belong to another member of a multi-lock, on another client.
    origin.session.delay_close(margin);
    let (deletion_sender, deletion_receiver) = oneshot::channel();
    let delayed_release = DelayedRelease {
        grant: grant.clone(),
        deletion_sender: Some(deletion_sender),
        _exit_delay: ExitDelay::start(),
    };
    origin.session.spawn(async move {
        sleep(margin).await;
        drop(delayed_release);
    });
    let path = origin.context.path.clone();
    let connection_timeout = origin.context.client.connection_timeout();
    let deletion = async { deletion_receiver.await.ok()?.await };
    async move {
        timeout(connection_timeout, deletion)
            .await
            .map(|result| result.unwrap_or(Ok(())))
            .unwrap_or_else(|_| {
                let cause = format!(
                    "the lock was lost, and its node was not deleted within connection_timeout \
                     ({connection_timeout:?}); the client will delete the node"
                );
                Err(Error::new(
                    ErrorKind::ConnectionLoss,
                    "release",
                    &path,
                    cause,
                ))
            })
    }
    .boxed()
}
