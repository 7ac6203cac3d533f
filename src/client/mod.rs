//! The public client: [`Curator`], its builder, its listeners and its retry budget.

mod attempts;
mod builder;
mod curator;
mod listener;

pub use self::attempts::Attempts;
pub use self::builder::CuratorBuilder;
pub use self::curator::Curator;
pub use self::listener::{ConnectionStateListener, ListenerHandle};
