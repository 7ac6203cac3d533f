//! Limits the total size of a session's ephemeral paths to the size that the servers can delete in
//! one transaction.
//!
//! Closing a session lists all of its ephemeral nodes in one transaction. A transaction above the
//! servers' `jute.maxbuffer` can cause the whole ensemble to fail.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;

use super::size::{LENGTH_PREFIX_SIZE, SEQUENCE_SIZE};
use super::{Reply, RequestKind, RequestQueue, RequestSpec};
use crate::error::{Error, ErrorKind, Result};
use crate::path::NodePath;
use crate::types::Stat;

/// An upper bound on the size of the header of the transaction that closes a session.
const TRANSACTION_HEADER_SIZE: usize = 256;
/// The placeholder czxid of a node that a recount has found, or whose create returned no stat.
const UNKNOWN_CZXID: i64 = -1;

fn measure_encoded_path(path: &str) -> usize {
    LENGTH_PREFIX_SIZE + path.len()
}

pub(crate) struct Ephemerals(Mutex<EphemeralIndex>);

#[derive(Default)]
struct EphemeralIndex {
    czxids: HashMap<Arc<str>, i64>,
    total_size: usize,
    max_total_size: usize,
    /// Whether a create has failed since the last recount. If that create was unacknowledged, its
    /// node may exist without being counted.
    needs_recount: bool,
}

impl Ephemerals {
    pub fn new(max_request_size: usize) -> Self {
        Self(Mutex::new(EphemeralIndex {
            max_total_size: max_request_size.saturating_sub(TRANSACTION_HEADER_SIZE),
            ..EphemeralIndex::default()
        }))
    }

    /// Returns whether a recount is needed, and clears `needs_recount`.
    pub fn take_recount_flag(&self) -> bool {
        std::mem::take(&mut self.0.lock().needs_recount)
    }

    pub(super) fn reserve_capacity(&self, path: &NodePath) -> Result<Reservation<'_>> {
        let reserved_size = measure_encoded_path(path.server_path()) + SEQUENCE_SIZE;
        let mut index = self.0.lock();
        if index.total_size + reserved_size > index.max_total_size {
            let error_message = format!(
                "this session's ephemeral paths would total {} bytes, but max_request_size allows \
                 at most {}; use shorter paths or a second client",
                index.total_size + reserved_size,
                index.max_total_size
            );
            return Err(Error::new(
                ErrorKind::LimitExceeded,
                "create",
                path.client_path(),
                error_message,
            ));
        }
        index.total_size += reserved_size;
        Ok(Reservation {
            ephemerals: self,
            reserved_size,
            is_confirmed: false,
        })
    }

    pub fn for_each_path(&self, visit_path: impl FnMut(&Arc<str>)) {
        self.0.lock().czxids.keys().for_each(visit_path);
    }

    /// Records the node at `path` as owned by this session. Returns `false` if the node was already
    /// recorded with the same `czxid`.
    pub fn record_node(&self, path: &NodePath, czxid: i64) -> bool {
        let mut index = self.0.lock();
        let previous_czxid = index.czxids.insert(path.shared_server_path(), czxid);
        if previous_czxid.is_none() {
            index.total_size += measure_encoded_path(path.server_path());
        }
        previous_czxid != Some(czxid)
    }

    pub fn find_czxid(&self, path: &NodePath) -> Option<i64> {
        self.0.lock().czxids.get(path.server_path()).copied()
    }

    /// Returns the same czxid as `find_czxid`, or `None` if that czxid is `UNKNOWN_CZXID`.
    pub fn find_known_czxid(&self, path: &NodePath) -> Option<i64> {
        self.find_czxid(path)
            .filter(|czxid| *czxid != UNKNOWN_CZXID)
    }

    pub fn remove_node(&self, path: &NodePath) {
        let mut index = self.0.lock();
        if index.czxids.remove(path.server_path()).is_some() {
            index.total_size -= measure_encoded_path(path.server_path());
        }
    }

    /// Replaces the recorded nodes with the nodes at `live_paths`, and keeps the known czxids.
    fn replace_paths(&self, live_paths: HashSet<String>) {
        let EphemeralIndex {
            czxids, total_size, ..
        } = &mut *self.0.lock();
        for (deleted_path, _) in czxids.extract_if(|path, _| !live_paths.contains(&**path)) {
            *total_size -= measure_encoded_path(&deleted_path);
        }
        for path in live_paths {
            czxids.entry(path.into()).or_insert_with_key(|path| {
                *total_size += measure_encoded_path(path);
                UNKNOWN_CZXID
            });
        }
    }
}

/// The capacity that is reserved for a node whose create is in flight.
pub(super) struct Reservation<'a> {
    ephemerals: &'a Ephemerals,
    reserved_size: usize,
    is_confirmed: bool,
}

impl Reservation<'_> {
    /// Replaces the reservation with the node that was created at `path`.
    pub fn confirm_create(mut self, path: &NodePath, stat: Option<&Stat>) {
        self.ephemerals
            .record_node(path, stat.map_or(UNKNOWN_CZXID, |stat| stat.czxid));
        self.is_confirmed = true;
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let mut index = self.ephemerals.0.lock();
        index.total_size -= self.reserved_size;
        index.needs_recount |= !self.is_confirmed;
    }
}

