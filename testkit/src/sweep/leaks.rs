//! Lists the nodes, watches and tasks that remain after a scenario.

use std::fmt::Debug;
use std::io;

use zk_curator::Curator;

use crate::TestingServer;

/// Every session keeps one task for its pending deletes, and one task for its lock queues.
const MAX_IDLE_SESSION_TASKS: usize = 2;

/// Lists the paths under `chroot` in the server's response to the four-letter `command`, relative
/// to `chroot`.
pub(super) async fn list_reported_paths(
    server: &TestingServer,
    command: &str,
    chroot: &str,
) -> io::Result<Vec<String>> {
    let report = server.command(command).await?;
    if ["not in the whitelist", "not currently serving"]
        .iter()
        .any(|text| report.contains(text))
    {
        return Err(io::Error::other(format!(
            "the command {command:?} failed: {report:?}"
        )));
    }
    Ok(report
        .lines()
        .filter_map(|line| line.trim().strip_prefix(chroot))
        .map(String::from)
        .collect())
}

/// Describes a task or a watch that `client` still has, if any. The server does not list
/// the paths of watches on children, so only `find_client_leak` detects those watches.
pub(super) async fn find_client_leak(client: &Curator) -> io::Result<Option<String>> {
    let session = client.session().await.map_err(io::Error::other)?;
    let is_idle = parse_debug_count(client, "background_tasks")? == 0
        && parse_debug_count(&session, "watches")? == 0
        && parse_debug_count(&session, "tasks")? <= MAX_IDLE_SESSION_TASKS;
    Ok((!is_idle).then(|| format!("the client has a task or a watch: {client:?}, {session:?}")))
}

/// Reads the field `field_name` from the `Debug` output of `value`, so that the framework needs no
/// public API for its counts.
fn parse_debug_count(value: &impl Debug, field_name: &str) -> io::Result<usize> {
    let debug_output = format!("{value:?}");
    debug_output
        .rsplit_once(&format!(" {field_name}: "))
        .and_then(|(_, suffix)| suffix.split([',', ' ']).next()?.parse().ok())
        .ok_or_else(|| io::Error::other(format!("{debug_output} has no field {field_name:?}")))
}
