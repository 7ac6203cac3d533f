//! Describes writes, and commits several writes as one transaction.

use std::sync::Arc;
use std::time::Duration;

use zookeeper_client::{
    self as zk, Acls, CreateOptions, MultiWriteError, MultiWriteResult, MultiWriter,
};

use super::create_tracker::CreateTracker;
use super::errors::{convert_create_error, convert_error};
use crate::error::Error;
use crate::path::NodePath;
use crate::types::{Acl, CreateMode, Stat};

#[derive(Clone)]
pub(crate) struct NewNode {
    pub path: NodePath,
    pub data: Arc<[u8]>,
    pub mode: CreateMode,
    pub acl: Arc<[Acl]>,
    pub ttl: Option<Duration>,
    /// Set for a container that the client creates as a parent, and deletes once the container is
    /// empty and unused.
    pub is_parent_container: bool,
    /// Set for a node that is deleted if its caller is cancelled.
    pub tracker: Option<Arc<CreateTracker>>,
}

impl NewNode {
    pub fn is_ephemeral(&self) -> bool {
        matches!(
            self.mode,
            CreateMode::Ephemeral | CreateMode::EphemeralSequential
        )
    }

    pub fn is_sequential(&self) -> bool {
        matches!(
            self.mode,
            CreateMode::PersistentSequential | CreateMode::EphemeralSequential
        )
    }

    pub(super) fn to_create_options(&self) -> CreateOptions<'_> {
        let options = self.mode.with_acls(Acls::new(&self.acl));
        // `zookeeper-client` truncates to whole milliseconds, and would treat a TTL below 1 ms as
        // no TTL.
        let round_up_ttl = |ttl: Duration| {
            if ttl.is_zero() {
                ttl
            } else {
                ttl.max(Duration::from_millis(1))
            }
        };
        self.ttl
            .into_iter()
            .map(round_up_ttl)
            .fold(options, CreateOptions::with_ttl)
    }
}

/// One operation of a transaction.
#[derive(Clone)]
pub(crate) enum MultiOp {
    Create(NewNode),
    SetData {
        path: NodePath,
        data: Arc<[u8]>,
        version: Option<i32>,
    },
    Delete(NodePath, Option<i32>),
    Check(NodePath, Option<i32>),
}

impl MultiOp {
    pub fn path(&self) -> &NodePath {
        match self {
            Self::Create(NewNode { path, .. })
            | Self::SetData { path, .. }
            | Self::Delete(path, _)
            | Self::Check(path, _) => path,
        }
    }

    pub fn operation_name(&self) -> &'static str {
        match self {
            Self::Create(_) => "create",
            Self::SetData { .. } => "write",
            Self::Delete(..) => "delete",
            Self::Check(..) => "check",
        }
    }

    fn add_to_writer(&self, writer: &mut MultiWriter<'_>) -> Result<(), zk::Error> {
        let path = self.path().server_path();
        match self {
            Self::Create(node) => writer.add_create(path, &node.data, &node.to_create_options()),
            Self::SetData { data, version, .. } => writer.add_set_data(path, data, *version),
            Self::Delete(_, version) => writer.add_delete(path, *version),
            Self::Check(_, version) => writer.add_check_version(path, version.unwrap_or(-1)),
        }
    }
}

/// The path of an operation's node, and the node's new stat if the response contains a stat.
/// Servers before 3.7.2, 3.8.2 and 3.9.0 send no stat for most creates.
pub(crate) type OpOutput = (NodePath, Option<Stat>);

pub(crate) enum MultiError {
    /// The operation at the index in the first field was rejected, so no operation was applied.
    Operation(usize, Error),
    Request(Error),
}

pub(super) async fn commit_transaction(
    client: &zk::Client,
    ops: &[MultiOp],
) -> Result<Vec<OpOutput>, MultiError> {
    let to_op_error = |index, error| match ops.get(index) {
        Some(MultiOp::Create(_)) => MultiError::Operation(index, convert_create_error(error)),
        Some(_) => MultiError::Operation(index, convert_error(error)),
        None => MultiError::Request(convert_error(error)),
    };
    let mut writer = client.new_multi_writer();
    for (index, op) in ops.iter().enumerate() {
        op.add_to_writer(&mut writer)
            .map_err(|error| to_op_error(index, error))?;
    }
    let results = writer.commit().await.map_err(|error| match error {
        MultiWriteError::OperationFailed { index, source } => to_op_error(index, source),
        MultiWriteError::RequestFailed { source } => MultiError::Request(convert_error(source)),
    })?;
    let to_output = |(op, result): (&MultiOp, _)| match result {
        MultiWriteResult::Create { path, stat } => (
            op.path().with_server_path(&path),
            Some(stat).filter(|stat| !stat.is_invalid()),
        ),
        MultiWriteResult::SetData { stat } => (op.path().clone(), Some(stat)),
        _ => (op.path().clone(), None),
    };
    Ok(ops.iter().zip(results).map(to_output).collect())
}
