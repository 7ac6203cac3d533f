//! Reads and increments one counter, and records each call.

use fastrand::Rng;
use zk_curator_recipes::{DistributedAtomicLong, ErrorKind, Result};

use super::{Behavior, Worker};
use crate::history::{CounterEffect, CounterRecord, Record, read_monotonic_nanos};

const COUNTER_PATH: &str = "/counter";

/// Records one call on the counter.
struct CallRecorder<'a> {
    worker: &'a Worker,
    record_id: u64,
    called_at: u64,
}

impl<'a> CallRecorder<'a> {
    fn new(worker: &'a Worker) -> Self {
        Self {
            worker,
            record_id: fastrand::u64(..),
            called_at: read_monotonic_nanos(),
        }
    }

    /// Records that the call may write `value`. The record is final if the call is cancelled, or
    /// if the process is killed.
    fn record_attempt(&self, value: i64) {
        self.write_record(CounterEffect::Increment, value, None);
    }

    fn record_return(&self, effect: CounterEffect, value: i64) {
        self.write_record(effect, value, Some(read_monotonic_nanos()));
    }

    /// Records a failure if `result` is an error other than `OutcomeUnknown`. Returns `result`.
    fn record_if_failed<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| {
            if error.kind() != ErrorKind::OutcomeUnknown {
                self.record_return(CounterEffect::Failure, 0);
            }
        })
    }

    fn write_record(&self, effect: CounterEffect, value: i64, returned_at: Option<u64>) {
        let record = CounterRecord {
            effect,
            value,
            called_at: self.called_at,
            returned_at,
        };
        self.worker
            .history
            .write_record(self.record_id, Record::Counter(record));
    }
}

impl Worker {
    pub(super) async fn call_counter(&self, rng: &mut Rng) -> Result<()> {
        let counter = DistributedAtomicLong::new(&self.client, COUNTER_PATH)?;
        if rng.bool() {
            self.increment_counter(&counter).await
        } else {
            let value = self.read_counter(&counter).await?;
            self.compare_and_increment(&counter, value).await
        }
    }

    /// Calls `update`, which implements `increment`, because the closure receives the value of each
    /// attempt. Only the last attempt of a call may be applied.
    async fn increment_counter(&self, counter: &DistributedAtomicLong) -> Result<()> {
        let recorder = CallRecorder::new(self);
        let update = counter.update(|value| {
            recorder.record_attempt(value + 1);
            value + 1
        });
        let change = recorder.record_if_failed(update.await)?;
        recorder.record_return(CounterEffect::Increment, change.post);
        if self.behavior == Behavior::Defective {
            counter.increment().await?;
        }
        Ok(())
    }

    /// Reads the counter after a `sync`, without which a ZooKeeper read is not linearizable.
    async fn read_counter(&self, counter: &DistributedAtomicLong) -> Result<i64> {
        let recorder = CallRecorder::new(self);
        self.client.sync(COUNTER_PATH).await?;
        let value = counter.get().await?;
        recorder.record_return(CounterEffect::Read, value);
        Ok(value)
    }

    async fn compare_and_increment(
        &self,
        counter: &DistributedAtomicLong,
        expected_value: i64,
    ) -> Result<()> {
        let recorder = CallRecorder::new(self);
        let new_value = expected_value + 1;
        recorder.record_attempt(new_value);
        let result = counter.compare_and_set(expected_value, new_value).await;
        let effect = if recorder.record_if_failed(result)? {
            CounterEffect::Increment
        } else {
            CounterEffect::Mismatch
        };
        recorder.record_return(effect, new_value);
        Ok(())
    }
}
