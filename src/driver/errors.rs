//! Converts the errors of `zookeeper-client`.

use zookeeper_client as zk;

use crate::error::{Error, ErrorKind, NO_NODE_CAUSE};

/// The server sends the same error code for wrong credentials and for missing credentials.
pub(super) const AUTH_FAILED_CAUSE: &str = "the server rejected the credentials, or requires \
    other credentials (server settings sessionRequireClientSASLAuth and enforce.auth.enabled)";

pub(super) fn convert_create_error(error: zk::Error) -> Error {
    match error {
        zk::Error::NoNode => Error::without_path(ErrorKind::NoNode, "the parent does not exist"),
        error => convert_error(error),
    }
}

pub(super) fn convert_error(error: zk::Error) -> Error {
    use ErrorKind::{
        AuthFailed, BadVersion, Closed, ConnectionLoss, InvalidInput, LimitExceeded, NoAuth,
        NoChildrenForEphemerals, NoNode, NodeExists, NotEmpty, Other, ReadOnly, SessionExpired,
        Throttled, Unsupported,
    };
    let (kind, cause) = match error {
        zk::Error::NoNode => (NoNode, NO_NODE_CAUSE),
        zk::Error::NodeExists => (NodeExists, "the node already exists"),
        zk::Error::BadVersion => (BadVersion, "the node's version is not the expected version"),
        zk::Error::NotEmpty => (NotEmpty, "the node has children"),
        zk::Error::NoChildrenForEphemerals => (NoChildrenForEphemerals, "the parent is ephemeral"),
        zk::Error::NoAuth => (
            NoAuth,
            "the ACL denies the operation; check this client's credentials",
        ),
        zk::Error::AuthFailed => (AuthFailed, AUTH_FAILED_CAUSE),
        zk::Error::InvalidAcl => (
            InvalidInput,
            "the ACL is empty or malformed, uses the `auth` scheme without credentials, or \
                 uses a scheme for which the server has no authProvider",
        ),
        zk::Error::BadArguments(cause) => (InvalidInput, *cause),
        zk::Error::MarshallingError => (InvalidInput, "the server could not process the request"),
        zk::Error::QuotaExceeded => (
            LimitExceeded,
            "the request exceeds a hard quota on the path (server setting \
                 zookeeper.enforceQuota)",
        ),
        zk::Error::NotReadOnly => (
            ReadOnly,
            "the server has no quorum and is read-only (server setting readonlymode.enabled)",
        ),
        zk::Error::Unimplemented => (
            Unsupported,
            "the server does not support the operation; TTL nodes need the server setting \
                 zookeeper.extendedTypesEnabled",
        ),
        zk::Error::ReconfigDisabled => (Unsupported, "the server setting reconfigEnabled is false"),
        zk::Error::Throttled => (
            Throttled,
            "the request exceeded the maximum queue time (server setting \
                 zookeeper.throttled_op_wait_time)",
        ),
        zk::Error::NoWatcher => (NoNode, "the watch does not exist"),
        zk::Error::SessionExpired => (SessionExpired, "the session expired"),
        zk::Error::ClientClosed => (Closed, "the client is closed"),
        zk::Error::UnexpectedErrorCode(code)
            if let Some(description) = describe_server_code(code) =>
        {
            description
        }
        // A connection reset or a read timeout is `Custom`. A malformed frame also ends the
        // connection.
        zk::Error::ConnectionLoss
        | zk::Error::SessionMoved
        | zk::Error::Custom(_)
        | zk::Error::UnmarshalError { .. }
        | zk::Error::UnexpectedError(_) => (ConnectionLoss, "the connection was lost"),
        _ => return Error::without_path(Other, &error),
    };
    // The text of `error` is part of the message and not a `source()`: `zk::Error::Custom` both
    // prints and returns its own source, so a printed error chain would repeat the text.
    let converted_error = if kind == ConnectionLoss && !matches!(error, zk::Error::ConnectionLoss) {
        Error::without_path(kind, format_args!("{cause} ({error})"))
    } else {
        Error::without_path(kind, cause)
    };
    if matches!(kind, ConnectionLoss | SessionExpired | Closed) {
        converted_error.mark_unacknowledged()
    } else {
        converted_error
    }
}

/// Maps the codes of ZooKeeper's `KeeperException.Code` that `zookeeper-client` has no variant for.
fn describe_server_code(code: i32) -> Option<(ErrorKind, &'static str)> {
    Some(match code {
        -1 => (ErrorKind::Other, "the server had an internal error"),
        -2 => (ErrorKind::Other, "the server found a runtime inconsistency"),
        -3 => (
            ErrorKind::InvalidData,
            "the server found an inconsistency in its data",
        ),
        -4 => (
            ErrorKind::ConnectionLoss,
            "the server reported a lost connection",
        ),
        -7 | -122 => (
            ErrorKind::ConnectionLoss,
            "the server reported that the request timed out",
        ),
        -12 => (
            ErrorKind::SessionExpired,
            "the server reported an unknown session",
        ),
        -13 => (
            ErrorKind::InvalidInput,
            "the new configuration has no quorum",
        ),
        -14 => (
            ErrorKind::Throttled,
            "another reconfiguration is in progress",
        ),
        -100 | -113 => (
            ErrorKind::InvalidInput,
            "the server rejected the request as invalid",
        ),
        -120 => (
            ErrorKind::Unsupported,
            "a local session cannot create ephemeral nodes; the server has localSessionsEnabled, \
             and needs localSessionsUpgradingEnabled=true",
        ),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use zookeeper_client as zk;

    use super::convert_error;
    use crate::error::{Error, ErrorKind};

    fn convert_code(code: i32) -> Error {
        convert_error(zk::Error::UnexpectedErrorCode(code))
    }

    #[test]
    fn convert_error_marks_unacknowledged_for_timeout_and_session_codes() {
        for (code, expected_kind) in [
            (-4, ErrorKind::ConnectionLoss),
            (-7, ErrorKind::ConnectionLoss),
            (-12, ErrorKind::SessionExpired),
        ] {
            let error = convert_code(code);
            assert_eq!(error.kind(), expected_kind);
            assert!(error.is_unacknowledged(), "error code {code}");
        }
    }

    #[test]
    fn convert_error_includes_code_in_message_for_undefined_code() {
        let error = convert_code(-999);
        assert!(
            error.kind() == ErrorKind::Other && error.to_string().contains("-999"),
            "{error}"
        );
    }
}
