//! Measures the resources of the workers and the servers, and checks that the usage does not grow.

use std::collections::BTreeMap;
use std::fs;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Resource {
    HeapKib,
    ResidentKib,
    Threads,
    Descriptors,
    ServerWatches,
    ServerNodes,
    /// The `ready` nodes of double barriers, whose leak is too slow for `ServerNodes` to detect.
    ReadyNodes,
}

impl Resource {
    /// The maximum growth that `is_growing` ignores. The allocator retains freed pages, collections
    /// retain capacity, and the number of nodes in the replicated tree is random.
    fn tolerance(self) -> usize {
        match self {
            Self::HeapKib => 128,
            Self::ResidentKib => 4096,
            Self::ServerNodes => 20,
            Self::Threads | Self::Descriptors | Self::ServerWatches | Self::ReadyNodes => 0,
        }
    }
}

pub type ResourceUsage = BTreeMap<Resource, usize>;

/// Reads the usage of the calling process from Linux's `/proc`. `heap_size` is in bytes.
pub fn measure_own_process(heap_size: usize) -> ResourceUsage {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let descriptor_count = fs::read_dir("/proc/self/fd").unwrap().count();
    ResourceUsage::from([
        (Resource::HeapKib, heap_size / 1024),
        (
            Resource::ResidentKib,
            parse_metric(&status, "VmRSS:").unwrap(),
        ),
        (
            Resource::Threads,
            parse_metric(&status, "Threads:").unwrap(),
        ),
        (Resource::Descriptors, descriptor_count),
    ])
}

/// Returns the number that follows `name` at the start of a line of `report`.
pub fn parse_metric(report: &str, name: &str) -> Option<usize> {
    report.lines().find_map(|line| {
        let mut tokens = line.split_whitespace();
        tokens.next().filter(|token| *token == name)?;
        tokens.next()?.parse().ok()
    })
}

/// The minimum usage of one resource in the second and in the last quarter of the samples. The
/// first quarter is the warm-up. A leak raises the minimum, whereas temporary usage does not.
#[derive(Debug)]
pub struct UsageTrend {
    #[expect(dead_code, reason = "only the `Debug` output has the field")]
    process_index: usize,
    resource: Resource,
    early_minimum: usize,
    late_minimum: usize,
}

impl UsageTrend {
    pub fn is_growing(&self) -> bool {
        self.late_minimum > self.early_minimum + self.resource.tolerance()
    }
}

/// Returns the trend of each resource of each process in `samples`, which are results of
/// `Deployment::measure_usage`. Returns no trend for fewer than 4 samples.
pub fn compute_trends(samples: &[Vec<ResourceUsage>]) -> Vec<UsageTrend> {
    let quarter_length = samples.len() / 4;
    let compute_trend = |process_index: usize, resource: Resource| {
        let find_minimum = |start_index: usize| {
            let quarter = &samples[start_index..][..quarter_length];
            quarter
                .iter()
                .map(|usages| usages[process_index][&resource])
                .min()
        };
        Some(UsageTrend {
            process_index,
            resource,
            early_minimum: find_minimum(quarter_length)?,
            late_minimum: find_minimum(samples.len() - quarter_length)?,
        })
    };
    let mut trends = Vec::new();
    for (process_index, usage) in samples[0].iter().enumerate() {
        trends.extend(
            usage
                .keys()
                .filter_map(|&resource| compute_trend(process_index, resource)),
        );
    }
    trends
}
