//! Records the newest zxid that a session has observed in a stat.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::path::NodePath;
use crate::types::Stat;

#[derive(Default)]
pub(crate) struct ObservedZxids {
    newest_zxid: AtomicI64,
    newest_change: Mutex<Option<ObservedChange>>,
}

/// A change that every server with the session's history has applied.
///
/// Zxids only increase, and a delete advances the parent's `pzxid`. On such a server, the node at
/// `path`, or else its nearest existing ancestor, has therefore changed at `zxid` or later.
#[derive(Clone)]
pub(crate) struct ObservedChange {
    pub path: NodePath,
    pub zxid: i64,
}

pub(crate) fn get_last_change_zxid(stat: &Stat) -> i64 {
    stat.mzxid.max(stat.pzxid)
}

impl ObservedZxids {
    /// Returns a zxid that is lower than the zxid of any write sent after this call.
    pub fn newest_zxid(&self) -> i64 {
        self.newest_zxid.load(Relaxed)
    }

    pub fn newest_change(&self) -> Option<ObservedChange> {
        self.newest_change.lock().clone()
    }

    pub fn record_stat(&self, path: &NodePath, stat: &Stat) {
        let zxid = get_last_change_zxid(stat);
        // Each server sets the zxids of `/zookeeper/config` itself, without a transaction.
        if self.newest_zxid.fetch_max(zxid, Relaxed) < zxid
            && !path.server_path().starts_with("/zookeeper/")
        {
            *self.newest_change.lock() = Some(ObservedChange {
                path: path.clone(),
                zxid,
            });
        }
    }
}
