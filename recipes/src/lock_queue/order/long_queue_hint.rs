//! Defers the listing of a long queue, where the listing is most of a grant's cost.
//!
//! A contender that queues within `TRIGGER_DISTANCE` after a known exclusive node cannot be granted
//! before that node is deleted. The contender can therefore wait for that deletion and list only
//! once. That listing shows the contender's last two predecessors, early enough to watch them.

use std::ops::RangeInclusive;

use zk_curator::LockName;

use super::{Entry, is_exclusive};

const MIN_LONG_QUEUE_LENGTH: usize = 32;
/// Distance, in sequence numbers, to the node whose deletion triggers the listing. Below the
/// minimum, the listing delays the grant. The maximum bounds the number of waiters that one release
/// wakes.
const TRIGGER_DISTANCE: RangeInclusive<u64> = 3..=8;

/// The last exclusive entries of the latest listing, in order. The hint is empty if that listing
/// had fewer than `MIN_LONG_QUEUE_LENGTH` entries.
#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub(super) struct LongQueueHint(Box<[Entry]>);

impl LongQueueHint {
    pub fn from_listing(listing: &[Entry]) -> Self {
        let Some(last_rank) = listing
            .iter()
            .map(|entry| entry.rank)
            .max()
            .filter(|_| listing.len() >= MIN_LONG_QUEUE_LENGTH)
        else {
            return Self::default();
        };
        let is_exclusive_at_tail = |entry: &&Entry| {
            last_rank - entry.rank < *TRIGGER_DISTANCE.start() && is_exclusive(entry.kind())
        };
        let mut entries: Box<[_]> = listing
            .iter()
            .filter(is_exclusive_at_tail)
            .cloned()
            .collect();
        entries.sort_unstable();
        Self(entries)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn find_listing_trigger(&self, contender_entry: &Entry) -> Option<Entry> {
        self.0
            .iter()
            .rfind(|entry| {
                TRIGGER_DISTANCE.contains(&contender_entry.rank.saturating_sub(entry.rank))
            })
            .cloned()
    }

    /// Clears the hint if `name` is one of its entries, because the queue is then no longer known
    /// to be long.
    pub fn handle_node_deleted(&mut self, name: &LockName) {
        if self.0.iter().any(|entry| entry.name == *name) {
            *self = Self::default();
        }
    }
}
