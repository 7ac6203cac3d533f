//! Runs the tests that kill and pause processes. The test binary spawns copies of itself as the
//! child processes, with the arguments `role NAME [ARGUMENT...]`.

mod dropped_recipes;
mod exits;
mod holders;
mod testkit;

use libtest_mimic::{Arguments, Trial};
use test_support::ChildProcess;
use tokio::process::Command;
use tokio::runtime::Runtime;

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["role", "holder", connect_string] => block_on(holders::run_holder(connect_string)),
        ["role", "holder-without-descriptors", connect_string] => block_on(
            holders::run_holder_with_exhausted_descriptors(connect_string),
        ),
        ["role", "exiting-holder", connect_string, exit_method] => {
            block_on(exits::run_exiting_holder(connect_string, exit_method))
        }
        ["role", "recipe-user", connect_string, recipe_name] => {
            dropped_recipes::run_recipe_user(connect_string, recipe_name)
        }
        ["role", "server-owner"] => block_on(testkit::run_server_owner()),
        _ => libtest_mimic::run(&Arguments::from_args(), list_trials()).exit(),
    }
}

fn list_trials() -> Vec<Trial> {
    macro_rules! create_trials {
        ($($test:path),* $(,)?) => {
            vec![$(Trial::test(stringify!($test), || Ok(block_on($test())))),*]
        };
    }
    create_trials![
        dropped_recipes::exit_after_drop_leaves_no_node,
        exits::releases_are_sent_before_exit,
        exits::exit_does_not_wait_for_end_of_outage,
        holders::locks_are_granted_to_waiter_after_holder_is_killed,
        holders::paused_holder_reports_loss_and_is_fenced_on_resume,
        holders::reconnect_does_not_spin_when_connects_fail_immediately,
        testkit::start_error_names_missing_tool,
        testkit::server_and_directory_are_removed_when_owner_is_killed,
        testkit::download_is_cleaned_up_when_owner_is_killed,
        testkit::server_creates_no_sibling_of_non_ascii_temp_directory,
        testkit::server_exits_on_sigterm,
    ]
}

fn block_on(future: impl Future<Output = ()>) {
    Runtime::new().unwrap().block_on(future);
}

fn spawn_role(role_arguments: &[&str]) -> ChildProcess {
    ChildProcess::spawn(
        Command::new(std::env::current_exe().unwrap())
            .arg("role")
            .args(role_arguments),
    )
}

/// Reads the parent test's next command from standard input. Returns `None` at the end of the
/// input.
async fn read_command() -> Option<String> {
    tokio::task::spawn_blocking(|| std::io::stdin().lines().next()?.ok())
        .await
        .unwrap()
}
