//! Formats the results as Markdown tables and as an SVG chart.

use std::fmt::Write;

use crate::measure::Sample;
use crate::workload::{Network, Workload};

pub const COMPARISON_HEADER: &str = "\
| Workload | Curator /s | zk-curator /s | Ratio | p50 ms | p99 ms | Requests | `zookeeper-client` /s |
|---|--:|--:|--:|--:|--:|--:|--:|";

const LONG_QUEUE_HEADER: &str = "\
| Workload | Network | With 8 /s | With 1,000 /s | Ratio | Range over pairs |
|---|---|--:|--:|--:|--:|";

/// The samples of one workload on one network, by library.
pub struct Row {
    pub workload: &'static Workload,
    pub network: Network,
    pub java_curator_samples: Vec<Sample>,
    pub zk_curator_samples: Vec<Sample>,
    pub zookeeper_client_samples: Vec<Sample>,
    /// Samples of zk-curator with `SHORT_QUEUE_LENGTH` (8) waiters instead of `LONG_QUEUE_LENGTH`
    /// (1,000). Each sample is paired with the sample at the same index in `zk_curator_samples`.
    pub short_queue_samples: Vec<Sample>,
}

pub fn compute_median(samples: &[Sample], get_metric: fn(&Sample) -> f64) -> f64 {
    let mut values: Vec<_> = samples.iter().map(get_metric).collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn compute_median_rate(samples: &[Sample]) -> f64 {
    compute_median(samples, |sample| sample.rate_per_second)
}

/// Formats the median rate of `samples`, with one decimal digit if the rate is below 20 per second.
fn format_rate(samples: &[Sample]) -> String {
    let rate = compute_median_rate(samples);
    format!(
        "{rate:.decimal_digit_count$}",
        decimal_digit_count = usize::from(rate < 20.0)
    )
}

impl Row {
    pub fn new(workload: &'static Workload, network: Network) -> Self {
        Self {
            workload,
            network,
            java_curator_samples: Vec::new(),
            zk_curator_samples: Vec::new(),
            zookeeper_client_samples: Vec::new(),
            short_queue_samples: Vec::new(),
        }
    }

    fn compute_ratio(&self) -> f64 {
        compute_median_rate(&self.zk_curator_samples)
            / compute_median_rate(&self.java_curator_samples)
    }

    pub fn to_markdown(&self) -> String {
        let format_medians = |get_metric, decimal_digit_count| {
            format!(
                "{:.decimal_digit_count$} / {:.decimal_digit_count$}",
                compute_median(&self.java_curator_samples, get_metric),
                compute_median(&self.zk_curator_samples, get_metric)
            )
        };
        let cells = [
            self.workload.name.into(),
            format_rate(&self.java_curator_samples),
            format_rate(&self.zk_curator_samples),
            format!("**{:.2}**", self.compute_ratio()),
            format_medians(|sample| sample.p50_ms, 2),
            format_medians(|sample| sample.p99_ms, 1),
            format_medians(|sample| sample.requests_per_iteration, 1),
            if self.zookeeper_client_samples.is_empty() {
                String::new()
            } else {
                format_rate(&self.zookeeper_client_samples)
            },
        ];
        format!("| {} |", cells.join(" | "))
    }
}

/// Formats the rate with 1,000 waiters as a fraction of the rate with 8 waiters. Returns an empty
/// string if none of `rows` has `short_queue_samples`.
pub fn format_long_queue_table(rows: &[Row]) -> String {
    let format_row = |row: &Row| {
        let name = row.workload.name;
        let network_label = row.network.label();
        let long_queue_rate = compute_median_rate(&row.zk_curator_samples);
        let short_queue_rate = compute_median_rate(&row.short_queue_samples);
        let pair_ratios = row
            .zk_curator_samples
            .iter()
            .zip(&row.short_queue_samples)
            .map(|(long_queue_sample, short_queue_sample)| {
                long_queue_sample.rate_per_second / short_queue_sample.rate_per_second
            });
        let min_ratio = pair_ratios.clone().fold(f64::MAX, f64::min);
        let max_ratio = pair_ratios.fold(0.0, f64::max);
        let ratio_cells = format!(
            "**{:.2}** | {min_ratio:.2} to {max_ratio:.2}",
            long_queue_rate / short_queue_rate
        );
        format!(
            "| {name} | {network_label} | {short_queue_rate:.0} | {long_queue_rate:.0} \
             | {ratio_cells} |\n"
        )
    };
    let table_body: String = rows
        .iter()
        .filter(|row| !row.short_queue_samples.is_empty())
        .map(format_row)
        .collect();
    if table_body.is_empty() {
        table_body
    } else {
        format!("\n{LONG_QUEUE_HEADER}\n{table_body}")
    }
}

/// Renders the ratios of the headline workloads in `rows` as SVG bars on a logarithmic scale.
pub fn render_chart(rows: &[Row]) -> String {
    // All lengths are in pixels.
    const PLOT_LEFT: f64 = 270.0;
    const PLOT_TOP: usize = 50;
    const WIDTH_PER_DOUBLING: f64 = 80.0;
    const ROW_HEIGHT: usize = 36;
    const BAR_SPACING: usize = 14;
    const LABEL_BASELINE: usize = PLOT_TOP + 17;
    const LEGEND_LEFT: usize = 560;
    const LEGEND_ENTRY_WIDTH: usize = 100;
    const BAR_COLORS: [&str; 2] = ["#4477aa", "#ee7733"];
    let compute_bar_x = |ratio: f64| PLOT_LEFT + ratio.max(1.0).log2() * WIDTH_PER_DOUBLING;
    let rows: Vec<_> = rows.iter().filter(|row| row.workload.is_headline).collect();
    let workload_names: Vec<_> = rows
        .iter()
        .filter(|row| row.network == rows[0].network)
        .map(|row| row.workload.name)
        .collect();
    let plot_bottom = PLOT_TOP + ROW_HEIGHT * workload_names.len();

    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='820' height='{}' \
         font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='10' y='24' font-size='14' font-weight='bold'>\
         Grants a second, as a multiple of Java Curator's</text>\n",
        plot_bottom + 26,
    );
    let mut add_element = |element: String| writeln!(svg, "{element}").unwrap();
    for network in Network::ALL {
        let label = network.label();
        let legend_left = LEGEND_LEFT + LEGEND_ENTRY_WIDTH * network as usize;
        add_element(format!(
            "<rect x='{legend_left}' y='14' width='12' height='12' fill='{}'/>",
            BAR_COLORS[network as usize]
        ));
        add_element(format!(
            "<text x='{}' y='24'>{label}</text>",
            legend_left + 16
        ));
    }
    for ratio in [1, 2, 4, 8, 16, 32, 64] {
        let gridline_x = compute_bar_x(ratio.into());
        add_element(format!(
            "<path d='M{gridline_x} 42V{plot_bottom}' stroke='#ddd'/>"
        ));
        add_element(format!(
            "<text x='{gridline_x}' y='{}' text-anchor='middle'>{ratio}×</text>",
            plot_bottom + 16
        ));
    }
    for (index, name) in workload_names.iter().enumerate() {
        add_element(format!(
            "<text x='{}' y='{}' text-anchor='end'>{name}</text>",
            PLOT_LEFT - 8.0,
            LABEL_BASELINE + ROW_HEIGHT * index
        ));
        for row in rows.iter().filter(|row| row.workload.name == *name) {
            let bar_top = PLOT_TOP + ROW_HEIGHT * index + BAR_SPACING * row.network as usize;
            let bar_right = compute_bar_x(row.compute_ratio());
            let color = BAR_COLORS[row.network as usize];
            add_element(format!(
                "<rect x='{PLOT_LEFT}' y='{bar_top}' width='{:.0}' height='12' \
                 fill='{color}'/>",
                bar_right - PLOT_LEFT
            ));
            add_element(format!(
                "<text x='{:.0}' y='{}'>{:.1}</text>",
                bar_right + 4.0,
                bar_top + 10,
                row.compute_ratio()
            ));
        }
    }
    svg + "</svg>\n"
}
