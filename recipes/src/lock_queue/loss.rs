//! The reason why a grant ended, and the fencing token that orders successive holders.

use std::fmt;

use zk_curator::{Error, ErrorKind};

/// Why a lock, semaphore permit or leadership is no longer held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Loss {
    /// The session lease ended without a renewal, so the servers may be about to expire the
    /// session.
    Unconfirmed,
    /// The session has ended.
    SessionExpired,
    /// The holder's node was deleted externally.
    NodeDeleted,
    /// The client was closed.
    ClientClosed,
    /// The guard was released, dropped or downgraded.
    Released,
}

impl Loss {
    pub(crate) fn from_lease_end(reason: &Error) -> Self {
        match reason.kind() {
            ErrorKind::ConnectionLoss => Self::Unconfirmed,
            ErrorKind::Closed => Self::ClientClosed,
            _ => Self::SessionExpired,
        }
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unconfirmed => "the session lease ended without a renewal",
            Self::SessionExpired => "the session expired",
            Self::NodeDeleted => "the lock node was deleted",
            Self::ClientClosed => "the client was closed",
            Self::Released => "the grant was released",
        })
    }
}

impl std::error::Error for Loss {}

/// A number that increases with each exclusive grant of a lock: the zxid at which the holder's node
/// was created.
///
/// Send the token with every write, and have the resource reject a token below the highest token
/// that it has received. Tokens can repeat only if the ensemble's data is erased or restored from a
/// backup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FencingToken(i64);

impl From<i64> for FencingToken {
    fn from(zxid: i64) -> Self {
        Self(zxid)
    }
}

impl From<FencingToken> for i64 {
    fn from(token: FencingToken) -> Self {
        token.0
    }
}

impl From<FencingToken> for u64 {
    fn from(token: FencingToken) -> Self {
        token.0.max(0).unsigned_abs()
    }
}

impl fmt::Display for FencingToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
