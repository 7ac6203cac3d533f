//! Builds the requests that keep a session alive and renew the session lease.

use futures::FutureExt;

use crate::driver::{Client, MultiError, MultiOp};
use crate::error::{ErrorKind, Result, ignore_error_kind};
use crate::path::NodePath;
use crate::session::parts::SessionParts;
use crate::session::requests::{Request, RequestKind, RequestOutcome};

/// The heartbeat is a write while the session lease must be renewed, and otherwise a read.
pub(super) fn create_heartbeat(parts: &SessionParts) -> Request {
    let needs_write = parts.lease.renewal_count() > 0 && !parts.status.parameters().is_read_only();
    let kind = if needs_write {
        RequestKind::Write
    } else {
        RequestKind::SizedRead(0)
    };
    let send_heartbeat = async move |client: Client| {
        let result = if needs_write {
            send_empty_write(&client)
                .await
                .map(|()| RequestOutcome::Committed)
        } else {
            let stat_result = ignore_error_kind(ErrorKind::NoAuth, client.get_stat("/").await);
            stat_result.map(|_| RequestOutcome::Read { response_size: 0 })
        };
        result.unwrap_or(RequestOutcome::Failed)
    };
    Request {
        kind,
        size: 0,
        paths: Vec::new(),
        start_request: Box::new(move |client| async move { send_heartbeat(client).await }.boxed()),
    }
}

/// Sends a write that changes nothing. The quorum commits the write even if the ACL of `/` causes a
/// `NoAuth` error.
pub(super) async fn send_empty_write(client: &Client) -> Result<()> {
    match client
        .commit_multi(&[MultiOp::Check(NodePath::new("", "/"), None)])
        .await
    {
        Ok(_) => Ok(()),
        Err(MultiError::Operation(_, error)) if error.kind() == ErrorKind::NoAuth => Ok(()),
        Err(MultiError::Operation(_, error) | MultiError::Request(error)) => Err(error),
    }
}
