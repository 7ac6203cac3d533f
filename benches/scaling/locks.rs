//! Scenarios for the locks, the semaphore and their guards.

use std::sync::Arc;

use futures::FutureExt;
use test_support::{AnyLock, LockType};
use zk_curator_recipes::{
    Curator, ErrorKind, Guard, InterProcessMultiLock, InterProcessMutex, InterProcessReadWriteLock,
    InterProcessSemaphore, InterProcessSemaphoreMutex, Owner, Participant, ReentrantMutex, Result,
    SharedCount,
};

use crate::harness::{Trial, format_child_paths};
use crate::scenario::{
    CANCELLED_CALLS, CLIENTS, Cost, Dimension, LISTING_PER_CLIENT, MEMBERS, PATHS, Scenario, TASKS,
};
use crate::tasks::{WaitOutcome, measure_queue, measure_stalled_calls, spawn_tasks};

const PATH: &str = "/lock";
const SEMAPHORE_LIMIT: usize = 10;
const CONTENDERS: Dimension = Dimension::new("contenders", 100);
const REENTRY_DEPTH: Dimension = Dimension::new("depth", 200);
const PERMITS: Dimension = Dimension::new("permits", 50);

pub fn list_scenarios() -> Vec<Scenario> {
    let mut scenarios = Vec::from_iter(LockType::ALL.into_iter().flat_map(list_type_scenarios));
    let read_scenarios =
        list_holder_scenarios("Read", |client| LockType::Read.create_lock(client, PATH));
    let semaphore_scenarios = list_holder_scenarios("Semaphore", |client| {
        create_semaphore(client, i32::MAX as usize, 1)
    });
    let holder_scenarios = read_scenarios.into_iter().chain(semaphore_scenarios);
    scenarios
        .extend(holder_scenarios.map(|scenario| scenario.with_explanation(LISTING_PER_CLIENT)));
    scenarios.extend([
        Scenario::new(
            "Mutex: distinct paths, then close",
            &[PATHS],
            lock_distinct_paths,
        ),
        Scenario::new("Reentrant: one owner", &[PATHS], async |trial| {
            acquire_locks_for_one_owner(trial, format_child_paths(PATH, trial.size)).await
        }),
        Scenario::new("Reentrant: re-entry", &[REENTRY_DEPTH], async |trial| {
            acquire_locks_for_one_owner(trial, vec![PATH.into(); trial.size]).await
        }),
        Scenario::new(
            "Semaphore: queue on a limit of 10",
            &[TASKS, CLIENTS],
            queue_on_fixed_limit,
        )
        .with_explanation(LISTING_PER_CLIENT),
        Scenario::new(
            "Semaphore: queue on a shared limit",
            &[TASKS, CLIENTS],
            queue_on_shared_limit,
        )
        .with_explanation(LISTING_PER_CLIENT),
        Scenario::new(
            "Semaphore: `try_acquire`",
            &[TASKS, CLIENTS],
            try_acquire_permits_concurrently,
        )
        .with_explanation(LISTING_PER_CLIENT),
        Scenario::new("Semaphore: `leases(n)`", &[PERMITS], async |trial| {
            measure_acquire_and_release(
                trial,
                create_semaphore(trial.admin(), trial.size, trial.size),
            )
            .await
        }),
        Scenario::new("Multi: acquire", &[MEMBERS], async |trial| {
            measure_acquire_and_release(trial, create_multi_lock(trial)).await
        }),
    ]);
    scenarios.extend(list_guard_scenarios());
    scenarios
}

fn list_type_scenarios(lock_type: LockType) -> Vec<Scenario> {
    let run_contender = move |client| acquire_lock_once(lock_type.create_lock(&client, PATH));
    let queue_contenders = async move |trial: &Trial, outcome| {
        let holder = lock_type
            .conflicting_type()
            .create_lock(trial.admin(), PATH);
        measure_queue(trial, holder.acquire_owned().await, outcome, run_contender).await
    };
    let format_name = |action| format!("{lock_type:?}: {action}");
    let mut scenarios = vec![
        Scenario::new(
            format_name("queue"),
            &[TASKS, CLIENTS],
            async move |trial| queue_contenders(trial, WaitOutcome::Completed).await,
        )
        .with_explanation(LISTING_PER_CLIENT),
        Scenario::new(
            format_name("cancel while queued"),
            &[CANCELLED_CALLS],
            async move |trial| queue_contenders(trial, WaitOutcome::Cancelled).await,
        ),
        Scenario::new(
            format_name("cancel while stalled"),
            &[CANCELLED_CALLS],
            async move |trial| measure_stalled_calls(trial, run_contender).await,
        ),
    ];
    // A multi-lock has no `participants()` method.
    if lock_type != LockType::Multi {
        scenarios.push(Scenario::new(
            format_name("`participants()`"),
            &[CONTENDERS],
            async move |trial| query_participants(trial, lock_type).await,
        ));
    }
    scenarios
}

