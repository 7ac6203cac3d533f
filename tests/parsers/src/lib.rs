//! Invariants of the parsers of external input. Each `check_` function panics if its input violates
//! an invariant.
//!
//! Most parsers are private, so the library compiles the product's source files.

// `cargo clippy --all-targets` compiles the library as a test, although `Cargo.toml` sets
// `test = false`.
#![cfg(not(test))]
#![expect(
    dead_code,
    reason = "the checks call only a part of each included file"
)]

#[path = "../../../recipes/src/replicated/codec.rs"]
mod codec;
#[path = "../../../src/error.rs"]
mod error;
#[path = "../../../src/gzip.rs"]
mod gzip;
#[path = "../../../src/lock_name.rs"]
mod lock_name;
#[path = "../../../src/path/mod.rs"]
mod path;
#[path = "../../../src/driver/servers.rs"]
mod servers;

mod allocation;
mod data;
mod text;

use zk_curator::threads;

pub use self::allocation::run_with_linear_allocation;
pub use self::data::{MAX_DECOMPRESSED_SIZE, check_gzip, check_number};
use self::error::{Error, ErrorKind, Result};
pub use self::text::{check_key, check_namespace, check_node_name, check_path, check_server_list};
