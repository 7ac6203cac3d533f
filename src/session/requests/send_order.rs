//! Decides which queued request is sent next. This module does no I/O.
//!
//! Requests are sent in the order of their submission, with one exception: a release is sent before
//! a backlog of reads, because other processes wait for the release. Earlier writes still precede
//! the release, because the next holder must observe those writes. Earlier reads of the nodes that
//! those writes change also precede the release, because those reads would otherwise observe a
//! later write.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::request::{Request, RequestKind};
use crate::path;

/// After `MAX_REORDER_COUNT` consecutive requests have been sent before the oldest read, that read
/// is sent. A continuous series of releases would otherwise starve the read.
const MAX_REORDER_COUNT: usize = 64;

/// An identifier that increases with each submitted request.
pub(super) type RequestId = u64;

#[derive(Default)]
pub(super) struct SendOrder {
    last_id: RequestId,
    reads: BTreeMap<RequestId, Request>,
    /// The requests that are not reads, which are never reordered among themselves.
    writes: BTreeMap<RequestId, Request>,
    release_count: usize,
    /// Whether a request has had to wait for capacity since the queue was last empty.
    has_backlog: bool,
    reorder_count: usize,
    /// The reads with an id below `first_unindexed_id`. The index is filled only when a write could
    /// be sent before those reads, so that a queue without a backlog has no indexing cost.
    reads_by_path: BTreeSet<(Arc<str>, RequestId)>,
    first_unindexed_id: RequestId,
}

impl SendOrder {
    pub fn len(&self) -> usize {
        self.reads.len() + self.writes.len()
    }

