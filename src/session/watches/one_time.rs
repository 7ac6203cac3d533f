//! Decides when a one-time watch fires, if the server's own event does not fire the watch.

use crate::driver::WatchEvent;
use crate::types::Stat;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WatchInterest {
    /// The equivalent of `Data` for an owned node. The watch is restored first, because it reports
    /// a lost lock.
    OwnNode,
    Data,
    Children,
}

impl WatchInterest {
    pub fn change_event(self) -> WatchEvent {
        match self {
            Self::OwnNode | Self::Data => WatchEvent::DataChanged,
            Self::Children => WatchEvent::ChildrenChanged,
        }
    }

    fn take_snapshot(self, stat: &Stat) -> NodeSnapshot {
        let (change_zxid, child_count) = match self {
            Self::OwnNode | Self::Data => (stat.mzxid, 0),
            // Creates stop advancing `pzxid` once the parent's sequence counter has overflowed.
            Self::Children => (stat.pzxid, stat.num_children),
        };
        NodeSnapshot {
            czxid: stat.czxid,
            change_zxid,
            child_count,
        }
    }
}

/// The struct is packed, because alignment would add 16 bytes of padding to every watch.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(Rust, packed)]
pub(super) struct NodeSnapshot {
    czxid: i64,
    change_zxid: i64,
    child_count: i32,
}

/// The events of a persistent watch that arrived while a read was in flight. Their order relative
/// to the response is unknown, because `zookeeper-client` delivers them on another channel.
#[derive(Clone, Copy, Default)]
pub(super) struct ConcurrentEvents {
    was_created: bool,
    was_changed: bool,
    is_deleted: bool,
}

#[derive(Clone, Copy)]
pub(super) enum WatchPhase {
    Reading(ConcurrentEvents),
    Missing,
    Existing(NodeSnapshot),
    Fired(WatchEvent),
}

impl WatchPhase {
    pub fn is_waiting(self) -> bool {
        matches!(self, Self::Missing | Self::Existing(_))
    }

    /// Applies an `event` of a persistent watch on the same node.
    pub fn apply_event(self, interest: WatchInterest, event: WatchEvent) -> Self {
        let is_change = event == WatchEvent::Deleted || event == interest.change_event();
        match self {
            Self::Reading(events) if event == WatchEvent::Created => {
                Self::Reading(ConcurrentEvents {
                    was_created: true,
                    is_deleted: false,
                    ..events
                })
            }
            Self::Reading(events) if is_change => {
                let is_deleted = event == WatchEvent::Deleted;
                Self::Reading(ConcurrentEvents {
                    was_changed: true,
                    is_deleted,
                    ..events
                })
            }
            Self::Missing if event == WatchEvent::Created => Self::Fired(event),
            Self::Existing(_) if is_change => Self::Fired(event),
            _ => self,
        }
    }

    /// Applies the `stat` from the first read, or from a read that restores the watch.
    pub fn apply_read(self, interest: WatchInterest, stat: Option<&Stat>) -> Self {
        match (self, stat.map(|stat| interest.take_snapshot(stat))) {
            (Self::Fired(_), _) | (Self::Missing, None) => self,
            (Self::Reading(events), None) if !events.was_created => Self::Missing,
            (Self::Reading(_), None) | (Self::Missing, Some(_)) => Self::Fired(WatchEvent::Created),
            (
                Self::Reading(ConcurrentEvents {
                    is_deleted: true, ..
                }),
                Some(_),
            )
            | (Self::Existing(_), None) => Self::Fired(WatchEvent::Deleted),
            (Self::Reading(events), Some(snapshot)) if !events.was_changed => {
                Self::Existing(snapshot)
            }
            (Self::Existing(previous_snapshot), Some(snapshot))
                if previous_snapshot == snapshot =>
            {
                self
            }
            (Self::Reading(_) | Self::Existing(_), Some(_)) => Self::Fired(interest.change_event()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::test_runner::{Config as ProptestConfig, RngSeed};
    use proptest::{collection, prop_assert, proptest, sample};

    use super::{ConcurrentEvents, WatchInterest, WatchPhase};
    use crate::driver::WatchEvent;
    use crate::types::Stat;

    /// A change to an existing node. A missing node is always created.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    enum Change {
        Write,
        Delete,
    }

    const CHANGES: [Change; 2] = [Change::Write, Change::Delete];

    /// Applies `change` to the node that `stat` describes, and returns the resulting event.
    fn change_node(stat: &mut Option<Stat>, change: Change) -> WatchEvent {
        match stat.take() {
            Some(_) if change == Change::Delete => WatchEvent::Deleted,
            Some(previous_stat) => {
                *stat = Some(Stat {
                    mzxid: previous_stat.mzxid + 1,
                    ..previous_stat
                });
                WatchEvent::DataChanged
            }
            None => {
                *stat = Some(Stat {
                    czxid: 1,
                    mzxid: 1,
                    pzxid: 1,
                    ctime: 0,
                    mtime: 0,
                    version: 0,
                    cversion: 0,
                    aversion: 0,
                    ephemeral_owner: 0,
                    data_length: 0,
                    num_children: 0,
                });
                WatchEvent::Created
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        /// The server processes the read between two series of changes, whose events all arrive
        /// before the response is handled.
        #[test]
        fn watch_reports_every_change_and_no_false_deletion_with_concurrent_events(
            exists_initially: bool,
            changes_before_read in collection::vec(sample::select(&CHANGES[..]), 0..4),
            changes_after_read in collection::vec(sample::select(&CHANGES[..]), 0..4),
        ) {
            let mut stat = None;
            if exists_initially {
                change_node(&mut stat, Change::Write);
            }
            let mut phase = WatchPhase::Reading(ConcurrentEvents::default());
            let mut apply_changes = |stat: &mut Option<Stat>, changes: &[Change]| {
                for &change in changes {
                    phase = phase.apply_event(WatchInterest::Data, change_node(stat, change));
                }
            };
            apply_changes(&mut stat, &changes_before_read);
            let read_stat = stat;
            apply_changes(&mut stat, &changes_after_read);
            match phase.apply_read(WatchInterest::Data, read_stat.as_ref()) {
                WatchPhase::Fired(WatchEvent::Deleted) => {
                    prop_assert!(read_stat.is_some() && stat.is_none());
                }
                WatchPhase::Fired(_) => {
                    prop_assert!(changes_before_read.len() + changes_after_read.len() > 0);
                }
                _ => prop_assert!(changes_after_read.is_empty()),
            }
        }
    }
}
