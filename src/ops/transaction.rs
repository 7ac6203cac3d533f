//! Implements transactions: several operations that are applied atomically.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::impl_awaitable;
use super::node_spec::{NodeSpec, Protection};
use super::write::create_outcome_unknown_error;
use crate::connection::ClientHandle;
use crate::driver::MultiOp;
use crate::session::OwnedNode;
use crate::session::nodes::try_create_root;
use crate::session::requests::{self, COMMIT_OPERATION as OPERATION, RequestQueue};
use crate::{Acl, CreateMode, Error, ErrorKind, Result, Stat};

/// Returns the nodes that must exist for the transaction to commit.
type NodeSource = Arc<dyn Fn() -> Result<Vec<Arc<OwnedNode>>> + Send + Sync>;

/// A transaction, from [`Curator::transaction`](crate::Curator::transaction). Awaiting a
/// `Transaction` commits its operations, and returns one result per operation.
///
/// ```no_run
/// use zk_curator::{CreateMode, Curator, ops::Op};
///
/// # async fn execute_operation(client: Curator) -> zk_curator::Result<()> {
/// let results = client
///     .transaction()
///     .check("/config", 3)
///     .set_data("/config/limit", "200")
///     .op(Op::create("/log/entry-", "limit raised").mode(CreateMode::PersistentSequential))
///     .await?;
/// println!("logged as {}", results[2].path);
/// # Ok(())
/// # }
/// ```
///
/// An error names the operation that failed. If the response is lost, the error is
/// [`ErrorKind::OutcomeUnknown`], and the transaction is not resent.
#[must_use = "no request is sent until the builder is awaited"]
pub struct Transaction {
    client: Result<ClientHandle>,
    ops: Vec<Op>,
    fence: Option<NodeSource>,
}

/// The result of one operation of a transaction.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "CuratorTransactionResult")]
pub struct OpResult {
    /// The node's path, with the sequence number for a sequential create.
    pub path: String,
    /// The new stat, for a create or a write.
    pub stat: Option<Stat>,
}

impl Transaction {
    pub(crate) fn new(client: &ClientHandle) -> Self {
        Self {
            client: Ok(client.clone()),
            ops: Vec::new(),
            fence: None,
        }
    }

    /// Returns a transaction that sends nothing and fails with `error`, for a recipe that has no
    /// client.
    pub fn failing(error: Error) -> Self {
        Self {
            client: Err(error),
            ops: Vec::new(),
            fence: None,
        }
    }

    /// Adds a create of a persistent node at `path` with `data`.
    pub fn create(self, path: impl AsRef<str>, data: impl AsRef<[u8]>) -> Self {
        self.op(Op::create(path, data))
    }

    /// Adds a write of `data` to `path`, at any version.
    pub fn set_data(self, path: impl AsRef<str>, data: impl AsRef<[u8]>) -> Self {
        self.op(Op::set_data(path, data))
    }

    /// Adds a delete of `path`, at any version.
    pub fn delete(self, path: impl AsRef<str>) -> Self {
        self.op(Op::delete(path))
    }

    /// Adds the condition that the node at `path` has `version`. With a `version` of -1, the node
    /// only has to exist.
    pub fn check(self, path: impl AsRef<str>, version: i32) -> Self {
        self.op(Op::new(Action::Check, path.as_ref(), None).version(version))
    }

    /// Adds `op`, an operation with options.
    #[doc(alias = "forOperations")]
    pub fn op(mut self, op: Op) -> Self {
        self.ops.push(op);
        self
    }

    /// Commits only if the nodes that `get_nodes` returns exist, and otherwise fails with
    /// [`ErrorKind::LockLost`].
    ///
    /// `get_nodes` is called on the session thread just before each attempt is sent. If `get_nodes`
    /// returns an error, the attempt is not sent. After a second call of `fenced_by`, both fences
    /// apply.
    pub fn fenced_by(
        mut self,
        get_nodes: impl Fn() -> Result<Vec<Arc<OwnedNode>>> + Send + Sync + 'static,
    ) -> Self {
        let previous_fence = self.fence.take();
        self.fence = Some(Arc::new(move || match &previous_fence {
            Some(previous_fence) => Ok([previous_fence()?, get_nodes()?].concat()),
            None => get_nodes(),
        }));
        self
    }

    fn path(&self) -> &str {
        self.ops.first().map_or("/", |op| &op.node.path)
    }

