//! Lists a lock's holders and waiters, and requests that a holder release its lock.

use std::borrow::Cow;
use std::time::{Duration, SystemTime};

use zk_curator::session::{NodeData, Session};
use zk_curator::{Curator, Error, ErrorKind, LockKind, LockName, Result, SessionId, path};

use crate::FencingToken;
use crate::common::{RecipeContext, ignore_no_node};
use crate::lock_queue::{Entry, QueueFamily, REVOCATION_DATA, is_blocking, read_queue};

/// A holder or a waiter, as of the time of the listing. The participant may be a Java process.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Participant {
    /// The path of the participant's node.
    pub path: String,
    /// The name of the participant's node, which includes its lock kind.
    pub name: LockName,
    /// The data of the participant's node: by default the IP address of the participant's host, and
    /// in an election the participant's id.
    pub data: Vec<u8>,
    /// Whether no earlier node blocks the participant, so that the participant is the holder or
    /// leader, or its grant is pending.
    #[doc(alias = "isLeader")]
    pub is_holder: bool,
    /// The session that owns the participant's node.
    pub session_id: SessionId,
    /// The zxid at which the participant's node was created. The zxid is the participant's fencing
    /// token, unless the participant has downgraded its lock.
    pub token: FencingToken,
    /// The creation time of the participant's node, by the server's clock.
    pub since: SystemTime,
}

impl Participant {
    /// Describes the node `name` under `parent` as a holder.
    pub(crate) fn from_node(parent: &str, name: LockName, (data, stat): NodeData) -> Self {
        Self {
            path: path::join(parent, name.as_str()),
            name,
            data,
            is_holder: true,
            session_id: SessionId(stat.ephemeral_owner),
            token: stat.czxid.into(),
            since: SystemTime::UNIX_EPOCH + Duration::from_millis(stat.ctime.max(0).unsigned_abs()),
        }
    }

    /// The node's data as text. In an election, the text is the participant's id.
    pub fn id(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.data)
    }
}

pub(super) async fn list_lock_participants(context: &RecipeContext) -> Result<Vec<Participant>> {
    list_participants(context, QueueFamily::Lock).await
}

pub(crate) async fn list_participants(
    context: &RecipeContext,
    family: QueueFamily,
) -> Result<Vec<Participant>> {
    let run_attempt = async |session| read_participants(&session, context, family).await;
    let result = context.client.with_retries(run_attempt).await;
    result.map_err(|error| error.during("list the participants of", &context.path))
}

/// Performs one attempt of [`list_participants`].
async fn read_participants(
    session: &Session,
    context: &RecipeContext,
    family: QueueFamily,
) -> Result<Vec<Participant>> {
    let mut entries = read_queue(session, &context.path, family).await?;
    entries.sort_unstable();
    let paths: Vec<_> = entries
        .iter()
        .map(|entry| path::join(&context.path, entry.name.as_str()))
        .collect();
    let mut nodes = Vec::new();
    for (result, entry) in session
        .get_data_in_bulk(&paths)
        .await?
        .into_iter()
        .zip(entries)
    {
        nodes.extend(ignore_no_node(result)?.map(|node| (entry, node)));
    }

    // The holders are a prefix of the queue. The two nodes of a downgrade have the same rank, and
    // do not block each other.
    let mut previous_entry: Option<(u64, LockKind)> = None;
    let mut is_blocked = false;
    let participants = nodes.into_iter().map(|(Entry { rank, name }, node)| {
        is_blocked |= previous_entry.is_some_and(|(previous_rank, previous_kind)| {
            previous_rank < rank && is_blocking(previous_kind, name.kind())
        });
        previous_entry = Some((rank, name.kind()));
        Participant {
            is_holder: !is_blocked,
            ..Participant::from_node(&context.path, name, node)
        }
    });
    Ok(participants.collect())
}

/// Requests that the holder of the lock node at `node_path` release the lock. `node_path` is a
/// [`Participant::path`].
///
/// The holder is notified through
/// [`Held::revocation_requested`](crate::Held::revocation_requested), or in Java Curator through
/// `makeRevocable`, and may ignore the request. The request replaces the node's data. The call
/// succeeds if the node is already deleted.
///
/// # Errors
/// [`ErrorKind::InvalidInput`] if `node_path` is not a lock node, or the errors of a write.
#[doc(alias = "Revoker", alias = "attemptRevoke")]
pub async fn request_revocation(client: &Curator, node_path: &str) -> Result<()> {
    if LockName::parse(path::split(path::normalize(node_path)?).1).is_none() {
        let cause = "node_path is not a lock node; pass the path of one of the lock's participants";
        return Err(Error::new(
            ErrorKind::InvalidInput,
            "revoke",
            node_path,
            cause,
        ));
    }
    ignore_no_node(
        client
            .set_data(node_path, REVOCATION_DATA)
            .idempotent()
            .await,
    )
    .map(drop)
}
