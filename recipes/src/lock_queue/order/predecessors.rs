//! Selects the nodes of other sessions that a waiter watches.

use zk_curator::LockKind;

use super::{Entry, is_blocking, is_exclusive};

/// Readers and permits are released in any order, so a waiter watches all such nodes that directly
/// precede it, up to this number.
pub(super) const MAX_WATCHED_PREDECESSORS: usize = 8;

pub(super) struct Predecessors {
    /// The predecessors to watch, nearest first.
    pub entries_to_watch: Vec<Entry>,
    /// Whether there are more distant predecessors, whose deletion only a listing shows.
    pub has_more_entries: bool,
}

/// An exclusive waiter watches its two nearest exclusive predecessors. When the farther predecessor
/// is deleted, a listing confirms that only the nearer predecessor remains, while the latter still
/// holds the lock. The grant itself then needs no listing. The first `MAX_WATCHED_PREDECESSORS`
/// readers after a writer also watch two exclusive predecessors; if all readers did, one release
/// could wake an unbounded number of readers.
pub(super) fn select_lock_predecessors(earlier_entries: &[Entry], kind: LockKind) -> Predecessors {
    let mut predecessors = earlier_entries
        .iter()
        .rev()
        .filter(|earlier_entry| is_blocking(earlier_entry.kind(), kind));
    let is_near_exclusive = earlier_entries
        .iter()
        .rev()
        .take(MAX_WATCHED_PREDECESSORS)
        .any(|earlier_entry| is_exclusive(earlier_entry.kind()));
    let mut remaining_exclusive_count = if is_exclusive(kind) || is_near_exclusive {
        2
    } else {
        1
    };
    let mut entries_to_watch = Vec::new();
    while remaining_exclusive_count > 0
        && entries_to_watch.len() < MAX_WATCHED_PREDECESSORS
        && let Some(predecessor) = predecessors.next()
    {
        remaining_exclusive_count -= usize::from(is_exclusive(predecessor.kind()));
        entries_to_watch.push(predecessor.clone());
    }
    Predecessors {
        entries_to_watch,
        has_more_entries: predecessors.next().is_some(),
    }
}

/// One of a permit's `permit_limit` nearest predecessors must be deleted before its grant. The
/// waiter watches one more predecessor, so that the grant needs no listing.
///
/// Returns `None` if those nodes exceed `MAX_WATCHED_PREDECESSORS`, because one watch on the parent
/// then costs less. This exception does not apply if `earlier_entries` has at least
/// `2 * permit_limit` entries, where a watch on the parent would make each release wake every
/// waiter.
pub(super) fn select_permit_predecessors(
    earlier_entries: &[Entry],
    permit_limit: usize,
) -> Option<Predecessors> {
    let watch_count = earlier_entries.len().min(permit_limit.saturating_add(1));
    let has_many_predecessors = earlier_entries.len() / 2 >= permit_limit;
    (watch_count <= MAX_WATCHED_PREDECESSORS || has_many_predecessors).then(|| Predecessors {
        entries_to_watch: earlier_entries
            .iter()
            .rev()
            .take(watch_count)
            .cloned()
            .collect(),
        has_more_entries: watch_count < earlier_entries.len(),
    })
}
