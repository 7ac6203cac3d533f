//! Defines and encodes the requests that zklock sends to the watchdog.
//!
//! In the opposite direction, the watchdog sends its own pid as an `i32`, and then one byte for
//! each signal that stops the job.

use std::time::Duration;

#[derive(Clone, Copy)]
pub enum WatchdogRequest {
    /// Forward this signal, which zklock has received, to the command.
    Forward(i32),
    /// Send SIGTERM to the command, because another client has requested revocation of the lock.
    Revoke,
    /// Kill the job if it stays stopped for the given timeout. zklock is about to stop itself, and
    /// the lock is guaranteed to be held only until that timeout elapses.
    KillIfStoppedFor(Duration),
    /// zklock has been continued after `KillIfStoppedFor`, and catches its signals again.
    Resumed,
}

impl WatchdogRequest {
    /// Encodes the request as a big-endian `i32`: a signal number is positive, `Revoke` is 0, a
    /// timeout is its negated milliseconds, and `Resumed` is `i32::MIN`.
    pub(super) fn to_bytes(self) -> [u8; 4] {
        let encoded_value = match self {
            Self::Forward(signal) => signal,
            Self::Revoke => 0,
            Self::Resumed => i32::MIN,
            Self::KillIfStoppedFor(timeout) => {
                -(timeout.as_millis().clamp(1, i32::MAX as u128) as i32)
            }
        };
        encoded_value.to_be_bytes()
    }

    pub(super) fn from_bytes(bytes: [u8; 4]) -> Self {
        match i32::from_be_bytes(bytes) {
            signal @ 1.. => Self::Forward(signal),
            0 => Self::Revoke,
            i32::MIN => Self::Resumed,
            negated_millis => {
                Self::KillIfStoppedFor(Duration::from_millis(negated_millis.unsigned_abs().into()))
            }
        }
    }
}
