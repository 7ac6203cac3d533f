//! Serves a session on one connection: restores the watches, sends the queued requests and the
//! heartbeats, and detects an unresponsive server.

use std::collections::VecDeque;
use std::task::{Context, Poll};
use std::time::Duration;

use async_io::Timer;
use futures::FutureExt;
use futures::future::BoxFuture;

use super::heartbeat::create_heartbeat;
use super::timeouts::Timeouts;
use crate::clock;
use crate::driver::Transport;
use crate::error::{Error, ErrorKind, Result};
use crate::session::lease::{RequestOrigin, ResponseKind, compute_heartbeat_interval};
use crate::session::parts::SessionParts;
use crate::session::requests::{
    ReadWindow, Request, RequestKind, RequestOutcome, compute_max_window_size, recount_ephemerals,
};
use crate::session::status::SessionStatus;
use crate::session::watches::take_restore_request;

/// `MAX_REQUESTS_IN_FLIGHT` and `MAX_BYTES_IN_FLIGHT` bound the requests that can precede a
/// heartbeat. The server stops reading at `globalOutstandingLimit` outstanding requests from all
/// clients, 1,000 by default.
const MAX_REQUESTS_IN_FLIGHT: usize = 256;
const MAX_BYTES_IN_FLIGHT: usize = 1 << 20;
/// A request and response below `MIN_BULK_SIZE` bytes in total have a negligible transfer time.
const MIN_BULK_SIZE: usize = 16 * 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
enum RequestSource {
    Heartbeat,
    WatchRestore,
    Caller,
}

struct InFlightRequest {
    response: BoxFuture<'static, RequestOutcome>,
    source: RequestSource,
    sent_at: Duration,
    /// The size of the request, plus the size of its response if known.
    size: usize,
    /// The number of nodes of unknown size that the request reads.
    unsized_read_count: usize,
}

impl InFlightRequest {
    fn is_bulk(&self) -> bool {
        self.unsized_read_count > 0 || self.size >= MIN_BULK_SIZE
    }
}

/// Dropping a `ConnectionLoop` fails the requests in flight, and drops the connection's watchers.
pub(super) struct ConnectionLoop<'a> {
    parts: &'a SessionParts,
    transport: &'a mut Transport,
    timeouts: &'a mut Timeouts,
    /// A watch restore that waits for capacity.
    next_restore_request: Option<Request>,
    /// The server responds in order, so only the front of `in_flight_requests` needs polling.
    in_flight_requests: VecDeque<InFlightRequest>,
    bytes_in_flight: usize,
    read_window: ReadWindow,
    last_response_at: Duration,
    /// When the last response of at least `MIN_BULK_SIZE` bytes arrived.
    last_bulk_response_at: Option<Duration>,
    heartbeat_due_at: Duration,
    /// `timer` is set again only when it fires, because setting it costs a system call.
    timer: Timer,
}

impl<'a> ConnectionLoop<'a> {
    pub fn new(
        parts: &'a SessionParts,
        transport: &'a mut Transport,
        timeouts: &'a mut Timeouts,
    ) -> Self {
        let session_timeout = parts.status.parameters().timeout;
        let max_request_size = parts.queue.config().max_request_size;
        let heartbeat_interval = compute_heartbeat_interval(session_timeout);
        Self {
            parts,
            transport,
            timeouts,
            next_restore_request: None,
            in_flight_requests: VecDeque::new(),
            bytes_in_flight: 0,
            read_window: ReadWindow::new(compute_max_window_size(
                session_timeout,
                max_request_size,
            )),
            last_response_at: Duration::ZERO,
            last_bulk_response_at: None,
            heartbeat_due_at: clock::now() + heartbeat_interval,
            timer: Timer::after(heartbeat_interval),
        }
    }

    /// Returns the cause of the disconnect once the connection has ended.
    pub fn poll_until_disconnect(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        self.process_events(cx)
            .err()
            .map_or(Poll::Pending, Poll::Ready)
    }

    /// Handles every response and event that has arrived before the call returns. The lock queues
    /// run on the same thread, so they never observe a later event without an earlier event.
    fn process_events(&mut self, cx: &mut Context<'_>) -> Result<()> {
        let is_tick = self.timer.poll_unpin(cx).is_ready();
        // A request that is started here is written only in the next poll, unless other I/O is due.
        // The tasks that run in between can add their requests to the same packet.
        if self.transport.is_ready(cx) || is_tick {
            self.start_requests(cx);
            self.transport.perform_io()?;
            self.parts.watches.dispatch_persistent_events();
            self.receive_responses()?;
        }
        // A response can make a heartbeat due before `timer` fires.
        if is_tick || self.heartbeat_due_at <= self.last_response_at {
            self.handle_tick(cx)?;
        }
        self.start_requests(cx);
        Ok(())
    }

