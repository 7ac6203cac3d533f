//! Implements the read builders. A read is always safe to retry.

use futures::future::BoxFuture;
use tracing::Instrument;

use crate::connection::ClientHandle;
use crate::gzip;
use crate::session::nodes::try_create_root;
use crate::session::{Reply, Session};
use crate::threads::run_callback;
use crate::{Result, Stat, Watch};

type SendRequest<T> = fn(&Session, &str) -> Reply<T>;

/// A read that runs when it is awaited.
#[derive(Debug)]
#[must_use = "no request is sent until the builder is awaited"]
pub struct Read<T> {
    client: ClientHandle,
    path: String,
    send_request: SendRequest<T>,
    /// Selects the data to decompress in the response. Set by `decompressed`.
    compressed_data_accessor: Option<fn(&mut T) -> &mut Vec<u8>>,
    /// Set for a read that reports a missing node in its result, so that no `NoNode` error can
    /// trigger the creation of the root.
    creates_root_first: bool,
}

impl<T> Read<T> {
    pub(crate) fn new(client: &ClientHandle, path: &str, send_request: SendRequest<T>) -> Self {
        Self {
            client: client.clone(),
            path: path.into(),
            send_request,
            compressed_data_accessor: None,
            creates_root_first: false,
        }
    }

    pub(crate) fn with_root_creation(self) -> Self {
        Self {
            creates_root_first: true,
            ..self
        }
    }

    pub(crate) fn with_watch_request(
        self,
        send_watch_request: SendRequest<(T, Watch)>,
    ) -> WatchableRead<T> {
        WatchableRead {
            unwatched_read: self,
            send_watch_request,
        }
    }
}

impl<T: Send + 'static> IntoFuture for Read<T> {
    type Output = Result<T>;
    type IntoFuture = BoxFuture<'static, Result<T>>;

    fn into_future(self) -> Self::IntoFuture {
        let Self {
            client,
            path,
            send_request,
            compressed_data_accessor,
            creates_root_first,
        } = self;
        let span = tracing::debug_span!("read", ?path);
        let read_future = async move {
            let reads_root = crate::path::normalize(&path)? == "/";
            let attempt_read = async |session: Session| {
                if reads_root && !creates_root_first {
                    match send_request(&session, &path).await {
                        Err(error) if client.root.may_have_caused_error(&error) => {}
                        result => return result,
                    }
                }
                if reads_root {
                    try_create_root(session.queue(), &client.root).await?;
                }
                send_request(&session, &path).await
            };
            let result = client.run_with_retries(attempt_read).await;
            let mut response = result.map_err(|error| error.during("read", &path))?;
            if let Some(data) = compressed_data_accessor.map(|get_data| get_data(&mut response)) {
                let max_size = client.config().max_decompressed_size;
                let compressed_data = std::mem::take(data);
                *data =
                    run_callback(move || gzip::decompress_data(&path, &compressed_data, max_size))
                        .await?;
            }
            Ok(response)
        };
        Box::pin(read_future.instrument(span))
    }
}

/// A read that runs when it is awaited, and that can also set a watch.
#[derive(Debug)]
#[must_use = "no request is sent until the builder is awaited"]
pub struct WatchableRead<T> {
    unwatched_read: Read<T>,
    send_watch_request: SendRequest<(T, Watch)>,
}

impl<T> WatchableRead<T> {
    /// Also returns a [`Watch`] for the next change to the result of the read.
    #[doc(alias = "usingWatcher")]
    pub fn watched(self) -> Read<(T, Watch)> {
        let Read {
            client,
            path,
            creates_root_first,
            ..
        } = self.unwatched_read;
        Read {
            client,
            path,
            send_request: self.send_watch_request,
            compressed_data_accessor: None,
            creates_root_first,
        }
    }
}

impl WatchableRead<(Vec<u8>, Stat)> {
    /// Decompresses data that was written with `compressed()`; see
    /// [`Curator::decompress`](crate::Curator::decompress).
    pub fn decompressed(self) -> Read<(Vec<u8>, Stat)> {
        Read {
            compressed_data_accessor: Some(|(data, _)| data),
            ..self.unwatched_read
        }
    }
}

impl Read<((Vec<u8>, Stat), Watch)> {
    /// Decompresses data that was written with `compressed()`; see
    /// [`Curator::decompress`](crate::Curator::decompress).
    pub fn decompressed(self) -> Self {
        Self {
            compressed_data_accessor: Some(|((data, _), _)| data),
            ..self
        }
    }
}

impl<T: Send + 'static> IntoFuture for WatchableRead<T> {
    type Output = Result<T>;
    type IntoFuture = BoxFuture<'static, Result<T>>;

    fn into_future(self) -> Self::IntoFuture {
        self.unwatched_read.into_future()
    }
}
