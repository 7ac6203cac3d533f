//! Sends a create, and resolves the outcome of an unacknowledged create.

use super::node_spec::{NodeSpec, Protection};
use super::resolution::{Evidence, InitialState, NodeOwner, UnacknowledgedCreate};
use super::set::DataWrite;
use super::write::{self, UnacknowledgedWrite, Write, WriteResolution};
use crate::connection::ClientHandle;
use crate::driver::NewNode;
use crate::error::ignore_error_kind;
use crate::path::NodePath;
use crate::session::context::PendingDelete;
use crate::session::nodes::{self, ParentMode};
use crate::session::{Session, requests};
use crate::{ErrorKind, Result, Stat};

/// The caller's options for a create that is not part of a transaction.
pub(super) struct CreateRequest {
    pub client: ClientHandle,
    pub node: NodeSpec,
    pub parent_mode: ParentMode,
    pub protection: Protection,
    pub sets_existing_data: bool,
    pub is_idempotent: bool,
}

impl CreateRequest {
    /// Creates `node`, which must be the resolved form of `self.node`.
    pub async fn run_with_retries(&self, node: NewNode) -> Result<(NodePath, Stat)> {
        let error_path = self.client.root.resolve_path(&self.node.path)?;
        let mut create_write = CreateWrite {
            request: self,
            node,
            pending_delete: None,
        };
        let output = write::run_with_retries(&self.client, &error_path, &mut create_write).await?;
        if let Some(pending_delete) = create_write.pending_delete {
            pending_delete.cancel_delete();
        }
        Ok(output)
    }
}

struct CreateWrite<'a> {
    request: &'a CreateRequest,
    node: NewNode,
    /// The delete of the protected node. The field is `Some` while a protected node may exist whose
    /// path has not been returned to the caller.
    pending_delete: Option<PendingDelete>,
}

impl CreateWrite<'_> {
    async fn create_node(&self, session: &Session) -> Result<(NodePath, Stat)> {
        let try_create_node =
            async || match requests::create_node(session.queue(), &self.node).await {
                Err(error) if error.kind() == ErrorKind::NoNode => {
                    nodes::create_with_parents(
                        session.queue(),
                        &self.node,
                        self.request.parent_mode,
                        error,
                    )
                    .await
                }
                result => result,
            };
        match try_create_node().await {
            Err(error) if error.kind() == ErrorKind::LimitExceeded && self.node.is_ephemeral() => {
                requests::recount_ephemerals(session.queue())
                    .await
                    .map_err(|error| error.clear_unacknowledged())?;
                try_create_node().await
            }
            result => result,
        }
    }

    fn to_data_write(&self) -> DataWrite {
        DataWrite {
            path: self.node.path.clone(),
            data: self.node.data.clone(),
            version: None,
            is_idempotent: self.request.is_idempotent,
        }
    }

    /// Returns the state that the create produces on `session`.
    fn describe_initial_state(&self, session: &Session) -> InitialState<'_> {
        InitialState {
            data: &self.node.data,
            ephemeral_owner: if self.node.is_ephemeral() {
                session.id().0
            } else {
                0
            },
        }
    }

    fn describe_attempt(
        &self,
        session: &Session,
        unacknowledged_write: &UnacknowledgedWrite,
    ) -> UnacknowledgedCreate<'_> {
        UnacknowledgedCreate {
            initial_state: self.describe_initial_state(&unacknowledged_write.session),
            is_idempotent: self.request.is_idempotent,
            is_from_current_session: unacknowledged_write.is_from_session(session),
            sender_session_id: unacknowledged_write.session.id().0,
            zxid_before_send: unacknowledged_write.zxid_before_send,
        }
    }

    async fn resolve_protected_create(
        &mut self,
        session: &Session,
        unacknowledged_write: &UnacknowledgedWrite,
    ) -> Result<WriteResolution<(NodePath, Stat)>> {
        // An ephemeral node of a previous session is about to be deleted by the server.
        let is_node_usable =
            !self.node.is_ephemeral() || unacknowledged_write.is_from_session(session);
        if is_node_usable
            && let Some(path) =
                requests::find_node_by_prefix(session.queue(), &self.node.path).await?
            && let Some(stat) = requests::get_stat(session.queue(), &path).await?
        {
            if self.node.is_ephemeral() {
                session.queue().ephemerals().record_node(&path, stat.czxid);
            }
            return Ok(WriteResolution::Applied((path, stat)));
        }
        let evidence = match self.node.is_ephemeral() {
            true => Evidence::SafeToResend,
            false => self
                .describe_attempt(session, unacknowledged_write)
                .assess_missing_node(),
        };
        let resolution = unacknowledged_write
            .resolve_evidence(session, &self.node.path, evidence)
            .await?;
        if matches!(resolution, WriteResolution::Resend) {
            // Resend under a new name, so that `pending_delete` can delete the first attempt's node
            // if the server creates that node late.
            self.node = self
                .request
                .node
                .build_new_node(&self.request.client, Protection::Enabled)
                .await?;
            if let Some(pending_delete) = self
                .pending_delete
                .take()
                .filter(|_| !unacknowledged_write.may_commit_late)
            {
                pending_delete.cancel_delete();
            }
        }
        Ok(resolution)
    }
}