    fn start_requests(&mut self, cx: &Context<'_>) {
        while let Some((request, source)) = self.take_request(cx) {
            self.start_request(request, source);
        }
    }

    /// Whether large responses have delayed the renewal of the session lease. Reads then wait while
    /// a heartbeat is in flight, so that the heartbeat that verifies a renewal follows no read.
    fn is_renewal_overdue(&self) -> bool {
        let half_timeout = self.parts.status.parameters().timeout / 2;
        self.last_bulk_response_at
            .is_some_and(|received_at| clock::now() < received_at + half_timeout)
            && self.parts.lease.needs_renewal_within(half_timeout)
    }

    fn try_reserve_capacity(&mut self, kind: RequestKind) -> bool {
        if kind.is_read()
            && self.is_renewal_overdue()
            && self.has_request_in_flight(RequestSource::Heartbeat)
        {
            return false;
        }
        self.in_flight_requests.len() < MAX_REQUESTS_IN_FLIGHT
            && self.bytes_in_flight < MAX_BYTES_IN_FLIGHT
            && match kind {
                RequestKind::Exclusive => self.in_flight_requests.is_empty(),
                RequestKind::UnsizedRead(read_count) => {
                    self.read_window.try_add_request(read_count, clock::now())
                }
                _ => true,
            }
    }

    /// Returns the next request for which there is capacity. Until the watches are restored,
    /// `take_request` drops every caller's request except a delete.
    fn take_request(&mut self, cx: &Context<'_>) -> Option<(Request, RequestSource)> {
        let status = self.parts.status.current_status()?;
        let is_accepted =
            |kind: RequestKind| status == SessionStatus::Connected || kind.is_delete();
        let unsent_requests = self.parts.queue.unsent_requests();
        while let Some(request) = unsent_requests.pop(cx, |kind| {
            !is_accepted(kind) || self.try_reserve_capacity(kind)
        }) {
            if is_accepted(request.kind) {
                return Some((request, RequestSource::Caller));
            }
        }
        let restore_request = self.next_restore_request.take();
        if let Some(request) = restore_request.or_else(|| take_restore_request(&self.parts.watches))
        {
            if self.try_reserve_capacity(request.kind) {
                return Some((request, RequestSource::WatchRestore));
            }
            self.next_restore_request = Some(request);
            return None;
        }
        if status == SessionStatus::RestoringWatches
            && !self.has_request_in_flight(RequestSource::WatchRestore)
        {
            if self.parts.queue.ephemerals().take_recount_flag() {
                drop(recount_ephemerals(&self.parts.queue).detach_request());
            }
            self.parts.status.set_status(Ok(SessionStatus::Connected));
        }
        None
    }

    fn has_request_in_flight(&self, source: RequestSource) -> bool {
        self.in_flight_requests
            .iter()
            .any(|request| request.source == source)
    }

    fn start_request(&mut self, request: Request, source: RequestSource) {
        let (size, unsized_read_count) = match request.kind {
            RequestKind::SizedRead(response_size) => (request.size + response_size, 0),
            RequestKind::UnsizedRead(read_count) => (request.size, read_count),
            RequestKind::Exclusive => (MAX_BYTES_IN_FLIGHT, 0),
            _ => (request.size, 0),
        };
        let sent_at = clock::now();
        let mut response = (request.start_request)(self.transport.client().clone());
        // The first poll passes the request to the transport. The future can be ready only if the
        // request failed without being sent.
        if (&mut response).now_or_never().is_some() {
            return self.read_window.remove_request(unsized_read_count);
        }
        if self.in_flight_requests.is_empty() {
            self.parts.queue.set_response_due_since(Some(sent_at));
        }
        self.bytes_in_flight += size;
        self.in_flight_requests.push_back(InFlightRequest {
            response,
            source,
            sent_at,
            size,
            unsized_read_count,
        });
    }

