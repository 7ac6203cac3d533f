//! Timers for recipes, which work on any executor and ignore tokio's paused clock.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use async_io::Timer;
use futures::FutureExt;

/// The error of [`timeout`] and [`timeout_at`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the deadline elapsed")]
pub struct Elapsed;

/// Resolves after `duration`, measured from this call.
pub fn sleep(duration: Duration) -> impl Future<Output = ()> + Send + Sync + Unpin {
    Timer::after(duration).map(drop)
}

/// Awaits `future` for at most `duration`, measured from this call.
pub fn timeout<F: IntoFuture>(
    duration: Duration,
    future: F,
) -> impl Future<Output = Result<F::Output, Elapsed>> {
    Timeout {
        future: future.into_future(),
        timer: Timer::after(duration),
    }
}

/// Awaits `future` until `deadline`. A future that is ready succeeds even after `deadline`.
pub fn timeout_at<F: IntoFuture>(
    deadline: Instant,
    future: F,
) -> impl Future<Output = Result<F::Output, Elapsed>> {
    Timeout {
        future: future.into_future(),
        timer: Timer::at(deadline),
    }
}

pin_project_lite::pin_project! {
    /// `Timeout` is a struct, because an `async` block would store `future` twice.
    struct Timeout<F> {
        #[pin]
        future: F,
        timer: Timer,
    }
}

impl<F: Future> Future for Timeout<F> {
    type Output = Result<F::Output, Elapsed>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let projection = self.project();
        match projection.future.poll(cx) {
            Poll::Ready(output) => Poll::Ready(Ok(output)),
            Poll::Pending => projection.timer.poll_unpin(cx).map(|_| Err(Elapsed)),
        }
    }
}

/// Returns a monotonic time that includes system suspend, which `Instant` excludes on Linux and
/// macOS. A lock holder would otherwise resume with a valid session lease on a session that the
/// servers have expired.
pub(crate) fn now() -> Duration {
    cfg_select! {
        any(target_os = "linux", target_os = "android") => {
            read_clock(rustix::time::ClockId::Boottime)
        }
        // Apple's CLOCK_MONOTONIC advances during system suspend. `Instant` reads CLOCK_UPTIME_RAW,
        // which does not.
        target_vendor = "apple" => read_clock(rustix::time::ClockId::Monotonic),
        _ => {
            use std::sync::LazyLock;

            static STARTED_AT: LazyLock<Instant> = LazyLock::new(Instant::now);
            STARTED_AT.elapsed()
        }
    }
}

#[cfg(any(target_os = "linux", target_os = "android", target_vendor = "apple"))]
fn read_clock(clock_id: rustix::time::ClockId) -> Duration {
    let timespec = rustix::time::clock_gettime(clock_id);
    Duration::new(timespec.tv_sec as u64, timespec.tv_nsec as u32)
}

#[cfg(test)]
#[cfg(any(target_os = "linux", target_vendor = "apple"))]
mod tests {
    use std::time::Duration;

    use super::now;

    /// The resolution of `/proc/uptime`, which truncates its value.
    const REFERENCE_RESOLUTION: Duration = Duration::from_millis(10);

    /// Reads the time since boot, including suspend.
    #[cfg(target_os = "linux")]
    fn read_reference_clock() -> Duration {
        let uptime = std::fs::read_to_string("/proc/uptime").unwrap();
        let (seconds, _) = uptime.split_once(' ').unwrap();
        let centiseconds: u64 = seconds.replace('.', "").parse().unwrap();
        Duration::from_millis(centiseconds * 10)
    }

    /// Reads the clock that Apple's clock_gettime(3) documents as advancing during system suspend.
    #[cfg(target_vendor = "apple")]
    #[allow(unsafe_code)]
    fn read_reference_clock() -> Duration {
        let mut timespec = libc::timespec {
            tv_sec: 0,
            tv_nsec: 0,
        };
        // SAFETY: `&mut timespec` is a valid pointer to a `timespec`.
        let status = unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut timespec) };
        assert_eq!(status, 0);
        Duration::new(timespec.tv_sec as u64, timespec.tv_nsec as u32)
    }

    #[test]
    fn now_matches_suspend_inclusive_clock() {
        let lower_bound = read_reference_clock();
        let clock_time = now();
        let upper_bound = read_reference_clock() + REFERENCE_RESOLUTION;
        assert!(
            (lower_bound..=upper_bound).contains(&clock_time),
            "now() returned {clock_time:?}, expected {lower_bound:?} to {upper_bound:?}"
        );
    }
}
