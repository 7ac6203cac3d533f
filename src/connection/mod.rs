//! A client's successive sessions, its connection states, and the retries of its calls.

mod background;
mod client_handle;
mod retry_state;
mod sessions;
mod state;
mod supervisor;

pub(crate) use self::client_handle::ClientHandle;
pub(crate) use self::retry_state::RetryState;
pub(crate) use self::sessions::Connection;
pub use self::state::ConnectionState;
pub(crate) use self::supervisor::start_supervisor;
