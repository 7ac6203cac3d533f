//! Runs a scenario once, and injects the faults of one point.

use std::cell::{Cell, OnceCell, RefCell};
use std::fmt;
use std::future::pending;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio::time::{sleep, timeout};
use zk_curator::retry::RetryNTimes;
use zk_curator::{Curator, SessionId};

use super::point::{Fault, Injection, Point};
use super::{Scenario, ScenarioResult, leaks};
use crate::proxy::{ProxyFault, RequestFilter};
use crate::{FaultyLink, Operation, Request, TestingServer, Trap};

/// The session timeout in a trial that waits for the session to expire.
const SHORT_SESSION_TIMEOUT: Duration = Duration::from_secs(4);
/// The session timeout of all other clients, at which a loaded machine causes no disconnect.
pub(super) const LONG_SESSION_TIMEOUT: Duration = Duration::from_secs(80);
/// The clients' connection timeout, which covers two session expiries in one call.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_RETRY_COUNT: u32 = 100;
const RETRY_DELAY: Duration = Duration::from_millis(10);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The maximum interval of `Trial::wait_until`, which bounds the load of the many trials that wait
/// for a session to expire.
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// One execution of a [`Scenario`], in a chroot that no other trial uses.
pub struct Trial<'a> {
    server: &'a TestingServer,
    chroot: String,
    client: Curator,
    peer: Curator,
    proxy: FaultyLink,
    point: &'a Point,
    /// One handle for each fault of `point`, set by the first call of `run_with_faults`.
    fault_handles: OnceCell<Vec<Trap>>,
    /// The number of `fault_handles` whose fault has ended.
    ended_fault_count: Cell<usize>,
    /// The faults that had an effect.
    injected_faults: RefCell<Vec<Fault>>,
    /// The requests after the last fault of `point`.
    later_requests: Arc<Mutex<Vec<Request>>>,
    is_future_running: Cell<bool>,
    cancellation: SetOnce<()>,
    /// The latest result of `find_leak`, for the failure message after `trial_timeout`.
    last_leak: RefCell<Option<String>>,
}

#[derive(Default)]
pub(super) struct TrialReport {
    /// Whether every fault of the point had an effect. Requests vary between trials.
    pub has_injected_all_faults: bool,
    /// The number of requests after the point's last fault.
    pub later_request_count: usize,
    pub failure_message: Option<String>,
}

