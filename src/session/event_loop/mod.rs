//! Runs one session on a dedicated thread, across connections.
//!
//! The socket, the heartbeat and every task that is spawned on the session run in one executor that
//! is dropped with the session. No task of an ended session keeps running, and a caller's code
//! cannot starve the executor. The thread blocks in the reactor of `async-io`, whose sockets
//! `zookeeper-client` uses. Blocking in the reactor saves a thread switch for each response.

mod connection_loop;
mod heartbeat;
mod open;
mod resume;
mod session_loop;
mod timeouts;

pub(crate) use self::open::{OpenedSession, open_session};
pub(crate) use self::session_loop::SessionLoop;
