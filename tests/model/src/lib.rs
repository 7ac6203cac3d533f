//! Models that check mutual exclusion and early loss notification with the product's source files.
//!
//! The [`lease`] model checks that a session lease ends at least T/5 before the session can expire,
//! where T is the session timeout. The [`queue`] model assumes that margin, and checks that no two
//! conflicting contenders hold a lock.

// `cargo clippy --all-targets` compiles the library as a test, although `Cargo.toml` sets
// `test = false`.
#![cfg(not(test))]

#[path = "../../../recipes/src/lock_queue/contender_map.rs"]
mod contender_map;
#[expect(dead_code, reason = "the model calls only a part of the module")]
#[path = "../../../src/session/lease/lease_clock.rs"]
mod lease_clock;
#[expect(
    dead_code,
    unused_imports,
    reason = "the model calls only a part of the module"
)]
#[path = "../../../recipes/src/lock_queue/order/mod.rs"]
mod order;
#[expect(dead_code, reason = "the model calls only a part of the module")]
#[path = "../../../src/session/lease/verified_clock.rs"]
mod verified_clock;

/// The only item of `lock_queue::contender` that `order` imports.
mod contender {
    pub type ContenderId = u64;
}

mod checker;
pub mod lease;
pub mod queue;

pub use self::checker::{CheckedModel, select_bound};