    pub fn push(&mut self, request: Request) -> RequestId {
        self.last_id += 1;
        self.release_count += usize::from(request.kind == RequestKind::Release);
        match request.kind.is_read() {
            true => self.reads.insert(self.last_id, request),
            false => self.writes.insert(self.last_id, request),
        };
        self.last_id
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Request> {
        let request = self.writes.remove(&id).or_else(|| self.reads.remove(&id))?;
        self.release_count -= usize::from(request.kind == RequestKind::Release);
        if request.kind.is_read() && id < self.first_unindexed_id {
            for path in &request.paths {
                self.reads_by_path.remove(&(path.clone(), id));
            }
        }
        self.has_backlog &= self.len() > 0;
        Some(request)
    }

    /// Removes the next request if `try_reserve_capacity` finds capacity for its kind.
    pub fn pop(
        &mut self,
        mut try_reserve_capacity: impl FnMut(RequestKind) -> bool,
    ) -> Option<Request> {
        loop {
            let oldest_id = self.find_oldest_id()?;
            let may_reorder = self.has_backlog
                && self.release_count > 0
                && self.reorder_count < MAX_REORDER_COUNT;
            let id = match may_reorder {
                true => self.find_next_id_for_release()?,
                false => oldest_id,
            };
            if try_reserve_capacity(self.writes.get(&id).or_else(|| self.reads.get(&id))?.kind) {
                self.reorder_count = if id == oldest_id {
                    0
                } else {
                    self.reorder_count + 1
                };
                return self.remove(id);
            }
            if std::mem::replace(&mut self.has_backlog, true) {
                return None;
            }
        }
    }

    fn find_oldest_id(&self) -> Option<RequestId> {
        let first_ids = [&self.reads, &self.writes].map(|requests| requests.keys().next());
        first_ids.into_iter().flatten().min().copied()
    }

    /// Returns the oldest write, or an earlier read of a node that the write changes.
    fn find_next_id_for_release(&mut self) -> Option<RequestId> {
        let mut write = self.writes.first_entry()?;
        let write_id = *write.key();
        for (&id, read) in self.reads.range(self.first_unindexed_id..write_id) {
            let entries = read.paths.iter().map(|path| (path.clone(), id));
            self.reads_by_path.extend(entries);
        }
        self.first_unindexed_id = write_id;

        let find_read = |path: Arc<str>| {
            let mut reads = self
                .reads_by_path
                .range((path.clone(), 0)..(path, write_id));
            reads.next().map(|&(_, id)| id)
        };
        // A checked path is removed, so that a large transaction is not checked again for each
        // read.
        let unchecked_paths = &mut write.get_mut().paths;
        while let Some(path) = unchecked_paths.last() {
            // A create or a delete also changes the listing and the stat of the parent.
            let (parent, _) = path::split(path);
            if let Some(id) = find_read(path.clone()).or_else(|| find_read(parent.into())) {
                return Some(id);
            }
            unchecked_paths.pop();
        }
        Some(write_id)
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use futures::FutureExt;
    use proptest::prelude::{ProptestConfig, prop, prop_assert, prop_assert_eq, proptest};
    use proptest::test_runner::RngSeed;

    use super::{MAX_REORDER_COUNT, Request, RequestId, RequestKind, SendOrder};
    use crate::path;

    const READ_KIND: RequestKind = RequestKind::UnsizedRead(1);
    const KINDS: [RequestKind; 3] = [READ_KIND, RequestKind::Write, RequestKind::Release];
    const PATHS: [&str; 4] = ["/a", "/a/x", "/b", "/b/x"];

    /// The request's `size` holds `index`, which identifies the request after `pop`.
    fn create_request(index: usize, kind: RequestKind, path: &str) -> Request {
        Request {
            kind,
            size: index,
            paths: vec![path.into()],
            start_request: Box::new(|_| std::future::pending().boxed()),
        }
    }

    fn create_order(requests: impl IntoIterator<Item = (RequestKind, &'static str)>) -> SendOrder {
        let mut order = SendOrder::default();
        for (index, (kind, path)) in requests.into_iter().enumerate() {
            order.push(create_request(index, kind, path));
        }
        order
    }

    fn drain_indices(order: &mut SendOrder) -> Vec<usize> {
        iter::from_fn(|| Some(order.pop(|_| true)?.size)).collect()
    }

    #[test]
    fn release_precedes_unrelated_reads_only_in_backlog() {
        let requests = [
            (READ_KIND, "/config"),
            (READ_KIND, "/data"),
            (RequestKind::Write, "/data"),
            (READ_KIND, "/lock"),
            (RequestKind::Release, "/lock/node"),
            (RequestKind::Write, "/other"),
        ];
        let mut order = create_order(requests);
        assert_eq!(drain_indices(&mut order), [0, 1, 2, 3, 4, 5]);

        let mut order = create_order(requests);
        assert!(order.pop(|_| false).is_none());
        assert_eq!(drain_indices(&mut order), [1, 2, 3, 4, 0, 5]);
    }

    #[test]
    fn releases_do_not_starve_read() {
        let releases = iter::repeat_n((RequestKind::Release, "/lock/node"), 1000);
        let mut order = create_order(iter::once((READ_KIND, "/config")).chain(releases));
        assert!(order.pop(|_| false).is_none());
        assert_eq!(drain_indices(&mut order)[MAX_REORDER_COUNT], 0);
    }

    struct UnsentEntry {
        id: RequestId,
        operation_index: usize,
        kind: RequestKind,
        path: &'static str,
    }

    #[derive(Clone, Debug)]
    enum Operation {
        Push(RequestKind, &'static str),
        Cancel(usize),
        Pop { has_capacity: bool },
    }

    fn generate_operation() -> impl proptest::strategy::Strategy<Value = Operation> {
        use proptest::strategy::Strategy;

        proptest::prop_oneof![
            4 => (prop::sample::select(&KINDS[..]), prop::sample::select(&PATHS[..]))
                .prop_map(|(kind, path)| Operation::Push(kind, path)),
            1 => (0..50usize).prop_map(Operation::Cancel),
            3 => prop::bool::ANY.prop_map(|has_capacity| Operation::Pop { has_capacity }),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn request_is_reordered_only_with_reads_of_other_nodes(
            operations in prop::collection::vec(generate_operation(), 0..100),
        ) {
            let mut order = SendOrder::default();
            let mut unsent_entries = Vec::new();
            let final_pops = iter::repeat_n(Operation::Pop { has_capacity: true }, 100);
            let operations = operations.into_iter().chain(final_pops);
            for (operation_index, operation) in operations.enumerate() {
                match operation {
                    Operation::Push(kind, path) => {
                        let id = order.push(create_request(operation_index, kind, path));
                        unsent_entries.push(UnsentEntry { id, operation_index, kind, path });
                    }
                    Operation::Cancel(entry_index) if entry_index < unsent_entries.len() => {
                        let entry = unsent_entries.remove(entry_index);
                        let removed_index = order.remove(entry.id).map(|request| request.size);
                        prop_assert_eq!(removed_index, Some(entry.operation_index));
                    }
                    Operation::Cancel(_) => {}
                    Operation::Pop { has_capacity } => {
                        let Some(request) = order.pop(|_| has_capacity) else { continue };
                        let entry_index = unsent_entries
                            .iter()
                            .position(|entry| entry.operation_index == request.size)
                            .unwrap();
                        let UnsentEntry { kind, path, .. } = unsent_entries.remove(entry_index);
                        for earlier_entry in &unsent_entries[..entry_index] {
                            let earlier_path = earlier_entry.path;
                            prop_assert!(earlier_entry.kind.is_read() && earlier_path != path);
                            prop_assert!(kind.is_read() || earlier_path != path::split(path).0);
                        }
                    }
                }
            }
            prop_assert!(unsent_entries.is_empty() && order.reads_by_path.is_empty());
        }
    }
}
