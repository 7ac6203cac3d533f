//! The leader selector, which runs a function while this process is the leader.

use zk_curator::{Curator, Error, LockKind, Result};

use super::{LeaderObserver, wait_for_leadership};
use crate::common::RecipeContext;
use crate::guard::scope;
use crate::lock_queue::ContenderNode;
use crate::{Guard, Held, Loss, Participant};

/// Runs a function while this process is the leader, and cancels the function when the leadership
/// is lost.
///
/// ```no_run
/// use zk_curator_recipes::{Curator, Error, LeaderSelector};
///
/// # async fn compact_one_table(_: &Curator) -> Result<(), Error> { Ok(()) }
/// # async fn run(client: Curator) -> Result<(), Error> {
/// let selector = LeaderSelector::new(&client, "/election/compactor", "host-1")?;
/// let error = selector
///     .lead_repeatedly(async |_leadership| compact_one_table(&client).await)
///     .await;
/// # Err(error)
/// # }
/// ```
///
/// The selector is a candidate only while one of its futures runs. Dropping the future cancels the
/// function and leaves the election. Candidates become the leader in queue order, and wait through
/// an outage of any length. The selector uses the same nodes as an
/// [`InterProcessMutex`](crate::InterProcessMutex), so a selector and a mutex exclude each other.
#[derive(Clone, Debug)]
pub struct LeaderSelector {
    context: RecipeContext,
}

impl LeaderSelector {
    /// Creates a candidate for the election at `path`. The call does no I/O. As in Java Curator, an
    /// empty `id` is replaced by the client's default data.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for an invalid path.
    pub fn new(client: &Curator, path: impl AsRef<str>, id: impl AsRef<str>) -> Result<Self> {
        let context = RecipeContext::new(client, path.as_ref())?;
        let id = id.as_ref();
        Ok(Self {
            context: if id.is_empty() {
                context
            } else {
                context.with_data(id)
            },
        })
    }

    /// Waits to be elected, runs `body` as [`Guard::run`](crate::Guard::run) does, and releases the
    /// leadership.
    ///
    /// # Errors
    /// The error of `body`, [`LockLost`](crate::ErrorKind::LockLost),
    /// [`Closed`](crate::ErrorKind::Closed) or [`NoAuth`](crate::ErrorKind::NoAuth).
    #[doc(alias = "takeLeadership", alias = "requeue")]
    pub async fn lead<T, E, F>(&self, body: impl FnOnce(Held) -> F) -> Result<T, E>
    where
        F: Future<Output = Result<T, E>>,
        E: From<Error>,
    {
        self.acquire_leadership().await?.run(body).await
    }

    /// Runs [`lead`](Self::lead) in a loop: whenever `body` returns or the leadership is lost, the
    /// candidate rejoins at the end of the queue.
    ///
    /// Write the closure as `async |leadership|`, without `move`, and keep the state that it
    /// mutates in an atomic or a mutex.
    ///
    /// The loop ends only with an error: an error from `body`, or an error that another election
    /// cannot resolve, such as a closed client.
    #[doc(alias = "autoRequeue")]
    pub async fn lead_repeatedly<E, F>(&self, mut body: impl FnMut(Held) -> F) -> E
    where
        F: Future<Output = Result<(), E>>,
        E: From<Error>,
    {
        loop {
            let guard = match self.acquire_leadership().await {
                Ok(guard) => guard,
                Err(error) => return error.into(),
            };
            let leadership = Held::clone(&guard);
            let scoped_body = guard.run(async |held_lock| {
                let result = body(held_lock.clone()).await;
                if result.is_err() {
                    // A fenced write can fail on a deleted node before the watch reports the
                    // deletion. That failure is a lost leadership, and must not end the loop.
                    held_lock.verify_nodes().await;
                }
                result
            });
            match scoped_body.await {
                Err(error) if leadership.loss() == Some(Loss::Released) => return error,
                _ => {}
            }
        }
    }

    /// The candidates in order, the leader first.
    pub async fn participants(&self) -> Result<Vec<Participant>> {
        self.create_observer().participants().await
    }

    /// The current leader, according to the server.
    pub async fn leader(&self) -> Result<Option<Participant>> {
        self.create_observer().leader().await
    }

    async fn acquire_leadership(&self) -> Result<Guard> {
        scope::reject_self_deadlock(&self.context, LockKind::Lock, None)?;
        wait_for_leadership(&self.context, LockKind::Lock, || Ok(ContenderNode::new())).await
    }

    fn create_observer(&self) -> LeaderObserver {
        LeaderObserver::new(self.context.clone(), LockKind::Lock)
    }
}
