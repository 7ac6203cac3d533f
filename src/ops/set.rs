//! Implements the builders that replace a node's data or ACL.

use std::sync::Arc;

use super::impl_awaitable;
use super::resolution::UnacknowledgedSet;
use super::write::{self, UnacknowledgedWrite, Write, WriteResolution};
use crate::connection::ClientHandle;
use crate::error::ignore_error_kind;
use crate::path::NodePath;
use crate::session::{Session, requests};
use crate::{Acl, ErrorKind, Result, Stat};

/// A write of a node's data, from [`Curator::set_data`](crate::Curator::set_data). Awaiting the
/// builder returns the new stat.
#[must_use = "no request is sent until the builder is awaited"]
pub struct SetData {
    client: ClientHandle,
    path: String,
    data: Arc<[u8]>,
    version: Option<i32>,
    is_compressed: bool,
    is_idempotent: bool,
}

impl SetData {
    pub(crate) fn new(client: &ClientHandle, path: &str, data: Arc<[u8]>) -> Self {
        Self {
            client: client.clone(),
            path: path.into(),
            data,
            version: None,
            is_compressed: false,
            is_idempotent: false,
        }
    }

    /// Fails with [`ErrorKind::BadVersion`] unless the node is at `version`. As in ZooKeeper, -1
    /// matches any version.
    #[doc(alias = "withVersion")]
    pub fn version(self, version: i32) -> Self {
        Self {
            version: (version != -1).then_some(version),
            ..self
        }
    }

    /// Stores the data as gzip, as Curator does.
    pub fn compressed(self) -> Self {
        Self {
            is_compressed: true,
            ..self
        }
    }

    /// After a lost response, treats equal data at the next version as success. Without
    /// [`version`](Self::version), resends the write.
    ///
    /// Do not use `idempotent` for counters: another client may have written the same number. Use
    /// `idempotent` for a write whose only purpose is to trigger watches, because otherwise a node
    /// that already has the data can be treated as written.
    pub fn idempotent(self) -> Self {
        Self {
            is_idempotent: true,
            ..self
        }
    }

    fn path(&self) -> &str {
        &self.path
    }

    async fn execute_operation(self) -> Result<Stat> {
        let Self {
            client,
            path,
            data,
            version,
            is_compressed,
            is_idempotent,
        } = self;
        let data = if is_compressed {
            crate::gzip::compress_data(data).await
        } else {
            data
        };
        let path = client.root.resolve_path(&path)?;
        client
            .config()
            .check_size(data.len(), DataWrite::OPERATION, &path)?;
        write::run_with_retries(
            &client,
            &path.clone(),
            &mut DataWrite {
                path,
                data,
                version,
                is_idempotent,
            },
        )
        .await
    }
}

impl_awaitable!(SetData, "set_data", Stat);

pub(super) struct DataWrite {
    pub path: NodePath,
    pub data: Arc<[u8]>,
    pub version: Option<i32>,
    pub is_idempotent: bool,
}

impl Write for DataWrite {
    type Output = Stat;
    const OPERATION: &'static str = "write";

    async fn send_request(&mut self, session: &Session) -> Result<Stat> {
        requests::set_data(session.queue(), &self.path, self.data.clone(), self.version).await
    }

    async fn resolve_outcome(
        &mut self,
        session: &Session,
        unacknowledged_write: &UnacknowledgedWrite,
    ) -> Result<WriteResolution<Stat>> {
        let attempt = UnacknowledgedSet {
            value: &self.data,
            version: self.version,
            is_idempotent: self.is_idempotent,
            zxid_before_send: unacknowledged_write.zxid_before_send,
        };
        if attempt.is_resent_unconditionally() {
            return Ok(WriteResolution::Resend);
        }
        let node = ignore_error_kind(
            ErrorKind::NoNode,
            requests::get_data(session.queue(), &self.path).await,
        )?;
        let evidence = attempt.assess_data(node.as_ref().map(|(data, stat)| (&**data, *stat)));
        unacknowledged_write
            .resolve_evidence(session, &self.path, evidence)
            .await
    }
}

/// A write of a node's ACL, from [`Curator::set_acl`](crate::Curator::set_acl). Awaiting the
/// builder returns the new stat.
#[must_use = "no request is sent until the builder is awaited"]
pub struct SetAcl {
    client: ClientHandle,
    path: String,
    acl: Arc<[Acl]>,
    version: Option<i32>,
    is_idempotent: bool,
}

impl SetAcl {
    pub(crate) fn new(client: &ClientHandle, path: &str, acl: Arc<[Acl]>) -> Self {
        Self {
            client: client.clone(),
            path: path.into(),
            acl,
            version: None,
            is_idempotent: false,
        }
    }

    /// Fails with [`ErrorKind::BadVersion`] unless `version` equals the ACL's version, which is the
    /// stat's `aversion`.
    #[doc(alias = "withVersion")]
    pub fn version(self, version: i32) -> Self {
        Self {
            version: (version != -1).then_some(version),
            ..self
        }
    }

    /// After a lost response, treats an equal ACL at the next version as success. Without
    /// [`version`](Self::version), resends the write.
    pub fn idempotent(self) -> Self {
        Self {
            is_idempotent: true,
            ..self
        }
    }

    fn path(&self) -> &str {
        &self.path
    }

    async fn execute_operation(self) -> Result<Stat> {
        let Self {
            client,
            path,
            acl,
            version,
            is_idempotent,
        } = self;
        let path = client.root.resolve_path(&path)?;
        crate::acl::validate_acl(&acl, AclWrite::OPERATION, &path)?;
        write::run_with_retries(
            &client,
            &path.clone(),
            &mut AclWrite {
                path,
                acl,
                version,
                is_idempotent,
            },
        )
        .await
    }
}

impl_awaitable!(SetAcl, "set_acl", Stat);

struct AclWrite {
    path: NodePath,
    acl: Arc<[Acl]>,
    version: Option<i32>,
    is_idempotent: bool,
}

impl Write for AclWrite {
    type Output = Stat;
    const OPERATION: &'static str = "set the ACL of";

    async fn send_request(&mut self, session: &Session) -> Result<Stat> {
        requests::set_acl(session.queue(), &self.path, self.acl.clone(), self.version).await
    }

    async fn resolve_outcome(
        &mut self,
        session: &Session,
        unacknowledged_write: &UnacknowledgedWrite,
    ) -> Result<WriteResolution<Stat>> {
        let (acl, stat) = requests::get_acl(session.queue(), &self.path).await?;
        let evidence = UnacknowledgedSet {
            value: &self.acl,
            version: self.version,
            is_idempotent: self.is_idempotent,
            zxid_before_send: unacknowledged_write.zxid_before_send,
        }
        .assess_acl(&acl, stat);
        unacknowledged_write
            .resolve_evidence(session, &self.path, evidence)
            .await
    }
}
