//! Sweeps every lock type: grants never overlap, and no fault blocks the other contenders.

use std::cell::Cell;
use std::time::Duration;

use futures::future::{try_join, try_join_all};
use test_support::LockType;
use zk_curator_recipes::{
    Curator, Error, ErrorKind, InterProcessLock, InterProcessMutex, InterProcessReadWriteLock,
    InterProcessSemaphore, ReentrantMutex, Result, SharedCount, path, request_revocation,
};
use zk_curator_test::sweep::{Fault, Scenario, ScenarioResult, Trial};

use crate::grants::GrantLog;
use crate::outcomes::{ignore_expected_error, read_optional_data, run_fallible_operation};

const LOCK_PATH: &str = "/locks/orders";
/// `ACQUIRE_TIMEOUT` exceeds the time in which a waiter creates its node and sets its watches.
const ACQUIRE_TIMEOUT: Duration = Duration::from_millis(500);

pub fn list_scenarios() -> Vec<Scenario> {
    let mut scenarios = vec![
        Scenario::new("mutex/revocation", sweep_revocation),
        Scenario::new("reentrant/nested", sweep_nested_scopes),
        Scenario::new("write/downgrade", sweep_downgrade),
        Scenario::new("semaphore/shared-limit", sweep_shared_limit),
    ];
    for lock_type in LockType::ALL {
        let format_name = |variant| format!("{lock_type:?}/{variant}").to_lowercase();
        scenarios.extend([
            Scenario::new(format_name("free"), async move |trial| {
                sweep_free_lock(trial, lock_type).await
            }),
            Scenario::new(format_name("contended"), async move |trial| {
                sweep_contended_lock(trial, lock_type).await
            }),
            Scenario::new(format_name("unavailable"), async move |trial| {
                sweep_unavailable_lock(trial, lock_type).await
            }),
        ]);
    }
    for lock_type in [LockType::Mutex, LockType::SemaphoreMutex] {
        let name = format!("{lock_type:?}/local-tasks").to_lowercase();
        scenarios.push(Scenario::new(name, async move |trial| {
            sweep_local_tasks(trial, lock_type).await
        }));
    }
    scenarios
}

async fn run_lock_cycle(lock: &dyn InterProcessLock, grant_log: &GrantLog<'_>) -> Result<()> {
    let guard = lock.acquire().await?;
    grant_log.run_critical_section(&guard).await?;
    guard.release().await
}

/// Asserts that the peer is granted the lock, and that the lock's containers are then deleted.
async fn assert_lock_available(
    trial: &Trial<'_>,
    lock_type: LockType,
    grant_log: &GrantLog<'_>,
) -> ScenarioResult {
    let peer_lock = lock_type
        .conflicting_type()
        .create_lock(trial.peer(), LOCK_PATH);
    ignore_expected_error(trial, run_lock_cycle(&*peer_lock, grant_log).await)?;
    grant_log.assert_writes_ordered().await?;
    // The server does not delete a container that never had a child, and a killed client cannot
    // delete that container.
    if !trial.has_fault(Fault::Kill) {
        let read_container = || read_optional_data(trial.peer(), "/locks");
        trial
            .wait_until(async || read_container().await.is_none())
            .await;
    }
    Ok(())
}

async fn sweep_free_lock(trial: &Trial<'_>, lock_type: LockType) -> ScenarioResult {
    let grant_log = GrantLog::new(trial);
    let lock = lock_type.create_lock(trial.client(), LOCK_PATH);
    run_fallible_operation(trial, run_lock_cycle(&*lock, &grant_log)).await?;
    assert_lock_available(trial, lock_type, &grant_log).await
}

/// Whether `client` has a node under `parent`, at any depth.
async fn has_node_under(peer: &Curator, client: &Curator, parent: &str) -> bool {
    for name in peer.get_children(parent).await.unwrap_or_default() {
        let child_path = path::join(parent, &name);
        let owner_id = peer
            .check_exists(&child_path)
            .await
            .unwrap()
            .map(|stat| stat.ephemeral_owner);
        if (owner_id.is_some() && owner_id == client.session_id().map(|session_id| session_id.0))
            || (owner_id == Some(0) && Box::pin(has_node_under(peer, client, &child_path)).await)
        {
            return true;
        }
    }
    false
}

/// The peer is the client's predecessor, and then releases the lock and queues after the client.
async fn sweep_contended_lock(trial: &Trial<'_>, lock_type: LockType) -> ScenarioResult {
    let grant_log = GrantLog::new(trial);
    let lock = lock_type.create_lock(trial.client(), LOCK_PATH);
    let peer_lock = lock_type
        .conflicting_type()
        .create_lock(trial.peer(), LOCK_PATH);
    let peer_guard = peer_lock.acquire().await?;
    grant_log.record_grant(&peer_guard);
    let is_client_finished = Cell::new(false);
    let run_client = async {
        let result = run_fallible_operation(trial, run_lock_cycle(&*lock, &grant_log)).await;
        is_client_finished.set(true);
        result
    };
    let run_peer = async {
        let has_queued = || has_node_under(trial.peer(), trial.client(), LOCK_PATH);
        trial
            .wait_until(async || is_client_finished.get() || has_queued().await)
            .await;
        peer_guard.release().await?;
        ignore_expected_error(trial, run_lock_cycle(&*peer_lock, &grant_log).await)
    };
    try_join(run_client, run_peer).await?;
    assert_lock_available(trial, lock_type, &grant_log).await
}

