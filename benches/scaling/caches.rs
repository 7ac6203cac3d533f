//! Scenarios for the cache and the persistent watcher.

use std::hint::black_box;

use futures::{Stream, StreamExt, TryStreamExt};
use zk_curator_recipes::{CacheEvent, Curator, CuratorCache, PersistentEvent, PersistentWatcher};

use crate::harness::Trial;
use crate::scenario::{
    CHILDREN, CLIENTS, Cost, Dimension, INSTANCES, LISTENERS, PATHS, Scenario, WRITES,
};
use crate::tasks::{measure_watchers, spawn_tasks, write_nodes};

const PATH: &str = "/cache";
const DESCENDANTS: Dimension = Dimension::new("descendants", 200);
/// The number of children in the scenario whose dimension is `DESCENDANTS`.
const FIXED_CHILD_COUNT: usize = 5;

pub fn list_scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("Cache: load", &[CHILDREN], load_children),
        Scenario::new(
            "Cache: load and change",
            &[INSTANCES, CLIENTS, PATHS],
            async |trial| {
                let subscribe_to_cache = async |(client, path): (Curator, String)| {
                    let cache = start_cache(&client, &path).await;
                    (cache.events(), cache)
                };
                measure_watchers(trial, subscribe_to_cache, async |(events, _cache)| {
                    wait_for_changes(events, 1).await
                })
                .await
            },
        ),
        Scenario::new("Cache: `events()`", &[LISTENERS], async |trial| {
            publish_changes(trial, trial.size, 1).await
        }),
        Scenario::new("Cache: write burst", &[WRITES], async |trial| {
            publish_changes(trial, 1, trial.size).await
        }),
        Scenario::new("Cache: `get`, per call", &[CHILDREN], async |trial| {
            let paths = trial.create_children(PATH, trial.size).await;
            let cache = start_cache(trial.admin(), PATH).await;
            trial
                .measure_local_call(|index| cache.get(&paths[index]).is_some())
                .await
        }),
        Scenario::new(
            "Cache: `children()`, per call",
            &[DESCENDANTS],
            query_fixed_children,
        ),
        Scenario::new("Cache: `children()`", &[CHILDREN], async |trial| {
            measure_listing(trial, |cache| black_box(cache.children(PATH)).len()).await
        }),
        Scenario::new("Cache: `nodes()`", &[CHILDREN], async |trial| {
            measure_listing(trial, |cache| black_box(cache.nodes()).len() - 1).await
        }),
        Scenario::new(
            "Persistent watcher: start and change",
            &[INSTANCES, CLIENTS, PATHS],
            async |trial| {
                measure_watchers(trial, start_watcher, async |mut watcher| {
                    expect_change(&mut watcher).await
                })
                .await
            },
        ),
        Scenario::new(
            "Persistent watcher: write burst",
            &[WRITES],
            watch_write_burst,
        ),
    ]
}

async fn start_cache(client: &Curator, path: &str) -> CuratorCache {
    let cache = CuratorCache::builder(client, path).start().unwrap();
    cache.initialized().await.unwrap();
    cache
}

/// Waits until `events` has reported `change_count` nodes that `write_nodes` has written. A
/// subscriber that lags receives a creation and a change as one event, so the filter checks the
/// node's data instead of the event's type.
async fn wait_for_changes(events: impl Stream<Item = CacheEvent>, change_count: usize) {
    let changes = events.filter(|event| {
        std::future::ready(matches!(
            event,
            CacheEvent::Created(node) | CacheEvent::Changed { new: node, .. }
                if !node.data().is_empty()
        ))
    });
    assert_eq!(changes.take(change_count).count().await, change_count);
}

async fn load_children(trial: &Trial) -> Cost {
    trial.create_children(PATH, trial.size).await;
    let client = trial.connect_client().await;
    let section = async { assert_eq!(start_cache(&client, PATH).await.size(), trial.size + 1) };
    trial.measure_cost_with_cleanup(trial.size, section).await
}

async fn publish_changes(trial: &Trial, subscriber_count: usize, write_count: usize) -> Cost {
    let paths = trial.create_children(PATH, write_count).await;
    let cache = start_cache(&trial.connect_client().await, PATH).await;
    let section = async {
        let subscribers = spawn_tasks(0..subscriber_count, |_| {
            wait_for_changes(cache.events(), write_count)
        });
        write_nodes(trial.admin(), &paths).await;
        subscribers.join_tasks().await;
    };
    trial
        .measure_cost(subscriber_count * write_count, section)
        .await
}

async fn query_fixed_children(trial: &Trial) -> Cost {
    for child_path in trial.create_children(PATH, FIXED_CHILD_COUNT).await {
        trial
            .create_children(
                &format!("{child_path}/subtree"),
                trial.size / FIXED_CHILD_COUNT,
            )
            .await;
    }
    let cache = start_cache(trial.admin(), PATH).await;
    trial
        .measure_local_call(|_| cache.children(PATH).len() == FIXED_CHILD_COUNT)
        .await
}

/// Measures a query that returns all children. `count_children` runs the query, and returns the
/// number of children.
async fn measure_listing(trial: &Trial, count_children: fn(&CuratorCache) -> usize) -> Cost {
    trial.create_children(PATH, trial.size).await;
    let cache = start_cache(trial.admin(), PATH).await;
    let cost_per_call = trial
        .measure_local_call(|_| count_children(&cache) == trial.size)
        .await;
    Cost(cost_per_call.0.map(|value| value / trial.size as f64))
}

async fn start_watcher((client, path): (Curator, String)) -> PersistentWatcher {
    let mut watcher = PersistentWatcher::recursive(&client, path).unwrap();
    assert_eq!(
        watcher.try_next().await.unwrap(),
        Some(PersistentEvent::Reset)
    );
    watcher
}

async fn expect_change(watcher: &mut PersistentWatcher) {
    let event = watcher.try_next().await.unwrap();
    assert!(
        matches!(event, Some(PersistentEvent::Changed(..))),
        "expected PersistentEvent::Changed, but the watcher returned {event:?}"
    );
}

async fn watch_write_burst(trial: &Trial) -> Cost {
    let paths = trial.create_children(PATH, trial.size).await;
    let mut watcher = start_watcher((trial.connect_client().await, PATH.into())).await;
    let section = async move {
        write_nodes(trial.admin(), &paths).await;
        for _ in &paths {
            expect_change(&mut watcher).await;
        }
    };
    trial.measure_cost_with_cleanup(trial.size, section).await
}