impl Write for CreateWrite<'_> {
    type Output = (NodePath, Stat);
    const OPERATION: &'static str = "create";

    async fn send_request(&mut self, session: &Session) -> Result<Self::Output> {
        let path = self.node.path.clone();
        if self.request.protection == Protection::Enabled {
            let cleanup_queue = &session.queue().client_context().cleanup_queue;
            self.pending_delete = Some(PendingDelete::for_create(cleanup_queue, &mut self.node));
        }
        loop {
            let error = match self.create_node(session).await {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            if let Some(pending_delete) =
                self.pending_delete.take_if(|_| !error.is_unacknowledged())
            {
                pending_delete.cancel_delete();
            }
            // In both `NodeExists` branches the node may have been deleted since the create was
            // rejected, in which case the loop repeats the create.
            if error.kind() == ErrorKind::NodeExists && self.request.sets_existing_data {
                if let Some(stat) = ignore_error_kind(
                    ErrorKind::NoNode,
                    self.to_data_write().send_request(session).await,
                )? {
                    return Ok((path, stat));
                }
            } else if error.kind() == ErrorKind::NodeExists && self.request.is_idempotent {
                if let Some((data, stat)) = ignore_error_kind(
                    ErrorKind::NoNode,
                    requests::get_data(session.queue(), &path).await,
                )? {
                    return if self
                        .describe_initial_state(session)
                        .matches_node(&data, &stat)
                    {
                        Ok((path, stat))
                    } else {
                        Err(error)
                    };
                }
            } else {
                return Err(error);
            }
        }
    }

    async fn resolve_outcome(
        &mut self,
        session: &Session,
        unacknowledged_write: &UnacknowledgedWrite,
    ) -> Result<WriteResolution<Self::Output>> {
        if self.request.protection == Protection::Enabled {
            return self
                .resolve_protected_create(session, unacknowledged_write)
                .await;
        } else if self.node.is_sequential() {
            return Ok(WriteResolution::Unknown);
        }
        let path = self.node.path.clone();
        let attempt = self.describe_attempt(session, unacknowledged_write);
        let Some((data, stat)) = ignore_error_kind(
            ErrorKind::NoNode,
            requests::get_data(session.queue(), &path).await,
        )?
        else {
            let evidence = attempt.assess_missing_node();
            return unacknowledged_write
                .resolve_evidence(session, &path, evidence)
                .await;
        };
        let evidence = match attempt.find_owner(&data, &stat) {
            Some(NodeOwner::PreviousSession) => {
                // The create was applied, but the node will be deleted with its session. Wait for
                // that deletion, because an explicit delete could remove a node that another client
                // has created in the meantime.
                while let Some(((_, current_stat), watch)) = ignore_error_kind(
                    ErrorKind::NoNode,
                    session.watch_data(path.client_path()).await,
                )? && current_stat.czxid == stat.czxid
                {
                    watch.await;
                }
                Evidence::SafeToResend
            }
            Some(NodeOwner::CurrentSession) => {
                // If one session has sent two identical creates, only one create may report
                // success.
                let is_first_to_record =
                    session.queue().ephemerals().record_node(&path, stat.czxid);
                if is_first_to_record {
                    Evidence::Applied((path.clone(), stat))
                } else {
                    attempt.allow_safe_resend(Evidence::NotApplied)
                }
            }
            None if self.request.sets_existing_data => {
                match self
                    .to_data_write()
                    .resolve_outcome(session, unacknowledged_write)
                    .await?
                {
                    WriteResolution::Applied(stat) => Evidence::Applied((path.clone(), stat)),
                    WriteResolution::Resend => Evidence::SafeToResend,
                    WriteResolution::Unknown => Evidence::Inconclusive,
                }
            }
            None => attempt.assess_existing_node(&data, &stat),
        };
        unacknowledged_write
            .resolve_evidence(session, &path, evidence)
            .await
    }
}
