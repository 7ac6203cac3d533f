//! Counts the frames that pass through a proxy, and triggers the armed fault.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use tokio::sync::SetOnce;

use super::protocol::{self, EVENT_XID, Operation, Request};

/// Counts of the messages that have passed through a [`FaultyLink`](crate::FaultyLink), excluding
/// heartbeats and handshakes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The number of requests for each operation.
    pub operations: BTreeMap<Operation, usize>,
    /// The number of watch events.
    pub events: usize,
    /// The number of sequential round trips: the length of the longest chain of requests in which
    /// each request was sent after the response to the previous request. Pipelined requests count
    /// as one round trip only if the proxy has a [delay](crate::FaultyLink::set_delay).
    pub round_trips: usize,
}

impl Traffic {
    /// Returns the total number of requests.
    pub fn requests(&self) -> usize {
        self.operations.values().sum()
    }
}

/// A handle to a one-shot fault. The first request that matches the fault's filter triggers the
/// fault.
///
/// [`drop_request`](crate::FaultyLink::drop_request),
/// [`drop_reply`](crate::FaultyLink::drop_reply),
/// [`silence_after_reply`](crate::FaultyLink::silence_after_reply) and
/// [`throttle_request`](crate::FaultyLink::throttle_request) each return a `Trap`.
#[derive(Clone, Debug, Default)]
pub struct Trap(Arc<SetOnce<Request>>);

impl Trap {
    /// Returns the request that triggered the fault, or `None` if the fault has not been injected
    /// yet.
    pub fn caught(&self) -> Option<&Request> {
        self.0.get()
    }

    /// Waits until the fault has been injected, and returns the request that triggered the fault.
    pub async fn sprung(&self) -> &Request {
        self.0.wait().await
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ProxyFault {
    DropRequest,
    DropResponse,
    BlockAfterResponse,
    CloseAfterResponse,
    /// Like `DropResponse`, and new connections are closed too.
    DropResponseAndRefuseConnections,
    /// Blocks both directions, beginning with the response.
    BlockResponse,
    /// Replaces the request by a read, and the response by the error of a throttled request. The
    /// read preserves the order of the responses.
    Throttle,
}

pub(crate) type RequestFilter = Box<dyn FnMut(&Request) -> bool + Send>;

/// Identifies a request. An xid is unique only within one connection.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct RequestId {
    connection_id: u64,
    xid: i32,
}

/// A fault whose `filter` has not matched a request yet.
struct ArmedFault {
    fault: ProxyFault,
    filter: RequestFilter,
    fault_handle: Trap,
}

/// A fault that has matched `request`, and is injected when the response arrives.
struct PendingFault {
    request_id: RequestId,
    fault: ProxyFault,
    request: Request,
    fault_handle: Trap,
    /// The faults that are armed again after this fault's injection.
    later_faults: VecDeque<ArmedFault>,
}

#[derive(Default)]
pub(super) struct FrameInspector {
    traffic: Traffic,
    /// Maps each unacknowledged request to the length of the chain of round trips that ends with
    /// that request.
    unacknowledged_depths: HashMap<RequestId, usize>,
    /// The length of the longest chain whose last request has a response.
    max_acknowledged_depth: usize,
    /// Each fault's filter receives only the requests after the injection of the previous fault.
    armed_faults: VecDeque<ArmedFault>,
    pending_fault: Option<PendingFault>,
}

impl FrameInspector {
    /// Replaces the armed faults by `faults`, and returns a handle to each fault.
    pub fn arm_faults(
        &mut self,
        faults: impl IntoIterator<Item = (ProxyFault, RequestFilter)>,
    ) -> Vec<Trap> {
        let create_armed_fault = |(fault, filter)| ArmedFault {
            fault,
            filter,
            fault_handle: Trap::default(),
        };
        self.armed_faults = faults.into_iter().map(create_armed_fault).collect();
        self.armed_faults
            .iter()
            .map(|armed_fault| armed_fault.fault_handle.clone())
            .collect()
    }

    pub fn disarm_faults(&mut self) {
        self.armed_faults.clear();
        self.pending_fault = None;
    }

    pub fn take_traffic(&mut self) -> Traffic {
        self.unacknowledged_depths.clear();
        self.max_acknowledged_depth = 0;
        std::mem::take(&mut self.traffic)
    }

    /// Counts the request in `frame`, and returns the fault to inject instead of forwarding
    /// `frame`, if any.
    pub fn inspect_request(&mut self, connection_id: u64, frame: &[u8]) -> Option<ProxyFault> {
        let request_id = RequestId {
            connection_id,
            xid: protocol::parse_xid(frame),
        };
        let request = Request::from_frame(frame);
        if request.operation != Operation::Heartbeat && request_id.xid > 0 {
            *self
                .traffic
                .operations
                .entry(request.operation)
                .or_default() += 1;
            let depth = self.max_acknowledged_depth + 1;
            self.unacknowledged_depths.insert(request_id, depth);
            self.traffic.round_trips = self.traffic.round_trips.max(depth);
        }
        let ArmedFault {
            fault,
            fault_handle,
            ..
        } = self
            .armed_faults
            .pop_front_if(|armed_fault| (armed_fault.filter)(&request))?;
        if fault == ProxyFault::DropRequest {
            let _ = fault_handle.0.set(request);
            return Some(fault);
        }
        self.pending_fault = Some(PendingFault {
            request_id,
            fault,
            request,
            fault_handle,
            later_faults: std::mem::take(&mut self.armed_faults),
        });
        (fault == ProxyFault::Throttle).then_some(fault)
    }

    /// Records the response or watch event in `frame`, and returns the fault to inject, if any.
    pub fn inspect_response(&mut self, connection_id: u64, frame: &[u8]) -> Option<ProxyFault> {
        let request_id = RequestId {
            connection_id,
            xid: protocol::parse_xid(frame),
        };
        self.traffic.events += usize::from(request_id.xid == EVENT_XID);
        self.max_acknowledged_depth = self
            .max_acknowledged_depth
            .max(self.unacknowledged_depths.remove(&request_id).unwrap_or(0));
        let pending_fault = self
            .pending_fault
            .take_if(|pending_fault| pending_fault.request_id == request_id)?;
        self.armed_faults.extend(pending_fault.later_faults);
        let _ = pending_fault.fault_handle.0.set(pending_fault.request);
        Some(pending_fault.fault)
    }
}
