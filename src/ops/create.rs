//! Implements the create builder.

use std::sync::Arc;
use std::time::Duration;

use super::create_write::CreateRequest;
use super::impl_awaitable;
use super::node_spec::{NodeSpec, Protection};
use crate::connection::ClientHandle;
use crate::session::nodes::{self, ParentMode};
use crate::{Acl, CreateMode, ErrorKind, Result, Stat};

/// A builder for a create, from [`Curator::create`](crate::Curator::create).
#[must_use = "no request is sent until the builder is awaited"]
pub struct Create(CreateRequest);

/// The result of a successful create.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Created {
    /// The node's path, with any protection prefix and sequence number.
    pub path: String,
    /// The node's stat.
    pub stat: Stat,
}

impl Create {
    pub(crate) fn new(client: &ClientHandle, path: &str) -> Self {
        Self(CreateRequest {
            client: client.clone(),
            node: NodeSpec::new(path),
            parent_mode: ParentMode::None,
            protection: Protection::Disabled,
            sets_existing_data: false,
            is_idempotent: false,
        })
    }

    /// Sets the node's data to `data`, instead of the client's `default_data`.
    pub fn data(mut self, data: impl AsRef<[u8]>) -> Self {
        self.0.node.data = Some(data.as_ref().into());
        self
    }

    /// Stores the data as gzip, as Curator does.
    pub fn compressed(mut self) -> Self {
        self.0.node.is_compressed = true;
        self
    }

    /// Sets the create mode to `mode`. In a sequential mode, a path that ends in `/` creates a
    /// child whose name is only its sequence number.
    #[doc(alias = "withMode")]
    pub fn mode(mut self, mode: CreateMode) -> Self {
        self.0.node.mode = mode;
        self
    }

    /// Sets the node's ACL to `acl`, instead of the ACL provider's ACL. Created parents still use
    /// the provider's ACL.
    #[doc(alias = "withACL")]
    pub fn acl(mut self, acl: impl Into<Arc<[Acl]>>) -> Self {
        self.0.node.acl = Some(acl.into());
        self
    }

    /// Lets the server delete a persistent node that has no children and was not written for `ttl`.
    ///
    /// The server needs `zookeeper.extendedTypesEnabled`.
    #[doc(alias = "withTtl", alias = "PERSISTENT_WITH_TTL")]
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.0.node.ttl = Some(ttl);
        self
    }

    /// Creates missing ancestors as persistent nodes.
    pub fn creating_parents_if_needed(mut self) -> Self {
        self.0.parent_mode = ParentMode::Persistent;
        self
    }

    /// Creates missing ancestors as containers, which this client or the server deletes once the
    /// containers are empty again.
    pub fn creating_parent_containers_if_needed(mut self) -> Self {
        self.0.parent_mode = ParentMode::Containers;
        self
    }

    /// Prepends `_c_<uuid>-` to the name, so that the client can find the node if the response is
    /// lost.
    ///
    /// If the call fails or is dropped, the client deletes the node. Use this option for every
    /// sequential node.
    pub fn with_protection(mut self) -> Self {
        self.0.protection = Protection::Enabled;
        self
    }

    /// If the node exists, writes its data instead. The node's mode, owner and ACL do not change.
    pub fn or_set_data(mut self) -> Self {
        self.0.sets_existing_data = true;
        self
    }

    /// Treats an existing node with equal data at version 0 as success, and resends the create
    /// after a lost response.
    ///
    /// An existing ephemeral node is treated as success only if this session owns the node. A
    /// sequential create without protection is never resent.
    pub fn idempotent(mut self) -> Self {
        self.0.is_idempotent = true;
        self
    }

    fn path(&self) -> &str {
        &self.0.node.path
    }

    async fn execute_operation(self) -> Result<Created> {
        let node = match self
            .0
            .node
            .build_new_node(&self.0.client, self.0.protection)
            .await
        {
            Err(error) if error.kind() == ErrorKind::NodeExists => {
                // The path is the root. Ensure that the root exists, because otherwise a caller
                // that alternates reads and creates would loop indefinitely.
                let root = &self.0.client.root;
                self.0
                    .client
                    .run_with_retries(async |session| {
                        nodes::create_root(session.queue(), root).await
                    })
                    .await?;
                return Err(error);
            }
            node => node?,
        };
        let (path, stat) = self.0.run_with_retries(node).await?;
        Ok(Created {
            path: path.client_path().into(),
            stat,
        })
    }
}

impl_awaitable!(Create, "create", Created);
