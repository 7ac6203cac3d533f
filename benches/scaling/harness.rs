//! Runs a scenario on a new chroot with new clients, and measures its cost.

use std::cell::{OnceCell, RefCell};
use std::panic::AssertUnwindSafe;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::join_all;
use peak_alloc::PeakAlloc;
use test_support::TestFixture;
use tokio::task::LocalSet;
use tokio::time::{sleep, timeout};
use zk_curator::Curator;
use zk_curator_test::{FaultyLink, ServerOptions, TestingServer};

use crate::monitor::{Counters, Monitor};
use crate::report::exceeds_growth_limit;
use crate::scenario::{CLIENTS, Cost, Dimension, Metric, Scenario};

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

/// The heartbeat interval is a fraction of `SESSION_TIMEOUT`. The interval exceeds `TRIAL_TIMEOUT`,
/// so no heartbeat is counted.
const SESSION_TIMEOUT: Duration = Duration::from_secs(3600);
const TRIAL_TIMEOUT: Duration = Duration::from_secs(30);
/// The maximum number of trials at one size. Noise only adds cost, so a result is the minimum over
/// the trials. The first trial is the warm-up.
const MAX_TRIAL_COUNT: usize = 3;
/// No further trial of one size starts after this timeout, because noise is small in a long trial.
const REPETITION_TIMEOUT: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The process is idle if it uses less than `MAX_IDLE_CPU_TIME` in one `POLL_INTERVAL`.
const MAX_IDLE_CPU_TIME: Duration = Duration::from_micros(500);
/// The number of calls over which the cost of a query without I/O is averaged.
const LOCAL_CALL_COUNT: usize = 2000;

pub struct Harness {
    server: Arc<TestingServer>,
    monitor: Rc<RefCell<Monitor>>,
}

impl Harness {
    pub async fn start() -> Self {
        let options = ServerOptions::default()
            .for_benchmarks()
            .setting("forceSync", "no")
            .setting("minSessionTimeout", SESSION_TIMEOUT.as_millis())
            .setting("maxSessionTimeout", SESSION_TIMEOUT.as_millis());
        let server = TestingServer::start_with(options).await.unwrap();
        Self {
            monitor: Rc::new(RefCell::new(Monitor::new(server.address()))),
            server: Arc::new(server),
        }
    }

    /// Returns the costs of `scenario` at the base size and the tenfold size of `dimension`, or an
    /// error message.
    pub async fn measure_both_sizes(
        &self,
        scenario: &Scenario,
        dimension: Dimension,
    ) -> Result<[Cost; 2], String> {
        let [base_size, tenfold_size] = dimension.list_sizes();
        let measure_at_size = |size| self.measure_min_cost(scenario, dimension, size);
        let base_cost = measure_at_size(base_size).await?;
        let mut tenfold_cost = measure_at_size(tenfold_size).await?;
        // Other processes can double the CPU time for seconds, so the tenfold size is measured
        // again if only the CPU time grows by more than `MAX_GROWTH_FACTOR`.
        let metrics_over_growth_limit = Metric::ALL
            .into_iter()
            .filter(|&metric| exceeds_growth_limit(metric, base_cost, tenfold_cost));
        if metrics_over_growth_limit.eq([Metric::CpuMicroseconds]) {
            tenfold_cost = tenfold_cost.min(measure_at_size(tenfold_size).await?);
        }
        Ok([base_cost, tenfold_cost])
    }

    async fn measure_min_cost(
        &self,
        scenario: &Scenario,
        dimension: Dimension,
        size: usize,
    ) -> Result<Cost, String> {
        let started_at = Instant::now();
        let mut min_cost = Cost([f64::INFINITY; _]);
        for _ in 0..MAX_TRIAL_COUNT {
            min_cost = min_cost.min(self.run_trial(scenario, dimension, size).await?);
            if started_at.elapsed() > REPETITION_TIMEOUT {
                break;
            }
        }
        Ok(min_cost)
    }

    async fn run_trial(
        &self,
        scenario: &Scenario,
        dimension: Dimension,
        size: usize,
    ) -> Result<Cost, String> {
        let fixture = TestFixture::with_server(self.server.clone()).await;
        let trial = Trial {
            size,
            dimension,
            baseline_counters: self.monitor.borrow_mut().read_counters(),
            monitor: self.monitor.clone(),
            clients: RefCell::new(vec![fixture.admin.clone()]),
            proxy: OnceCell::new(),
            fixture,
        };
        let workload = AssertUnwindSafe((scenario.workload)(&trial)).catch_unwind();
        // Dropping the `LocalSet` cancels the remaining tasks of a failed workload.
        let workload_result = LocalSet::new()
            .run_until(timeout(TRIAL_TIMEOUT, workload))
            .await;
        let clients = trial.clients.take();
        let close_result =
            timeout(TRIAL_TIMEOUT, join_all(clients.iter().map(Curator::close))).await;
        match (workload_result, close_result) {
            (Ok(Ok(cost)), Ok(_)) => Ok(cost),
            (Ok(Err(_)), _) => Err(format!("the workload panicked at size {size}")),
            _ => Err(format!(
                "the workload or the close of its clients timed out after {TRIAL_TIMEOUT:?} at \
                 size {size}"
            )),
        }
    }
}

/// One execution of a scenario at one size.
pub struct Trial {
    pub size: usize,
    pub dimension: Dimension,
    fixture: TestFixture,
    monitor: Rc<RefCell<Monitor>>,
    /// The counters before the setup, which include the ephemeral nodes and watches that remain on
    /// the server from a failed trial.
    baseline_counters: Counters,
    /// The clients to close after the trial.
    clients: RefCell<Vec<Curator>>,
    /// The proxy outlives the workload, because the proxied client needs it to close its session.
    proxy: OnceCell<FaultyLink>,
}

