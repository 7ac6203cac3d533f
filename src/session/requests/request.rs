//! Describes a request that waits to be sent.

use std::sync::Arc;

use futures::future::BoxFuture;

use crate::driver::Client;

/// A queued request. Dropping a request, before or after `start_request`, fails its `Reply`.
pub(crate) struct Request {
    pub kind: RequestKind,
    /// The size of the request in bytes.
    pub size: usize,
    /// The server paths that the request reads or writes.
    pub paths: Vec<Arc<str>>,
    /// Returns a future that sends the request on the first poll. The future may wait only for
    /// responses, because the event loop polls the future only after I/O.
    pub start_request: Box<dyn FnOnce(Client) -> BoxFuture<'static, RequestOutcome> + Send>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RequestKind {
    Write,
    /// A write that is also sent while the watches are being restored.
    Delete,
    /// The delete of an owned node. The request is handled like `Delete`, and is also sent before a
    /// backlog of reads.
    Release,
    /// A read of known size. The value is the approximate number of data bytes in the response.
    SizedRead(usize),
    /// A read of unknown size. The value is the number of nodes or listings.
    UnsizedRead(usize),
    /// A small request on which later reads depend: a `sync` or a persistent watch.
    ReadBarrier,
    /// A request that must be the only request in flight.
    Exclusive,
}

impl RequestKind {
    pub fn is_read(self) -> bool {
        matches!(self, Self::SizedRead(_) | Self::UnsizedRead(_))
    }

    pub fn is_delete(self) -> bool {
        matches!(self, Self::Delete | Self::Release)
    }

    pub fn is_write(self) -> bool {
        self == Self::Write || self.is_delete()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RequestOutcome {
    Committed,
    Read {
        response_size: usize,
    },
    Failed,
    /// The server has rejected the removal of a watch, which only a disconnect now removes.
    NeedsReconnect,
}
