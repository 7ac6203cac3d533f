//! Spawns tasks on a session's thread, and holds the values that those tasks share.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::{Arc, Weak};

use async_executor::Executor;
use futures::FutureExt;
use parking_lot::Mutex;

pub(crate) struct TaskSpawner {
    executor: Weak<Executor<'static>>,
    /// Each task holds a clone, so the reference count determines the number of tasks.
    task_counter: Arc<()>,
    locals: Mutex<HashMap<TypeId, Arc<dyn Any + Send + Sync>>>,
}

impl TaskSpawner {
    pub fn new(executor: &Arc<Executor<'static>>) -> Self {
        Self {
            executor: Arc::downgrade(executor),
            task_counter: Arc::default(),
            locals: Mutex::default(),
        }
    }

    /// Runs `task` on the session thread. Drops `task` if the session thread has exited.
    pub fn spawn_task(&self, task: impl Future<Output = ()> + Send + 'static) {
        let task_counter = self.task_counter.clone();
        self.spawn_uncounted_task(task.map(|()| drop(task_counter)));
    }

    /// Like `spawn_task`, for a `task` that outlives its call by design, and that `task_count` must
    /// therefore not report as a leak.
    pub fn spawn_uncounted_task(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Some(executor) = self.executor.upgrade() {
            executor.spawn(task).detach();
        }
    }

    pub fn task_count(&self) -> usize {
        Arc::strong_count(&self.task_counter) - 1
    }

    /// Returns the session's single value of type `T`, which is created on first use.
    pub fn get_local<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        let mut locals = self.locals.lock();
        let value = locals
            .entry(TypeId::of::<T>())
            .or_insert_with(|| Arc::new(T::default()));
        value.clone().downcast().unwrap_or_default()
    }
}
