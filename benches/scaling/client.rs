//! Scenarios for the client's listeners and node operations.

use futures::channel::mpsc::{UnboundedReceiver, unbounded};
use futures::stream::select_all;
use futures::{Stream, StreamExt};
use zk_curator::ops::Created;
use zk_curator::{
    ConnectionState, CreateMode, Curator, Error, ErrorKind, ListenerHandle, Result, WatchEvent,
};
use zk_curator_test::FaultyLink;

use crate::harness::Trial;
use crate::scenario::{
    CANCELLED_CALLS, CHILDREN, CLIENTS, Cost, Dimension, LISTENERS, PATHS, Scenario, TASKS,
};
use crate::tasks::{measure_stalled_calls, measure_watchers, spawn_tasks};

const PATH: &str = "/node";
const OPERATIONS: Dimension = Dimension::new("operations", 200);

pub fn list_scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("Client: add listeners", &[LISTENERS], async |trial| {
            measure_subscription(trial, |client| add_listeners(client, trial.size).1).await
        }),
        Scenario::new("Client: notify listeners", &[LISTENERS], notify_listeners),
        Scenario::new("Client: remove listeners", &[LISTENERS], remove_listeners),
        Scenario::new(
            "Client: `connection_states()`",
            &[LISTENERS],
            async |trial| {
                measure_subscription(trial, |client| {
                    select_all((0..trial.size).map(|_| client.connection_states()))
                })
                .await
            },
        ),
        Scenario::new(
            "Client: `background_errors()`",
            &[LISTENERS],
            subscribe_to_errors,
        ),
        Scenario::new("Nodes: read", &[TASKS, CLIENTS], async |trial| {
            measure_calls(trial, |client| client.get_data(PATH).into_future()).await
        }),
        Scenario::new("Nodes: write", &[TASKS, CLIENTS], async |trial| {
            measure_calls(trial, |client| client.set_data(PATH, "new").into_future()).await
        }),
        Scenario::new(
            "Nodes: protected create",
            &[TASKS, CLIENTS],
            async |trial| measure_calls(trial, create_protected_child).await,
        ),
        Scenario::new(
            "Nodes: cancel reads while stalled",
            &[CANCELLED_CALLS],
            async |trial| {
                measure_stalled_calls(trial, |client| client.get_data("/").into_future()).await
            },
        ),
        Scenario::new(
            "Nodes: cancel protected creates while stalled",
            &[CANCELLED_CALLS],
            async |trial| {
                trial.admin().create(PATH).await.unwrap();
                measure_stalled_calls(trial, create_protected_child).await
            },
        ),
        Scenario::new("Nodes: watch", &[TASKS, CLIENTS, PATHS], async |trial| {
            let set_watch = async |(client, path): (Curator, String)| {
                client.get_data(path).watched().await.unwrap()
            };
            measure_watchers(trial, set_watch, async |(_, watch)| {
                assert_eq!(watch.await, WatchEvent::DataChanged)
            })
            .await
        }),
        Scenario::new("Nodes: transaction", &[OPERATIONS], async |trial| {
            let section = async { drop(trial.create_children(PATH, trial.size).await) };
            trial.measure_cost(trial.size, section).await
        }),
        Scenario::new("Nodes: `get_children`", &[CHILDREN], async |trial| {
            trial.create_children(PATH, trial.size).await;
            let section = async {
                assert_eq!(
                    trial.admin().get_children(PATH).await.unwrap().len(),
                    trial.size
                )
            };
            trial.measure_cost(trial.size, section).await
        }),
        Scenario::new("Nodes: recursive delete", &[CHILDREN], async |trial| {
            trial.create_children(PATH, trial.size).await;
            let delete_operation = trial.admin().delete(PATH).deleting_children_if_needed();
            trial
                .measure_cost(trial.size, async { delete_operation.await.unwrap() })
                .await
        }),
    ]
}

/// Adds `listener_count` listeners to `client`. Each listener forwards every state to the returned
/// receiver.
fn add_listeners(
    client: &Curator,
    listener_count: usize,
) -> (Vec<ListenerHandle>, UnboundedReceiver<ConnectionState>) {
    let (sender, states) = unbounded();
    let listener = move |state| _ = sender.unbounded_send(state);
    let handles = (0..listener_count).map(|_| client.add_listener(listener.clone()).unwrap());
    (handles.collect(), states)
}

/// Resets the connection through `proxy`, and waits for one `Reconnected` per subscriber. `states`
/// merges the states that `subscriber_count` subscribers receive.
async fn force_reconnect(
    proxy: &FaultyLink,
    states: impl Stream<Item = ConnectionState>,
    subscriber_count: usize,
) {
    proxy.reset();
    let reconnects =
        states.filter(|&state| std::future::ready(state == ConnectionState::Reconnected));
    assert_eq!(
        reconnects.take(subscriber_count).count().await,
        subscriber_count
    );
}

/// Measures only `subscribe_to_states`. The fixed cost of the reconnect that verifies the
/// subscription would mask the growth of the subscription's cost.
async fn measure_subscription<S: Stream<Item = ConnectionState>>(
    trial: &Trial,
    subscribe_to_states: impl FnOnce(&Curator) -> S,
) -> Cost {
    let (client, proxy) = trial.connect_through_proxy().await;
    let mut states = None;
    let cost = trial
        .measure_cost(trial.size, async {
            states = Some(subscribe_to_states(&client))
        })
        .await;
    force_reconnect(proxy, states.unwrap(), trial.size).await;
    cost
}

async fn notify_listeners(trial: &Trial) -> Cost {
    let (client, proxy) = trial.connect_through_proxy().await;
    let (_, states) = add_listeners(&client, trial.size);
    trial
        .measure_cost(trial.size, force_reconnect(proxy, states, trial.size))
        .await
}

async fn remove_listeners(trial: &Trial) -> Cost {
    let (handles, mut states) = add_listeners(trial.admin(), trial.size);
    let section = async {
        handles.into_iter().for_each(ListenerHandle::remove);
        // `states` ends when the last listener has been dropped.
        assert_eq!(states.next().await, None);
    };
    trial.measure_cost(trial.size, section).await
}

async fn subscribe_to_errors(trial: &Trial) -> Cost {
    let client = trial.admin();
    let section = async {
        let subscribers: Vec<_> = (0..trial.size)
            .map(|_| client.background_errors())
            .collect();
        client.report_background_error(Error::new(
            ErrorKind::Other,
            "measure",
            PATH,
            "injected error",
        ));
        for mut errors in subscribers {
            assert_eq!(errors.next().await.unwrap().kind(), ErrorKind::Other);
        }
    };
    trial.measure_cost(trial.size, section).await
}

async fn create_protected_child(client: Curator) -> Result<Created> {
    let create_operation = client.create(format!("{PATH}/child-"));
    create_operation
        .mode(CreateMode::EphemeralSequential)
        .with_protection()
        .await
}

async fn measure_calls<T: 'static, F: Future<Output = Result<T>> + 'static>(
    trial: &Trial,
    start_call: impl FnMut(Curator) -> F,
) -> Cost {
    trial.admin().create(PATH).await.unwrap();
    let clients = trial.connect_clients().await;
    let section = async {
        for result in spawn_tasks(clients, start_call).join_tasks().await {
            result.unwrap();
        }
    };
    trial.measure_cost(trial.size, section).await
}
