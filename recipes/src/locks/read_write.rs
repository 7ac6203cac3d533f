//! The read-write lock.

use zk_curator::{Curator, LockKind, Result};

use super::ReentrantLock;
use super::participants::{self, Participant};
use crate::common::RecipeContext;

/// A fair lock for many readers or one writer.
///
/// ```no_run
/// use zk_curator_recipes::{Curator, InterProcessReadWriteLock, Result};
///
/// # async fn run_example(client: Curator) -> Result<()> {
/// let catalog_lock = InterProcessReadWriteLock::new(&client, "/locks/catalog")?;
/// let write_guard = catalog_lock.write_lock().acquire().await?;
/// // ... update the catalog, and then allow readers but no other writer:
/// let read_guard = write_guard.downgrade()?;
/// # Ok(())
/// # }
/// ```
///
/// Grants follow queue order, so a waiting writer blocks the readers that are later in the queue.
///
/// The read lock and the write lock are re-entrant like a
/// [`ReentrantMutex`](crate::ReentrantMutex): an owner of the read lock can acquire the read lock
/// again, and an owner of the write lock can acquire either lock. If the owner releases its last
/// write guard before its read guards, the lock is [downgraded](crate::Guard::downgrade). An owner
/// that holds only the read lock cannot acquire the write lock: the owner's read grant would block
/// that acquire, so the acquire fails immediately with
/// [`WouldDeadlock`](crate::ErrorKind::WouldDeadlock).
#[derive(Clone, Debug)]
pub struct InterProcessReadWriteLock {
    context: RecipeContext,
}

impl InterProcessReadWriteLock {
    /// Creates a read-write lock at `path`. The call performs no I/O.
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
    #[doc(alias = "lockData")]
    pub fn with_data(self, data: impl AsRef<[u8]>) -> Self {
        Self {
            context: self.context.with_data(data),
        }
    }

    /// The read lock, which readers share.
    pub fn read_lock(&self) -> ReentrantLock {
        ReentrantLock::new(self.context.clone(), LockKind::Read)
    }

    /// The write lock, which excludes readers and other writers.
    pub fn write_lock(&self) -> ReentrantLock {
        ReentrantLock::new(self.context.clone(), LockKind::Write)
    }

    /// Lists the holders and then the waiters, both readers and writers, in queue order.
    pub async fn participants(&self) -> Result<Vec<Participant>> {
        participants::list_lock_participants(&self.context).await
    }
}
