//! Resumes a session on a new connection.
//!
//! Only one address is attempted at a time, because each handshake moves the session to its server,
//! which can let a delayed write commit.

use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join;

use super::heartbeat::send_empty_write;
use super::timeouts::Timeouts;
use crate::clock::{self, sleep, timeout};
use crate::driver::{Address, AddressCache, Client, SessionRequest, Transport, enable_nodelay};
use crate::error::{Error, ErrorKind, Result, ignore_error_kind};
use crate::session::lease::{RequestOrigin, ResponseKind};
use crate::session::parts::SessionParts;
use crate::session::requests::{ObservedChange, get_last_change_zxid};
use crate::session::status::sleep_after_rejection;

/// The reason why a session cannot be resumed.
pub(super) enum ResumeError {
    /// A server reported that the session has expired, or rejected the credentials.
    Rejected(Error),
    /// The server's session or data differs from the state that the lease was derived from.
    Diverged(String),
}

enum AttemptError {
    Transient,
    Final(ResumeError),
}

impl From<Error> for AttemptError {
    fn from(error: Error) -> Self {
        if matches!(
            error.kind(),
            ErrorKind::SessionExpired | ErrorKind::AuthFailed
        ) {
            return Self::Final(ResumeError::Rejected(error));
        }
        tracing::debug!(%error, "an attempt to resume the session failed");
        Self::Transient
    }
}

impl From<clock::Elapsed> for AttemptError {
    fn from(_: clock::Elapsed) -> Self {
        Self::Transient
    }
}

pub(super) struct SessionResumer {
    address_cache: Arc<AddressCache>,
    /// The addresses that are attempted last, with the latest failure at the end.
    failed_addresses: Vec<Address>,
}

impl SessionResumer {
    pub fn new(address_cache: Arc<AddressCache>) -> Self {
        Self {
            address_cache,
            failed_addresses: Vec::new(),
        }
    }

    pub fn record_failure(&mut self, address: &Address) {
        self.failed_addresses
            .retain(|failed_address| failed_address != address);
        self.failed_addresses.push(address.clone());
    }

    /// Resumes the session, with an unbounded number of attempts. The returned connection has
    /// committed a write, so its reads reflect every write of the earlier connections that a server
    /// has not delayed.
    pub async fn resume_session(
        &mut self,
        parts: &SessionParts,
        timeouts: &mut Timeouts,
    ) -> Result<Transport, ResumeError> {
        let mut failed_pass_count = 0;
        let mut timed_out_attempt_count = 0;
        loop {
            self.address_cache
                .refresh_addresses(timeouts.lookup_timeout())
                .await;
            // If every attempt times out, the round-trip time may have increased.
            let connect_timeout = if timed_out_attempt_count >= self.failed_addresses.len().max(2) {
                timed_out_attempt_count = 0;
                timeouts.long_connect_timeout()
            } else {
                timeouts.short_connect_timeout()
            };
            let mut attempted_addresses = Vec::new();
            let mut has_only_timeouts = true;
            while let Some(address) = self.select_address(&attempted_addresses) {
                let started_at = clock::now();
                match attempt_resume(parts, &address, connect_timeout, timeouts).await {
                    Ok(transport) => {
                        self.failed_addresses.clear();
                        return Ok(transport);
                    }
                    Err(AttemptError::Final(error)) => return Err(error),
                    Err(AttemptError::Transient) => {}
                }
                // `zookeeper-client` reports its own timeout with the same error as a refused TCP
                // connect.
                if clock::now() - started_at >= connect_timeout.min(timeouts.read_timeout()) {
                    self.record_failure(&address);
                    timed_out_attempt_count += 1;
                } else {
                    has_only_timeouts = false;
                }
                attempted_addresses.push(address);
            }
            if !has_only_timeouts {
                timed_out_attempt_count = 0;
            }
            failed_pass_count += 1;
            sleep(timeouts.select_reconnect_delay(failed_pass_count)).await;
        }
    }

