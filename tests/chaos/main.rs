//! Runs every recipe from several processes under random faults: the chaos test and the soak test.
//! The test binary spawns copies of itself as the workers, with the arguments `worker CONFIG`.

mod checkers;
mod deliberate_defects;
mod deployment;
mod fault_log;
mod history;
mod random_faults;
mod server_faults;
mod setup;
mod soak;
mod worker;
mod worker_process;
mod workloads;

use std::str::FromStr;

use libtest_mimic::{Arguments, Trial};
use tokio::runtime::Runtime;

fn main() {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [role, config] if role == "worker" => {
            block_on(worker::run_worker(serde_json::from_str(config).unwrap()));
        }
        _ => libtest_mimic::run(&Arguments::from_args(), list_trials()).exit(),
    }
}

fn list_trials() -> Vec<Trial> {
    macro_rules! create_trial {
        (async $test:path) => {
            Trial::test(stringify!($test), || Ok(block_on($test())))
        };
        ($test:path) => {
            Trial::test(stringify!($test), || Ok($test()))
        };
    }
    vec![
        create_trial!(async random_faults::guarantees_hold_under_random_faults),
        create_trial!(async soak::resource_usage_does_not_grow_under_churn).with_ignored_flag(true),
        create_trial!(async deliberate_defects::checkers_detect_defective_workers),
        create_trial!(checkers::counter::checker_accepts_only_linearizable_histories),
        create_trial!(checkers::locks::checker_detects_overlaps_and_token_regressions),
    ]
}

fn block_on(future: impl Future<Output = ()>) {
    Runtime::new().unwrap().block_on(future);
}

fn read_env_setting<T: FromStr>(variable_name: &str, default_value: T) -> T {
    std::env::var(variable_name).map_or(default_value, |value| {
        let Ok(setting) = value.parse() else {
            panic!("{variable_name} is {value:?}, but must be an unsigned integer")
        };
        setting
    })
}
