//! Uses both barriers, and records each call. Each period of `BARRIER_PERIOD` has its own paths,
//! which every process derives from the monotonic clock.

use std::time::Duration;

use fastrand::Rng;
use tokio::time::sleep;
use zk_curator_recipes::{
    Curator, DistributedBarrier, DistributedDoubleBarrier, ErrorKind, Result,
};

use super::{Behavior, Worker};
use crate::history::{BarrierInterval, HistoryWriter, MemberRecord, Record, read_monotonic_nanos};

pub const DOUBLE_BARRIER_PATH: &str = "/double-barrier";
pub const MEMBER_COUNT: usize = 3;
const BARRIER_PERIOD: Duration = Duration::from_secs(2);
const MAX_WORK_DURATION: Duration = Duration::from_millis(300);

fn get_current_path(parent: &str) -> String {
    let period_index = u128::from(read_monotonic_nanos()) / BARRIER_PERIOD.as_nanos();
    format!("{parent}/{period_index}")
}

fn get_remaining_period() -> Duration {
    let elapsed_nanos = read_monotonic_nanos() % BARRIER_PERIOD.as_nanos() as u64;
    BARRIER_PERIOD - Duration::from_nanos(elapsed_nanos)
}

/// Sets the single barrier at the start of each period, and removes the barrier at a random time.
/// The test process runs this function, because a killed worker would leave the barrier set.
pub async fn operate_barriers(client: Curator, history: HistoryWriter) {
    loop {
        sleep(get_remaining_period()).await;
        let path = get_current_path("/barrier");
        let barrier = DistributedBarrier::new(&client, &path).unwrap();
        while barrier.set_barrier().await.is_err() {}
        let started_at = read_monotonic_nanos();
        sleep(get_remaining_period().mul_f64(fastrand::f64())).await;
        let interval = BarrierInterval {
            path,
            started_at,
            ended_at: read_monotonic_nanos(),
        };
        history.write_record(fastrand::u64(..), Record::BarrierSet(interval));
        while barrier.remove_barrier().await.is_err() {}
    }
}

impl Worker {
    pub(super) async fn wait_on_barrier(&self) -> Result<()> {
        let path = get_current_path("/barrier");
        let started_at = read_monotonic_nanos();
        if self.behavior == Behavior::Correct {
            DistributedBarrier::new(&self.client, &path)?
                .wait_on_barrier()
                .await?;
        }
        let interval = BarrierInterval {
            path,
            started_at,
            ended_at: read_monotonic_nanos(),
        };
        self.history
            .write_record(fastrand::u64(..), Record::BarrierWait(interval));
        Ok(())
    }

    /// Uses the double barrier at a random time in the next period. A timeout is not a failure,
    /// because fewer than `MEMBER_COUNT` workers may be active.
    pub(super) async fn use_double_barrier(&self, rng: &mut Rng) -> Result<()> {
        sleep(get_remaining_period() + BARRIER_PERIOD.mul_f64(rng.f64() / 2.0)).await;
        match self.enter_and_leave_barrier(rng).await {
            Err(error) if error.kind() == ErrorKind::TimedOut => Ok(()),
            result => result,
        }
    }

    async fn enter_and_leave_barrier(&self, rng: &mut Rng) -> Result<()> {
        let record_id = fastrand::u64(..);
        let write_record = |record: &MemberRecord| {
            self.history
                .write_record(record_id, Record::Member(record.clone()));
        };
        let mut record = MemberRecord {
            path: get_current_path(DOUBLE_BARRIER_PATH),
            enter_called_at: read_monotonic_nanos(),
            ..MemberRecord::default()
        };
        write_record(&record);
        let barrier = match self.behavior {
            Behavior::Correct => {
                DistributedDoubleBarrier::new(&self.client, &record.path, MEMBER_COUNT)?
            }
            Behavior::Defective => DistributedDoubleBarrier::new(&self.client, &record.path, 1)?,
        };
        let session_id = self.client.session_id();
        let member = barrier.enter_timeout(BARRIER_PERIOD).await?;
        record.entered_at = Some(read_monotonic_nanos());
        write_record(&record);

        sleep(MAX_WORK_DURATION.mul_f64(rng.f64())).await;
        // A member whose session has expired counts as having left. A committed write proves that
        // the session was alive at `checked_at`.
        let checked_at = read_monotonic_nanos();
        self.client.transaction().check("/", -1).await?;
        if session_id.is_some() && self.client.session_id() == session_id {
            record.last_present_at = Some(checked_at);
        }
        record.leave_called_at = Some(read_monotonic_nanos());
        write_record(&record);

        match self.behavior {
            Behavior::Correct => member.leave_timeout(BARRIER_PERIOD).await?,
            Behavior::Defective => std::mem::forget(member),
        }
        record.left_at = Some(read_monotonic_nanos());
        write_record(&record);
        Ok(())
    }
}