/// Reads the session's ephemeral nodes from the server. Other clients may have deleted recorded
/// nodes, and unacknowledged creates may have added unrecorded nodes.
pub(crate) fn recount_ephemerals(queue: &Arc<RequestQueue>) -> Reply<()> {
    let root = NodePath::new("", "/");
    let kind = RequestKind::SizedRead(queue.ephemerals().0.lock().total_size);
    let spec = RequestSpec::new("list the ephemeral nodes under", &root, kind);
    queue.queue_request(spec, async |context| {
        let live_paths = context.client.list_ephemerals().await?;
        context
            .queue
            .ephemerals()
            .replace_paths(live_paths.into_iter().collect());
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::{Ephemerals, SEQUENCE_SIZE, TRANSACTION_HEADER_SIZE, UNKNOWN_CZXID};
    use crate::error::ErrorKind;
    use crate::path::NodePath;

    const TOTAL_CAPACITY: usize = 100;
    /// The size of a path of two characters, with its length prefix, in a transaction.
    const ENCODED_PATH_SIZE: usize = size_of::<i32>() + 2;

    fn create_ephemerals() -> Ephemerals {
        Ephemerals::new(TRANSACTION_HEADER_SIZE + TOTAL_CAPACITY)
    }

    fn create_path(path: &str) -> NodePath {
        NodePath::new("", path)
    }

    /// Asserts that the longest path that `ephemerals` accepts occupies `expected_capacity` bytes.
    #[track_caller]
    fn assert_capacity(ephemerals: &Ephemerals, expected_capacity: usize) {
        let find_error_kind = |encoded_size: usize| {
            let name = "n".repeat(encoded_size - size_of::<i32>() - SEQUENCE_SIZE - "/".len());
            let result = ephemerals.reserve_capacity(&create_path(&format!("/{name}")));
            result.err().map(|error| error.kind())
        };
        assert_eq!(find_error_kind(expected_capacity), None);
        assert_eq!(
            find_error_kind(expected_capacity + 1),
            Some(ErrorKind::LimitExceeded)
        );
    }

    #[test]
    fn capacity_counts_reservations_and_recorded_nodes() {
        let ephemerals = create_ephemerals();
        let path = create_path("/a");
        assert_capacity(&ephemerals, TOTAL_CAPACITY);
        let reservation = ephemerals.reserve_capacity(&path).unwrap();
        assert_capacity(
            &ephemerals,
            TOTAL_CAPACITY - ENCODED_PATH_SIZE - SEQUENCE_SIZE,
        );
        reservation.confirm_create(&path, None);
        assert_capacity(&ephemerals, TOTAL_CAPACITY - ENCODED_PATH_SIZE);
        for _ in 0..2 {
            ephemerals.remove_node(&path);
            assert_capacity(&ephemerals, TOTAL_CAPACITY);
        }
    }

    #[test]
    fn node_is_recorded_once_per_czxid_and_counted_once_per_path() {
        let ephemerals = create_ephemerals();
        let path = create_path("/a");
        assert!(ephemerals.record_node(&path, 5));
        assert!(!ephemerals.record_node(&path, 5));
        assert!(ephemerals.record_node(&path, 6));
        assert_eq!(ephemerals.find_czxid(&path), Some(6));
        assert_capacity(&ephemerals, TOTAL_CAPACITY - ENCODED_PATH_SIZE);
    }

    #[test]
    fn recount_is_requested_once_after_unconfirmed_create() {
        let ephemerals = create_ephemerals();
        let path = create_path("/a");
        let reserve_path = || ephemerals.reserve_capacity(&path).unwrap();
        reserve_path().confirm_create(&path, None);
        assert!(!ephemerals.take_recount_flag());
        drop([reserve_path(), reserve_path()]);
        reserve_path().confirm_create(&path, None);
        assert!(ephemerals.take_recount_flag());
        assert!(!ephemerals.take_recount_flag());
    }

    #[test]
    fn recount_replaces_recorded_nodes_and_keeps_known_czxids() {
        let ephemerals = create_ephemerals();
        ephemerals.record_node(&create_path("/a"), 1);
        ephemerals.record_node(&create_path("/deleted"), 6);
        let live_paths = HashSet::from(["/a", "/b"].map(String::from));
        ephemerals.replace_paths(live_paths.clone());

        let mut recorded_paths = HashSet::new();
        ephemerals.for_each_path(|path| _ = recorded_paths.insert(path.to_string()));
        assert_eq!(recorded_paths, live_paths);
        assert_eq!(ephemerals.find_known_czxid(&create_path("/a")), Some(1));
        assert_eq!(ephemerals.find_known_czxid(&create_path("/b")), None);
        assert_eq!(
            ephemerals.find_czxid(&create_path("/b")),
            Some(UNKNOWN_CZXID)
        );
        assert_capacity(&ephemerals, TOTAL_CAPACITY - 2 * ENCODED_PATH_SIZE);
    }
}
