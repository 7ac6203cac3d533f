//! Opens a new session on the first server that responds.
//!
//! The attempts overlap, so that an unresponsive server does not delay the attempts on other
//! servers. Only a new session allows overlapping attempts: each attempt opens its own session, and
//! the surplus sessions are closed.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use super::timeouts::Timeouts;
use crate::clock::{self, timeout};
use crate::driver::{
    Address, AddressCache, SessionAccess, SessionRequest, Transport, enable_nodelay,
};
use crate::error::{ErrorKind, Result};
use crate::session::context::ClientContext;
use crate::session::requests::size::measure_auth_entry;
use crate::session::status::SessionParameters;
use crate::thread_pool::spawn_blocking;

/// An attempt on the next address starts after at most `MAX_ATTEMPT_INTERVAL`, even if an earlier
/// attempt is still pending.
const MAX_ATTEMPT_INTERVAL: Duration = Duration::from_millis(500);

/// A session that the servers have opened, and that has no event loop yet.
pub(crate) struct OpenedSession {
    pub(super) transport: Transport,
    pub(super) parameters: SessionParameters,
    pub(super) address_cache: Arc<AddressCache>,
    pub(super) handshake_duration: Duration,
}

/// Retries until a session is open, or a server rejects the credentials or the settings. Each pass
/// over the servers calls `get_addresses`.
pub(crate) async fn open_session(
    context: &Arc<ClientContext>,
    get_addresses: impl Fn() -> Arc<AddressCache>,
    access: SessionAccess,
) -> Result<OpenedSession> {
    let mut opener = SessionOpener {
        context,
        access,
        timeouts: Timeouts::new(context.config.session_timeout),
        attempts: FuturesUnordered::new(),
        pending_addresses: Vec::new(),
    };
    let mut failed_pass_count = 0;
    let session = loop {
        let address_cache = get_addresses();
        if let Some(session) = opener.run_pass(&address_cache).await? {
            break session;
        }
        failed_pass_count += 1;
        // The warning is logged once, after the second failed pass, unless a read-only session is
        // already open.
        if failed_pass_count == 2 && access == context.config.session_access {
            tracing::warn!(servers = %address_cache.servers(), "no server has opened a session; retrying");
        }
        let retry_delay = opener.timeouts.select_reconnect_delay(failed_pass_count);
        if let Ok(result) = timeout(retry_delay, opener.wait_for_session()).await {
            break result?;
        }
    };
    opener.close_surplus_sessions();
    let nodelay_task = enable_nodelay(session.transport.address());
    let _ = timeout(session.parameters.timeout / 16, nodelay_task).await;
    Ok(session)
}

struct SessionOpener<'a> {
    context: &'a Arc<ClientContext>,
    access: SessionAccess,
    timeouts: Timeouts,
    /// An attempt that times out has no result.
    attempts: FuturesUnordered<BoxFuture<'static, (Address, Option<Result<OpenedSession>>)>>,
    pending_addresses: Vec<Address>,
}

impl SessionOpener<'_> {
    /// Starts an attempt on each address in `address_cache` that has no pending attempt.
    async fn run_pass(
        &mut self,
        address_cache: &Arc<AddressCache>,
    ) -> Result<Option<OpenedSession>> {
        address_cache
            .refresh_addresses(self.timeouts.lookup_timeout())
            .await;
        let mut addresses = address_cache.list_addresses();
        let time_per_address =
            self.context.config.connection_timeout / (addresses.len() as u32 + 1);
        addresses.retain(|address| !self.pending_addresses.contains(address));
        for address in addresses {
            self.pending_addresses.push(address.clone());
            let attempt = attempt_open_session(
                self.context.clone(),
                address_cache.clone(),
                address.clone(),
                self.access,
            );
            let attempt = timeout(self.timeouts.long_connect_timeout(), attempt);
            self.attempts
                .push(attempt.map(|result| (address, result.ok())).boxed());
            let attempt_interval = MAX_ATTEMPT_INTERVAL.min(time_per_address);
            if let Some(session) = timeout(attempt_interval, self.finish_attempt())
                .await
                .unwrap_or(Ok(None))?
            {
                return Ok(Some(session));
            }
        }
        Ok(None)
    }

    /// Waits for the next attempt to end. Returns `None` if the attempt fails with a transient
    /// error.
    async fn finish_attempt(&mut self) -> Result<Option<OpenedSession>> {
        let Some((address, result)) = self.attempts.next().await else {
            return std::future::pending().await;
        };
        self.pending_addresses
            .retain(|pending_address| *pending_address != address);
        match result.transpose() {
            Err(error)
                if !matches!(
                    error.kind(),
                    ErrorKind::AuthFailed | ErrorKind::InvalidInput
                ) =>
            {
                tracing::debug!(%error, "attempt to open a session failed");
                Ok(None)
            }
            result => result,
        }
    }

    async fn wait_for_session(&mut self) -> Result<OpenedSession> {
        loop {
            if let Some(session) = self.finish_attempt().await? {
                return Ok(session);
            }
        }
    }

    /// Closes the sessions of the remaining `attempts` on the thread pool, because a Kerberos
    /// handshake can block.
    fn close_surplus_sessions(self) {
        let close_timeout = self.timeouts.long_connect_timeout();
        if !self.attempts.is_empty() {
            let close_task =
                self.attempts
                    .for_each_concurrent(None, move |(_, result)| async move {
                        if let Some(Ok(session)) = result {
                            let _ = timeout(close_timeout, session.transport.close_session()).await;
                        }
                    });
            spawn_blocking(|| futures::executor::block_on(close_task)).detach();
        }
    }
}

async fn attempt_open_session(
    context: Arc<ClientContext>,
    address_cache: Arc<AddressCache>,
    address: Address,
    access: SessionAccess,
) -> Result<OpenedSession> {
    let options = &context.config.connect_options;
    let connect_sent_at = clock::now();
    let request = SessionRequest::New(access);
    let mut transport =
        Transport::connect(&address, options, request, context.config.session_timeout).await?;
    let handshake_duration = clock::now() - connect_sent_at;
    let mut identities = Vec::new();
    if options.has_credentials() {
        let client = transport.client().clone();
        identities = transport
            .perform_io_until(client.list_identities())
            .await??;
    }
    let parameters = SessionParameters {
        credentials: transport.session_info().clone(),
        timeout: transport.session_timeout(),
        auth_entry_size: measure_auth_entry(&identities),
        connect_sent_at,
    };
    Ok(OpenedSession {
        transport,
        parameters,
        address_cache,
        handshake_duration,
    })
}