impl Trial<'_> {
    /// Returns the client under test. Its retry policy allows 100 retries. Its session timeout is 4
    /// seconds if the trial has [`Fault::Expire`] or [`Fault::Kill`], and 80 seconds otherwise.
    pub fn client(&self) -> &Curator {
        &self.client
    }

    /// Returns a client without faults, whose namespace is the trial's chroot. All trials share the
    /// peer's session, so do not close the peer.
    pub fn peer(&self) -> &Curator {
        &self.peer
    }

    /// Awaits `future`, and injects the faults into the requests of [`client`](Self::client) from
    /// this call on, also after `future` has completed. Returns `None` if [`Fault::Cancel`] or
    /// [`Fault::Kill`] has dropped `future`.
    ///
    /// Call `run_with_faults` once, and make every later call of `client` inside `future`: after
    /// `Fault::Kill`, no such call completes.
    pub async fn run_with_faults<F: IntoFuture>(&self, future: F) -> Option<F::Output> {
        self.fault_handles.get_or_init(|| self.arm_faults());
        self.is_future_running.set(true);
        let output = tokio::select! {
            biased;
            () = self.cancellation.wait() => None,
            output = future => Some(output),
        };
        self.is_future_running.set(false);
        output
    }

    /// Whether this trial injects `fault`, which may not have occurred yet.
    pub fn has_fault(&self, fault: Fault) -> bool {
        self.point.has_fault(fault)
    }

    /// Polls `condition` until `condition` returns true. Only
    /// [`Sweep::trial_timeout`](super::Sweep::trial_timeout) bounds the wait.
    pub async fn wait_until(&self, mut condition: impl AsyncFnMut() -> bool) {
        let mut poll_interval = MIN_POLL_INTERVAL;
        while !condition().await {
            sleep(poll_interval).await;
            poll_interval = MAX_POLL_INTERVAL.min(poll_interval * 2);
        }
    }

    fn arm_faults(&self) -> Vec<Trap> {
        let create_filter = |injection: &Injection| {
            let mut request_indices = 0..;
            let request_index = injection.request_index;
            let filter: RequestFilter = Box::new(move |request| {
                is_fault_candidate(request) && request_indices.next() == Some(request_index)
            });
            (select_proxy_fault(injection.fault), filter)
        };
        let later_requests = self.later_requests.clone();
        let record_request: RequestFilter = Box::new(move |request| {
            let candidate_request = is_fault_candidate(request).then(|| request.clone());
            later_requests.lock().extend(candidate_request);
            false
        });
        let faults = self.point.injections.iter().map(create_filter);
        self.proxy
            .arm_faults(faults.chain([(ProxyFault::DropRequest, record_request)]))
    }

    /// Performs the part of each fault that the proxy cannot perform. The future completes only if
    /// an error occurs.
    async fn complete_faults(&self) -> ScenarioResult {
        self.wait_until(async || self.fault_handles.get().is_some())
            .await;
        let fault_handles = self.fault_handles.get().into_iter().flatten();
        for (fault_handle, injection) in fault_handles.zip(&self.point.injections) {
            let request = fault_handle.sprung().await;
            let has_effect = self.complete_fault(injection.fault, request).await?;
            self.injected_faults
                .borrow_mut()
                .extend(has_effect.then_some(injection.fault));
            self.ended_fault_count.update(|fault_count| fault_count + 1);
        }
        pending().await
    }

    /// Returns false if `fault` had no effect, because no future was running or no node existed.
    async fn complete_fault(&self, fault: Fault, request: &Request) -> ScenarioResult<bool> {
        let has_effect = match fault {
            Fault::DropRequest | Fault::DropResponse | Fault::Throttle | Fault::Reset => {
                return Ok(true);
            }
            Fault::Kill => {
                let _ = self.cancellation.set(());
                return Ok(true);
            }
            Fault::Expire => {
                let session_id = self.client.session_id();
                self.wait_until(async || {
                    session_id.is_none() || self.client.session_id() != session_id
                })
                .await;
                true
            }
            Fault::Cancel => {
                let was_future_running = self.is_future_running.get();
                let _ = self.cancellation.set(());
                self.wait_until(async || !self.is_future_running.get())
                    .await;
                was_future_running
            }
            Fault::DeleteNode => self.delete_nodes(request).await?,
        };
        self.proxy.unblock_traffic();
        Ok(has_effect)
    }

    /// Deletes the nodes that [`Fault::DeleteNode`] selects. Returns false if no such node exists.
    async fn delete_nodes(&self, request: &Request) -> ScenarioResult<bool> {
        let mut paths = Vec::new();
        for path in leaks::list_reported_paths(self.server, "dump", &self.chroot).await? {
            let stat = self.peer.check_exists(&path).await?;
            let owner_id = stat.map(|stat| SessionId(stat.ephemeral_owner));
            paths
                .extend((owner_id.is_some() && owner_id != self.peer.session_id()).then_some(path));
        }
        if paths.is_empty()
            && let Some(path) = request.path.strip_prefix(&self.chroot)
            && path.len() > 1
            && !path.ends_with('/')
            && self.peer.check_exists(path).await?.is_some()
        {
            paths.push(path.into());
        }
        for path in &paths {
            let delete = self.peer.delete(path).deleting_children_if_needed();
            delete.quietly().await?;
        }
        Ok(!paths.is_empty())
    }

    /// Describes a remaining task, watch, ephemeral node or active fault, if any.
    async fn find_leak(&self) -> ScenarioResult<Option<String>> {
        if !self.is_killed() {
            // No call of `self.client` completes after `Fault::Kill`.
            let client_leak = tokio::select! {
                client_leak = leaks::find_client_leak(&self.client) => client_leak?,
                () = self.wait_until(async || self.is_killed()) => None,
            };
            if client_leak.is_some() {
                return Ok(client_leak);
            }
        }
        let node_paths = leaks::list_reported_paths(self.server, "dump", &self.chroot).await?;
        if !node_paths.is_empty() {
            return Ok(Some(format!(
                "the server has ephemeral nodes at {node_paths:?}"
            )));
        }
        let watched_paths = leaks::list_reported_paths(self.server, "wchp", &self.chroot).await?;
        if !watched_paths.is_empty() && !self.has_throttled_watch_removal() {
            return Ok(Some(format!("the server has watches at {watched_paths:?}")));
        }
        let started_fault_count = self.list_started_faults().count();
        let ended_fault_count = self.ended_fault_count.get();
        Ok((started_fault_count > ended_fault_count).then(|| {
            format!("only {ended_fault_count} of {started_fault_count} started faults have ended")
        }))
    }

    /// Returns each fault that the proxy has injected, with its request.
    fn list_started_faults(&self) -> impl Iterator<Item = (Fault, &Request)> {
        let fault_handles = self.fault_handles.get().into_iter().flatten();
        let faults = self
            .point
            .injections
            .iter()
            .map(|injection| injection.fault);
        faults.zip(fault_handles.filter_map(Trap::caught))
    }

    /// The client cannot detect that the removal of a one-time watch was throttled, so the server
    /// keeps that watch until its event or the next disconnect.
    fn has_throttled_watch_removal(&self) -> bool {
        self.list_started_faults()
            .any(|(fault, request)| fault == Fault::Throttle && request.is_watch_removal)
    }

    fn is_killed(&self) -> bool {
        self.injected_faults.borrow().contains(&Fault::Kill)
    }

    async fn run_and_check_scenario(&self, scenario: &Scenario) -> ScenarioResult {
        let session_id = self.client.session_id();
        (scenario.body)(self).await?;
        self.wait_until(async || {
            let leak = self.find_leak().await;
            let leak = leak.unwrap_or_else(|error| Some(error.to_string()));
            self.last_leak.replace(leak);
            self.last_leak.borrow().is_none()
        })
        .await;
        if !self.point.ends_session() && self.client.session_id() != session_id {
            return Err(format!(
                "the session {session_id:?} ended without Fault::Expire or Fault::Kill"
            )
            .into());
        }
        Ok(())
    }

    async fn find_failure(&self, scenario: &Scenario, trial_timeout: Duration) -> Option<String> {
        let execution = async {
            tokio::select! {
                result = self.run_and_check_scenario(scenario) => result,
                result = self.complete_faults() => result,
            }
        };
        let cause = match timeout(trial_timeout, AssertUnwindSafe(execution).catch_unwind()).await {
            Ok(Ok(Ok(()))) => return None,
            Ok(Ok(Err(error))) => error.to_string(),
            Ok(Err(payload)) => (payload.downcast_ref::<String>().map(String::as_str))
                .or(payload.downcast_ref().copied())
                .unwrap_or("the scenario panicked")
                .into(),
            Err(_) => {
                let leak = self.last_leak.take();
                let cause = leak.as_deref().unwrap_or("the scenario has not returned");
                format!("timed out after {trial_timeout:?}: {cause}")
            }
        };
        let faults: Vec<_> = self.list_started_faults().collect();
        Some(format!("{cause}\ninjected: {faults:?}"))
    }
}

