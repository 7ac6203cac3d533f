//! Bounds the memory of long-lived collections, in amortized constant time.

use std::collections::HashMap;
use std::hash::Hash;

/// The number of unused slots that `shrink_map_if_sparse` allows, so that a small map is never
/// reallocated.
const SPARE_CAPACITY: usize = 256;

/// Appends `item` to `items`. The items for which `should_retain` is false are removed only before
/// `items` would reallocate, which takes amortized constant time.
pub(crate) fn push_and_prune<T>(
    items: &mut Vec<T>,
    item: T,
    should_retain: impl FnMut(&T) -> bool,
) {
    if items.len() == items.capacity() {
        items.retain(should_retain);
        items.reserve(items.len());
    }
    items.push(item);
}

/// Frees the unused capacity of `map` once `map.capacity()` exceeds
/// `4 * map.len() + SPARE_CAPACITY`.
pub(crate) fn shrink_map_if_sparse<K: Eq + Hash, V>(map: &mut HashMap<K, V>) {
    if map.capacity() > 4 * map.len() + SPARE_CAPACITY {
        map.shrink_to_fit();
    }
}
