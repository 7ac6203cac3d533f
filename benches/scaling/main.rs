//! Runs every public recipe and query at a base size and at ten times that size, and flags each
//! cost per unit of work that more than doubles.
//!
//! `cargo bench --bench scaling -- [NAME_FILTER...]` runs the rows whose "scenario, dimension"
//! contains any `NAME_FILTER`. The command fails if a measurement fails or a flag has no
//! explanation.

mod barriers;
mod caches;
mod client;
mod elections;
mod harness;
mod locks;
mod monitor;
mod report;
mod scenario;
mod tasks;
mod values;

use std::process::ExitCode;

use crate::harness::Harness;
use crate::report::Report;

/// With one runtime thread, the CPU time includes no work stealing.
#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    // Cargo adds the argument `--bench`.
    let name_filters: Vec<_> = std::env::args()
        .skip(1)
        .filter(|argument| !argument.starts_with("--"))
        .collect();
    let scenario_groups = [
        locks::list_scenarios(),
        elections::list_scenarios(),
        barriers::list_scenarios(),
        values::list_scenarios(),
        caches::list_scenarios(),
        client::list_scenarios(),
    ];
    let rows: Vec<_> = scenario_groups
        .iter()
        .flatten()
        .flat_map(|scenario| {
            scenario
                .dimensions
                .iter()
                .map(move |&dimension| (scenario, dimension))
        })
        .filter(|(scenario, dimension)| {
            let label = format!("{}, {}", scenario.name, dimension.name);
            name_filters.is_empty() || name_filters.iter().any(|filter| label.contains(filter))
        })
        .collect();
    if rows.is_empty() {
        eprintln!("no scenario matches the name filters {name_filters:?}");
        return ExitCode::FAILURE;
    }

    let harness = Harness::start().await;
    let mut report = Report::start();
    for (scenario, dimension) in rows {
        let costs = harness.measure_both_sizes(scenario, dimension).await;
        report.print_row(scenario, dimension, costs);
    }
    report.print_summary()
}
