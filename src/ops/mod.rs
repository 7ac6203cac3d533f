//! The node operations of [`Curator`](crate::Curator), as builders that run when they are awaited.
//!
//! ```no_run
//! use zk_curator::{CreateMode, Curator};
//!
//! # async fn run(client: Curator) -> zk_curator::Result<()> {
//! let member = client
//!     .create("/members/m-")
//!     .mode(CreateMode::EphemeralSequential)
//!     .with_protection()
//!     .creating_parent_containers_if_needed()
//!     .await?;
//! let (members, watch) = client.get_children("/members").watched().await?;
//! client.delete(&member.path).guaranteed().await?;
//! # Ok(())
//! # }
//! ```
//!
//! # Retries
//! Each call is retried under the client's [retry policy](crate::retry). An unacknowledged write (a
//! write that was sent but received no response) is not resent unconditionally: the client first
//! reads the node. The client returns success if the node proves that the write was applied,
//! resends the write if the write was not applied and can never be applied, and otherwise fails
//! with [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown).
//!
//! On an ensemble, an unchanged node proves nothing: the client's previous server may have delayed
//! the write, and can still commit the write. A write that is in flight when its server fails
//! therefore ends in success or in `OutcomeUnknown`. If repeating a write is harmless, call
//! `idempotent()` or `quietly()` on its builder, and the client resends the write as Curator does.
//! A protected ephemeral create is resent too, and the client deletes the first attempt's node if
//! the server creates that node later. Any write still ends in `OutcomeUnknown` if the retry policy
//! stops before the client could read the node.
//!
//! # Order
//! A session sends its requests in the order of their submission. When requests must wait for
//! capacity, the release of a lock is sent before queued reads. Earlier writes still precede the
//! release, as do the earlier reads of the written nodes and of those nodes' parents. Await a read
//! before releasing the lock that protects the read, and before issuing a read of another node that
//! must follow the first read.
//!
//! # Cancel safety
//! Dropping a call stops its retries, and discards its request if the request has not been sent. A
//! write that is in flight may still be applied. The node of a protected create is deleted, and a
//! guaranteed delete continues in the background.

mod create;
mod create_write;
mod delete;
mod node_spec;
mod read;
mod resolution;
mod set;
mod transaction;
mod write;

pub use self::create::{Create, Created};
pub use self::delete::Delete;
pub use self::read::{Read, WatchableRead};
pub use self::set::{SetAcl, SetData};
pub use self::transaction::{Op, OpResult, Transaction};
pub use crate::types::CreateMode;

/// Implements `IntoFuture` for `$builder` through its `execute_operation` method, inside a tracing
/// span named `$span`, and a `Debug` that omits the node data.
macro_rules! impl_awaitable {
    ($builder:ident, $span:literal, $output:ty) => {
        impl IntoFuture for $builder {
            type Output = $crate::Result<$output>;
            type IntoFuture = futures::future::BoxFuture<'static, Self::Output>;

            fn into_future(self) -> Self::IntoFuture {
                let span = tracing::debug_span!($span, path = ?self.path());
                Box::pin(tracing::Instrument::instrument(self.execute_operation(), span))
            }
        }

        impl std::fmt::Debug for $builder {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($builder))
                    .field("path", &self.path())
                    .finish_non_exhaustive()
            }
        }
    };
}
use impl_awaitable;
