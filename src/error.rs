//! Defines the error type that the framework and the recipes share.

use std::fmt::{self, Display};
use std::sync::Arc;

pub(crate) const NO_NODE_CAUSE: &str = "the node does not exist";

/// A result whose error is this crate's [`Error`] by default.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The category of an [`Error`], for use in a `match`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The node, or the parent of a node to create, does not exist.
    NoNode,
    /// A node with the requested path already exists.
    NodeExists,
    /// The node is not at the expected version.
    BadVersion,
    /// The node has children, so it cannot be deleted.
    NotEmpty,
    /// The parent is ephemeral, so it cannot have children.
    NoChildrenForEphemerals,
    /// The node's ACL denies the operation to this client.
    NoAuth,
    /// The server rejected the client's credentials. The client does not retry.
    AuthFailed,
    /// A path, server list, ACL or setting is malformed.
    InvalidInput,
    /// A node's data is not in the format that its reader expects.
    InvalidData,
    /// The request would exceed a size limit or a quota. Nothing was changed.
    LimitExceeded,
    /// The session is read-only.
    ReadOnly,
    /// The server does not support the operation, or has it disabled.
    Unsupported,
    /// No server could be reached.
    ConnectionLoss,
    /// The session ended. The client opens a new session automatically.
    SessionExpired,
    /// The server was overloaded, and did not execute the request.
    Throttled,
    /// The client is closed.
    Closed,
    /// The servers were reachable, but the timeout elapsed before the lock was granted or the
    /// condition was met. A `try_acquire` does not wait, and fails with this kind too.
    #[doc(
        alias = "NotAcquired",
        alias = "WouldBlock",
        alias = "TimeoutException"
    )]
    TimedOut,
    /// A write got no response, and the client cannot determine whether it was or will be applied.
    /// Read the node, or repeat the call if a repeated write is harmless.
    /// [`ops`](crate::ops#retries) describes how to make the client resend the write.
    OutcomeUnknown,
    /// The lock, semaphore lease or leadership is no longer held.
    LockLost,
    /// The caller would wait for a lock that the caller itself holds.
    WouldDeadlock,
    /// Any other failure. The error message describes the cause.
    Other,
}

impl ErrorKind {
    /// Whether the same call may succeed later. A retry policy is consulted only for transient
    /// kinds.
    pub fn is_transient(self) -> bool {
        matches!(
            self,
            Self::ConnectionLoss | Self::SessionExpired | Self::Throttled
        )
    }
}

/// A failure, with its [kind](Self::kind) and a message that names the operation, the path and the
/// cause.
#[derive(Clone, thiserror::Error)]
#[error(transparent)]
#[doc(alias = "KeeperException")]
pub struct Error(Arc<ErrorDetails>);

#[derive(Clone, thiserror::Error, Debug)]
#[error("{message}")]
struct ErrorDetails {
    kind: ErrorKind,
    message: String,
    path: Option<String>,
    is_unacknowledged: bool,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// Creates an error with the message `cannot <operation> "<path>": <cause>`.
    pub fn new(kind: ErrorKind, operation: &str, path: &str, cause: impl Display) -> Self {
        let message = format!("cannot {operation} {path:?}: {cause}");
        Self(Arc::new(ErrorDetails {
            kind,
            message,
            path: Some(path.into()),
            is_unacknowledged: false,
            source: None,
        }))
    }

    /// Creates an error with `kind` and `message` that has no node path.
    pub(crate) fn without_path(kind: ErrorKind, message: impl Display) -> Self {
        let message = message.to_string();
        Self(Arc::new(ErrorDetails {
            kind,
            message,
            path: None,
            is_unacknowledged: false,
            source: None,
        }))
    }

    /// The category of this error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The path of the affected node as the caller passed it, without the chroot or the namespace.
    pub fn path(&self) -> Option<&str> {
        self.0.path.as_deref()
    }

    /// Adds `operation` and `path` to the message, unless the error already has a path.
    #[must_use]
    pub fn during(self, operation: &str, path: &str) -> Self {
        if self.0.path.is_some() {
            return self;
        }
        let mut wrapped_error = Self::new(self.kind(), operation, path, &self);
        let details = Arc::make_mut(&mut wrapped_error.0);
        details.is_unacknowledged = self.0.is_unacknowledged;
        details.source.clone_from(&self.0.source);
        wrapped_error
    }

    /// Whether the request may have reached a server, although no response arrived.
    pub(crate) fn is_unacknowledged(&self) -> bool {
        self.0.is_unacknowledged
    }

    pub(crate) fn mark_unacknowledged(mut self) -> Self {
        Arc::make_mut(&mut self.0).is_unacknowledged = true;
        self
    }

    pub(crate) fn clear_unacknowledged(mut self) -> Self {
        Arc::make_mut(&mut self.0).is_unacknowledged = false;
        self
    }

    pub(crate) fn with_hint(mut self, hint: impl Display) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.message = format!("{}; {hint}", details.message);
        self
    }

    pub(crate) fn with_source(
        mut self,
        source: impl std::error::Error + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.0).source = Some(Arc::new(source));
        self
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())?;
        self.0
            .source
            .iter()
            .try_for_each(|source| write!(f, " ({source})"))
    }
}

/// Returns `Ok(None)` if `result` is an error of `kind`, and wraps a success value in `Some`.
pub(crate) fn ignore_error_kind<T>(kind: ErrorKind, result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == kind => Ok(None),
        result => result.map(Some),
    }
}
