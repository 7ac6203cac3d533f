//! Defines zklock's command line. clap prints the doc comments in this file as the help text.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use humantime::parse_duration;

pub const PASSWORD_VARIABLE: &str = "ZK_PASSWORD";

/// Runs commands under ZooKeeper locks that are shared with zk-curator and Apache Curator.
#[derive(Parser)]
#[command(version)]
pub struct Arguments {
    #[command(flatten)]
    pub connection: ConnectionOptions,
    #[command(subcommand)]
    pub action: Action,
}

#[derive(Subcommand)]
pub enum Action {
    /// Run a command while holding a lock
    #[command(
        after_help = "The command's environment has the lock's path in ZK_LOCK_PATH and the \
        fencing token in ZK_LOCK_TOKEN. The exit status is the command's, or 75 if the lock was \
        not acquired, 76 if the lock was lost, and 69 if the servers were unreachable."
    )]
    Run(RunOptions),
    /// Show the holders and waiters of a lock or an election
    Status(StatusOptions),
    /// Request that the holders of a lock release it
    Revoke {
        /// The lock's path
        path: String,
    },
    // Internal: zklock executes itself with this subcommand to start the reaper and the watchdog.
    #[command(hide = true)]
    Watchdog {
        socket_descriptor: i32,
        blocked_signals: u128,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
}

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct ConnectionOptions {
    /// The server list, with an optional chroot, such as zk1:2181,zk2:2181/app
    #[arg(long, env = "ZK_SERVERS", global = true, hide_env_values = true)]
    pub servers: Option<String>,
    /// The namespace to prefix the path with
    #[arg(long, env = "ZK_NAMESPACE", global = true)]
    pub namespace: Option<String>,
    /// The session timeout, after which the lock of a crashed holder is released
    #[arg(long, global = true, value_name = "TIME")]
    #[arg(default_value = "60s", value_parser = parse_duration)]
    pub session_timeout: Duration,
    /// The maximum time to wait for a connection to a server
    #[arg(long, global = true, value_name = "TIME")]
    #[arg(default_value = "15s", value_parser = parse_duration)]
    pub connection_timeout: Duration,
    /// The user for digest authentication, with the password in ZK_PASSWORD or --password-file
    #[arg(long, env = "ZK_USER", global = true)]
    pub user: Option<String>,
    /// A file whose first line is the password
    #[arg(long, global = true, value_name = "FILE")]
    pub password_file: Option<PathBuf>,
    /// Create nodes with an ACL that allows only --user, instead of the open ACL
    #[arg(long, global = true)]
    pub private: bool,
    /// Connect with TLS, trusting the CA certificates in this PEM file
    #[arg(long, env = "ZK_TLS_CA", global = true, value_name = "FILE")]
    pub tls_ca: Option<PathBuf>,
    /// The PEM file with the TLS client certificate
    #[arg(long, env = "ZK_TLS_CERT", global = true, value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,
    /// The PEM file with the private key of the TLS client certificate
    #[arg(long, env = "ZK_TLS_KEY", global = true, value_name = "FILE")]
    pub tls_key: Option<PathBuf>,
}

#[derive(Args)]
pub struct RunOptions {
    /// Acquire the read lock of a read-write lock, instead of a mutex
    #[arg(long, group = "kind")]
    pub read: bool,
    /// Acquire the write lock of a read-write lock, instead of a mutex
    #[arg(long, group = "kind")]
    pub write: bool,
    /// Acquire one permit of a semaphore that has N permits, instead of a mutex
    #[arg(long, group = "kind", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub permits: Option<u32>,
    /// Exit with status 75 instead of waiting if the lock is unavailable
    #[arg(short, long, conflicts_with = "wait")]
    pub no_wait: bool,
    /// Exit with status 75 if the lock is not acquired within this timeout, such as 30s or 5m
    #[arg(short, long, alias = "timeout", value_name = "TIME", value_parser = parse_duration)]
    pub wait: Option<Duration>,
    /// Do not send TERM to the command when `zklock revoke` requests the release of the lock
    #[arg(long)]
    pub ignore_revoke: bool,
    /// The lock's path
    pub path: String,
    /// The command and its arguments, which are run without a shell
    #[arg(trailing_var_arg = true, required = true)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct StatusOptions {
    /// Print a JSON array on one line
    #[arg(long)]
    pub json: bool,
    /// Print the status again after every change
    #[arg(long)]
    pub watch: bool,
    /// The path of the lock or the election
    pub path: String,
}
