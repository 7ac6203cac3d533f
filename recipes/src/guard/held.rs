//! `Held`, the view of a held lock: its loss state, fencing token and fenced transactions.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use futures::FutureExt;
use futures::future::select_all;
use tokio::sync::SetOnce;
use zk_curator::ops::Transaction;
use zk_curator::{Error, ErrorKind, Result};

use super::grant::{Access, Grant};
use super::summary::MemberSummary;
use super::{FencingToken, Loss, Owner};
use crate::lock_queue::ContenderNode;

/// A view of a held lock. A [`Guard`](super::Guard) derefs to `Held`, and a `with_lock` body
/// receives a `Held`.
///
/// Cloning a `Held` only increments a reference count. A `Held` can be sent to other tasks, but
/// does not keep the lock held.
///
/// # Connection loss
/// A brief disconnect has no effect. If the servers remain unreachable, the lock is reported as
/// lost at least a fifth of the session timeout before it can be granted to another contender. A
/// loss is final. `with_lock` then drops its body, which does not stop work that the body spawned.
/// Work that must clean up should await [`lost`](Self::lost) itself:
///
/// ```no_run
/// # use zk_curator_recipes::{InterProcessMutex, Result};
/// # async fn export() {}
/// # async fn roll_back() {}
/// # async fn run(mutex: InterProcessMutex) -> Result<()> {
/// let guard = mutex.acquire().await?;
/// tokio::select! {
///     () = export() => {}
///     loss = guard.lost() => {
///         eprintln!("stopping, because {loss}");
///         roll_back().await;
///     }
/// }
/// # Ok(())
/// # }
/// ```
///
/// # Pauses
/// A process can be paused between calling `is_held` and acting on the result. No check in that
/// process can prevent this race. Only the [fencing token](Self::fencing_token), checked by the
/// resource, and [fenced transactions](Self::transaction) protect a resource from a paused process.
#[derive(Clone)]
pub struct Held(pub(super) Arc<HeldState>);

pub(super) struct HeldState {
    /// The held locks, never empty. A multi-lock or a multi-permit acquire has several members.
    pub members: Vec<Member>,
    pub owner: Owner,
    pub final_loss: SetOnce<Loss>,
    /// The aggregate state of `members`, or `None` for a single member.
    summary: Option<Box<MemberSummary>>,
}

#[derive(Clone)]
pub(super) struct Member {
    pub grant: Arc<Grant>,
    pub access: Access,
    /// The member's owner, or `None` unless the lock is re-entrant.
    pub owner: Option<Owner>,
}

impl Held {
    pub(super) fn new(members: Vec<Member>, owner: Owner) -> Self {
        let grants = members.iter().map(|member| &member.grant);
        Self(Arc::new(HeldState {
            summary: (members.len() > 1).then(|| Box::new(MemberSummary::new(grants))),
            members,
            owner,
            final_loss: SetOnce::new(),
        }))
    }

    /// Whether the lock is held at this instant. The call reads a clock and does no I/O.
    #[doc(alias = "isAcquiredInThisProcess", alias = "hasLeadership")]
    pub fn is_held(&self) -> bool {
        self.loss().is_none()
    }

    /// The reason why the lock is no longer held, or `None` while it is held.
    pub fn loss(&self) -> Option<Loss> {
        self.0
            .final_loss
            .get()
            .copied()
            .or_else(|| self.signal_node().loss.get().copied())
            .or_else(|| self.lease_grants().iter().find_map(|grant| grant.loss()))
    }

    /// Like [`is_held`](Self::is_held), but returns a `Result` for use with `?`.
    ///
    /// # Errors
    /// [`ErrorKind::LockLost`] if the lock is no longer held.
    pub fn ensure_held(&self) -> Result<()> {
        self.loss()
            .map_or(Ok(()), |loss| Err(self.create_lost_error(loss)))
    }

    /// Resolves, with the reason, when the lock is lost or released.
    pub fn lost(&self) -> impl Future<Output = Loss> + Send + use<> {
        let held_lock = self.clone();
        async move {
            let lease_ends = held_lock
                .lease_grants()
                .iter()
                .filter_map(|grant| grant.lease());
            let lease_ends = lease_ends.map(|lease| lease.ended().map(drop).boxed());
            let recorded_losses = [&held_lock.0.final_loss, &held_lock.signal_node().loss]
                .map(|loss| loss.wait().map(drop).boxed());
            let mut first_loss_event = select_all(lease_ends.chain(recorded_losses));
            // `loss` reads the clock at every poll, so that a `select!` that resumes after a
            // process pause observes the loss first.
            poll_fn(|cx| {
                let loss = held_lock.loss().or_else(|| {
                    first_loss_event
                        .poll_unpin(cx)
                        .is_ready()
                        .then(|| held_lock.loss())?
                });
                loss.map_or(Poll::Pending, Poll::Ready)
            })
            .await
        }
    }

