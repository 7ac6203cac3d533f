//! The entries of a queue, their order, and the rule that determines whether one entry blocks
//! another.

use zk_curator::{LockKind, LockName};

/// An offset above every sequence number, so that a node with an overflowed name ranks after all
/// other nodes.
const OVERFLOW_RANK_OFFSET: u64 = 1 << 31;

pub(crate) fn is_exclusive(kind: LockKind) -> bool {
    !matches!(kind, LockKind::Read | LockKind::Lease)
}

/// Whether a lock node of `earlier_kind` blocks a later node of `later_kind`. A contender can be
/// granted once no earlier node blocks it.
pub(crate) fn is_blocking(earlier_kind: LockKind, later_kind: LockKind) -> bool {
    is_exclusive(earlier_kind) || is_exclusive(later_kind)
}

/// Identifies an entry: no two nodes have the same rank and kind at the same time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct EntryKey {
    rank: u64,
    kind: u8,
}

impl EntryKey {
    /// Identifies the watch on the parent's children among the watches on entries.
    pub const PARENT: Self = Self {
        rank: u64::MAX,
        kind: u8::MAX,
    };
}

/// A node's name and its rank, which orders the queue.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Entry {
    pub rank: u64,
    pub name: LockName,
}

impl Entry {
    /// The rank is the sequence number of `name`. `czxid` is used only after the parent's sequence
    /// counter has overflowed.
    pub fn new(name: LockName, czxid: i64) -> Self {
        let rank = match name.is_overflowed() {
            true => OVERFLOW_RANK_OFFSET + czxid.unsigned_abs(),
            false => name.sequence().unsigned_abs().into(),
        };
        Self { rank, name }
    }

    pub fn key(&self) -> EntryKey {
        EntryKey {
            rank: self.rank,
            kind: self.kind() as u8,
        }
    }

    pub fn kind(&self) -> LockKind {
        self.name.kind()
    }
}
