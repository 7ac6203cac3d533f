//! Wraps `zookeeper-client`: one connection to one server, and typed requests on that connection.
//!
//! The errors of requests have no operation or path, which `RequestQueue` adds.

mod addresses;
mod client;
mod create_tracker;
mod errors;
mod multi;
mod nodelay;
mod options;
mod servers;
mod transport;
mod watchers;

pub(crate) use self::addresses::{Address, AddressCache};
pub(crate) use self::client::Client;
pub(crate) use self::create_tracker::{CreateAttempt, CreateOutcome, CreateTracker};
pub(crate) use self::multi::{MultiError, MultiOp, NewNode, OpOutput};
pub(crate) use self::nodelay::enable_nodelay;
pub(crate) use self::options::{ConnectOptions, SessionAccess, SessionRequest};
pub(crate) use self::servers::{Protocol, Servers};
pub(crate) use self::transport::Transport;
pub use self::watchers::WatchEvent;
pub(crate) use self::watchers::{OneTimeWatcher, PersistentWatcher, WatchDepth};
