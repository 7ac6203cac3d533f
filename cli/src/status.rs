//! Implements `zklock status` and `zklock revoke`.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt};
use zk_curator_recipes::{
    Curator, ErrorKind, LockKind, Participant, PersistentWatcher, path, request_revocation,
};

use crate::arguments::StatusOptions;
use crate::{display, queue};

const MAX_EVENTS_PER_REFRESH: usize = 4096;
/// The minimum time between two reads of the queue. Changes within one interval are printed as one
/// update.
const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(100);

pub async fn show_status(client: &Curator, options: &StatusOptions) -> Result<u8> {
    let path = path::normalize(&options.path)?;
    let format_queue = async |queue: &[Participant]| match queue {
        _ if options.json => display::format_json(queue, path),
        [] => describe_empty_queue(client, path).await,
        _ => display::format_table(queue, path),
    };
    let mut previous_queue = queue::read_queue(client, path).await?;
    if print_line(&format_queue(&previous_queue).await)? && options.watch {
        // The watcher's first event triggers another read, so a change between the initial read and
        // the watch registration is not missed.
        let mut event_batches = PersistentWatcher::recursive(client, path)?
            .ready_chunks(MAX_EVENTS_PER_REFRESH)
            .map(|events| events.into_iter().collect::<Result<Vec<_>, _>>());
        while event_batches.try_next().await?.is_some() {
            let queue = match queue::read_queue(client, path).await {
                // The watcher emits an event after the reconnect, which triggers another read.
                Err(error) if error.kind().is_transient() => continue,
                result => result?,
            };
            let separator = if options.json { "" } else { "\n" };
            if queue != previous_queue
                && !print_line(&format!("{separator}{}", format_queue(&queue).await))?
            {
                break;
            }
            previous_queue = queue;
            tokio::time::sleep(MIN_REFRESH_INTERVAL).await;
        }
    }
    Ok(0)
}

pub async fn revoke_lock(client: &Curator, path: &str) -> Result<u8> {
    let mut holders = queue::read_queue(client, path).await?;
    // A latch does not support revocation, and the request would overwrite its participant id.
    holders
        .retain(|participant| participant.is_holder && participant.name.kind() != LockKind::Latch);
    for holder in &holders {
        request_revocation(client, &holder.path).await?;
        print_line(&format!(
            "requested that {} (session {}) release the lock",
            display::escape_data(&holder.data),
            holder.session_id
        ))?;
    }
    if holders.is_empty() {
        print_line(&describe_empty_queue(client, path).await)?;
    }
    Ok(0)
}

/// Describes a `path` without participants. The text reports a missing node or lists its children,
/// to help diagnose an incorrect `path`.
async fn describe_empty_queue(client: &Curator, path: &str) -> String {
    let message_suffix = match client.get_children(path).await {
        Err(error) if error.kind() == ErrorKind::NoNode => "; there is no such node".into(),
        Ok(child_names) if !child_names.is_empty() => {
            format!(
                "; its children are {}",
                display::escape_data(child_names.join(", ").as_bytes())
            )
        }
        _ => String::new(),
    };
    format!("no lock is held at {path:?}{message_suffix}")
}

/// Prints `text` to standard output. Returns false if the reader has closed the pipe, as `head`
/// does.
fn print_line(text: &str) -> io::Result<bool> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        result => result.map(|()| true),
    }
}
