//! Distinguishes a node from a later node at the same path.

use crate::Stat;

/// Identifies one node. The identity includes `ctime`, because zxids repeat after the servers' data
/// is erased or restored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NodeIdentity {
    pub czxid: i64,
    ctime: i64,
}

impl From<&Stat> for NodeIdentity {
    fn from(stat: &Stat) -> Self {
        Self {
            czxid: stat.czxid,
            ctime: stat.ctime,
        }
    }
}
