//! Runs `stateright`'s exhaustive breadth-first search, and asserts the search result.

use std::fmt::Debug;
use std::hash::Hash;

use stateright::{Checker, HasDiscoveries, Model};

/// Returns `default_bound`, or `large_bound` if the environment sets `LARGE_MODEL`.
pub fn select_bound<T>(default_bound: T, large_bound: T) -> T {
    match std::env::var_os("LARGE_MODEL") {
        Some(_) => large_bound,
        None => default_bound,
    }
}

/// A model that `stateright` can search, and whose counterexamples can be printed.
pub trait CheckedModel:
    Model<State: Clone + Debug + Hash + PartialEq + Send + Sync, Action: Clone + Debug + PartialEq>
    + Send
    + Sync
    + 'static
{
    /// Asserts that every `always` property holds in every reachable state, and that every
    /// `sometimes` property holds in at least one state.
    fn assert_properties(self) {
        let checker = search_states(self);
        checker.assert_properties();
        println!("{} states", checker.unique_state_count());
    }

    /// Asserts that a reachable state violates the property `property_name`, and prints the
    /// shortest path to a violating state.
    fn assert_violation(self, property_name: &'static str) {
        let path = search_states(self).assert_any_discovery(property_name);
        println!("{property_name} is violated by {:?}", path.into_actions());
    }
}

fn search_states<M: CheckedModel>(model: M) -> impl Checker<M> {
    let builder = model.checker().finish_when(HasDiscoveries::AnyFailures);
    builder.spawn_bfs().join()
}
