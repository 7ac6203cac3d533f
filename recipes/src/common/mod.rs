//! Utilities that all recipes share: context, deadlines, retries, reads and background tasks.

mod backoff;
mod cancellation;
mod context;
mod deadline;
mod panic;
mod pruning;
mod reads;
mod retry;
mod task;

pub(crate) use self::backoff::{Backoff, SessionAccess};
pub(crate) use self::cancellation::Cancellation;
pub(crate) use self::context::RecipeContext;
pub(crate) use self::deadline::{
    Deadline, WaitMode, create_connection_timeout_error, create_lock_unavailable_error,
};
pub(crate) use self::panic::catch_panic;
pub(crate) use self::pruning::{push_and_prune, shrink_map_if_sparse};
pub(crate) use self::reads::{
    ignore_no_node, is_ephemeral, is_parent_only, list_and_watch_children, retain_contenders,
    wait_until_deleted, wait_until_node_deleted,
};
pub(crate) use self::retry::{
    AttemptError, AttemptResult, RetryLimit, create_task_ended_error, limit_resends,
    retry_across_sessions, run_on_session_thread,
};
pub(crate) use self::task::{BackgroundTask, TaskState};
