//! The patterns of concurrent calls that several groups of scenarios share.

use futures::future::try_join_all;
use tokio::task::{JoinHandle, spawn_local};
use zk_curator::Curator;
use zk_curator_test::Direction;

use crate::harness::Trial;
use crate::scenario::{Cost, PATHS};

/// A fixed seed makes the order of cancellation the same in each run.
const SHUFFLE_SEED: u64 = 1;

pub struct Tasks<T>(Vec<JoinHandle<T>>);

/// Spawns one task for each of `inputs`, which runs the future that `start_call` returns.
pub fn spawn_tasks<I, T: 'static, F: Future<Output = T> + 'static>(
    inputs: impl IntoIterator<Item = I>,
    start_call: impl FnMut(I) -> F,
) -> Tasks<T> {
    Tasks(
        inputs
            .into_iter()
            .map(start_call)
            .map(spawn_local)
            .collect(),
    )
}

impl<T> Tasks<T> {
    pub async fn join_tasks(self) -> Vec<T> {
        try_join_all(self.0).await.unwrap()
    }

    /// Cancels the tasks sequentially, in random order.
    pub async fn cancel_tasks(mut self) {
        fastrand::Rng::with_seed(SHUFFLE_SEED).shuffle(&mut self.0);
        for task in self.0 {
            task.abort();
            let is_cancelled = task.await.is_err_and(|error| error.is_cancelled());
            assert!(is_cancelled, "a task completed or panicked before `abort`");
        }
    }
}

/// Whether the waiting calls complete or are cancelled.
#[derive(Clone, Copy)]
pub enum WaitOutcome {
    Completed,
    Cancelled,
}

/// Queues one `run_contender` task for each of the trial's clients behind `holder`, which is a
/// guard or a latch. Without `holder`, the length of the queue would depend on timing.
pub async fn measure_queue<F: Future<Output = ()> + 'static>(
    trial: &Trial,
    holder: impl Sized,
    outcome: WaitOutcome,
    run_contender: impl FnMut(Curator) -> F,
) -> Cost {
    let clients = trial.connect_clients().await;
    let expected_node_count = trial.count_ephemerals() + trial.size;
    let section = async {
        let contenders = spawn_tasks(clients, run_contender);
        trial.wait_for_ephemerals(expected_node_count).await;
        match outcome {
            WaitOutcome::Completed => {
                drop(holder);
                contenders.join_tasks().await;
            }
            WaitOutcome::Cancelled => {
                contenders.cancel_tasks().await;
                drop(holder);
            }
        }
    };
    trial.measure_cost_with_cleanup(trial.size, section).await
}

/// Starts and cancels `trial.size` calls of `start_call` while the connection is stalled, and then
/// restores the connection.
pub async fn measure_stalled_calls<F: Future<Output: 'static> + 'static>(
    trial: &Trial,
    start_call: impl FnMut(Curator) -> F,
) -> Cost {
    let (client, proxy) = trial.connect_through_proxy().await;
    let section = async {
        proxy.silence(Direction::Both);
        let calls = spawn_tasks(std::iter::repeat_n(client.clone(), trial.size), start_call);
        trial.wait_until_idle().await;
        calls.cancel_tasks().await;
        proxy.heal();
        // Without this `sync`, `measure_cost_with_cleanup` could end before any request reaches the
        // server.
        client.sync("/").await.unwrap();
    };
    trial.measure_cost_with_cleanup(trial.size, section).await
}

/// Writes non-empty data to each of `paths`, concurrently.
pub async fn write_nodes(client: &Curator, paths: &[String]) {
    let writes = paths
        .iter()
        .map(|path| client.set_data(path, "new").into_future());
    try_join_all(writes).await.unwrap();
}

/// Calls `start_watcher` for each of the trial's clients, writes the watched nodes, and waits until
/// `receive_change` has completed for each watcher. The watchers share one path unless
/// `trial.dimension` is `PATHS`.
pub async fn measure_watchers<W: 'static, S, R>(
    trial: &Trial,
    start_watcher: impl FnMut((Curator, String)) -> S,
    receive_change: impl FnMut(W) -> R,
) -> Cost
where
    S: Future<Output = W> + 'static,
    R: Future<Output = ()> + 'static,
{
    let path_count = if trial.dimension == PATHS {
        trial.size
    } else {
        1
    };
    let paths = trial.create_children("/watched", path_count).await;
    let inputs = trial
        .connect_clients()
        .await
        .into_iter()
        .zip(paths.iter().cloned().cycle());
    let section = async {
        let watchers = spawn_tasks(inputs, start_watcher).join_tasks().await;
        let receivers = spawn_tasks(watchers, receive_change);
        write_nodes(trial.admin(), &paths).await;
        receivers.join_tasks().await;
    };
    trial.measure_cost_with_cleanup(trial.size, section).await
}
