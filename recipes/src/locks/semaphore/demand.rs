//! Counts the permits that one session's attempts are requesting. Only performance depends on these
//! counts, not correctness.

use std::collections::HashMap;

use arcstr::ArcStr;
use parking_lot::Mutex;

use crate::common::{RecipeContext, shrink_map_if_sparse};

#[derive(Clone, Copy)]
pub(super) enum Stage {
    FastPath,
    /// The attempt waits for the inner mutex, or holds it.
    Mutex,
    /// The attempt has exchanged its mutex node for a permit node.
    Exchanged,
}

/// The number of requested permits of one semaphore in each `Stage`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Demand([u32; 3]);

impl Demand {
    pub fn count_permits(self, stage: Stage) -> usize {
        self.0[stage as usize] as usize
    }

    pub fn count_all_permits(self) -> usize {
        self.0
            .into_iter()
            .map(|permit_count| permit_count as usize)
            .sum()
    }
}

/// The `Demand` of each semaphore that has an attempt, keyed by its server path.
#[derive(Default)]
pub(super) struct Demands(Mutex<HashMap<ArcStr, Demand>>);

impl Demands {
    pub fn get_demand(&self, context: &RecipeContext) -> Demand {
        self.0
            .lock()
            .get(&context.server_path)
            .copied()
            .unwrap_or_default()
    }

    pub fn count_semaphores(&self) -> usize {
        self.0.lock().len()
    }

    pub fn update_count(
        &self,
        context: &RecipeContext,
        stage: Stage,
        update: impl FnOnce(u32) -> u32,
    ) {
        let mut demands = self.0.lock();
        let demand = demands.entry(context.server_path.clone()).or_default();
        demand.0[stage as usize] = update(demand.0[stage as usize]);
        if *demand == Demand::default() {
            demands.remove(&context.server_path);
            shrink_map_if_sparse(&mut demands);
        }
    }
}
