//! Checks the recorded history and the state of idle workers. Each `find_*` function returns one
//! description for each violation.

pub mod barriers;
pub mod counter;
pub mod locks;
pub mod nodes;
pub mod resources;

use crate::history::History;

pub fn find_history_violations(history: &History) -> Vec<String> {
    [
        locks::find_violations(&history.grants),
        counter::find_violations(&history.counter_calls),
        barriers::find_early_passes(&history.barrier_sets, &history.barrier_waits),
        barriers::find_early_entries(&history.members),
        barriers::find_early_leaves(&history.members),
    ]
    .concat()
}