    async fn execute_operation(self) -> Result<Vec<OpResult>> {
        let client = self.client.as_ref().map_err(Error::clone)?;
        let error_path = client.root.resolve_path(self.path())?;
        let mut multi_ops = Vec::with_capacity(self.ops.len());
        for op in &self.ops {
            multi_ops.push(op.build_multi_op(client).await?);
        }
        let has_only_checks = self.ops.iter().all(|op| op.action == Action::Check);
        // Fail immediately if the grant has ended, instead of after waiting for a connection.
        if let Some(fence) = &self.fence {
            fence()?;
        }
        let fence = self.fence.map(|get_nodes| -> requests::Fence {
            Arc::new(move |queue: &RequestQueue| {
                get_nodes()?
                    .iter()
                    .map(|node| node.resolve_fence_path(queue))
                    .collect()
            })
        });
        let commit_future = client.run_with_retries(async |session| {
            let send_transaction = || {
                requests::commit_transaction(
                    session.queue(),
                    &error_path,
                    multi_ops.clone(),
                    fence.clone(),
                )
            };
            let mut result = send_transaction().await;
            if result
                .as_ref()
                .is_err_and(|error| client.root.may_have_caused_error(error))
            {
                try_create_root(session.queue(), &client.root).await?;
                result = send_transaction().await;
            }
            match result {
                Err(error) if error.is_unacknowledged() && !has_only_checks => {
                    Err(create_outcome_unknown_error(
                        OPERATION,
                        &error_path,
                        "a transaction is never resent",
                    )
                    .with_source(error))
                }
                result => result,
            }
        });
        let results = commit_future
            .await
            .map_err(|error| error.during(OPERATION, error_path.client_path()))?;
        Ok(results
            .into_iter()
            .map(|(path, stat)| OpResult {
                path: path.client_path().into(),
                stat,
            })
            .collect())
    }
}

impl_awaitable!(Transaction, "transaction", Vec<OpResult>);

/// An operation with options, for [`Transaction::op`].
#[derive(Clone)]
#[must_use]
#[doc(alias = "CuratorOp", alias = "transactionOp")]
pub struct Op {
    action: Action,
    node: NodeSpec,
    version: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Action {
    Create,
    SetData,
    Delete,
    Check,
}

impl Op {
    fn new(action: Action, path: &str, data: Option<&[u8]>) -> Self {
        Self {
            action,
            node: NodeSpec {
                data: data.map(Arc::from),
                ..NodeSpec::new(path)
            },
            version: None,
        }
    }

    /// Creates a node at `path` with `data`. The parent must exist, or be created earlier in the
    /// transaction.
    pub fn create(path: impl AsRef<str>, data: impl AsRef<[u8]>) -> Self {
        Self::new(Action::Create, path.as_ref(), Some(data.as_ref()))
    }

    /// Replaces the data of the node at `path` with `data`.
    pub fn set_data(path: impl AsRef<str>, data: impl AsRef<[u8]>) -> Self {
        Self::new(Action::SetData, path.as_ref(), Some(data.as_ref()))
    }

    /// Deletes the node at `path`.
    pub fn delete(path: impl AsRef<str>) -> Self {
        Self::new(Action::Delete, path.as_ref(), None)
    }

    /// Sets the expected `version` of the node, for a write or a delete.
    pub fn version(self, version: i32) -> Self {
        Self {
            version: Some(version),
            ..self
        }
    }

    /// Stores the data of a create or a write as gzip, as Curator does.
    pub fn compressed(self) -> Self {
        Self {
            node: NodeSpec {
                is_compressed: true,
                ..self.node
            },
            ..self
        }
    }

    /// Sets the `mode` of a create.
    pub fn mode(self, mode: CreateMode) -> Self {
        Self {
            node: NodeSpec { mode, ..self.node },
            ..self
        }
    }

    /// Sets the ACL of a created node to `acl`, which overrides the ACL provider.
    pub fn acl(self, acl: impl Into<Arc<[Acl]>>) -> Self {
        Self {
            node: NodeSpec {
                acl: Some(acl.into()),
                ..self.node
            },
            ..self
        }
    }

    /// Sets the time to live of a created node to `ttl`; see [`Create::ttl`](super::Create::ttl).
    pub fn ttl(self, ttl: Duration) -> Self {
        Self {
            node: NodeSpec {
                ttl: Some(ttl),
                ..self.node
            },
            ..self
        }
    }

    async fn build_multi_op(&self, client: &ClientHandle) -> Result<MultiOp> {
        let NodeSpec {
            path,
            mode,
            acl,
            ttl,
            ..
        } = &self.node;
        let reject_op = |cause| Err(Error::new(ErrorKind::InvalidInput, OPERATION, path, cause));
        let node_path = client.root.resolve_path(path)?;
        match self.action {
            Action::Create if let Some(version) = self.version => reject_op(format!(
                "`Op::version` is {version}, but a create does not accept a version"
            )),
            Action::Create => self
                .node
                .build_new_node(client, Protection::Disabled)
                .await
                .map(MultiOp::Create),
            _ if *mode != CreateMode::Persistent || acl.is_some() || ttl.is_some() => {
                reject_op(format!(
                    "only a create accepts `Op::mode`, `Op::acl` or `Op::ttl`, but the operation \
                     is {:?}, mode is {mode:?}, acl is {} and ttl is {ttl:?}",
                    self.action,
                    if acl.is_some() { "set" } else { "not set" }
                ))
            }
            Action::SetData => Ok(MultiOp::SetData {
                path: node_path,
                data: self.node.encode_data(client).await,
                version: self.version,
            }),
            Action::Delete => Ok(MultiOp::Delete(node_path, self.version)),
            Action::Check => Ok(MultiOp::Check(node_path, self.version)),
        }
    }
}

impl fmt::Debug for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}({:?})", self.action, self.node.path)
    }
}
