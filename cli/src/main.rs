//! `zklock` runs a command under a ZooKeeper lock, and shows a lock's holders and waiters.

mod arguments;
mod connection;
mod display;
mod process;
mod queue;
mod run;
mod status;

use std::fmt;
use std::io::Write;
use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;
use zk_curator_recipes::{Curator, Error, ErrorKind};

use crate::arguments::{Action, Arguments, ConnectionOptions};
use crate::process::{Exit, SignalSet};

const USAGE_ERROR_CODE: u8 = 64;
const UNAVAILABLE_CODE: u8 = 69;
const INTERNAL_ERROR_CODE: u8 = 70;
const TIMED_OUT_CODE: u8 = 75;
const LOCK_LOST_CODE: u8 = 76;
const NO_PERMISSION_CODE: u8 = 77;

/// An invalid option value or file that zklock itself detects. Without this wrapper, an error that
/// is not a library `Error` maps to `INTERNAL_ERROR_CODE`.
#[derive(Debug)]
struct UsageError(anyhow::Error);

impl fmt::Display for UsageError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.0)
    }
}

impl std::error::Error for UsageError {}

fn main() -> ExitCode {
    let Arguments { connection, action } = Arguments::parse();
    let result = match action {
        Action::Watchdog {
            socket_descriptor,
            blocked_signals,
            command,
        } => {
            process::watchdog::run_watchdog(socket_descriptor, SignalSet(blocked_signals), &command)
        }
        Action::Run(options) => run_with_client(&connection, async |client| {
            run::run_command(client, &options).await
        }),
        Action::Status(options) => run_with_client(&connection, async |client| {
            status::show_status(client, &options).await
        })
        .map(Exit::Code),
        Action::Revoke { path } => run_with_client(&connection, async |client| {
            status::revoke_lock(client, &path).await
        })
        .map(Exit::Code),
    };
    let exit = result.unwrap_or_else(|error| {
        print_diagnostic(format_args!("{error:#}"));
        Exit::Code(select_exit_code(&error))
    });
    exit.into_exit_code()
}

fn run_with_client<T>(
    options: &ConnectionOptions,
    action: impl AsyncFnOnce(&Curator) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("cannot start the async runtime")?
        .block_on(async {
            let client = connection::start_client(options)?;
            let result = action(&client).await;
            // Closing the session on unresponsive servers would only delay the error report.
            if client.is_responsive() {
                client.close().await;
            }
            result
        })
}

/// Maps `error` to an exit code from `sysexits.h`.
fn select_exit_code(error: &anyhow::Error) -> u8 {
    if error.is::<UsageError>() {
        return USAGE_ERROR_CODE;
    }
    match error.downcast_ref::<Error>().map(Error::kind) {
        Some(ErrorKind::ConnectionLoss | ErrorKind::SessionExpired) => UNAVAILABLE_CODE,
        Some(ErrorKind::TimedOut) => TIMED_OUT_CODE,
        Some(ErrorKind::LockLost) => LOCK_LOST_CODE,
        Some(ErrorKind::NoAuth | ErrorKind::AuthFailed) => NO_PERMISSION_CODE,
        Some(ErrorKind::InvalidInput) => USAGE_ERROR_CODE,
        Some(_) | None => INTERNAL_ERROR_CODE,
    }
}

/// Prints `message` to standard error. Unlike `eprintln!`, this function does not panic if the
/// terminal is closed, in which case zklock must still terminate the command.
fn print_diagnostic(message: impl fmt::Display) {
    let _ = writeln!(std::io::stderr(), "zklock: {message}");
}
