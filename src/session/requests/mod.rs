//! Defines a session's request queue, and the reads and writes that are sent through the queue.

mod batched_reads;
mod bulk_reads;
mod ephemerals;
mod live_children;
mod queue;
mod read_window;
mod reads;
mod reply;
mod request;
mod send_order;
mod shared_read;
pub(crate) mod size;
mod unsent;
mod writes;
mod zxids;

pub(super) use self::batched_reads::{SizedPath, get_data_of_each, propagate_session_error};
pub(super) use self::bulk_reads::read_nodes_in_bulk;
pub(crate) use self::ephemerals::recount_ephemerals;
pub(super) use self::live_children::list_live_children;
pub(crate) use self::queue::RequestQueue;
pub(super) use self::queue::{RequestContext, RequestSpec};
pub(super) use self::read_window::{ReadWindow, compute_max_window_size};
pub(crate) use self::reads::{
    find_node_by_prefix, get_acl, get_data, get_stat, is_ensemble, sync_path,
};
pub(super) use self::reads::{get_children, measure_listing};
pub use self::reply::Reply;
pub(super) use self::reply::Responder;
pub(super) use self::request::{Request, RequestKind, RequestOutcome};
pub(crate) use self::writes::{
    COMMIT_OPERATION, Fence, commit_transaction, create_node, delete_node, set_acl, set_data,
};
pub(super) use self::writes::{
    create_in_multi, delete_owned_node, describe_node, is_deleted, send_delete, send_multi,
};
pub(super) use self::zxids::{ObservedChange, get_last_change_zxid};
