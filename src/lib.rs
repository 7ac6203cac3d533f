//! Apache Curator's framework for async Rust: a ZooKeeper client that replaces expired sessions.
//!
//! For locks and the other recipes, depend on `zk-curator-recipes`, which re-exports this crate.
//!
//! ```no_run
//! use zk_curator::Curator;
//!
//! # async fn run() -> zk_curator::Result<()> {
//! let client = Curator::builder("zk1:2181,zk2:2181/app").connect().await?;
//! client.create("/config/limit").data("100").creating_parents_if_needed().await?;
//! let (data, stat) = client.get_data("/config/limit").await?;
//! client.set_data("/config/limit", "200").version(stat.version).await?;
//! client.close().await;
//! # Ok(())
//! # }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | read and write nodes, with retries | [`Curator`]'s methods and the builders in [`ops`] |
//! | configure retries | [`retry`] |
//! | observe the connection state | [`Curator::connection_states`], [`ConnectionStateListener`] |
//! | write a recipe | [`session`] and [`LockName`] |

mod acl;
mod client;
pub mod clock;
mod connection;
mod driver;
mod error;
mod exit;
mod gzip;
mod lock_name;
pub mod ops;
pub mod path;
mod retry_policy;
pub mod session;
mod thread_pool;
pub mod threads;
mod types;

/// Retry policies: Curator's six policies, any closure, any `backoff` policy, or a custom
/// implementation.
pub mod retry {
    pub use crate::client::Attempts;
    pub use crate::retry_policy::{
        BoundedExponentialBackoffRetry, ExponentialBackoffRetry, FromBackoff, RetryForever,
        RetryNTimes, RetryOneTime, RetryPolicy, RetryUntilElapsed,
    };
}

pub use acl::AclProvider;
pub use async_trait::async_trait;
pub use client::{ConnectionStateListener, Curator, CuratorBuilder, ListenerHandle};
pub use connection::ConnectionState;
pub use error::{Error, ErrorKind, Result};
pub use exit::ExitDelay;
pub use lock_name::{LockKind, LockName};
pub use session::{Watch, WatchEvent};
pub use types::{Acl, AuthId, CreateMode, Permission, SessionId, Stat};
#[cfg(feature = "tls")]
pub use types::{TlsCa, TlsCerts, TlsDynamicCerts, TlsIdentity, TlsOptions};
