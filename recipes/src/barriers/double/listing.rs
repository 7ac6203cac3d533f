//! Lists a double barrier's members, once for all of a session's callers.
//!
//! A child that is named by a UUID may be the container of a nested recipe. Only an ephemeral child
//! is a member. A child's `ephemeral_owner` is checked only where a decision depends on that field,
//! so that a member does not have to read all other members' nodes.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use uuid::Uuid;
use zk_curator::ops::Op;
use zk_curator::session::Session;
use zk_curator::{ErrorKind, Result, path};

use crate::common::{self, RecipeContext, ignore_no_node};

pub(super) const READY_NODE_NAME: &str = "ready";
/// The length of a UUID with hyphens. Every member node's name has that format.
const MEMBER_NAME_LENGTH: usize = 36;
/// The maximum number of check operations on member nodes in the transaction that creates the
/// `ready` node.
const MAX_CHECKED_MEMBERS: usize = 1000;
/// An upper bound on the size of one check operation in bytes, excluding the barrier's path.
const CHECK_OVERHEAD_BYTES: usize = 80;

#[derive(Clone)]
pub(super) struct MemberListing {
    /// The names of the children that are UUIDs.
    pub names: Arc<BTreeSet<String>>,
    open_attempt: Arc<OnceLock<Shared<BoxFuture<'static, Result<OpenOutcome>>>>>,
}

/// The result of an attempt to open the barrier.
#[derive(Clone, Copy)]
pub(super) enum OpenOutcome {
    Open,
    Incomplete {
        present_count: usize,
    },
    /// A listed member has left, or the create of the `ready` node has an unknown outcome.
    Outdated,
}

/// Lists the member nodes under `context.path`. Unless another listing is in flight, the request is
/// sent before the future is polled.
pub(super) fn list_members(
    session: &Session,
    context: &RecipeContext,
) -> impl Future<Output = Result<MemberListing>> + use<> {
    let read_listing = async |session: Session, context: RecipeContext| {
        let names = session.get_live_children(&context.path).await?.into_iter();
        let is_uuid =
            |name: &String| name.len() == MEMBER_NAME_LENGTH && Uuid::try_parse(name).is_ok();
        Ok(MemberListing {
            names: Arc::new(names.filter(is_uuid).collect()),
            open_attempt: Arc::default(),
        })
    };
    session.share_read(
        &context.path,
        read_listing(session.clone(), context.clone()),
    )
}

/// Whether a member node exists under `context.path`. Concurrent callers share the listing and the
/// reads.
pub(super) async fn has_members(session: &Session, context: &RecipeContext) -> Result<bool> {
    #[derive(Clone)]
    struct HasMembers(bool);

    let check_members = async |session: Session, context: RecipeContext| {
        let listing = list_members(&session, &context).await?;
        has_ephemeral_child(&session, &context.path, &*listing.names)
            .await
            .map(HasMembers)
    };
    let shared_read = session.share_read(
        &context.path,
        check_members(session.clone(), context.clone()),
    );
    Ok(shared_read.await?.0)
}

impl MemberListing {
    /// Creates the `ready` node if `member_count` members are present. The callers that share this
    /// listing share one attempt.
    pub async fn try_open_barrier(
        &self,
        session: &Session,
        context: &RecipeContext,
        member_count: usize,
    ) -> Result<OpenOutcome> {
        if self.names.len() < member_count {
            return Ok(OpenOutcome::Incomplete {
                present_count: self.names.len(),
            });
        }
        let start_attempt = || {
            let child_paths = self
                .names
                .iter()
                .map(|name| path::join(&context.path, name))
                .collect();
            open_barrier(session.clone(), context.clone(), child_paths, member_count)
                .boxed()
                .shared()
        };
        self.open_attempt.get_or_init(start_attempt).clone().await
    }
}

async fn open_barrier(
    session: Session,
    context: RecipeContext,
    child_paths: Vec<String>,
    member_count: usize,
) -> Result<OpenOutcome> {
    let member_paths = session
        .persist(|| filter_ephemeral_paths(&session, &child_paths))
        .await?;
    if member_paths.len() < member_count {
        return Ok(OpenOutcome::Incomplete {
            present_count: member_paths.len(),
        });
    }
    let ready_path = path::join(&context.path, READY_NODE_NAME);
    let capacity = context
        .client
        .max_data_size(&ready_path)?
        .saturating_sub(context.data.len());
    // The size of one check operation is reserved for the transaction's header.
    let max_check_count =
        (capacity / (context.server_path.len() + CHECK_OVERHEAD_BYTES)).saturating_sub(1);
    let transaction = member_paths
        .iter()
        .take(member_count.min(MAX_CHECKED_MEMBERS).min(max_check_count))
        .fold(context.client.transaction(), |transaction, member_path| {
            transaction.check(member_path, -1)
        });
    let result = transaction.op(Op::create(&ready_path, &context.data)).await;
    match result.map_err(|error| (error.kind(), error)) {
        Ok(_) | Err((ErrorKind::NodeExists, _)) => Ok(OpenOutcome::Open),
        Err((ErrorKind::NoNode | ErrorKind::OutcomeUnknown, _)) => Ok(OpenOutcome::Outdated),
        Err((_, error)) => Err(error),
    }
}

async fn filter_ephemeral_paths(session: &Session, child_paths: &[String]) -> Result<Vec<String>> {
    let results = session.get_data_of_each(child_paths).await?;
    let mut member_paths = Vec::with_capacity(child_paths.len());
    for (path, result) in child_paths.iter().zip(results) {
        let stat = ignore_no_node(result.map(|(_, stat)| stat));
        member_paths.extend(common::is_ephemeral(stat)?.then(|| path.clone()));
    }
    Ok(member_paths)
}

/// Whether one of the children `names` of `parent` is ephemeral.
pub(super) async fn has_ephemeral_child(
    session: &Session,
    parent: &str,
    names: impl IntoIterator<Item = &String>,
) -> Result<bool> {
    for name in names {
        if common::is_ephemeral(session.check_exists(&path::join(parent, name)).await)? {
            return Ok(true);
        }
    }
    Ok(false)
}