    fn receive_responses(&mut self) -> Result<()> {
        while let Some(request) = self.in_flight_requests.front_mut()
            && let Some(outcome) = (&mut request.response).now_or_never()
            && let Some(request) = self.in_flight_requests.pop_front()
        {
            if outcome == RequestOutcome::NeedsReconnect {
                let message = "the server throttled the removal of a persistent watch";
                return Err(Error::without_path(ErrorKind::ConnectionLoss, message));
            }
            self.handle_response(&request, outcome);
        }
        Ok(())
    }

    fn handle_response(&mut self, request: &InFlightRequest, outcome: RequestOutcome) {
        let now = clock::now();
        // The latency of a request sent before `last_response_at` includes earlier responses, and
        // the latency of a bulk request includes its transfer, so neither is a round-trip sample.
        if request.sent_at >= self.last_response_at && !request.is_bulk() {
            self.timeouts.record_round_trip(now - request.sent_at);
        }
        self.last_response_at = now;
        self.bytes_in_flight -= request.size;
        self.parts
            .queue
            .set_response_due_since((!self.in_flight_requests.is_empty()).then_some(now));
        let (response_kind, response_size) = match outcome {
            RequestOutcome::Failed | RequestOutcome::NeedsReconnect => (None, 0),
            RequestOutcome::Committed => (Some(ResponseKind::Committed), 0),
            RequestOutcome::Read { response_size } => (Some(ResponseKind::Read), response_size),
        };
        self.read_window
            .record_response(request.unsized_read_count, response_size, now);
        if response_size >= MIN_BULK_SIZE {
            self.last_bulk_response_at = Some(now);
        }
        let Some(response_kind) = response_kind else {
            return;
        };
        let lease = &self.parts.lease;
        if request.source == RequestSource::Heartbeat {
            lease.record_response(request.sent_at, RequestOrigin::Heartbeat, response_kind);
            self.heartbeat_due_at = clock::now() + self.compute_heartbeat_interval();
        } else {
            lease.record_response(request.sent_at, RequestOrigin::Caller, response_kind);
            if response_kind == ResponseKind::Committed
                && let Some(heartbeat_delay) = lease.compute_heartbeat_delay()
            {
                self.heartbeat_due_at = self.heartbeat_due_at.max(clock::now() + heartbeat_delay);
            }
        }
        if response_kind == ResponseKind::Committed
            && (lease.needs_verification(now)
                || (self.is_renewal_overdue() && lease.has_pending_renewal()))
        {
            self.heartbeat_due_at = now;
        }
    }

    fn compute_heartbeat_interval(&self) -> Duration {
        compute_heartbeat_interval(self.parts.status.parameters().timeout)
    }

    /// Only a response resets the read timeout. A watch event does not, because events also arrive
    /// on a connection that drops requests.
    fn handle_tick(&mut self, cx: &mut Context<'_>) -> Result<()> {
        let now = clock::now();
        let heartbeat_interval = self.compute_heartbeat_interval();
        if now >= self.heartbeat_due_at {
            self.heartbeat_due_at = now + heartbeat_interval;
            if !self.has_request_in_flight(RequestSource::Heartbeat) {
                self.start_request(create_heartbeat(self.parts), RequestSource::Heartbeat);
            }
        }
        self.parts.watches.queue_postponed_removal();
        let mut tick_delay = heartbeat_interval.min(self.heartbeat_due_at - now);
        if let Some(stall_duration) = self.parts.queue.stall_duration() {
            let read_timeout = match self.in_flight_requests.front() {
                Some(request) if request.is_bulk() => self.timeouts.bulk_read_timeout(),
                _ => self.timeouts.read_timeout(),
            };
            let Some(remaining_time) = read_timeout.checked_sub(stall_duration) else {
                let message =
                    format!("no response arrived within the read timeout ({read_timeout:?})");
                return Err(Error::without_path(ErrorKind::ConnectionLoss, message));
            };
            tick_delay = tick_delay.min(remaining_time);
        }
        self.timer.set_after(tick_delay);
        if self.timer.poll_unpin(cx).is_ready() {
            self.timer.set_after(Duration::ZERO);
            cx.waker().wake_by_ref();
        }
        Ok(())
    }
}

impl Drop for ConnectionLoop<'_> {
    fn drop(&mut self) {
        self.parts.queue.set_response_due_since(None);
        self.parts.watches.dispatch_persistent_events();
        for request in self.in_flight_requests.drain(..) {
            // A response that has already arrived is still delivered.
            request.response.now_or_never();
        }
        self.parts.watches.handle_disconnect();
    }
}
