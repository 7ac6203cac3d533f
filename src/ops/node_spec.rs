//! Validates the options of a node to create, and applies the client's defaults.

use std::sync::Arc;
use std::time::Duration;

use crate::connection::ClientHandle;
use crate::driver::NewNode;
use crate::lock_name::add_protection_prefix;
use crate::{Acl, CreateMode, Error, ErrorKind, Result, acl, path};

/// The server stores a TTL as a 40-bit count of milliseconds.
const MAX_TTL: Duration = Duration::from_millis((1 << 40) - 1);

/// The caller's options for a node to create, in a single request or in a transaction.
#[derive(Clone)]
pub(super) struct NodeSpec {
    pub path: String,
    pub data: Option<Arc<[u8]>>,
    pub mode: CreateMode,
    pub acl: Option<Arc<[Acl]>>,
    pub ttl: Option<Duration>,
    pub is_compressed: bool,
}

/// Whether the `_c_<uuid>-` prefix is prepended to the node's name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Protection {
    Enabled,
    Disabled,
}

impl NodeSpec {
    pub fn new(path: &str) -> Self {
        Self {
            path: path.into(),
            data: None,
            mode: CreateMode::Persistent,
            acl: None,
            ttl: None,
            is_compressed: false,
        }
    }

    /// Returns the bytes to store: `self.data` or the `default_data` of `client`, compressed if
    /// `is_compressed` is set.
    pub async fn encode_data(&self, client: &ClientHandle) -> Arc<[u8]> {
        let data = self
            .data
            .clone()
            .unwrap_or_else(|| client.config().default_data.clone());
        if self.is_compressed {
            crate::gzip::compress_data(data).await
        } else {
            data
        }
    }

    /// Validates the options, and applies `protection` and the defaults of `client`.
    pub async fn build_new_node(
        &self,
        client: &ClientHandle,
        protection: Protection,
    ) -> Result<NewNode> {
        let mut path = client.root.resolve_path(&self.path)?;
        let is_sequential = matches!(
            self.mode,
            CreateMode::PersistentSequential | CreateMode::EphemeralSequential
        );
        if is_sequential && self.path.ends_with('/') {
            // As in ZooKeeper, a trailing slash requests a child whose name is only its sequence
            // number.
            path = path.join_child("");
        } else if path.is_in_root() || path.server_path() == "/" {
            return Err(Error::new(
                ErrorKind::NodeExists,
                "create",
                "/",
                "the root already exists",
            ));
        }
        if protection == Protection::Enabled {
            let (parent, name) = path::split(path.server_path());
            path = path.with_server_path(&path::join(parent, &add_protection_prefix(name)));
        }
        let data = self.encode_data(client).await;
        client.config().check_size(data.len(), "create", &path)?;
        let acl = match &self.acl {
            Some(acl) => acl.clone(),
            None => client.config().resolve_acl(&path).await,
        };
        acl::validate_acl(&acl, "create", &path)?;
        let is_persistent = matches!(
            self.mode,
            CreateMode::Persistent | CreateMode::PersistentSequential
        );
        if let Some(ttl) = self.ttl
            && (!is_persistent || ttl.is_zero() || ttl > MAX_TTL)
        {
            let cause = format!(
                "ttl is {ttl:?} and mode is {:?}, but a TTL requires a persistent mode, and must \
                 be greater than zero and at most 34 years",
                self.mode
            );
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "create",
                path.client_path(),
                cause,
            ));
        }
        Ok(NewNode {
            path,
            data,
            mode: self.mode,
            acl,
            ttl: self.ttl,
            is_parent_container: false,
            tracker: None,
        })
    }
}
