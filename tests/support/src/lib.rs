//! Fixtures that the integration tests and the benchmarks share.

mod fixture;
mod java;
mod lock_types;
mod process;
mod relay;
mod waiting;

use std::fmt::Debug;

use zk_curator_recipes::{Acl, AuthId, CreateMode, Curator, ErrorKind, Permission, Result, Stat};
use zk_curator_test::{Operation, Traffic};

pub use self::fixture::TestFixture;
pub use self::java::spawn_java;
pub use self::lock_types::{AnyLock, LockType};
pub use self::process::{ChildProcess, send_signal};
pub use self::relay::spawn_relay;
pub use self::waiting::{SHORT_TIMEOUT, await_with_timeout, wait_until};

/// A `syncLimit`, in ticks, at which an isolated server keeps responding for 60 seconds.
pub const LONG_SYNC_LIMIT: u32 = 300;

/// Returns an ACL that grants `permission` to `world:anyone`.
pub fn create_world_acl(permission: Permission) -> [Acl; 1] {
    [Acl::new(permission, AuthId::anyone())]
}

/// Creates an ephemeral node at `path` in the session of `client`, and returns its stat.
pub async fn create_ephemeral_node(client: &Curator, path: &str) -> Stat {
    let create_builder = client.create(path).mode(CreateMode::Ephemeral);
    create_builder.await.unwrap().stat
}

pub fn count_requests(traffic: &Traffic, operation: Operation) -> usize {
    traffic.operations.get(&operation).copied().unwrap_or(0)
}

/// Returns the kind of the error in `result`, and panics if `result` is `Ok`.
#[track_caller]
pub fn expect_error_kind<T: Debug>(result: Result<T>) -> ErrorKind {
    result
        .expect_err("expected `result` to be `Err`, but it is `Ok`")
        .kind()
}
