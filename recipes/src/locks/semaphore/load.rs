//! Records, per session, how contended each semaphore recently was. Only performance depends on
//! these records, not correctness.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use arcstr::ArcStr;
use parking_lot::Mutex;

use crate::common::RecipeContext;

/// A recorded load older than this duration is ignored, so that a semaphore returns to the fast
/// path after contention.
const MAX_LOAD_AGE: Duration = Duration::from_secs(1);
/// The number of paths at which all records are cleared, which bounds their memory.
const MAX_PATH_COUNT: usize = 400;

/// The contention that the last acquire of a semaphore found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Load {
    /// The inner mutex had no queue. Only this state uses the fast path: when the fast path fails,
    /// its permit node briefly occupies the capacity that the first waiter needs.
    Uncontended,
    /// The inner mutex had a queue, and there was capacity for its first waiter.
    Contended,
    /// There was no capacity.
    Saturated,
}

#[derive(Default)]
pub(super) struct RecentLoads(Mutex<HashMap<ArcStr, (Load, Instant)>>);

impl RecentLoads {
    pub fn get_load(&self, context: &RecipeContext) -> Load {
        let sample = self.0.lock().get(&context.server_path).copied();
        sample
            .filter(|(_, recorded_at)| recorded_at.elapsed() < MAX_LOAD_AGE)
            .map_or(Load::Uncontended, |(load, _)| load)
    }

    pub fn record_load(&self, context: &RecipeContext, load: Load) {
        let mut loads = self.0.lock();
        if loads.len() == MAX_PATH_COUNT {
            loads.clear();
        }
        loads.insert(context.server_path.clone(), (load, Instant::now()));
    }
}
