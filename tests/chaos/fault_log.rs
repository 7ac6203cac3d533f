//! Counts the injected faults, and writes their times to `faults.log` for diagnosis.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::{self, Debug, Display};
use std::fs::File;
use std::io::Write;
use std::path::Path;

use crate::history::read_monotonic_nanos;

pub struct FaultLog {
    file: File,
    fault_counts: RefCell<BTreeMap<String, usize>>,
}

impl FaultLog {
    pub fn new(directory: &Path) -> Self {
        Self {
            file: File::create(directory.join("faults.log")).unwrap(),
            fault_counts: RefCell::default(),
        }
    }

    /// Awaits `injection`, and counts `fault` if `injection` returns true.
    pub async fn record_fault(
        &self,
        fault: impl Debug,
        target: &str,
        injection: impl Future<Output = bool>,
    ) {
        writeln!(
            &self.file,
            "{} {target}: {fault:?} starts",
            read_monotonic_nanos()
        )
        .unwrap();
        let is_injected = injection.await;
        writeln!(
            &self.file,
            "{} {target}: {fault:?} ends",
            read_monotonic_nanos()
        )
        .unwrap();
        let mut fault_counts = self.fault_counts.borrow_mut();
        *fault_counts.entry(format!("{fault:?}")).or_default() += usize::from(is_injected);
    }
}

impl Display for FaultLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fault_counts = self.fault_counts.borrow();
        write!(
            f,
            "{} faults {fault_counts:?}",
            fault_counts.values().sum::<usize>()
        )
    }
}
