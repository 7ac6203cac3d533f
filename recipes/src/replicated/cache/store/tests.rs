//! Tests the queries of `Store`, and the events that its subscribers receive.

use std::collections::{BTreeMap, BTreeSet};
use std::task::{Context, Poll, Waker};

use proptest::prelude::{ProptestConfig, prop, prop_assert, prop_assert_eq, proptest};
use proptest::test_runner::RngSeed;
use zk_curator::Stat;

use super::{CacheEvent, ChildData, LoadState, Store};

const PATHS: [&str; 6] = ["/", "/a", "/a/b", "/a/b/c", "/a-b", "/a0"];

fn create_node(path: &str, czxid: i64, mzxid: i64) -> ChildData {
    let stat = Stat {
        czxid,
        mzxid,
        pzxid: 0,
        ctime: 0,
        mtime: 0,
        version: 0,
        cversion: 0,
        aversion: 0,
        ephemeral_owner: 0,
        data_length: 0,
        num_children: 0,
    };
    ChildData::new(path, Vec::new(), stat)
}

fn create_store(paths: &[&str]) -> Store {
    let mut store = Store::default();
    for path in paths {
        store.insert_node(create_node(path, 1, 1));
    }
    store
}

fn poll_event(store: &mut Store, subscriber_id: u64) -> Poll<Option<CacheEvent>> {
    store.poll_event(subscriber_id, &Context::from_waker(Waker::noop()))
}

/// Returns the unread events of `subscriber_id`.
fn take_events(store: &mut Store, subscriber_id: u64) -> Vec<CacheEvent> {
    std::iter::from_fn(|| match poll_event(store, subscriber_id) {
        Poll::Ready(event) => event,
        Poll::Pending => None,
    })
    .collect()
}

/// Applies the next event of `subscriber_id` to `view`, and asserts that the event is consistent
/// with `view`. Returns `false` if the subscriber has no unread event.
fn apply_next_event(
    store: &mut Store,
    subscriber_id: u64,
    view: &mut BTreeMap<String, ChildData>,
) -> bool {
    let Poll::Ready(Some(event)) = poll_event(store, subscriber_id) else {
        return false;
    };
    match event {
        CacheEvent::Created(node) => assert_eq!(view.insert(node.path().into(), node), None),
        CacheEvent::Changed {
            old: old_node,
            new: new_node,
        } => {
            assert_eq!(old_node.stat().czxid, new_node.stat().czxid);
            assert_eq!(
                view.insert(new_node.path().into(), new_node),
                Some(old_node)
            );
        }
        CacheEvent::Deleted(old_node) => {
            assert_eq!(view.remove(old_node.path()), Some(old_node))
        }
        CacheEvent::Initialized => {}
    }
    true
}

#[test]
fn prune_keeps_siblings_with_same_prefix() {
    let mut store = create_store(&PATHS);
    store.prune_descendants("/a", |_| false);
    assert_eq!(
        store.nodes().map(ChildData::path).collect::<Vec<_>>(),
        ["/", "/a", "/a-b", "/a0"]
    );
    store.prune_descendants("/", |name| name == "a0");
    assert_eq!(
        store.nodes().map(ChildData::path).collect::<Vec<_>>(),
        ["/", "/a0"]
    );
}

#[test]
fn query_children_excludes_deeper_descendants() {
    let mut store = Store::default();
    for path in PATHS.into_iter().chain(["/a-b/c", "/uncached/c", "/z"]) {
        store.insert_node(create_node(path, 1, 1));
    }
    let children = store.query_children("/");
    let paths: Vec<_> = children.iter().map(ChildData::path).collect();
    assert_eq!(paths, ["/a", "/a-b", "/a0", "/z"]);
}

#[test]
fn query_all_nodes_returns_nodes_in_path_order() {
    let nodes = create_store(&["/b", "/", "/a"]).query_all_nodes();
    let paths: Vec<_> = nodes.iter().map(ChildData::path).collect();
    assert_eq!(paths, ["/", "/a", "/b"]);
}

#[test]
fn child_names_include_uncached_ancestors_once() {
    let store = create_store(&["/a/b", "/a/b/c", "/a/uncached/c", "/a0"]);
    assert_eq!(store.list_child_names("/a"), ["b", "uncached"]);
}

#[test]
fn node_cursor_visits_each_node_and_wraps_around() {
    let store = create_store(&["/a", "/a/b"]);
    let next_paths = ["", "/a", "/a/b"].map(|cursor| store.find_next_node(cursor).unwrap().path());
    assert_eq!(next_paths, ["/a", "/a/b", "/a"]);
}

#[test]
fn parent_cursor_skips_parent_of_root_and_wraps_around() {
    let store = create_store(&["/a", "/a/b", "/a/b/c"]);
    let next_parents =
        ["", "/a", "/a/b"].map(|cursor| store.find_next_parent(cursor, "/a").unwrap());
    assert_eq!(next_parents, ["/a", "/a/b", "/a"]);
}

#[test]
fn child_count_excludes_root_and_is_removed_with_last_child() {
    let mut store = create_store(&["/", "/a", "/b"]);
    assert_eq!(store.child_count("/"), 2);
    store.remove_node("/a");
    assert_eq!(store.child_count("/"), 1);
    store.remove_node("/b");
    assert!(store.child_counts.is_empty());
}

