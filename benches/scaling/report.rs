//! Prints the results as a Markdown table, and flags the costs that grow by more than
//! `MAX_GROWTH_FACTOR`.

use std::process::ExitCode;

use crate::scenario::{Cost, Dimension, Metric, Scenario};

const MAX_GROWTH_FACTOR: f64 = 2.0;

// A cost per unit of work is flagged only if it exceeds the `_FLOOR` constant of its metric.

/// Below `REQUEST_FLOOR` requests per unit of work, requests are batched, and the number of batches
/// depends on timing.
const REQUEST_FLOOR: f64 = 0.1;
/// The size of one response header, which is less than any listing or stat.
const RESPONSE_BYTE_FLOOR: f64 = 20.0;
/// The time of a few CPU cache misses, which a larger data set causes in a constant-time algorithm
/// too.
const CPU_MICROSECOND_FLOOR: f64 = 0.5;
/// A collection that doubles its capacity adds `PEAK_HEAP_BYTE_FLOOR` bytes per element at some
/// sizes only.
const PEAK_HEAP_BYTE_FLOOR: f64 = 128.0;

#[derive(Default)]
pub struct Report {
    failure_count: usize,
    unexplained_flag_count: usize,
}

impl Report {
    pub fn start() -> Self {
        println!(
            "Costs per unit of work. `!` marks a cost that more than doubles, and `~` one whose \
             growth is explained.\n\n\
             | Scenario | Dimension | Sizes | Requests | Response bytes | CPU, µs \
             | Peak heap, bytes | Note |\n\
             |---|---|--:|--:|--:|--:|--:|---|"
        );
        Self::default()
    }

    pub fn print_row(
        &mut self,
        scenario: &Scenario,
        dimension: Dimension,
        costs: Result<[Cost; 2], String>,
    ) {
        let explanation = scenario
            .explanation
            .filter(|explanation| explanation.dimension == dimension);
        let mut cells = Metric::ALL.map(|_| String::new());
        let mut explanation_text = String::new();
        match costs {
            Ok([base_cost, tenfold_cost]) => {
                for (cell, metric) in cells.iter_mut().zip(Metric::ALL) {
                    *cell = format!(
                        "{} -> {}",
                        format_value(base_cost[metric]),
                        format_value(tenfold_cost[metric])
                    );
                    if !exceeds_growth_limit(metric, base_cost, tenfold_cost) {
                        continue;
                    }
                    if let Some(explanation) = explanation
                        && explanation.metrics.contains(&metric)
                    {
                        *cell = format!("~ {cell}");
                        explanation_text = explanation.reason.into();
                    } else {
                        *cell = format!("**! {cell}**");
                        self.unexplained_flag_count += 1;
                    }
                }
            }
            Err(error_message) => {
                explanation_text = format!("**failed: {error_message}**");
                self.failure_count += 1;
            }
        }
        let [base_size, tenfold_size] = dimension.list_sizes();
        println!(
            "| {} | {} | {base_size} -> {tenfold_size} | {} | {explanation_text} |",
            scenario.name,
            dimension.name,
            cells.join(" | ")
        );
    }

    pub fn print_summary(self) -> ExitCode {
        println!(
            "\nFailed rows: {}. Unexplained flags: {}.",
            self.failure_count, self.unexplained_flag_count
        );
        match self.failure_count + self.unexplained_flag_count {
            0 => ExitCode::SUCCESS,
            _ => ExitCode::FAILURE,
        }
    }
}

pub fn exceeds_growth_limit(metric: Metric, base_cost: Cost, tenfold_cost: Cost) -> bool {
    tenfold_cost[metric] > get_floor(metric).max(MAX_GROWTH_FACTOR * base_cost[metric])
}

fn get_floor(metric: Metric) -> f64 {
    match metric {
        Metric::Requests => REQUEST_FLOOR,
        Metric::ResponseBytes => RESPONSE_BYTE_FLOOR,
        Metric::CpuMicroseconds => CPU_MICROSECOND_FLOOR,
        Metric::PeakHeapBytes => PEAK_HEAP_BYTE_FLOOR,
    }
}

fn format_value(value: f64) -> String {
    let decimal_digit_count = match value {
        0.0 | 100.0.. => 0,
        10.0.. => 1,
        _ => 2,
    };
    format!("{value:.decimal_digit_count$}")
}