/// Returns the scenarios of the lock that `create_lock` returns, which any number of contenders can
/// hold concurrently.
fn list_holder_scenarios(name: &str, create_lock: fn(&Curator) -> AnyLock) -> [Scenario; 2] {
    let acquire_lock = move |client: &Curator| create_lock(client).acquire_owned();
    [
        Scenario::new(
            format!("{name}: holders at once"),
            &[TASKS, CLIENTS],
            async move |trial| {
                let clients = trial.connect_clients().await;
                measure_holders(trial, async {
                    spawn_tasks(&clients, acquire_lock).join_tasks().await
                })
                .await
            },
        ),
        Scenario::new(
            format!("{name}: holders one by one"),
            &[TASKS, CLIENTS],
            async move |trial| {
                let clients = trial.connect_clients().await;
                measure_holders(
                    trial,
                    await_acquisitions_in_order(clients.iter().map(acquire_lock)),
                )
                .await
            },
        ),
    ]
}

fn list_guard_scenarios() -> [Scenario; 7] {
    let create_query_scenario = |name, check_query: fn(&Guard, &str) -> bool| {
        Scenario::new(
            format!("Guard: {name}, per call"),
            &[MEMBERS],
            async move |trial| {
                let paths = format_child_paths(PATH, trial.size);
                let guard = create_multi_lock(trial).acquire_owned().await;
                trial
                    .measure_local_call(|index| check_query(&guard, &paths[index]))
                    .await
            },
        )
    };
    [
        create_query_scenario("`is_held()`", |guard, _| guard.is_held()),
        create_query_scenario("`fencing_token_of`", |guard, path| {
            guard.fencing_token_of(path).is_some()
        }),
        create_query_scenario("new `lost()`", |guard, _| {
            guard.lost().now_or_never().is_none()
        }),
        create_query_scenario("new `revocation_requested()`", |guard, _| {
            guard.revocation_requested().now_or_never().is_none()
        }),
        Scenario::new("Guard: one `lost()`, per poll", &[MEMBERS], async |trial| {
            let guard = create_multi_lock(trial).acquire_owned().await;
            let mut loss_future = Box::pin(guard.lost());
            let mut is_pending = |_| loss_future.as_mut().now_or_never().is_none();
            assert!(is_pending(0));
            trial.measure_local_call(is_pending).await
        }),
        Scenario::new("Guard: `split`", &[MEMBERS], async |trial| {
            let guard = create_multi_lock(trial).acquire_owned().await;
            measure_holders(trial, async { guard.split() }).await
        }),
        Scenario::new("Guard: fenced transaction", &[MEMBERS], async |trial| {
            let guard = create_multi_lock(trial).acquire_owned().await;
            let section = async {
                guard.transaction().create("/fenced", "").await.unwrap();
            };
            trial.measure_cost(trial.size, section).await
        }),
    ]
}

fn create_semaphore(client: &Curator, permit_limit: usize, permit_count: usize) -> AnyLock {
    let semaphore = InterProcessSemaphore::new(client, PATH, permit_limit).unwrap();
    AnyLock(Arc::new(semaphore.leases(permit_count).unwrap()))
}

fn create_multi_lock(trial: &Trial) -> AnyLock {
    let paths = format_child_paths(PATH, trial.size);
    AnyLock(Arc::new(
        InterProcessMultiLock::new(trial.admin(), paths).unwrap(),
    ))
}

async fn acquire_lock_once(lock: AnyLock) {
    assert!(lock.acquire_owned().await.is_held());
}

async fn measure_acquire_and_release(trial: &Trial, lock: AnyLock) -> Cost {
    trial
        .measure_cost_with_cleanup(trial.size, acquire_lock_once(lock))
        .await
}

async fn await_acquisitions_in_order(
    acquisitions: impl Iterator<Item: Future<Output = Guard>>,
) -> Vec<Guard> {
    let mut guards = Vec::new();
    for acquisition in acquisitions {
        guards.push(acquisition.await);
    }
    guards
}

/// Measures `acquire_guards`, and the release of the `trial.size` guards that it returns.
async fn measure_holders(trial: &Trial, acquire_guards: impl Future<Output = Vec<Guard>>) -> Cost {
    let section = async {
        let guards = acquire_guards.await;
        assert_eq!(
            guards.iter().filter(|guard| guard.is_held()).count(),
            trial.size
        );
    };
    trial.measure_cost_with_cleanup(trial.size, section).await
}

