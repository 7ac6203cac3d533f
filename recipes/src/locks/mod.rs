//! The lock recipes. Each recipe adds a node name and a blocking rule to `lock_queue`.

mod interface;
mod multi;
mod mutex;
pub(crate) mod participants;
mod read_write;
mod reentrant;
mod semaphore;
mod semaphore_mutex;

pub use self::interface::InterProcessLock;
pub use self::multi::InterProcessMultiLock;
pub use self::mutex::InterProcessMutex;
pub use self::participants::{Participant, request_revocation};
pub use self::read_write::InterProcessReadWriteLock;
pub use self::reentrant::{ReentrantLock, ReentrantMutex};
pub use self::semaphore::InterProcessSemaphore;
pub use self::semaphore_mutex::InterProcessSemaphoreMutex;
