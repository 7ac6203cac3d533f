//! Group membership.

use std::collections::BTreeMap;

use futures::{Stream, StreamExt};
use zk_curator::{Curator, Error, ErrorKind, Result, path};

use super::PersistentNode;
use crate::{CacheEvent, ChildData, CuratorCache};

/// A member of a group, with a local view of all members.
///
/// ```no_run
/// use zk_curator_recipes::{Curator, GroupMember, Result};
///
/// # async fn run_example(client: Curator) -> Result<()> {
/// let member = GroupMember::start(&client, "/groups/api", "host-1", "10.0.0.7:8080")?;
/// member.joined().await?;
/// println!("{:?}", member.current_members().keys());
/// member.close().await
/// # }
/// ```
///
/// A `GroupMember` consists of an ephemeral [`PersistentNode`] and a [`CuratorCache`], so the
/// member rejoins after a session expiry. Two members with the same id share one node. To observe a
/// group without joining, use a cache of the group's children.
#[derive(Debug)]
#[must_use = "dropping the member leaves the group"]
pub struct GroupMember {
    id: String,
    node: PersistentNode,
    member_cache: CuratorCache,
}

/// Whether `node` is a member. A child that is not ephemeral is the container of a nested group or
/// of another recipe.
fn is_member(node: &ChildData) -> bool {
    node.stat().ephemeral_owner != 0
}

impl GroupMember {
    /// Joins the group at `path` as `id`, in the background. `payload` is the data that other
    /// members read for this member.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] if `path` is invalid, or if `id` is not a valid node name.
    pub fn start(
        client: &Curator,
        path: impl AsRef<str>,
        id: impl Into<String>,
        payload: impl AsRef<[u8]>,
    ) -> Result<Self> {
        let group_path = path.as_ref();
        let id = id.into();
        if id.is_empty() || id.contains('/') {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "join",
                group_path,
                format!("id is {id:?}, but must be non-empty and contain no slash"),
            ));
        }
        let member_cache = CuratorCache::builder(client, group_path)
            .children_only()
            .start()?;
        Ok(Self {
            node: PersistentNode::builder(client, path::join(group_path, &id), payload).start()?,
            member_cache,
            id,
        })
    }

    /// Waits until this member's node has been created and the other members have been loaded. An
    /// outage does not end the wait.
    ///
    /// # Errors
    /// The error that has stopped the member's node or its cache, at any time.
    pub async fn joined(&self) -> Result<()> {
        self.node.wait_for_initial_create().await?;
        self.member_cache.initialized().await
    }

    /// Returns each member's payload by member id, from the local cache. As in Java Curator, this
    /// member is always included. If the cache has stopped, which [`joined`](Self::joined) reports,
    /// no other member is included.
    pub fn current_members(&self) -> BTreeMap<String, Vec<u8>> {
        let cached_members = self
            .member_cache
            .nodes()
            .into_iter()
            .filter(is_member)
            .map(|node| (path::split(node.path()).1.into(), node.data().into()));
        cached_members
            .chain([(self.id.clone(), self.node.data().to_vec())])
            .collect()
    }

    /// Returns a stream that yields an event when a member joins, changes its payload or leaves;
    /// see [`CuratorCache::events`].
    pub fn events(&self) -> impl Stream<Item = CacheEvent> + Send + Unpin + use<> {
        self.member_cache.events().filter(|event| {
            std::future::ready(match event {
                CacheEvent::Created(node)
                | CacheEvent::Changed { new: node, .. }
                | CacheEvent::Deleted(node) => is_member(node),
                CacheEvent::Initialized => true,
            })
        })
    }

    /// Replaces this member's payload with `payload`; see [`PersistentNode::set_data`].
    #[doc(alias = "setThisData")]
    pub async fn set_data(&self, payload: impl AsRef<[u8]>) -> Result<()> {
        self.node.set_data(payload).await
    }

    /// Leaves the group; see [`PersistentNode::close`].
    pub async fn close(self) -> Result<()> {
        self.node.close().await
    }
}
