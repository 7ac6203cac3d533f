//! Records which parents a session has used or deleted, to predict whether a parent exists.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use crate::clock;
use crate::path::NodePath;
use crate::session::context::CONTAINER_IDLE_TIMEOUT;

const MIN_NEW_PARENT_COUNT: usize = 32;
const TABLE_SIZE: usize = 1024;

pub(crate) struct RecentParents {
    /// A fixed-size table of path hashes, so that memory does not grow with the number of paths. A
    /// collision costs one unnecessary speculative create.
    table: Mutex<Vec<ParentEntry>>,
    new_parent_count: AtomicUsize,
}

#[derive(Clone, Copy)]
struct ParentEntry {
    path_hash: u64,
    access: LastAccess,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum LastAccess {
    Unknown,
    UsedAt(Duration),
    Deleted,
}

impl Default for RecentParents {
    fn default() -> Self {
        Self {
            table: Mutex::new(vec![
                ParentEntry {
                    path_hash: 0,
                    access: LastAccess::Unknown
                };
                TABLE_SIZE
            ]),
            new_parent_count: AtomicUsize::new(0),
        }
    }
}

impl LastAccess {
    /// A container is kept for `CONTAINER_IDLE_TIMEOUT`, so a container that was used within that
    /// timeout very likely still exists.
    fn is_recent(self) -> bool {
        matches!(self, Self::UsedAt(used_at) if clock::now() < used_at + CONTAINER_IDLE_TIMEOUT)
    }
}

impl RecentParents {
    /// Whether the last `MIN_NEW_PARENT_COUNT` parents that this session started to use were new.
    pub(super) fn are_all_parents_new(&self) -> bool {
        self.new_parent_count.load(Relaxed) >= MIN_NEW_PARENT_COUNT
    }

    pub(super) fn increment_new_parent_count(&self) {
        let incremented_count = MIN_NEW_PARENT_COUNT.min(self.new_parent_count.load(Relaxed) + 1);
        self.new_parent_count.store(incremented_count, Relaxed);
    }

    pub(super) fn reset_new_parent_count(&self) {
        self.new_parent_count.store(0, Relaxed);
    }

    /// Records a use of `parent`, and returns whether its previous use was within
    /// `CONTAINER_IDLE_TIMEOUT`.
    pub(super) fn mark_parent_used(&self, parent: &NodePath) -> bool {
        self.update_entry(parent.server_path(), |_| {
            Some(LastAccess::UsedAt(clock::now()))
        })
        .is_recent()
    }

    pub fn is_recently_used(&self, server_path: &str) -> bool {
        self.update_entry(server_path, |_| None).is_recent()
    }

    pub fn mark_parent_deleted(&self, server_path: &str) {
        self.update_entry(server_path, |_| Some(LastAccess::Deleted));
    }

    /// Returns whether this client has deleted `parent`, and clears that mark.
    pub(super) fn take_deleted_mark(&self, parent: &NodePath) -> bool {
        let clear_deleted_mark =
            |access| (access == LastAccess::Deleted).then_some(LastAccess::Unknown);
        self.update_entry(parent.server_path(), clear_deleted_mark) == LastAccess::Deleted
    }

    /// Returns the entry for `server_path`, and replaces it if `get_replacement` returns a value.
    fn update_entry(
        &self,
        server_path: &str,
        get_replacement: impl FnOnce(LastAccess) -> Option<LastAccess>,
    ) -> LastAccess {
        let path_hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(server_path);
        let mut table = self.table.lock();
        let index = path_hash as usize % table.len();
        let previous_access = if table[index].path_hash == path_hash {
            table[index].access
        } else {
            LastAccess::Unknown
        };
        if let Some(access) = get_replacement(previous_access) {
            table[index] = ParentEntry { path_hash, access };
        }
        previous_access
    }
}
