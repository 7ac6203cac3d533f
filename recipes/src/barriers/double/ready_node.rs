//! Deletes a double barrier's `ready` node once no member remains.

use std::time::Duration;

use zk_curator::clock::{sleep, timeout};
use zk_curator::session::Session;
use zk_curator::{ErrorKind, ExitDelay, Result, path};

use super::listing::{READY_NODE_NAME, has_members};
use crate::common::{self, RecipeContext, RetryLimit, ignore_no_node};

/// Deletes the `ready` node when this guard is dropped, if the guard's member was the last member.
///
/// The guard is created before the member's node. Other members do not delete the `ready` node
/// while their listing contains the member's node, even if the member's `enter` is then cancelled.
#[derive(Debug)]
pub(super) struct ReadyNodeGuard {
    context: RecipeContext,
    /// The path of the member's node, or `None` after `disarm_cleanup`.
    member_path: Option<String>,
}

impl ReadyNodeGuard {
    pub fn new(context: &RecipeContext, member_path: &str) -> Self {
        Self {
            context: context.clone(),
            member_path: Some(member_path.into()),
        }
    }

    pub fn disarm_cleanup(&mut self) {
        self.member_path = None;
    }
}

impl Drop for ReadyNodeGuard {
    /// Runs the cleanup across sessions, for at most the client's connection timeout, because the
    /// cleanup keeps the client open. If the cleanup fails, the next `enter` deletes the `ready`
    /// node.
    fn drop(&mut self) {
        let Some(member_path) = self.member_path.take() else {
            return;
        };
        let context = self.context.clone();
        let exit_delay = ExitDelay::start();
        let _ = self.context.client.spawn(async move {
            let _exit_delay = exit_delay;
            let attempts =
                common::retry_across_sessions(&context, RetryLimit::Policy, async |session| {
                    // Without `wait_until_deleted`, two members could each list the other's node.
                    common::wait_until_deleted(session.clone(), member_path.clone()).await?;
                    Ok(delete_stale_ready_node(&session, &context).await?)
                });
            let _ = timeout(context.client.connection_timeout(), attempts).await;
        });
    }
}

/// Deletes the `ready` node if no member node exists.
pub(super) async fn delete_stale_ready_node(
    session: &Session,
    context: &RecipeContext,
) -> Result<()> {
    let client = &context.client;
    let ready_path = path::join(&context.path, READY_NODE_NAME);
    for conflict_count in 0.. {
        // `has_members` must run after `check_exists`. Otherwise its listing could miss a new
        // group's members.
        let Some(ready_stat) = session.check_exists(&ready_path).await? else {
            break;
        };
        if has_members(session, context).await? {
            break;
        }
        // Incrementing the version first makes the versioned delete fail on a new `ready` node
        // that has replaced the stale node concurrently.
        let updated_stat = ignore_no_node(
            client
                .set_data(&ready_path, &context.data)
                .idempotent()
                .await,
        )?;
        let Some(updated_stat) =
            updated_stat.filter(|updated_stat| updated_stat.czxid == ready_stat.czxid)
        else {
            break;
        };
        match client
            .delete(&ready_path)
            .version(updated_stat.version)
            .quietly()
            .await
        {
            // Another member is deleting the same node.
            Err(error) if error.kind() == ErrorKind::BadVersion => {}
            result => return result,
        }
        // The range of the random retry delay doubles with each conflict, from 4 to 1,024 ms.
        sleep(Duration::from_millis(fastrand::u64(
            ..4 << conflict_count.min(8),
        )))
        .await;
    }
    Ok(())
}
