//! Passes requests from callers to the session's event loop, unless the requests are cancelled
//! first.
//!
//! A request is never dropped under the `UnsentRequests` mutex, because its destructor can submit
//! another request.

use std::task::{Context, Waker};

use parking_lot::Mutex;

use super::request::{Request, RequestKind};
use super::send_order::{RequestId, SendOrder};

#[derive(Default)]
pub(crate) struct UnsentRequests(Mutex<UnsentState>);

#[derive(Default)]
struct UnsentState {
    order: SendOrder,
    event_loop_waker: Option<Waker>,
    is_closed: bool,
}

impl UnsentRequests {
    /// Queues `request`. Drops `request` and returns `None` if the session has ended.
    pub fn push(&self, request: Request) -> Option<RequestId> {
        let mut state = self.0.lock();
        if state.is_closed {
            return None;
        }
        let id = state.order.push(request);
        let waker = state.event_loop_waker.take();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
        Some(id)
    }

    pub fn len(&self) -> usize {
        self.0.lock().order.len()
    }

    /// Drops the request `id`, unless it has been sent.
    pub(super) fn cancel_request(&self, id: RequestId) {
        let request = self.0.lock().order.remove(id);
        drop(request);
    }

    /// Removes the next request if `try_reserve_capacity` finds capacity for its kind. Otherwise
    /// the next `push` wakes the task of `cx`.
    pub fn pop(
        &self,
        cx: &Context<'_>,
        try_reserve_capacity: impl FnMut(RequestKind) -> bool,
    ) -> Option<Request> {
        let mut state = self.0.lock();
        let request = state.order.pop(try_reserve_capacity);
        if request.is_none() {
            let waker = state
                .event_loop_waker
                .get_or_insert_with(|| cx.waker().clone());
            waker.clone_from(cx.waker());
        }
        request
    }

    /// Fails the queued requests and all later requests.
    pub fn close_queue(&self) {
        let mut state = self.0.lock();
        state.is_closed = true;
        let order = std::mem::take(&mut state.order);
        drop(state);
        drop(order);
    }
}
