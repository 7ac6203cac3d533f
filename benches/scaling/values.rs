//! Scenarios for the counters, the shared value, persistent nodes and groups.

use std::rc::Rc;
use std::time::Duration;

use futures::{Stream, StreamExt};
use zk_curator_recipes::{
    CacheEvent, CachedAtomic, Curator, DistributedAtomicLong, GroupMember, PersistentNode,
    PersistentTtlNode, Result, SharedCount,
};

use crate::harness::{Trial, format_child_paths};
use crate::scenario::{
    CANCELLED_CALLS, CLIENTS, Cost, Dimension, Explanation, INSTANCES, LISTENERS, Metric, Scenario,
    TASKS,
};
use crate::tasks::{measure_stalled_calls, spawn_tasks};

const PATH: &str = "/value";
const BLOCK_SIZE: i64 = 10;
/// The TTL exceeds the duration of a trial, so that no renewal is counted.
const NODE_TTL: Duration = Duration::from_secs(3600);
/// The base size is less than that of `MEMBERS`, because each member caches all members.
const GROUP_MEMBERS: Dimension = Dimension::new("members", 20);
const VERSION_CONFLICTS: Explanation = Explanation {
    dimension: CLIENTS,
    metrics: &[
        Metric::Requests,
        Metric::ResponseBytes,
        Metric::CpuMicroseconds,
    ],
    reason: "only one of the clients' concurrent versioned writes can succeed",
};

pub fn list_scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("Counter: `increment`", &[TASKS, CLIENTS], async |trial| {
            measure_increments(trial, async |counter| {
                counter.increment().await.unwrap().post
            })
            .await
        })
        .with_explanation(VERSION_CONFLICTS),
        Scenario::new("Counter: `update`", &[TASKS, CLIENTS], async |trial| {
            measure_increments(trial, async |counter| {
                counter.update(|value| value + 1).await.unwrap().post
            })
            .await
        })
        .with_explanation(VERSION_CONFLICTS),
        Scenario::new(
            "Counter: cancel while stalled",
            &[CANCELLED_CALLS],
            async |trial| {
                measure_stalled_calls(trial, async |client| {
                    create_counter(&client).increment().await
                })
                .await
            },
        ),
        Scenario::new("Counter: `CachedAtomic`", &[TASKS], allocate_cached_values),
        Scenario::new(
            "Shared value: start and change",
            &[INSTANCES, CLIENTS],
            start_shared_values,
        ),
        Scenario::new(
            "Shared value: `changes()`",
            &[LISTENERS],
            subscribe_to_shared_value,
        ),
        Scenario::new("Persistent node", &[INSTANCES, CLIENTS], async |trial| {
            measure_nodes(trial, async |(client, path)| {
                let node = PersistentNode::builder(&client, path, "old")
                    .start()
                    .unwrap();
                node.wait_for_initial_create().await.unwrap();
                node.set_data("new").await.unwrap();
                node
            })
            .await
        }),
        Scenario::new("TTL node", &[INSTANCES, CLIENTS], async |trial| {
            measure_nodes(trial, async |(client, path)| {
                let node = PersistentTtlNode::start(&client, path, NODE_TTL, "old").unwrap();
                node.wait_for_initial_create().await.unwrap();
                node.set_data("new").await.unwrap();
                node
            })
            .await
        }),
        Scenario::new(
            "Group: join, per pair of members",
            &[GROUP_MEMBERS, CLIENTS],
            join_group,
        ),
    ]
}

fn create_counter(client: &Curator) -> DistributedAtomicLong {
    DistributedAtomicLong::new(client, PATH).unwrap()
}

/// Asserts that `values` is a permutation of `1..=values.len()`.
fn assert_consecutive_values(mut values: Vec<i64>) {
    values.sort_unstable();
    assert!(values.iter().copied().eq(1..=values.len() as i64));
}

