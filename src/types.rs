//! Re-exports the plain data types of `zookeeper-client`.

pub(crate) use zookeeper_client::AuthUser;
pub use zookeeper_client::{Acl, AuthId, CreateMode, Permission, SessionId, SessionInfo, Stat};
#[cfg(feature = "tls")]
pub use zookeeper_client::{TlsCa, TlsCerts, TlsDynamicCerts, TlsIdentity, TlsOptions};

/// A node's data and stat.
pub type NodeData = (Vec<u8>, Stat);
