//! The non-re-entrant mutex.

use tracing::{Instrument, debug_span};
use zk_curator::{Curator, LockKind, Result};

use super::interface::{impl_lock_methods, impl_lock_trait};
use super::participants::{self, Participant};
use crate::Guard;
use crate::common::{Deadline, RecipeContext};
use crate::guard::{acquire_grant, scope};

/// A fair lock with one holder at a time, across all processes.
///
/// **Java Curator's class of this name is re-entrant, and this mutex is not.** Like tokio's mutex,
/// this mutex excludes all other callers, including the holder's own task. For code that acquires
/// the lock while already holding it, use [`ReentrantMutex`](crate::ReentrantMutex). This mutex,
/// `ReentrantMutex` and Java Curator's class all exclude each other on the same path.
///
/// ```no_run
/// use zk_curator_recipes::{Curator, Error, InterProcessMutex};
///
/// # async fn run_example(client: Curator) -> Result<(), Error> {
/// let mutex = InterProcessMutex::new(&client, "/locks/orders")?;
/// mutex
///     .with_lock(async |held_lock| {
///         held_lock.transaction().set_data("/orders/last", "1042").await?;
///         Ok::<_, Error>(())
///     })
///     .await?;
/// # Ok(())
/// # }
/// ```
///
/// Waiters are granted the lock in the order in which their nodes reached the server. An
/// `InterProcessMutex` value has no state, so creating an instance per use, cloning an instance and
/// sharing an instance are equivalent.
#[derive(Clone, Debug)]
pub struct InterProcessMutex {
    context: RecipeContext,
}

impl InterProcessMutex {
    /// Creates a mutex at `path`. The call performs no I/O.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `path` is invalid.
    pub fn new(client: &Curator, path: impl AsRef<str>) -> Result<Self> {
        Ok(Self {
            context: RecipeContext::new(client, path.as_ref())?,
        })
    }

    /// Sets `data` as the data of this lock's nodes, which [`participants`](Self::participants)
    /// returns.
    #[must_use]
    #[doc(alias = "getLockNodeBytes")]
    pub fn with_data(self, data: impl AsRef<[u8]>) -> Self {
        Self {
            context: self.context.with_data(data),
        }
    }

    /// Lists the holder and then the waiters, in queue order.
    #[doc(alias = "getParticipantNodes")]
    pub async fn participants(&self) -> Result<Vec<Participant>> {
        participants::list_lock_participants(&self.context).await
    }

    async fn acquire_with_deadline(&self, deadline: Deadline) -> Result<Guard> {
        scope::reject_self_deadlock(&self.context, LockKind::Lock, None)?;
        let acquisition = acquire_grant(&self.context, LockKind::Lock, deadline);
        let grant_ref = acquisition
            .instrument(debug_span!("acquire", path = ?self.context))
            .await?;
        Ok(Guard::new(vec![grant_ref], None))
    }

    impl_lock_methods!(acquire_with_deadline);
}

impl_lock_trait!(InterProcessMutex, context);
