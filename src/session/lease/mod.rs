//! Tracks the time for which a session is proven alive.

mod lease_clock;
mod session_lease;
mod tracker;
mod verified_clock;

pub(super) use self::lease_clock::{RequestOrigin, ResponseKind, compute_heartbeat_interval};
pub use self::session_lease::SessionLease;
pub(super) use self::tracker::{LeaseRenewal, LeaseTracker};
