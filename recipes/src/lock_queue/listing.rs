//! Reads the contender nodes of a lock queue from the server.

use futures::future::try_join_all;
use zk_curator::session::Session;
use zk_curator::{ErrorKind, LockKind, LockName, Result, Watch, path};

use super::Entry;
use crate::common::{ignore_no_node, list_and_watch_children, retain_contenders};

/// The node kinds that form one queue. As in Curator, a queue ignores the nodes of the other
/// families under the same parent, except that a semaphore counts every node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum QueueFamily {
    Lock,
    Latch,
    Permit,
}

impl QueueFamily {
    pub fn from_kind(kind: LockKind) -> Self {
        match kind {
            LockKind::Latch => Self::Latch,
            LockKind::Lease => Self::Permit,
            _ => Self::Lock,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ListingMode {
    Unwatched,
    /// The listing also sets a watch on the parent's children.
    Watched,
}

pub(super) struct Listing {
    /// The contenders of the queue's family, unsorted.
    pub entries: Vec<Entry>,
    /// The number of other ephemeral nodes among a semaphore's permits.
    pub foreign_node_count: usize,
    pub watch: Option<Watch>,
}

/// Lists the contenders of `family` under `parent`, unsorted. The listing is sent at the first
/// poll.
pub(crate) async fn read_queue(
    session: &Session,
    parent: &str,
    family: QueueFamily,
) -> Result<Vec<Entry>> {
    let listing = read_listing(session, parent, family, ListingMode::Unwatched).await?;
    Ok(listing.entries)
}

pub(super) async fn read_listing(
    session: &Session,
    parent: &str,
    family: QueueFamily,
    mode: ListingMode,
) -> Result<Listing> {
    let (children, watch) = match mode {
        ListingMode::Unwatched => (list_live_children(session, parent).await?, None),
        // A watched listing includes the client's nodes whose deletes are pending. Those nodes
        // block like any other node, until their deletion fires the watch.
        ListingMode::Watched => {
            let (children, watch) = Box::pin(list_and_watch_children(session, parent)).await?;
            (children, Some(watch))
        }
    };
    let mut names = Vec::with_capacity(children.len());
    let mut foreign_names = Vec::new();
    for child in children {
        let foreign_name = (family == QueueFamily::Permit).then(|| child.clone());
        match LockName::parse(child).filter(|name| QueueFamily::from_kind(name.kind()) == family) {
            Some(name) => names.push(name),
            None => foreign_names.extend(foreign_name),
        }
    }
    let names = retain_contenders(session, parent, names, LockName::as_str).await?;
    let foreign_names = retain_contenders(session, parent, foreign_names, String::as_str).await?;
    Ok(Listing {
        entries: rank_names(session, parent, names).await?,
        foreign_node_count: foreign_names.len(),
        watch,
    })
}

async fn list_live_children(session: &Session, parent: &str) -> Result<Vec<String>> {
    match session.get_live_children(parent).await {
        // A read-only session, which only an observer uses, cannot complete the pending deletes.
        Err(error) if error.kind() == ErrorKind::ReadOnly => {
            Ok(ignore_no_node(Box::pin(session.get_children(parent)).await)?.unwrap_or_default())
        }
        result => result,
    }
}

/// Returns the ranked entries of `names`. A request is sent only for a name whose sequence number
/// has overflowed.
async fn rank_names(session: &Session, parent: &str, names: Vec<LockName>) -> Result<Vec<Entry>> {
    let mut entries = Vec::with_capacity(names.len());
    let mut overflowed_entries = Vec::new();
    for name in names {
        if name.is_overflowed() {
            let stat_request = session.check_exists(&path::join(parent, name.as_str()));
            overflowed_entries.push(async {
                stat_request
                    .await
                    .map(|stat| stat.map(|stat| Entry::new(name, stat.czxid)))
            });
        } else {
            entries.push(Entry::new(name, 0));
        }
    }
    if !overflowed_entries.is_empty() {
        entries.extend(
            Box::pin(try_join_all(overflowed_entries))
                .await?
                .into_iter()
                .flatten(),
        );
    }
    Ok(entries)
}
