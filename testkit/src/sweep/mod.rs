//! Runs a scenario once for each fault at each of its requests.
//!
//! A scenario uses a recipe inside [`Trial::run_with_faults`], and asserts the recipe's invariant.
//! The sweep itself checks that the session survives a brief disconnect, and that no ephemeral
//! node, watch or task remains.
//!
//! To write a scenario:
//!
//! - Build the recipe on [`Trial::client`]. Use [`Trial::peer`], which has no faults, for setup,
//!   for competing calls and for assertions.
//! - Accept the errors that the trial's faults explain, as [`Trial::has_fault`] reports them:
//!   `OutcomeUnknown` after a disconnect, `LockLost` after `Expire`, `Kill` or `DeleteNode`, and
//!   `NoNode` after `DeleteNode`.
//! - Release the ephemeral nodes and watches of both clients by the end of the scenario. The sweep
//!   reports a leak only after [`Sweep::trial_timeout`], which is 90 seconds by default.
//! - Do not block the thread, because up to 64 trials run concurrently in one task.
//!
//! To repeat a failed trial, parse its printed [`Point`] and pass the result to [`Sweep::point`].
//!
//! ```
//! use zk_curator::{CreateMode, ErrorKind};
//! use zk_curator_test::TestingServer;
//! use zk_curator_test::sweep::{Scenario, Sweep};
//!
//! let scenario = Scenario::new("append", async |trial| {
//!     let create = trial.client().create("/entry-").mode(CreateMode::PersistentSequential);
//!     if let Some(Err(error)) = trial.run_with_faults(create).await {
//!         assert_eq!(error.kind(), ErrorKind::OutcomeUnknown);
//!     }
//!     assert!(trial.peer().get_children("/").await?.len() <= 1, "the entry was duplicated");
//!     Ok(())
//! });
//! # tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
//! let server = TestingServer::start().await?;
//! let report = Sweep::new([scenario]).run_trials(&server).await?;
//! assert!(report.failures.is_empty(), "{:#?}", report.failures);
//! assert!(report.point_count > 0, "point_count is 0: no fault was injected");
//! # Ok::<_, Box<dyn std::error::Error>>(()) })?;
//! # Ok::<_, Box<dyn std::error::Error>>(())
//! ```

mod leaks;
mod point;
mod trial;

use std::collections::HashSet;
use std::rc::Rc;
use std::time::Duration;
use std::{fmt, io};

use fastrand::Rng;
use futures::future::LocalBoxFuture;
use futures::{FutureExt, StreamExt, stream};
use zk_curator::Curator;

pub use self::point::{Fault, Point};
pub use self::trial::Trial;
use self::trial::TrialReport;
use crate::TestingServer;

/// A trial mostly waits for timers, so many trials can run concurrently on two cores.
const MAX_CONCURRENT_TRIALS: usize = 64;
/// The number of requests after a fault at which a second fault is injected.
const RECOVERY_REQUEST_COUNT: usize = 4;
/// The default of `Sweep::trial_timeout`, which exceeds the duration of a correct trial with two
/// expiries, also on a loaded machine.
const DEFAULT_TRIAL_TIMEOUT: Duration = Duration::from_secs(90);

/// The result of a scenario. An error fails the trial, as a panic does.
pub type ScenarioResult<T = ()> = Result<T, Box<dyn std::error::Error>>;

type ScenarioBody = Box<dyn for<'a> Fn(&'a Trial<'a>) -> LocalBoxFuture<'a, ScenarioResult>>;

/// A short use of a recipe, with the assertions of the recipe's invariant.
pub struct Scenario {
    name: String,
    body: ScenarioBody,
}

impl Scenario {
    /// Creates a scenario that runs `body` in each trial. `name` must be unique, and must not
    /// contain `+`.
    pub fn new(
        name: impl Into<String>,
        body: impl AsyncFn(&Trial<'_>) -> ScenarioResult + 'static,
    ) -> Self {
        let body = Rc::new(body);
        Self {
            name: name.into(),
            body: Box::new(move |trial| {
                let body = body.clone();
                async move { body(trial).await }.boxed_local()
            }),
        }
    }

    /// Returns the name with which the scenario's points begin.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl fmt::Debug for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scenario").field(&self.name).finish()
    }
}

/// A trial that violated an invariant, returned an error or timed out.
#[derive(Debug)]
#[non_exhaustive]
pub struct Failure {
    /// The argument with which [`Sweep::point`] repeats the trial.
    pub point: Point,
    /// The error or the panic message, and the requests at which the faults were injected.
    pub message: String,
}

/// The result of a [`Sweep`].
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The number of trials that had faults, all of which were injected. `point_count` is 0 if no
    /// scenario sends a request after calling [`Trial::run_with_faults`].
    pub point_count: usize,
    /// The trials that failed.
    pub failures: Vec<Failure>,
}

/// Runs each scenario without a fault, and then with each [`Fault`] at each of its requests. If
/// such a trial passes, further trials inject a second fault at each of the next four requests.
#[derive(Debug)]
#[must_use]
pub struct Sweep {
    scenarios: Vec<Scenario>,
    seed: u64,
    sample_size: usize,
    trial_timeout: Duration,
    selected_point: Option<Point>,
}

impl Sweep {
    /// Creates a sweep of all points of `scenarios`.
    pub fn new(scenarios: impl IntoIterator<Item = Scenario>) -> Self {
        Self {
            scenarios: scenarios.into_iter().collect(),
            seed: 0,
            sample_size: usize::MAX,
            trial_timeout: DEFAULT_TRIAL_TIMEOUT,
            selected_point: None,
        }
    }

