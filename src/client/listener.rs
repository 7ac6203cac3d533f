//! Runs each connection state listener on its own task.

use std::panic::AssertUnwindSafe;

use async_trait::async_trait;
use futures::stream::{AbortHandle, abortable};
use futures::{FutureExt, StreamExt};

use super::Curator;
use crate::connection::ConnectionState;
use crate::error::{Error, ErrorKind, Result};
use crate::threads::spawn_listener;

/// Receives every change of the connection state, in order.
///
/// ```
/// use zk_curator::{ConnectionState, ConnectionStateListener, Curator, async_trait};
///
/// struct StateLogger;
///
/// #[async_trait]
/// impl ConnectionStateListener for StateLogger {
///     async fn state_changed(&self, client: &Curator, state: ConnectionState) {
///         println!("{state:?}, session {:?}", client.session_id());
///     }
/// }
///
/// let builder = Curator::builder("zk1").listener(StateLogger);
/// let closure_builder = Curator::builder("zk1").listener(|state| println!("{state:?}"));
/// ```
///
/// A closure cannot await. To await, implement the trait or read [`Curator::connection_states`].
///
/// A listener may use the client and acquire locks. A listener that is slow or that panics affects
/// neither the client nor other listeners, and still receives later changes.
#[async_trait]
pub trait ConnectionStateListener: Send + Sync + 'static {
    /// Receives the new `state` of `client`. The method is called once for each change, after the
    /// previous call has returned.
    async fn state_changed(&self, client: &Curator, state: ConnectionState);
}

#[async_trait]
impl<F: Fn(ConnectionState) + Send + Sync + 'static> ConnectionStateListener for F {
    async fn state_changed(&self, _client: &Curator, state: ConnectionState) {
        self(state);
    }
}

/// Removes a listener. Dropping the handle leaves the listener registered.
#[derive(Debug)]
pub struct ListenerHandle(AbortHandle);

impl ListenerHandle {
    /// Stops further calls of the listener. A call that is in progress completes.
    #[doc(alias = "removeListener")]
    pub fn remove(self) {
        self.0.abort();
    }
}

pub(super) fn start_listener(
    client: &Curator,
    listener: Box<dyn ConnectionStateListener>,
) -> Result<ListenerHandle> {
    let (mut states, abort_handle) = abortable(client.connection_states());
    let weak_client = client.handle.downgrade();
    spawn_listener(async move {
        while let Some(state) = states.next().await
            && let Some(client) = weak_client.upgrade().map(|handle| Curator { handle })
        {
            if AssertUnwindSafe(listener.state_changed(&client, state))
                .catch_unwind()
                .await
                .is_err()
            {
                let message =
                    format!("a connection state listener panicked on the state {state:?}");
                client.report_background_error(Error::without_path(ErrorKind::Other, message));
            }
        }
    })?;
    Ok(ListenerHandle(abort_handle))
}
