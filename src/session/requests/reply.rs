//! Passes a request's result from the session thread to its caller.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::FutureExt;
use futures::channel::oneshot;

use super::send_order::RequestId;
use super::unsent::UnsentRequests;
use crate::error::{Error, ErrorKind, Result};
use crate::path::NodePath;
use crate::session::status::StatusTracker;

/// A server's `jute.maxbuffer` is rarely below `LARGE_REQUEST_SIZE`, so a smaller request is
/// unlikely to have caused a disconnect.
const LARGE_REQUEST_SIZE: usize = 16 * 1024;

/// The response to a request that has already been queued. Dropping the `Reply` cancels the
/// request, unless the request has been sent.
#[must_use = "dropping a `Reply` cancels its request"]
pub struct Reply<T> {
    receiver: oneshot::Receiver<Result<T>>,
    request_to_cancel: Option<(Arc<UnsentRequests>, RequestId)>,
    is_cancellable: bool,
}

impl<T> Reply<T> {
    fn new(receiver: oneshot::Receiver<Result<T>>) -> Self {
        Self {
            receiver,
            request_to_cancel: None,
            is_cancellable: true,
        }
    }

    /// Returns the `Reply` from `send_request`, or a `Reply` that resolves to the error from
    /// `send_request`.
    pub(crate) fn from_fallible(send_request: impl FnOnce() -> Result<Self>) -> Self {
        send_request().unwrap_or_else(|error| Self::from_result(Err(error)))
    }

    pub(crate) fn from_result(result: Result<T>) -> Self {
        let (sender, receiver) = oneshot::channel();
        let _ = sender.send(result);
        Self::new(receiver)
    }

    pub(super) fn cancel_on_drop(
        mut self,
        unsent_requests: &Arc<UnsentRequests>,
        request_id: Option<RequestId>,
    ) -> Self {
        self.request_to_cancel = request_id.map(|request_id| (unsent_requests.clone(), request_id));
        self
    }

    /// Lets this `Reply` be dropped without cancelling the request, until the `Reply` is polled.
    pub(crate) fn detach_request(mut self) -> Self {
        self.is_cancellable = false;
        self
    }
}

impl<T> Future for Reply<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        let to_dropped_error = |_| {
            Err(Error::without_path(
                ErrorKind::Other,
                "the request was dropped without a response",
            ))
        };
        self.is_cancellable = true;
        let receive_result = ready!(self.receiver.poll_unpin(cx));
        self.request_to_cancel = None;
        Poll::Ready(receive_result.unwrap_or_else(to_dropped_error))
    }
}

impl<T> Drop for Reply<T> {
    fn drop(&mut self) {
        if self.is_cancellable
            && let Some((unsent_requests, request_id)) = &self.request_to_cancel
        {
            unsent_requests.cancel_request(*request_id);
        }
    }
}

impl<T> fmt::Debug for Reply<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").finish_non_exhaustive()
    }
}

/// The sender of a `Reply`. Dropping the `Responder` fails the `Reply` with the session's
/// interruption error.
pub(crate) struct Responder<T> {
    sender: Option<oneshot::Sender<Result<T>>>,
    status: Arc<StatusTracker>,
    operation: &'static str,
    pub(super) path: NodePath,
    pub is_sent: bool,
    pub(super) request_size: usize,
}

impl<T> Responder<T> {
    pub fn new(
        status: &Arc<StatusTracker>,
        operation: &'static str,
        path: &NodePath,
    ) -> (Self, Reply<T>) {
        let (sender, receiver) = oneshot::channel();
        (
            Self {
                sender: Some(sender),
                status: status.clone(),
                operation,
                path: path.clone(),
                is_sent: false,
                request_size: 0,
            },
            Reply::new(receiver),
        )
    }

    pub fn send_result(&mut self, result: Result<T>) {
        if let Some(sender) = self.sender.take() {
            let _ = sender.send(result.map_err(|error| {
                self.add_size_hint(error.during(self.operation, self.path.client_path()))
            }));
        }
    }

    fn add_size_hint(&self, error: Error) -> Error {
        let size = self.request_size;
        if error.kind() != ErrorKind::ConnectionLoss || !self.is_sent || size < LARGE_REQUEST_SIZE {
            return error;
        }
        error.with_hint(format_args!(
            "a server closes the connection if its jute.maxbuffer is below the request's {size} \
             bytes, so set max_request_size to match"
        ))
    }
}

impl<T> Drop for Responder<T> {
    fn drop(&mut self) {
        if self.sender.is_some() {
            let error = self.status.create_interruption_error();
            self.send_result(Err(if self.is_sent {
                error.mark_unacknowledged()
            } else {
                error.clear_unacknowledged()
            }));
        }
    }
}
