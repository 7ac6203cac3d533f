//! A mutex that is implemented as a semaphore with one permit.

use zk_curator::{Curator, Result};

use super::interface::{impl_lock_methods, impl_lock_trait};
use super::{InterProcessSemaphore, Participant};
use crate::Guard;
use crate::common::Deadline;

/// A fair mutex that uses the nodes of a semaphore with one lease, like Java Curator's class of
/// this name.
///
/// Use this mutex to share a path with the Java class. This mutex does **not** exclude an
/// [`InterProcessMutex`](crate::InterProcessMutex) on the same path. In all other cases prefer
/// `InterProcessMutex`: neither mutex is re-entrant, and `InterProcessMutex` has a lower latency
/// from a release to the next grant.
#[derive(Clone, Debug)]
pub struct InterProcessSemaphoreMutex(InterProcessSemaphore);

impl InterProcessSemaphoreMutex {
    /// Creates a mutex at `path`. The call performs no I/O.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `path` is invalid.
    pub fn new(client: &Curator, path: impl AsRef<str>) -> Result<Self> {
        InterProcessSemaphore::new(client, path, 1).map(Self)
    }

    /// Sets `data` as the data of this lock's lease nodes, which
    /// [`participants`](Self::participants) returns.
    #[must_use]
    pub fn with_data(self, data: impl AsRef<[u8]>) -> Self {
        Self(self.0.with_data(data))
    }

    /// Lists the holder, and then the first waiter or waiters; see
    /// [`InterProcessSemaphore::participants`].
    pub async fn participants(&self) -> Result<Vec<Participant>> {
        self.0.participants().await
    }

    fn acquire_with_deadline(&self, deadline: Deadline) -> impl Future<Output = Result<Guard>> {
        self.0.acquire_with_deadline(deadline)
    }

    impl_lock_methods!(acquire_with_deadline);
}

impl_lock_trait!(InterProcessSemaphoreMutex, 0.permits_context);
