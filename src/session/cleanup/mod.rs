//! Completes pending deletes, and deletes the nodes of late creates and empty containers.

mod containers;
mod deletes;
mod late_writes;

pub(super) use self::containers::ContainerCleaner;
pub(super) use self::deletes::DeleteWorker;
pub(crate) use self::deletes::delete_target;