async fn sweep_unavailable_lock(trial: &Trial<'_>, lock_type: LockType) -> ScenarioResult {
    let grant_log = GrantLog::new(trial);
    let lock = lock_type.create_lock(trial.client(), LOCK_PATH);
    let peer_lock = lock_type
        .conflicting_type()
        .create_lock(trial.peer(), LOCK_PATH);
    let peer_guard = peer_lock.acquire().await?;
    grant_log.record_grant(&peer_guard);
    trial
        .run_with_faults(async {
            for timeout in [Duration::ZERO, ACQUIRE_TIMEOUT] {
                match lock.acquire_timeout(timeout).await {
                    Ok(guard) => grant_log.record_grant(&guard),
                    Err(error) => assert!(
                        matches!(
                            error.kind(),
                            ErrorKind::TimedOut | ErrorKind::ConnectionLoss
                        ),
                        "expected TimedOut or ConnectionLoss with timeout {timeout:?}, got: {error}"
                    ),
                }
            }
        })
        .await;
    peer_guard.release().await?;
    assert_lock_available(trial, lock_type, &grant_log).await
}

async fn sweep_local_tasks(trial: &Trial<'_>, lock_type: LockType) -> ScenarioResult {
    let grant_log = GrantLog::new(trial);
    let lock = lock_type.create_lock(trial.client(), LOCK_PATH);
    let calls = [(); 3].map(|()| run_lock_cycle(&*lock, &grant_log));
    run_fallible_operation(trial, try_join_all(calls)).await?;
    assert_lock_available(trial, lock_type, &grant_log).await
}

/// The holder must be notified of the revocation request, or of the loss of its lock.
async fn sweep_revocation(trial: &Trial<'_>) -> ScenarioResult {
    let mutex = InterProcessMutex::new(trial.client(), LOCK_PATH)?;
    let wait_for_revocation = mutex.with_lock(async |held_lock| {
        mutex.participants().await?;
        for node_path in held_lock.node_paths() {
            ignore_expected_error(trial, request_revocation(trial.peer(), &node_path).await)?;
        }
        held_lock.revocation_requested().await;
        Ok(())
    });
    run_fallible_operation(trial, wait_for_revocation).await?;
    assert_lock_available(trial, LockType::Mutex, &GrantLog::new(trial)).await
}

async fn sweep_nested_scopes(trial: &Trial<'_>) -> ScenarioResult {
    let grant_log = GrantLog::new(trial);
    let mutex = ReentrantMutex::new(trial.client(), LOCK_PATH)?;
    let run_scopes = mutex.with_lock(async |outer_grant| {
        trial.client().sync("/").await?;
        mutex
            .with_lock(async |inner_grant| {
                assert_eq!(inner_grant.fencing_token(), outer_grant.fencing_token());
                grant_log.run_critical_section(&inner_grant).await
            })
            .await
    });
    run_fallible_operation(trial, run_scopes).await?;
    assert_lock_available(trial, LockType::Reentrant, &grant_log).await
}

/// After a downgrade, a reader is granted the lock, and a writer is still blocked.
async fn sweep_downgrade(trial: &Trial<'_>) -> ScenarioResult {
    let grant_log = GrantLog::new(trial);
    let lock = InterProcessReadWriteLock::new(trial.client(), LOCK_PATH)?;
    let peer_lock = InterProcessReadWriteLock::new(trial.peer(), LOCK_PATH)?;
    run_fallible_operation(trial, async {
        let read_guard = lock.write_lock().acquire().await?.downgrade()?;
        grant_log.record_grant(&read_guard);
        drop(peer_lock.read_lock().acquire().await?);
        if let Ok(write_guard) = peer_lock.write_lock().try_acquire().await {
            grant_log.record_grant(&write_guard);
        }
        read_guard.release().await
    })
    .await?;
    assert_lock_available(trial, LockType::Write, &grant_log).await
}

async fn sweep_shared_limit(trial: &Trial<'_>) -> ScenarioResult {
    let grant_log = GrantLog::new(trial);
    let acquire_permit = async |client| {
        let shared_limit = SharedCount::start(client, "/limit", 1).await?;
        let semaphore = InterProcessSemaphore::with_shared_limit(client, LOCK_PATH, &shared_limit)?;
        run_lock_cycle(&semaphore, &grant_log).await?;
        Ok::<_, Error>(())
    };
    let run_peer = async { ignore_expected_error(trial, acquire_permit(trial.peer()).await) };
    try_join(
        run_fallible_operation(trial, acquire_permit(trial.client())),
        run_peer,
    )
    .await?;
    assert_lock_available(trial, LockType::SemaphoreMutex, &grant_log).await
}
