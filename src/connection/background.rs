//! The thread that runs a client's background recipes, independently of the caller's runtime.

use std::sync::Arc;

use futures::channel::mpsc::{UnboundedSender, unbounded};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;

use crate::error::Result;
use crate::threads::spawn_client_thread;

/// The thread starts with the first task. Dropping `BackgroundThread` ends the thread and drops its
/// tasks.
#[derive(Default)]
pub(super) struct BackgroundThread {
    task_sender: Mutex<Option<UnboundedSender<BoxFuture<'static, ()>>>>,
    /// Each task holds a clone, so the reference count determines the number of tasks.
    task_counter: Arc<()>,
}

impl BackgroundThread {
    pub fn spawn_task(&self, task: BoxFuture<'static, ()>) -> Result<()> {
        let mut task_sender = self.task_sender.lock();
        let task_sender = match &mut *task_sender {
            Some(task_sender) => task_sender,
            None => task_sender.insert(start_thread()?),
        };
        let task_counter = self.task_counter.clone();
        // The send cannot fail, because the receiver exists for as long as `task_sender` does.
        let _ = task_sender.unbounded_send(task.map(|()| drop(task_counter)).boxed());
        Ok(())
    }

    pub fn task_count(&self) -> usize {
        Arc::strong_count(&self.task_counter) - 1
    }
}

fn start_thread() -> Result<UnboundedSender<BoxFuture<'static, ()>>> {
    let (task_sender, task_receiver) = unbounded();
    spawn_client_thread("zk-background", || {
        // The executor catches a task's panic, so the other tasks continue.
        let executor = async_executor::Executor::new();
        let spawn_tasks = task_receiver.for_each(async |task| executor.spawn(task).detach());
        futures::executor::block_on(executor.run(spawn_tasks));
    })?;
    Ok(task_sender)
}