    /// Sets `seed`, which selects the sample and the kind of each second fault. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Limits the sweep to `sample_size` random points with one fault, and `sample_size` points
    /// with two faults. By default, the sweep runs all points.
    pub fn sample_size(self, sample_size: usize) -> Self {
        Self {
            sample_size,
            ..self
        }
    }

    /// Fails a trial if, after `trial_timeout`, its scenario has not returned, or an ephemeral
    /// node, a watch or a task remains. The default is 90 seconds.
    pub fn trial_timeout(self, trial_timeout: Duration) -> Self {
        Self {
            trial_timeout,
            ..self
        }
    }

    /// Limits the sweep to one trial, at `point`.
    pub fn point(self, point: Point) -> Self {
        Self {
            selected_point: Some(point),
            ..self
        }
    }

    /// Runs the trials on `server`, which may be a member of an ensemble. A sweep can take
    /// minutes, so each failure is also printed to standard error immediately. Each trial's chroot
    /// and persistent nodes remain on `server`.
    ///
    /// # Errors
    /// Fails if a scenario name is repeated or contains `+`, if the point passed to
    /// [`point`](Self::point) names no scenario, or if the peer client cannot start. A failed trial
    /// is not an error, but an entry of [`Report::failures`].
    pub async fn run_trials(&self, server: &TestingServer) -> io::Result<Report> {
        let mut runner = TrialRunner {
            sweep: self,
            server,
            peer: trial::start_client(server.connect_string(), trial::LONG_SESSION_TIMEOUT)
                .map_err(io::Error::other)?,
            report: Report::default(),
        };
        self.validate_scenario_names()?;
        if let Some(point) = &self.selected_point {
            runner.run_points(vec![point.clone()]).await?;
            return Ok(runner.report);
        }
        let mut rng = Rng::with_seed(self.seed);
        let create_point = |scenario: &Scenario| Point {
            scenario_name: scenario.name.clone(),
            injections: Vec::new(),
        };
        let fault_free_points = self.scenarios.iter().map(create_point).collect();

        let mut single_fault_points = Vec::new();
        for (point, request_count) in runner.run_points(fault_free_points).await? {
            for request_index in 0..request_count {
                let add_fault = |fault| point.with_injection(request_index, fault);
                single_fault_points.extend(Fault::ALL.map(add_fault));
            }
        }
        self.select_sample(&mut single_fault_points, &mut rng);

        let mut double_fault_points = Vec::new();
        for (point, request_count) in runner.run_points(single_fault_points).await? {
            let faults = [(); RECOVERY_REQUEST_COUNT].map(|()| rng.choice(Fault::ALL));
            for (request_index, fault) in (0..request_count).zip(faults.into_iter().flatten()) {
                double_fault_points.push(point.with_injection(request_index, fault));
            }
        }
        self.select_sample(&mut double_fault_points, &mut rng);
        runner.run_points(double_fault_points).await?;
        Ok(runner.report)
    }

    /// Shuffles `points`, and truncates `points` to `sample_size`. The shuffle also distributes the
    /// trials that wait for an expiry over the whole run.
    fn select_sample(&self, points: &mut Vec<Point>, rng: &mut Rng) {
        rng.shuffle(points);
        points.truncate(self.sample_size);
    }

    fn validate_scenario_names(&self) -> io::Result<()> {
        let mut seen_names = HashSet::new();
        let mut names = self.scenarios.iter().map(Scenario::name);
        match names.find(|name| name.contains('+') || !seen_names.insert(*name)) {
            Some(name) => Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                format!("the scenario name {name:?} is repeated or contains '+'"),
            )),
            None => Ok(()),
        }
    }
}

struct TrialRunner<'a> {
    sweep: &'a Sweep,
    server: &'a TestingServer,
    peer: Curator,
    report: Report,
}

impl TrialRunner<'_> {
    /// Runs one trial for each of `points`. Returns, in order, each point that passed with all its
    /// faults injected, and the number of requests after its last fault.
    async fn run_points(&mut self, points: Vec<Point>) -> io::Result<Vec<(Point, usize)>> {
        let run_trial = async |(point_index, point): (usize, &Point)| {
            let mut scenarios = self.sweep.scenarios.iter();
            let scenario = scenarios
                .find(|scenario| scenario.name == point.scenario_name)
                .ok_or_else(|| {
                    let message = format!("no scenario is named {:?}", point.scenario_name);
                    io::Error::new(io::ErrorKind::InvalidInput, message)
                })?;
            let result = trial::run_trial(
                self.server,
                &self.peer,
                scenario,
                point,
                self.sweep.trial_timeout,
            )
            .await;
            let trial_report = result.unwrap_or_else(|error| TrialReport {
                failure_message: Some(format!("the trial did not start: {error}")),
                ..TrialReport::default()
            });
            if let Some(message) = &trial_report.failure_message {
                eprintln!("{point} failed: {message}");
            }
            Ok((point_index, trial_report))
        };
        let results: Vec<io::Result<_>> = stream::iter(points.iter().enumerate())
            .map(run_trial)
            .buffer_unordered(MAX_CONCURRENT_TRIALS)
            .collect()
            .await;
        let mut trial_reports = results.into_iter().collect::<io::Result<Vec<_>>>()?;
        trial_reports.sort_by_key(|(point_index, _)| *point_index);

        let mut passed_points = Vec::new();
        for (point, (_, trial_report)) in points.into_iter().zip(trial_reports) {
            self.report.point_count +=
                usize::from(trial_report.has_injected_all_faults && !point.injections.is_empty());
            if let Some(message) = trial_report.failure_message {
                self.report.failures.push(Failure { point, message });
            } else if trial_report.has_injected_all_faults {
                passed_points.push((point, trial_report.later_request_count));
            }
        }
        Ok(passed_points)
    }
}
