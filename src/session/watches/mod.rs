//! Implements one-time watches, which are restored after a reconnect, and persistent watches.

mod one_time;
mod persistent;
mod persistent_stream;
mod restore;
mod table;
mod watch;

pub use self::persistent_stream::StandingWatch;
pub(super) use self::persistent_stream::add_persistent_watch;
pub(super) use self::restore::take_restore_request;
pub(super) use self::table::WatchTable;
pub use self::watch::Watch;
pub(super) use self::watch::{watch_children, watch_data, watch_own_node, watch_stat};
