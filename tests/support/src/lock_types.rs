//! Creates each lock type as a trait object, for the tests that all lock types must pass.

use std::sync::Arc;

use zk_curator_recipes::{
    Curator, Guard, InterProcessLock, InterProcessMultiLock, InterProcessMutex,
    InterProcessReadWriteLock, InterProcessSemaphore, InterProcessSemaphoreMutex, ReentrantMutex,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockType {
    Mutex,
    Reentrant,
    Read,
    Write,
    /// Acquires both permits of a two-permit semaphore, so that the lock is exclusive.
    Semaphore,
    SemaphoreMutex,
    Multi,
}

/// A shared handle to a lock of any `LockType`.
#[derive(Clone)]
pub struct AnyLock(pub Arc<dyn InterProcessLock>);

impl AnyLock {
    /// Acquires the lock in a `'static` future, which a test can spawn.
    pub fn acquire_owned(&self) -> impl Future<Output = Guard> + Send + use<> {
        let lock = self.0.clone();
        async move { lock.acquire().await.unwrap() }
    }
}

impl std::ops::Deref for AnyLock {
    type Target = dyn InterProcessLock;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl LockType {
    pub const ALL: [Self; 7] = [
        Self::Mutex,
        Self::Reentrant,
        Self::Read,
        Self::Write,
        Self::Semaphore,
        Self::SemaphoreMutex,
        Self::Multi,
    ];

    pub fn create_lock(self, client: &Curator, path: &str) -> AnyLock {
        let read_write_lock = InterProcessReadWriteLock::new(client, path).unwrap();
        AnyLock(match self {
            Self::Mutex => Arc::new(InterProcessMutex::new(client, path).unwrap()),
            Self::Reentrant => Arc::new(ReentrantMutex::new(client, path).unwrap()),
            Self::Read => Arc::new(read_write_lock.read_lock()),
            Self::Write => Arc::new(read_write_lock.write_lock()),
            Self::Semaphore => Arc::new(
                InterProcessSemaphore::new(client, path, 2)
                    .unwrap()
                    .leases(2)
                    .unwrap(),
            ),
            Self::SemaphoreMutex => {
                Arc::new(InterProcessSemaphoreMutex::new(client, path).unwrap())
            }
            Self::Multi => Arc::new(
                InterProcessMultiLock::new(client, ["a", "b"].map(|name| format!("{path}/{name}")))
                    .unwrap(),
            ),
        })
    }

    /// Returns an exclusive lock type that conflicts with `self`.
    pub fn conflicting_type(self) -> Self {
        if self == Self::Read {
            Self::Write
        } else {
            self
        }
    }
}

/// Generates one test for each listed `async fn(LockType)` and each lock type.
#[macro_export]
macro_rules! test_every_lock_type {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            $crate::test_every_lock_type!(@ $test:
                mutex Mutex, reentrant Reentrant, read Read, write Write,
                semaphore Semaphore, semaphore_mutex SemaphoreMutex, multi Multi);
        }
    )*};
    (@ $test:ident: $($name:ident $lock_type:ident),*) => {$(
        #[tokio::test]
        async fn $name() {
            super::$test($crate::LockType::$lock_type).await;
        }
    )*};
}