impl Trial {
    /// Returns the client that performs the setup and is the peer of the clients under test.
    pub fn admin(&self) -> &Curator {
        &self.fixture.admin
    }

    pub async fn connect_client(&self) -> Curator {
        let client = self.fixture.connect_client().await;
        self.clients.borrow_mut().push(client.clone());
        // A client's first call checks the chroot. That check must be part of the setup.
        client.check_exists("/").await.unwrap();
        client
    }

    /// Returns `self.size` clients, which are clones of one client unless `self.dimension` is
    /// `CLIENTS`.
    pub async fn connect_clients(&self) -> Vec<Curator> {
        if self.dimension == CLIENTS {
            join_all((0..self.size).map(|_| self.connect_client())).await
        } else {
            vec![self.connect_client().await; self.size]
        }
    }

    /// Connects a client through a new proxy. Panics if the trial already has a proxy.
    pub async fn connect_through_proxy(&self) -> (Curator, &FaultyLink) {
        let (client, proxy) = self.fixture.connect_through_proxy().await;
        self.clients.borrow_mut().push(client.clone());
        self.proxy
            .set(proxy)
            .expect("connect_through_proxy must be called at most once per trial");
        (client, self.proxy.get().unwrap())
    }

    /// Creates `parent` with `child_count` children, and returns the children's paths.
    pub async fn create_children(&self, parent: &str, child_count: usize) -> Vec<String> {
        let paths = format_child_paths(parent, child_count);
        let mut transaction = self.admin().transaction().create(parent, "");
        for path in &paths {
            transaction = transaction.create(path, "");
        }
        transaction.await.unwrap();
        paths
    }

    /// Measures `section`, which performs `unit_count` units of work, and the subsequent background
    /// work.
    pub async fn measure_cost(&self, unit_count: usize, section: impl Future<Output = ()>) -> Cost {
        let start_counters = self.wait_until_idle().await;
        let start_heap_bytes = HEAP.current_usage();
        HEAP.reset_peak_usage();
        section.await;
        let end_counters = self.wait_until_idle().await;
        let metric_totals = [
            (end_counters.request_count - start_counters.request_count) as f64,
            (end_counters.response_bytes - start_counters.response_bytes) as f64,
            (end_counters.cpu_time - start_counters.cpu_time).as_secs_f64() * 1e6,
            HEAP.peak_usage().saturating_sub(start_heap_bytes) as f64,
        ];
        Cost(metric_totals.map(|metric_total| metric_total / unit_count as f64))
    }

    /// Like `measure_cost`, but continues until the trial has no ephemeral node and no watch.
    pub async fn measure_cost_with_cleanup(
        &self,
        unit_count: usize,
        section: impl Future<Output = ()>,
    ) -> Cost {
        self.measure_cost(unit_count, async {
            section.await;
            self.wait_until(|counters| {
                counters.ephemeral_count <= self.baseline_counters.ephemeral_count
                    && counters.watch_count <= self.baseline_counters.watch_count
            })
            .await;
        })
        .await
    }

    /// Measures one call of a query without I/O. `check_query` receives indexes that cycle through
    /// `0..self.size`, and returns whether the query's result is correct.
    pub async fn measure_local_call(&self, mut check_query: impl FnMut(usize) -> bool) -> Cost {
        let section = async {
            for index in (0..self.size).cycle().take(LOCAL_CALL_COUNT) {
                assert!(
                    check_query(index),
                    "the query's result is incorrect for index {index}"
                );
            }
        };
        let mut cost = self.measure_cost(LOCAL_CALL_COUNT, section).await;
        // The calls do not overlap, so the peak heap usage of all calls equals that of one call.
        cost.0[Metric::PeakHeapBytes as usize] *= LOCAL_CALL_COUNT as f64;
        cost
    }

    /// Returns the number of this trial's ephemeral nodes.
    pub fn count_ephemerals(&self) -> usize {
        self.read_counters()
            .ephemeral_count
            .saturating_sub(self.baseline_counters.ephemeral_count)
    }

    pub async fn wait_for_ephemerals(&self, min_count: usize) {
        let min_server_ephemeral_count = self.baseline_counters.ephemeral_count + min_count;
        self.wait_until(|counters| counters.ephemeral_count >= min_server_ephemeral_count)
            .await;
    }

    /// Waits for a `POLL_INTERVAL` in which the server receives no request and this process uses
    /// less than `MAX_IDLE_CPU_TIME`.
    pub async fn wait_until_idle(&self) -> Counters {
        let mut previous_counters = None;
        self.wait_until(|current_counters| {
            previous_counters
                .replace(current_counters)
                .is_some_and(|previous_counters| {
                    current_counters.outstanding_request_count == 0
                        && current_counters.request_count == previous_counters.request_count
                        && current_counters
                            .cpu_time
                            .saturating_sub(previous_counters.cpu_time)
                            < MAX_IDLE_CPU_TIME
                })
        })
        .await
    }

    async fn wait_until(&self, mut condition: impl FnMut(Counters) -> bool) -> Counters {
        loop {
            let counters = self.read_counters();
            if condition(counters) {
                return counters;
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    fn read_counters(&self) -> Counters {
        self.monitor.borrow_mut().read_counters()
    }
}

/// Returns the paths of `child_count` children of `parent`. The child names have a fixed width, so
/// that the bytes per child do not depend on `child_count`.
pub fn format_child_paths(parent: &str, child_count: usize) -> Vec<String> {
    (0..child_count)
        .map(|index| format!("{parent}/{index:05}"))
        .collect()
}
