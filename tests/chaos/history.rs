//! Records calls and their results in files outside ZooKeeper, for the checkers.
//!
//! Each process appends to its own file. A line is the JSON array `[id, record]`, and replaces any
//! earlier line with the same `id`. Every `*_at` field is a value of `read_monotonic_nanos`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// The maximum total weight of the concurrent holders of one resource. The weight of an exclusive
/// holder equals this maximum.
pub const EXCLUSIVE_WEIGHT: u32 = 3000;
const HISTORY_EXTENSION: &str = "history";

/// Reads the monotonic clock, which all processes share, in nanoseconds. On Linux, Java's
/// `System.nanoTime` reads the same clock.
pub fn read_monotonic_nanos() -> u64 {
    let timespec = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    timespec.tv_sec as u64 * 1_000_000_000 + timespec.tv_nsec as u64
}

#[derive(Serialize, Deserialize)]
pub enum Record {
    Grant(GrantRecord),
    Counter(CounterRecord),
    BarrierSet(BarrierInterval),
    BarrierWait(BarrierInterval),
    Member(MemberRecord),
}

/// An interval in which a guard was held. The grant occurred before `granted_at`, and the guard
/// reported that it was held at or after `last_held_at`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GrantRecord {
    pub resource: String,
    pub weight: u32,
    pub token: i64,
    pub granted_at: u64,
    pub last_held_at: u64,
}

/// A call on the counter. `returned_at` is `None` if the outcome of the call is unknown.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CounterRecord {
    pub effect: CounterEffect,
    pub value: i64,
    pub called_at: u64,
    pub returned_at: Option<u64>,
}

/// The effect of a call on the counter. For one `CounterRecord::value`, the order of the variants
/// is the order of the calls in a linearization.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum CounterEffect {
    /// The call changed the counter from `value - 1` to `value`.
    Increment,
    /// A compare-and-set from `value - 1`, which the caller had read earlier, returned false. The
    /// counter was therefore at least `value`.
    Mismatch,
    /// The call read `value`.
    Read,
    /// The call returned an error that means that the counter was not changed.
    Failure,
}

/// An interval in which the barrier at `path` was set, or in which a successful wait ran.
#[derive(Debug, Serialize, Deserialize)]
pub struct BarrierInterval {
    pub path: String,
    pub started_at: u64,
    pub ended_at: u64,
}

/// One member's use of the double barrier at `path`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MemberRecord {
    pub path: String,
    pub enter_called_at: u64,
    pub entered_at: Option<u64>,
    /// A time at which the member had not called `leave`, and its session was alive.
    pub last_present_at: Option<u64>,
    pub leave_called_at: Option<u64>,
    pub left_at: Option<u64>,
}

pub struct HistoryWriter(File);

impl HistoryWriter {
    pub fn new(directory: &Path) -> Self {
        let file_name = format!("rust-{}.{HISTORY_EXTENSION}", std::process::id());
        let mut options = File::options();
        options.create(true).append(true);
        Self(options.open(directory.join(file_name)).unwrap())
    }

    /// Appends `record` in a single write, so that lines of concurrent tasks do not interleave.
    pub fn write_record(&self, id: u64, record: Record) {
        let line = serde_json::to_string(&(id, record)).unwrap() + "\n";
        (&self.0).write_all(line.as_bytes()).unwrap();
    }
}

#[derive(Default)]
pub struct History {
    pub grants: Vec<GrantRecord>,
    pub counter_calls: Vec<CounterRecord>,
    pub barrier_sets: Vec<BarrierInterval>,
    pub barrier_waits: Vec<BarrierInterval>,
    pub members: Vec<MemberRecord>,
    pub java_record_count: usize,
}

impl History {
    pub fn from_directory(directory: &Path) -> Self {
        let mut history = Self::default();
        for entry in fs::read_dir(directory).unwrap() {
            let path = entry.unwrap().path();
            if path.extension() == Some(HISTORY_EXTENSION.as_ref()) {
                history.add_file(&path);
            }
        }
        history
    }

    fn add_file(&mut self, path: &Path) {
        // The last line is incomplete if the process was killed during a write.
        let records: BTreeMap<u64, Record> = fs::read_to_string(path)
            .unwrap()
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'))
            .map(|line| serde_json::from_str(line).unwrap())
            .collect();
        if path
            .file_name()
            .unwrap()
            .to_string_lossy()
            .starts_with("java-")
        {
            self.java_record_count += records.len();
        }
        for record in records.into_values() {
            match record {
                Record::Grant(grant) => self.grants.push(grant),
                Record::Counter(call) => self.counter_calls.push(call),
                Record::BarrierSet(interval) => self.barrier_sets.push(interval),
                Record::BarrierWait(interval) => self.barrier_waits.push(interval),
                Record::Member(member) => self.members.push(member),
            }
        }
    }
}