/// Acquires and releases a mutex on each of `trial.size` paths. `client.close()` deletes the
/// mutexes' containers within the measured section.
async fn lock_distinct_paths(trial: &Trial) -> Cost {
    let client = trial.connect_client().await;
    let paths = format_child_paths(PATH, trial.size);
    let section = async {
        spawn_tasks(&paths, |path| {
            acquire_lock_once(LockType::Mutex.create_lock(&client, path))
        })
        .join_tasks()
        .await;
        client.close().await;
    };
    trial.measure_cost_with_cleanup(trial.size, section).await
}

async fn acquire_locks_for_one_owner(trial: &Trial, paths: Vec<String>) -> Cost {
    let owner = Owner::new();
    let acquisitions = paths.iter().map(async |path| {
        let mutex = ReentrantMutex::new(trial.admin(), path).unwrap();
        mutex.acquire(&owner).await.unwrap()
    });
    measure_holders(trial, await_acquisitions_in_order(acquisitions)).await
}

async fn acquire_all_permits(trial: &Trial) -> Guard {
    create_semaphore(trial.admin(), SEMAPHORE_LIMIT, SEMAPHORE_LIMIT)
        .acquire_owned()
        .await
}

async fn queue_on_fixed_limit(trial: &Trial) -> Cost {
    let holder = acquire_all_permits(trial).await;
    let run_contender = |client| acquire_lock_once(create_semaphore(&client, SEMAPHORE_LIMIT, 1));
    measure_queue(trial, holder, WaitOutcome::Completed, run_contender).await
}

async fn queue_on_shared_limit(trial: &Trial) -> Cost {
    let shared_limit = SharedCount::start(trial.admin(), "/limit", SEMAPHORE_LIMIT as i32)
        .await
        .unwrap();
    let holder = acquire_all_permits(trial).await;
    let run_contender = move |client| {
        let semaphore =
            InterProcessSemaphore::with_shared_limit(&client, PATH, &shared_limit).unwrap();
        acquire_lock_once(AnyLock(Arc::new(semaphore)))
    };
    measure_queue(trial, holder, WaitOutcome::Completed, run_contender).await
}

async fn try_acquire_permits_concurrently(trial: &Trial) -> Cost {
    // `PERMIT_LIMIT` is below the base size of each dimension, so that both sizes measure a
    // contended semaphore.
    const PERMIT_LIMIT: usize = 2;

    let clients = trial.connect_clients().await;
    let section = async {
        let calls = spawn_tasks(clients, async |client| {
            create_semaphore(&client, PERMIT_LIMIT, 1)
                .try_acquire()
                .await
        });
        let results = calls.join_tasks().await;
        for error in results.iter().filter_map(|result| result.as_ref().err()) {
            assert_eq!(error.kind(), ErrorKind::TimedOut);
        }
        assert!((1..=PERMIT_LIMIT).contains(&results.iter().flatten().count()));
    };
    trial.measure_cost_with_cleanup(trial.size, section).await
}

async fn query_participants(trial: &Trial, lock_type: LockType) -> Cost {
    // A semaphore's participants are its holders, so each of its contenders has a permit.
    let lock = match lock_type {
        LockType::Semaphore | LockType::SemaphoreMutex => {
            create_semaphore(trial.admin(), trial.size, trial.size)
        }
        _ => lock_type.create_lock(trial.admin(), PATH),
    };
    let _holder = lock.acquire_owned().await;
    let _contenders = spawn_tasks(trial.count_ephemerals()..trial.size, |_| {
        lock.acquire_owned()
    });
    trial.wait_for_ephemerals(trial.size).await;
    let client = trial.connect_client().await;
    let section = async {
        assert_eq!(
            list_participants(&client, lock_type).await.unwrap().len(),
            trial.size
        );
    };
    trial.measure_cost(trial.size, section).await
}

async fn list_participants(client: &Curator, lock_type: LockType) -> Result<Vec<Participant>> {
    match lock_type {
        LockType::Mutex => InterProcessMutex::new(client, PATH)?.participants().await,
        LockType::Reentrant => ReentrantMutex::new(client, PATH)?.participants().await,
        LockType::Read | LockType::Write => {
            InterProcessReadWriteLock::new(client, PATH)?
                .participants()
                .await
        }
        LockType::Semaphore => {
            InterProcessSemaphore::new(client, PATH, 1)?
                .participants()
                .await
        }
        LockType::SemaphoreMutex => {
            InterProcessSemaphoreMutex::new(client, PATH)?
                .participants()
                .await
        }
        LockType::Multi => unreachable!("a multi-lock has no participants() method"),
    }
}
