//! A counter client that reserves numbers in blocks.

use tokio::sync::Mutex;
use zk_curator::{Error, ErrorKind, Result};

use super::{AtomicValue, DistributedAtomic};
use crate::replicated::NodeNumber;

/// Allocates numbers from a counter, reserving one block at a time so that most calls need no
/// request.
///
/// No number is returned twice, by any process. The unused numbers of a reserved block are never
/// returned.
#[derive(Debug)]
#[doc(alias = "CachedAtomicLong", alias = "CachedAtomicInteger")]
pub struct CachedAtomic<T> {
    counter: DistributedAtomic<T>,
    block_size: T,
    /// `pre` is the last number returned, and `post` is the last number reserved.
    block: Mutex<AtomicValue<T>>,
}

impl<T: NodeNumber> CachedAtomic<T> {
    /// Reserves `block_size` numbers at a time from `counter`.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] unless `block_size` is positive.
    pub fn new(counter: DistributedAtomic<T>, block_size: T) -> Result<Self> {
        if block_size <= T::default() {
            let cause = format!("block_size is {block_size:?}, but must be positive");
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "reserve numbers from",
                counter.path(),
                cause,
            ));
        }
        Ok(Self {
            counter,
            block_size,
            block: Mutex::new(AtomicValue {
                pre: T::default(),
                post: T::default(),
            }),
        })
    }

    /// Returns the next number, which corresponds to the `post` value of an increment. A
    /// reservation whose outcome is unknown is retried once immediately, and a failed reservation
    /// is retried by the next call.
    ///
    /// # Errors
    /// [`ErrorKind::LimitExceeded`] if another block would overflow the counter, or the errors of
    /// an update.
    pub async fn next(&self) -> Result<T> {
        let mut block = self.block.lock().await;
        if block.pre == block.post {
            *block = match self.reserve_block().await {
                // If the failed `reserve_block` was applied, its block is reserved and never used.
                Err(error) if error.kind() == ErrorKind::OutcomeUnknown => {
                    self.reserve_block().await?
                }
                result => result?,
            };
        }
        block.pre = block.pre.plus(1.into());
        Ok(block.pre)
    }

    async fn reserve_block(&self) -> Result<AtomicValue<T>> {
        let block = self
            .counter
            .update(|last_reserved| last_reserved.plus(self.block_size).max(*last_reserved))
            .await?;
        if block.pre == block.post {
            let cause = format!(
                "adding block_size ({:?}) would overflow the counter ({:?}), and numbers would \
                 repeat",
                self.block_size, block.pre
            );
            return Err(Error::new(
                ErrorKind::LimitExceeded,
                "reserve numbers from",
                self.counter.path(),
                cause,
            ));
        }
        Ok(block)
    }
}
