//! Submits a session's requests, and holds the state derived from their responses.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;

use super::bulk_reads::BulkReadState;
use super::ephemerals::Ephemerals;
use super::reply::{Reply, Responder};
use super::request::{Request, RequestKind, RequestOutcome};
use super::shared_read::SharedRead;
use super::size::measure_request;
use super::unsent::UnsentRequests;
use super::zxids::ObservedZxids;
use crate::clock;
use crate::driver::Client;
use crate::error::Result;
use crate::path::NodePath;
use crate::session::context::{ClientContext, Config, PathLocals};
use crate::session::status::{SessionParameters, StatusTracker};
use crate::types::Stat;

/// Describes a request, for the size limits, the send order and error messages.
pub(crate) struct RequestSpec<'a> {
    pub operation: &'static str,
    pub path: &'a NodePath,
    /// An upper bound on the request's size in bytes, excluding the header and the path.
    pub payload_size: usize,
    pub kind: RequestKind,
    /// The server paths that the request reads or writes.
    pub paths: Vec<Arc<str>>,
}

impl<'a> RequestSpec<'a> {
    pub fn new(operation: &'static str, path: &'a NodePath, kind: RequestKind) -> Self {
        Self {
            operation,
            path,
            payload_size: 0,
            kind,
            paths: vec![path.shared_server_path()],
        }
    }

    pub fn with_paths<'b>(self, paths: impl Iterator<Item = &'b NodePath>) -> Self {
        Self {
            paths: paths.map(NodePath::shared_server_path).collect(),
            ..self
        }
    }

    pub fn with_payload_size(self, payload_size: usize) -> Self {
        Self {
            payload_size,
            ..self
        }
    }
}

/// The values that a request uses on the session thread.
pub(crate) struct RequestContext {
    pub client: Client,
    pub queue: Arc<RequestQueue>,
    pub path: NodePath,
}

impl RequestContext {
    /// Records the `stat` of the request's node.
    pub fn record_stat(&self, stat: &Stat) {
        self.queue.zxids.record_stat(&self.path, stat);
    }
}

/// One session's requests, and the state derived from their responses.
pub(crate) struct RequestQueue {
    client_context: Arc<ClientContext>,
    status: Arc<StatusTracker>,
    unsent_requests: Arc<UnsentRequests>,
    shared_reads: PathLocals,
    ephemerals: Ephemerals,
    zxids: ObservedZxids,
    bulk_reads: BulkReadState,
    /// While requests are in flight, the time since which the next response has been due.
    response_due_since: Mutex<Option<Duration>>,
}

impl RequestQueue {
    pub fn new(client_context: Arc<ClientContext>, status: Arc<StatusTracker>) -> Self {
        Self {
            ephemerals: Ephemerals::new(client_context.config.max_request_size),
            client_context,
            status,
            unsent_requests: Arc::default(),
            shared_reads: PathLocals::default(),
            zxids: ObservedZxids::default(),
            bulk_reads: BulkReadState::default(),
            response_due_since: Mutex::default(),
        }
    }

    pub fn client_context(&self) -> &Arc<ClientContext> {
        &self.client_context
    }

    pub fn config(&self) -> &Config {
        &self.client_context.config
    }

    pub fn status(&self) -> &Arc<StatusTracker> {
        &self.status
    }

    pub fn parameters(&self) -> &SessionParameters {
        self.status.parameters()
    }

    pub fn ephemerals(&self) -> &Ephemerals {
        &self.ephemerals
    }

    pub fn zxids(&self) -> &ObservedZxids {
        &self.zxids
    }

    pub(super) fn bulk_reads(&self) -> &BulkReadState {
        &self.bulk_reads
    }

    /// Returns how long the next response has been due, or `None` if no request is in flight.
    pub fn stall_duration(&self) -> Option<Duration> {
        let due_since = *self.response_due_since.lock();
        due_since.map(|due_since| clock::now().saturating_sub(due_since))
    }

    pub fn set_response_due_since(&self, due_since: Option<Duration>) {
        *self.response_due_since.lock() = due_since;
    }

    pub fn unsent_requests(&self) -> &UnsentRequests {
        &self.unsent_requests
    }

    /// Runs `read`, or shares the result of a concurrent read of `path` with the same result type.
    pub fn share_read<T, F>(&self, path: &NodePath, read: F) -> impl Future<Output = T> + use<T, F>
    where
        T: Clone + Send + Sync + 'static,
        F: Future<Output = T> + Send + 'static,
    {
        self.shared_reads
            .get_or_create::<SharedRead<T>>(path)
            .join_or_start_read(read)
    }

    /// Queues a request immediately. The request is sent on the current connection, unless it fails
    /// or its `Reply` is dropped first.
    pub fn queue_request<T, F>(
        self: &Arc<Self>,
        spec: RequestSpec<'_>,
        send_request: impl FnOnce(RequestContext) -> F + Send + 'static,
    ) -> Reply<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        self.queue_measured_request(spec, |_| 0, send_request)
    }

    /// Queues a read of unknown size, as `queue_request` does. `measure_response` returns the
    /// response's size in bytes.
    pub fn queue_measured_request<T, F>(
        self: &Arc<Self>,
        spec: RequestSpec<'_>,
        measure_response: impl FnOnce(&T) -> usize + Send + 'static,
        send_request: impl FnOnce(RequestContext) -> F + Send + 'static,
    ) -> Reply<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let RequestSpec {
            operation,
            path,
            payload_size,
            kind,
            paths,
        } = spec;
        let size = measure_request(path.server_path(), payload_size);
        if let Err(error) = self.config().check_size(size, operation, path) {
            return Reply::from_result(Err(error));
        }
        let (mut responder, reply) = Responder::new(&self.status, operation, path);
        responder.request_size = size;
        let queue = self.clone();
        let start_request = move |client| {
            responder.is_sent = true;
            let path = responder.path.clone();
            async move {
                let result = send_request(RequestContext {
                    client,
                    queue,
                    path,
                })
                .await;
                let outcome = match &result {
                    Err(_) => RequestOutcome::Failed,
                    Ok(_) if kind.is_write() => RequestOutcome::Committed,
                    Ok(response) => RequestOutcome::Read {
                        response_size: measure_response(response),
                    },
                };
                responder.send_result(result);
                outcome
            }
            .boxed()
        };
        let request_id = self.unsent_requests.push(Request {
            kind,
            size,
            paths,
            start_request: Box::new(start_request),
        });
        reply.cancel_on_drop(&self.unsent_requests, request_id)
    }
}