    /// The fencing token of this grant. A re-entry and a downgrade keep the token.
    ///
    /// For a multi-lock, the result is the first member's token; see
    /// [`fencing_token_of`](Self::fencing_token_of).
    pub fn fencing_token(&self) -> FencingToken {
        self.first_grant().token
    }

    /// The fencing token of the multi-lock member that was created with `path`. Fence each resource
    /// with the token of its own lock.
    pub fn fencing_token_of(&self, path: &str) -> Option<FencingToken> {
        let path = zk_curator::path::normalize(path).ok()?;
        match &self.0.summary {
            Some(summary) => summary.tokens_by_path.get(path).copied(),
            None => (*self.first_grant().context()?.path == *path).then(|| self.fencing_token()),
        }
    }

    /// Returns a transaction that commits only while this holder's node exists, and that is not
    /// sent once the lock is lost or released. In both cases the transaction fails with
    /// [`ErrorKind::LockLost`].
    ///
    /// The transaction's paths are relative to the lock's namespace. The members of a multi-lock
    /// must share one client.
    pub fn transaction(&self) -> Transaction {
        let Some(context) = self
            .grants()
            .map(|grant| grant.context())
            .collect::<Option<Vec<_>>>()
            .map(|contexts| contexts[0])
        else {
            let cause = "a custom guard has no node to check";
            return Transaction::failing(Error::new(
                ErrorKind::Unsupported,
                "fence a transaction with",
                self.path(),
                cause,
            ));
        };
        let held_lock = self.clone();
        context.client.transaction().fenced_by(move || {
            let nodes: Option<Vec<_>> = held_lock.grants().map(|grant| grant.node()).collect();
            held_lock.ensure_held()?;
            nodes.ok_or_else(|| held_lock.create_lost_error(Loss::Released))
        })
    }

    /// Whether this holder has been requested to release the lock; see
    /// [`request_revocation`](crate::request_revocation).
    pub fn is_revocation_requested(&self) -> bool {
        self.signal_node().revocation_request.initialized()
    }

    /// Resolves when this holder is requested to release the lock. The request itself releases
    /// nothing.
    ///
    /// The future does not resolve on a loss, so await [`lost`](Self::lost) concurrently.
    #[doc(alias = "makeRevocable", alias = "RevocationListener")]
    pub fn revocation_requested(&self) -> impl Future<Output = ()> + Send + use<> {
        let signal_node = self.signal_node().clone();
        async move {
            signal_node.revocation_request.wait().await;
        }
    }

    /// The owner that this lock was acquired for. Pass the owner to code that should re-enter the
    /// lock as the same owner.
    pub fn owner(&self) -> &Owner {
        &self.0.owner
    }

    /// The number of guards and scopes that share this grant.
    pub fn hold_count(&self) -> usize {
        self.first_grant().ref_count()
    }

    /// The paths of the holder's nodes: one path, unless the guard is for a multi-lock or several
    /// leases. The list is empty after the release.
    #[doc(alias = "getLockPath", alias = "getNodeName", alias = "getOurPath")]
    pub fn node_paths(&self) -> Vec<String> {
        self.grants()
            .filter_map(|grant| grant.node())
            .map(|node| node.path().into())
            .collect()
    }

    /// Checks on the server that the nodes still exist, and records a loss if any node is deleted.
    pub(crate) async fn verify_nodes(&self) {
        if self
            .transaction()
            .await
            .is_err_and(|error| error.kind() == ErrorKind::LockLost)
            && self.is_held()
        {
            self.first_grant().record_loss(Loss::NodeDeleted);
        }
    }

    /// The contender node that has the first loss and revocation request of any member.
    fn signal_node(&self) -> &Arc<ContenderNode> {
        match &self.0.summary {
            Some(summary) => &summary.signal_observer,
            None => self.first_grant().contender_node(),
        }
    }

    /// One member's grant for each distinct session lease.
    fn lease_grants(&self) -> &[Arc<Grant>] {
        match &self.0.summary {
            Some(summary) => &summary.lease_grants,
            None => std::slice::from_ref(&self.0.members[0].grant),
        }
    }

    fn grants(&self) -> impl Iterator<Item = &Arc<Grant>> {
        self.0.members.iter().map(|member| &member.grant)
    }

    fn first_grant(&self) -> &Grant {
        &self.0.members[0].grant
    }

    pub(super) fn path(&self) -> &str {
        self.first_grant()
            .context()
            .map_or("(custom guard)", |context| &context.path)
    }

    pub(super) fn create_lost_error(&self, loss: Loss) -> Error {
        let lost_context = self
            .grants()
            .find(|grant| grant.loss().is_some())
            .and_then(|grant| grant.context());
        Error::new(
            ErrorKind::LockLost,
            "keep the lock",
            lost_context.map_or(self.path(), |context| &context.path),
            loss,
        )
    }
}

impl fmt::Debug for Held {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Held")
            .field("path", &self.path())
            .field("token", &self.fencing_token())
            .field("loss", &self.loss())
            .finish()
    }
}
