//! Provides real ZooKeeper servers for tests, and a TCP proxy that injects network faults.
//!
//! ```
//! use zk_curator::{Curator, ErrorKind};
//! use zk_curator_test::{FaultyLink, Operation, TestingServer};
//!
//! # tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
//! let server = TestingServer::start().await?;
//! let proxy = FaultyLink::start(server.address())?;
//! let client = Curator::builder(proxy.connect_string()).connect().await?;
//!
//! proxy.drop_reply(|request| request.operation == Operation::Transaction);
//! let error = client.transaction().create("/order", "1").await.unwrap_err();
//! assert_eq!(error.kind(), ErrorKind::OutcomeUnknown);
//! # Ok::<_, Box<dyn std::error::Error>>(()) })?;
//! # Ok::<_, Box<dyn std::error::Error>>(())
//! ```
//!
//! Each server is a child process on a free loopback port. The server's process is killed and its
//! directory is deleted when the [`TestingServer`] is dropped, and also when the test process is
//! killed. Servers require a Unix shell and Java 25 or later. The first download of a server
//! version requires Maven 3.10 or later.
//!
//! # Selecting the server version
//!
//! | Environment variable | Server |
//! |---|---|
//! | none | ZooKeeper 3.10.0 |
//! | `ZOOKEEPER_VERSION` | that version of ZooKeeper |
//! | `ZOOKEEPER_HOME` | the jars in that directory and its `lib`, such as an unpacked release |
//!
//! Unless `ZOOKEEPER_HOME` is set, `mvn` downloads each version once, into `zk-curator-test` in the
//! user's cache directory.

mod cluster;
mod distribution;
mod expiry;
mod options;
mod port;
mod process;
mod proxy;
mod server;
pub mod sweep;

pub use cluster::TestingCluster;
pub use options::ServerOptions;
pub use proxy::{Direction, FaultyLink, Operation, Request, Traffic, Trap};
pub use server::TestingServer;