    /// Selects an address that is not in `attempted_addresses`. Each call lists the addresses
    /// again, because a slow lookup can complete during a pass.
    fn select_address(&mut self, attempted_addresses: &[Address]) -> Option<Address> {
        let mut addresses = self.address_cache.list_addresses();
        self.failed_addresses
            .retain(|address| addresses.contains(address));
        addresses.retain(|address| !attempted_addresses.contains(address));
        let find_failure_index = |address: &Address| {
            self.failed_addresses
                .iter()
                .position(|failed_address| failed_address == address)
        };
        addresses.into_iter().min_by_key(find_failure_index)
    }
}

async fn attempt_resume(
    parts: &SessionParts,
    address: &Address,
    connect_timeout: Duration,
    timeouts: &mut Timeouts,
) -> Result<Transport, AttemptError> {
    let parameters = parts.status.parameters();
    let options = &parts.queue.config().connect_options;
    let request = SessionRequest::Resume(&parameters.credentials);
    // A failed attempt may have recorded a heartbeat, which another connection must not confirm.
    parts.lease.record_disconnect();
    let started_at = clock::now();
    let connect_future = Transport::connect(address, options, request, parameters.timeout);
    let mut transport = timeout(connect_timeout, connect_future).await??;
    timeouts.record_handshake(clock::now() - started_at);

    let fail_as_diverged = |cause| {
        Err(AttemptError::Final(ResumeError::Diverged(format!(
            "{address} {cause}"
        ))))
    };
    let session_id = transport.session_info().id();
    let session_timeout = transport.session_timeout();
    if session_id != parameters.id() {
        // The new session has no node, and closing it would delay the holders' notification.
        return fail_as_diverged(format!(
            "responded with the new session {session_id}, expected session {}",
            parameters.id()
        ));
    } else if session_timeout != parameters.timeout {
        return fail_as_diverged(format!(
            "changed the session timeout from {:?} to {session_timeout:?}",
            parameters.timeout
        ));
    }
    enable_nodelay(address).detach();

    let client = transport.client().clone();
    let newest_change = parts.queue.zxids().newest_change();
    loop {
        let sent_at = clock::now();
        // A resumed client presents zxid 0, so a lagging server accepts it, as does a server that
        // was restored from an older snapshot. `barrier_write` synchronizes a lagging server, and
        // the read in `find_missing_change`, which the server processes after `barrier_write`,
        // detects a restored server.
        let barrier_write = async {
            send_empty_write(&client).await?;
            parts
                .lease
                .record_response(sent_at, RequestOrigin::Heartbeat, ResponseKind::Committed);
            Ok(())
        };
        let requests = try_join(
            barrier_write,
            find_missing_change(&client, newest_change.clone()),
        );
        match timeout(
            timeouts.bulk_read_timeout(),
            transport.perform_io_until(requests),
        )
        .await??
        {
            Ok(((), None)) => return Ok(transport),
            Ok(((), Some(description))) => {
                return fail_as_diverged(format!(
                    "has older data than this session has read: {description}"
                ));
            }
            Err(error) if error.kind() == ErrorKind::Throttled => sleep_after_rejection().await,
            Err(_) => return Err(AttemptError::Transient),
        }
    }
}

/// Describes `change` if the server has not applied it. An unreadable node counts as applied.
async fn find_missing_change(
    client: &Client,
    change: Option<ObservedChange>,
) -> Result<Option<String>> {
    let Some(ObservedChange { mut path, zxid }) = change else {
        return Ok(None);
    };
    loop {
        match ignore_error_kind(ErrorKind::NoAuth, client.get_stat(path.server_path()).await)? {
            Some(Some(stat)) if get_last_change_zxid(&stat) < zxid => {
                return Ok(Some(format!(
                    "{:?} last changed at zxid {:#x}, expected at least {zxid:#x}",
                    path.server_path(),
                    get_last_change_zxid(&stat)
                )));
            }
            Some(None) if path.server_path() != "/" => path = path.parent(),
            _ => return Ok(None),
        }
    }
}