/// Measures `trial.size` concurrent calls of `increment_counter`. The tasks of one client use
/// clones of one counter.
async fn measure_increments<F: Future<Output = i64> + 'static>(
    trial: &Trial,
    increment_counter: impl FnMut(DistributedAtomicLong) -> F,
) -> Cost {
    create_counter(trial.admin()).force_set(0).await.unwrap();
    let clients = trial.connect_clients().await;
    let counters: Vec<_> = clients
        .chunk_by(Curator::shares_session_with)
        .flat_map(|client_clones| vec![create_counter(&client_clones[0]); client_clones.len()])
        .collect();
    let section = async {
        assert_consecutive_values(spawn_tasks(counters, increment_counter).join_tasks().await)
    };
    trial.measure_cost(trial.size, section).await
}

async fn allocate_cached_values(trial: &Trial) -> Cost {
    let counter = Rc::new(CachedAtomic::new(create_counter(trial.admin()), BLOCK_SIZE).unwrap());
    let section = async {
        let calls = spawn_tasks(vec![counter; trial.size], async |counter| {
            counter.next().await.unwrap()
        });
        assert_consecutive_values(calls.join_tasks().await);
    };
    trial.measure_cost(trial.size, section).await
}

async fn start_shared_value(client: Curator) -> SharedCount {
    SharedCount::start(&client, PATH, 0).await.unwrap()
}

/// Sets the shared value to 1 through `writer`, and waits until each of `subscribers` has received
/// the change.
async fn publish_change(
    writer: SharedCount,
    subscribers: impl Iterator<Item: Stream<Item = Result<i32>> + Unpin + 'static>,
) {
    let receivers = spawn_tasks(subscribers, async |mut changes| {
        while changes.next().await.unwrap().unwrap() != 1 {}
    });
    writer.set(1).await.unwrap();
    receivers.join_tasks().await;
}

async fn start_shared_values(trial: &Trial) -> Cost {
    let writer = start_shared_value(trial.admin().clone()).await;
    let clients = trial.connect_clients().await;
    let section = async {
        let shared_values = spawn_tasks(clients, start_shared_value).join_tasks().await;
        publish_change(writer, shared_values.iter().map(SharedCount::changes)).await;
    };
    trial.measure_cost_with_cleanup(trial.size, section).await
}

async fn subscribe_to_shared_value(trial: &Trial) -> Cost {
    let writer = start_shared_value(trial.admin().clone()).await;
    let shared_value = start_shared_value(trial.connect_client().await).await;
    let subscribers = (0..trial.size).map(|_| shared_value.changes());
    trial
        .measure_cost(trial.size, publish_change(writer, subscribers))
        .await
}

/// Calls `start_node` with a distinct path for each of the trial's clients, and then drops the
/// started recipes.
async fn measure_nodes<F: Future<Output: 'static> + 'static>(
    trial: &Trial,
    start_node: impl FnMut((Curator, String)) -> F,
) -> Cost {
    trial.admin().create(PATH).await.unwrap();
    let inputs = trial
        .connect_clients()
        .await
        .into_iter()
        .zip(format_child_paths(PATH, trial.size));
    let section = async { drop(spawn_tasks(inputs, start_node).join_tasks().await) };
    trial.measure_cost_with_cleanup(trial.size, section).await
}

async fn join_group(trial: &Trial) -> Cost {
    let clients = trial.connect_clients().await;
    let member_count = trial.size;
    let section = async {
        let member_tasks = spawn_tasks(
            clients.into_iter().enumerate(),
            |(index, client)| async move {
                let member =
                    GroupMember::start(&client, PATH, format!("{index:05}"), "payload").unwrap();
                let created_events = member
                    .events()
                    .filter(|event| std::future::ready(matches!(event, CacheEvent::Created(_))));
                created_events.take(member_count).count().await;
                assert_eq!(member.current_members().len(), member_count);
                member
            },
        );
        drop(member_tasks.join_tasks().await);
    };
    trial
        .measure_cost_with_cleanup(member_count * member_count, section)
        .await
}
