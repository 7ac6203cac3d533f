//! The API for writing a recipe: one session, its lease, and nodes that are deleted on drop.
//!
//! [`Curator`](crate::Curator)'s own operations retry, and continue on a new session when the
//! previous session ends. A lock must not change sessions: its node, its listing and its watches
//! have to belong to one session. [`Session`] provides that guarantee, and sends each request when
//! its method is called, so that several requests share a round trip.
//!
//! ```no_run
//! use zk_curator::{Curator, LockKind};
//!
//! # async fn run(client: Curator) -> zk_curator::Result<()> {
//! let session = client.session().await?;
//! let node = session.create_contender("/jobs", LockKind::Lock, client.default_data());
//! let children = session.get_children("/jobs");
//! let node = node.await?;
//! let children = children.await;
//! # Ok(())
//! # }
//! ```

pub(crate) mod cleanup;
pub(crate) mod context;
pub(crate) mod event_loop;
mod handle;
mod lease;
pub(crate) mod nodes;
pub(crate) mod parts;
pub(crate) mod requests;
pub(crate) mod status;
mod tasks;
mod watches;

pub use self::handle::Session;
pub use self::lease::SessionLease;
pub use self::nodes::{Creating, OwnedNode};
pub use self::requests::Reply;
pub use self::watches::{StandingWatch, Watch};
pub use crate::driver::WatchEvent;
pub use crate::types::{NodeData, SessionInfo};
