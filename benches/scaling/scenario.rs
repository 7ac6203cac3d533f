//! Describes a scenario: its workload, the dimensions in which it grows, and its metrics.

use std::ops::Index;

use futures::FutureExt;
use futures::future::LocalBoxFuture;

use crate::harness::Trial;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Metric {
    Requests,
    ResponseBytes,
    CpuMicroseconds,
    PeakHeapBytes,
}

impl Metric {
    pub const ALL: [Self; 4] = [
        Self::Requests,
        Self::ResponseBytes,
        Self::CpuMicroseconds,
        Self::PeakHeapBytes,
    ];
}

/// The value of each metric per unit of work, in the order of `Metric::ALL`.
#[derive(Clone, Copy)]
pub struct Cost(pub [f64; Metric::ALL.len()]);

impl Cost {
    /// Returns the minimum of `self` and `other` for each metric.
    pub fn min(self, other: Self) -> Self {
        Self(Metric::ALL.map(|metric| self[metric].min(other[metric])))
    }
}

impl Index<Metric> for Cost {
    type Output = f64;

    fn index(&self, metric: Metric) -> &f64 {
        &self.0[metric as usize]
    }
}

/// A workload parameter that is measured at `base_size` and at `base_size * SCALE_FACTOR`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Dimension {
    pub name: &'static str,
    pub base_size: usize,
}

pub const SCALE_FACTOR: usize = 10;

pub const TASKS: Dimension = Dimension::new("local tasks", 200);
/// The only dimension in which each participant has its own session.
pub const CLIENTS: Dimension = Dimension::new("clients", 10);
pub const CANCELLED_CALLS: Dimension = Dimension::new("cancelled calls", 200);
pub const CANDIDATES: Dimension = Dimension::new("candidates", 100);
pub const CHILDREN: Dimension = Dimension::new("children", 200);
pub const INSTANCES: Dimension = Dimension::new("local instances", 100);
pub const LISTENERS: Dimension = Dimension::new("listeners", 2000);
pub const MEMBERS: Dimension = Dimension::new("members", 100);
pub const PATHS: Dimension = Dimension::new("paths", 100);
pub const WRITES: Dimension = Dimension::new("writes", 200);

impl Dimension {
    pub const fn new(name: &'static str, base_size: usize) -> Self {
        Self { name, base_size }
    }

    pub fn list_sizes(self) -> [usize; 2] {
        [self.base_size, self.base_size * SCALE_FACTOR]
    }
}

/// States why `metrics` must grow in `dimension`. Use an explanation only for growth that no
/// implementation can avoid, because an explained flag does not affect the exit code.
#[derive(Clone, Copy)]
pub struct Explanation {
    pub dimension: Dimension,
    pub metrics: &'static [Metric],
    pub reason: &'static str,
}

pub const LISTING_PER_CLIENT: Explanation = Explanation {
    dimension: CLIENTS,
    metrics: &[Metric::ResponseBytes],
    reason: "each client must list the nodes once to find its predecessors",
};

type Workload = Box<dyn Fn(&Trial) -> LocalBoxFuture<'_, Cost>>;

/// A workload, which has one row in the report for each of `dimensions`. The unit of work is one
/// item of the dimension, unless `name` ends with another unit, such as "per call".
pub struct Scenario {
    pub name: String,
    pub dimensions: &'static [Dimension],
    pub workload: Workload,
    pub explanation: Option<Explanation>,
}

impl Scenario {
    /// `workload` runs its setup, and then calls one of the trial's `measure_` methods. `workload`
    /// panics if a measured operation fails.
    pub fn new(
        name: impl Into<String>,
        dimensions: &'static [Dimension],
        workload: impl AsyncFn(&Trial) -> Cost + Copy + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            dimensions,
            workload: Box::new(move |trial| async move { workload(trial).await }.boxed_local()),
            explanation: None,
        }
    }

    pub fn with_explanation(self, explanation: Explanation) -> Self {
        Self {
            explanation: Some(explanation),
            ..self
        }
    }
}
