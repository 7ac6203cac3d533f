//! Reads the participants of any kind of lock or election at a path.

use zk_curator_recipes::{
    Curator, InterProcessMutex, InterProcessSemaphore, LeaderObserver, Participant, Result, path,
};

/// Returns the holders and waiters at `path`, in queue order for each kind of recipe.
pub async fn read_queue(client: &Curator, path: &str) -> Result<Vec<Participant>> {
    let mutex = InterProcessMutex::new(client, path)?;
    let latch_observer = LeaderObserver::of_latches(client, path)?;
    let (lock_queue, latch_queue, semaphore_queue) = futures::try_join!(
        mutex.participants(),
        latch_observer.participants(),
        read_semaphore_queue(client, path)
    )?;
    Ok([lock_queue, latch_queue, semaphore_queue].concat())
}

/// Returns the holders of the semaphore at `path`, followed by its waiters.
///
/// The maximum permit count is not stored in ZooKeeper, so the holders cannot be derived from that
/// count. Instead, a permit node is classified as pending if its creator is the first waiter on the
/// inner mutex.
async fn read_semaphore_queue(client: &Curator, path: &str) -> Result<Vec<Participant>> {
    let mut permits = InterProcessSemaphore::new(client, path, usize::MAX)?
        .participants()
        .await?;
    if permits.is_empty() {
        return Ok(permits);
    }
    let mut waiters = InterProcessMutex::new(client, path::join(path, "locks"))?
        .participants()
        .await?;
    if let Some(first_waiter) = waiters.first() {
        // Only a permit node that is newer than the mutex node of `first_waiter` is pending. Older
        // permit nodes of the same session were granted to other callers.
        let is_last_permit_pending = permits.last().is_some_and(|permit| {
            permit.session_id == first_waiter.session_id && permit.token > first_waiter.token
        });
        permits.truncate(permits.len() - usize::from(is_last_permit_pending));
    }
    waiters
        .iter_mut()
        .for_each(|waiter| waiter.is_holder = false);
    Ok([permits, waiters].concat())
}