#[test]
fn subscriber_receives_initialized_once_after_first_load() {
    let mut store = create_store(&["/a"]);
    let created_event = CacheEvent::Created(create_node("/a", 1, 1));
    let early_subscriber_id = store.add_subscriber();
    assert_eq!(
        take_events(&mut store, early_subscriber_id),
        std::slice::from_ref(&created_event)
    );
    store.mark_load_complete();
    let late_subscriber_id = store.add_subscriber();
    assert_eq!(
        take_events(&mut store, early_subscriber_id),
        [CacheEvent::Initialized]
    );
    assert_eq!(
        take_events(&mut store, late_subscriber_id),
        [created_event, CacheEvent::Initialized]
    );
    store.mark_load_complete();
    assert_eq!(poll_event(&mut store, early_subscriber_id), Poll::Pending);
}

#[test]
fn stopped_store_has_no_nodes_and_ends_event_streams() {
    let mut store = create_store(&["/a"]);
    store.mark_load_complete();
    let early_subscriber_id = store.add_subscriber();
    take_events(&mut store, early_subscriber_id);
    store.stop_caching();
    store.insert_node(create_node("/b", 2, 2));
    assert_eq!(store.query_all_nodes(), []);
    for subscriber_id in [early_subscriber_id, store.add_subscriber()] {
        assert_eq!(poll_event(&mut store, subscriber_id), Poll::Ready(None));
    }
}

#[test]
fn removed_subscriber_has_no_backlog() {
    let mut store = create_store(&["/a"]);
    let subscriber_id = store.add_subscriber();
    store.remove_subscriber(subscriber_id);
    assert!(store.subscribers.is_empty());
}

#[test]
fn backlog_is_bounded_and_marks_overflow_when_events_are_unread() {
    let mut store = Store::default();
    store.mark_load_complete();
    let subscriber_id = store.add_subscriber();
    for zxid in 0..100_000 {
        let path = format!("/{zxid}");
        store.insert_node(create_node(&path, zxid, zxid));
        store.query_node(&path);
        store.remove_node(&path);
    }
    let backlog = store.subscribers.get_mut(&subscriber_id).unwrap();
    assert!((30_000..35_000).contains(&backlog.len()));
    let events: Vec<_> = std::iter::from_fn(|| backlog.pop(LoadState::Loaded)).collect();
    let is_initialized = |index: &usize| events[*index] == CacheEvent::Initialized;
    assert_eq!(
        (0..events.len()).filter(is_initialized).collect::<Vec<_>>(),
        [0, events.len() - 1]
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn subscriber_converges_with_bounded_backlog_at_any_read_rate(
        operations in prop::collection::vec((0..5u8, 0..6usize), 0..100),
    ) {
        let mut store = Store::default();
        let mut view = BTreeMap::new();
        let subscriber_id = store.add_subscriber();
        for (zxid, (operation, path_index)) in (1..).zip(operations) {
            let path = PATHS[path_index];
            match operation {
                0 => store.insert_node(create_node(path, zxid, zxid)),
                1 => {
                    let czxid = store.get(path).map_or(zxid, |node| node.stat().czxid);
                    store.insert_node(create_node(path, czxid, zxid));
                }
                2 => store.remove_node(path),
                3 => store.prune_descendants(path, |_| false),
                _ => drop(apply_next_event(&mut store, subscriber_id, &mut view)),
            }
            let backlog = &store.subscribers[&subscriber_id];
            prop_assert!(backlog.len() <= view.len() + store.len());
        }
        while apply_next_event(&mut store, subscriber_id, &mut view) {}
        prop_assert!(view.values().eq(store.nodes()));
    }

    #[test]
    fn subscriber_receives_every_node_returned_by_query(
        operations in prop::collection::vec((0..5u8, 0..3usize), 0..100),
    ) {
        let mut store = Store::default();
        let mut view = BTreeMap::new();
        let mut returned_czxids = BTreeSet::new();
        let mut delivered_czxids = BTreeSet::new();
        let subscriber_id = store.add_subscriber();
        let final_reads = std::iter::repeat_n((4, 0), 300);
        let operations = operations.into_iter().chain(final_reads);
        for (zxid, (operation, path_index)) in (1..).zip(operations) {
            let path = PATHS[path_index];
            match operation {
                0 => store.insert_node(create_node(path, zxid, zxid)),
                1 => {
                    let czxid = store.get(path).map_or(zxid, |node| node.stat().czxid);
                    store.insert_node(create_node(path, czxid, zxid));
                }
                2 => store.remove_node(path),
                3 => {
                    let node = store.query_node(path);
                    returned_czxids.extend(node.map(|node| node.stat().czxid));
                }
                _ => _ = apply_next_event(&mut store, subscriber_id, &mut view),
            }
            delivered_czxids.extend(view.values().map(|node| node.stat().czxid));
            prop_assert_eq!(store.child_count("/a"), usize::from(store.get("/a/b").is_some()));
        }
        // `view` has converged, so a node that was in `view` and is not in `store` was reported
        // as deleted.
        prop_assert!(
            view.values().eq(store.nodes()) && returned_czxids.is_subset(&delivered_czxids)
        );
    }
}