impl fmt::Debug for Trial<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Trial").field(&self.chroot).finish()
    }
}

/// Periodic heartbeats are excluded, because the heartbeat count depends on timing. A connection's
/// first request has the form of a heartbeat, but is a step of the reconnect.
fn is_fault_candidate(request: &Request) -> bool {
    request.xid == 1 || (request.xid > 1 && request.operation != Operation::Heartbeat)
}

fn select_proxy_fault(fault: Fault) -> ProxyFault {
    match fault {
        Fault::DropRequest => ProxyFault::DropRequest,
        Fault::DropResponse => ProxyFault::DropResponse,
        Fault::Throttle => ProxyFault::Throttle,
        Fault::Reset => ProxyFault::CloseAfterResponse,
        Fault::Expire | Fault::Kill => ProxyFault::DropResponseAndRefuseConnections,
        Fault::Cancel | Fault::DeleteNode => ProxyFault::BlockResponse,
    }
}

pub(super) fn start_client(
    servers: String,
    session_timeout: Duration,
) -> zk_curator::Result<Curator> {
    Curator::builder(servers)
        .session_timeout(session_timeout)
        .connection_timeout(CONNECTION_TIMEOUT)
        .retry_policy(RetryNTimes::new(MAX_RETRY_COUNT, RETRY_DELAY))
        .start()
}

/// Runs `scenario` with the faults of `point`. `peer` must have neither a chroot nor a namespace.
pub(super) async fn run_trial(
    server: &TestingServer,
    peer: &Curator,
    scenario: &Scenario,
    point: &Point,
    trial_timeout: Duration,
) -> ScenarioResult<TrialReport> {
    let chroot = format!("/sweep-{:016x}", fastrand::u64(..));
    peer.create(&chroot).idempotent().await?;
    let proxy = FaultyLink::start(server.address())?;
    let session_timeout = match point.ends_session() {
        true => SHORT_SESSION_TIMEOUT,
        false => LONG_SESSION_TIMEOUT,
    };
    let trial = Trial {
        server,
        client: start_client(proxy.connect_string() + &chroot, session_timeout)?,
        peer: peer.using_namespace(&chroot[1..])?,
        chroot,
        proxy,
        point,
        fault_handles: OnceCell::new(),
        ended_fault_count: Cell::new(0),
        injected_faults: RefCell::default(),
        later_requests: Arc::default(),
        is_future_running: Cell::new(false),
        cancellation: SetOnce::new(),
        last_leak: RefCell::default(),
    };
    // A client's first call checks the chroot, which would shift every request index.
    trial.client.get_children("/").await?;
    let report = TrialReport {
        failure_message: trial.find_failure(scenario, trial_timeout).await,
        has_injected_all_faults: trial.injected_faults.borrow().len() == point.injections.len(),
        later_request_count: trial.later_requests.lock().len(),
    };
    trial.proxy.heal();
    // A client that outlived its proxy could reconnect to another trial's proxy on the same port.
    trial.client.close().await;
    Ok(report)
}
