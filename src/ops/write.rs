//! Retries a write without applying the write twice.

use std::sync::Arc;

use super::resolution::{Evidence, prove_no_delete};
use crate::connection::{ClientHandle, RetryState};
use crate::driver::SessionAccess;
use crate::path::NodePath;
use crate::session::nodes::try_create_root;
use crate::session::{Session, requests};
use crate::{Error, ErrorKind, Result};

const NOT_RESENT_HINT: &str = "a write is resent only if it is marked `idempotent()` or \
    `quietly()` and the node's state allows a resend";

pub(super) trait Write: Send {
    type Output: Send;

    /// The operation's name in error messages.
    const OPERATION: &'static str;

    fn send_request(
        &mut self,
        session: &Session,
    ) -> impl Future<Output = Result<Self::Output>> + Send;

    /// Determines the outcome of `unacknowledged_write` by reading the server's state on `session`.
    fn resolve_outcome(
        &mut self,
        session: &Session,
        unacknowledged_write: &UnacknowledgedWrite,
    ) -> impl Future<Output = Result<WriteResolution<Self::Output>>> + Send;
}

pub(super) enum WriteResolution<T> {
    Applied(T),
    /// The attempt was not applied and can never be applied, or repeating the attempt is harmless.
    Resend,
    Unknown,
}

/// An attempt that was sent and received no response.
pub(super) struct UnacknowledgedWrite {
    pub session: Session,
    /// If the attempt was applied, its zxid is greater than `zxid_before_send`.
    pub zxid_before_send: i64,
    /// Whether a server may still commit the attempt, in which case an unchanged node does not
    /// prove that the attempt will never be applied.
    pub may_commit_late: bool,
}

impl UnacknowledgedWrite {
    /// Returns the resolution for the `evidence` of the node at `path`.
    pub async fn resolve_evidence<T>(
        &self,
        session: &Session,
        path: &NodePath,
        evidence: Evidence<T>,
    ) -> Result<WriteResolution<T>> {
        let may_resend = match evidence {
            Evidence::Applied(output) => return Ok(WriteResolution::Applied(output)),
            Evidence::SafeToResend => true,
            Evidence::SafeToResendUnlessDeleted => self.has_no_delete_at(session, path).await?,
            Evidence::NotApplied => !self.may_commit_late,
            Evidence::NotAppliedUnlessDeleted => {
                !self.may_commit_late && self.has_no_delete_at(session, path).await?
            }
            Evidence::Inconclusive => false,
        };
        Ok(if may_resend {
            WriteResolution::Resend
        } else {
            WriteResolution::Unknown
        })
    }

    pub fn is_from_session(&self, session: &Session) -> bool {
        Arc::ptr_eq(&self.session.parts, &session.parts)
    }

    async fn refresh_for_session(&mut self, session: &Session) -> Result<()> {
        let is_same_session = self.is_from_session(session);
        if !is_same_session {
            // The servers' data may have been erased or restored, so zxids of two sessions cannot
            // be compared.
            self.zxid_before_send = 0;
        }
        // An abandoned session may still be alive, with the request in flight. On an ensemble, a
        // session that is reported as expired may be alive too: a server reports another server's
        // local session (localSessionsEnabled) as expired.
        let may_be_alive = !is_same_session && !self.session.parts.status.is_expiry_confirmed();
        self.may_commit_late = may_be_alive || requests::is_ensemble(session.queue()).await?;
        Ok(())
    }

    /// Returns whether the ancestors' stats prove that no node at `path` has been deleted since the
    /// attempt was sent.
    async fn has_no_delete_at(&self, session: &Session, path: &NodePath) -> Result<bool> {
        // An ancestor that is missing, or newer than `zxid_before_send`, may have been deleted
        // together with the node. That delete would be visible in the stat of the next ancestor.
        let mut ancestor = path.clone();
        while ancestor.server_path() != "/" {
            ancestor = ancestor.parent();
            let stat = requests::get_stat(session.queue(), &ancestor).await?;
            if let Some(has_no_delete) = stat.and_then(|stat| {
                prove_no_delete(ancestor.server_path(), &stat, self.zxid_before_send)
            }) {
                return Ok(has_no_delete);
            }
        }
        Ok(false)
    }
}

pub(super) fn create_outcome_unknown_error(operation: &str, path: &NodePath, hint: &str) -> Error {
    let message = format!(
        "the outcome is unknown: no response arrived, and the write may have been applied; {hint}"
    );
    Error::new(
        ErrorKind::OutcomeUnknown,
        operation,
        path.client_path(),
        message,
    )
}

pub(super) async fn run_with_retries<W: Write>(
    client: &ClientHandle,
    path: &NodePath,
    write: &mut W,
) -> Result<W::Output> {
    let mut retry_state = RetryState::new(client);
    let mut unacknowledged_write = None;
    let final_error = loop {
        let session = match retry_state.wait_for_session(SessionAccess::Any).await {
            Ok(session) => session,
            Err(error) => break error,
        };
        let error =
            match run_attempt(client, &session, path, write, &mut unacknowledged_write).await {
                Ok(Some(output)) => return Ok(output),
                Ok(None) => {
                    return Err(create_outcome_unknown_error(
                        W::OPERATION,
                        path,
                        NOT_RESENT_HINT,
                    ));
                }
                Err(error) => error,
            };
        if let Err(error) = retry_state.wait_before_retry(error).await {
            break error;
        }
    };
    Err(match unacknowledged_write {
        Some(_) => create_outcome_unknown_error(
            W::OPERATION,
            path,
            "the retries ended before the client could read the node",
        )
        .with_source(final_error),
        None => final_error.during(W::OPERATION, path.client_path()),
    })
}

/// Resolves `unacknowledged_write`, if present, and sends `write` unless the earlier attempt was
/// applied. Returns `None` if the outcome of `unacknowledged_write` cannot be determined.
async fn run_attempt<W: Write>(
    client: &ClientHandle,
    session: &Session,
    path: &NodePath,
    write: &mut W,
    unacknowledged_write: &mut Option<UnacknowledgedWrite>,
) -> Result<Option<W::Output>> {
    let mut was_resend_rejected = false;
    let mut may_create_root = path.client_path() == "/";
    loop {
        if let Some(earlier_write) = unacknowledged_write {
            earlier_write.refresh_for_session(session).await?;
            match write.resolve_outcome(session, earlier_write).await? {
                WriteResolution::Applied(output) => return Ok(Some(output)),
                WriteResolution::Unknown => return Ok(None),
                WriteResolution::Resend
                    if earlier_write.may_commit_late && !was_resend_rejected => {}
                WriteResolution::Resend => *unacknowledged_write = None,
            }
        }
        let zxid_before_send = unacknowledged_write
            .as_ref()
            .map_or(session.queue().zxids().newest_zxid(), |earlier_write| {
                earlier_write.zxid_before_send
            });
        match write.send_request(session).await {
            Err(error) if error.is_unacknowledged() => {
                *unacknowledged_write = Some(UnacknowledgedWrite {
                    session: session.clone(),
                    zxid_before_send,
                    may_commit_late: true,
                });
                return Err(error);
            }
            Err(error) if may_create_root && client.root.may_have_caused_error(&error) => {
                may_create_root = false;
                try_create_root(session.queue(), &client.root).await?;
            }
            // The earlier attempt may have committed first and caused `error`, which must then not
            // be reported as a conflict.
            Err(error) if unacknowledged_write.is_some() && !error.kind().is_transient() => {
                was_resend_rejected = true
            }
            result => return result.map(Some),
        }
    }
}
