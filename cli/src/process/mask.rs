//! Blocks and unblocks signals in the calling thread, and lists the pending signals.
#![allow(unsafe_code)]

use std::mem;

/// The highest signal number in a set. Apple's `sigset_t` has only 32 bits.
const MAX_SIGNAL: i32 = if cfg!(target_vendor = "apple") {
    31
} else {
    127
};

/// A set of signals, in which bit N represents signal number N. Unlike `sigset_t`, `SignalSet` has
/// a portable representation that can be passed to another process.
#[derive(Clone, Copy)]
pub struct SignalSet(pub u128);

impl SignalSet {
    pub fn get_all_signals() -> Self {
        let mut all_signals = Self(0).to_sigset();
        // SAFETY: `all_signals` is a valid `sigset_t`.
        unsafe { libc::sigfillset(&mut all_signals) };
        Self::from_sigset(&all_signals)
    }

    pub fn get_pending_signals() -> Self {
        let mut pending_signals = Self(0).to_sigset();
        // SAFETY: `pending_signals` is a valid `sigset_t`.
        unsafe { libc::sigpending(&mut pending_signals) };
        Self::from_sigset(&pending_signals)
    }

    pub fn contains(self, signal: i32) -> bool {
        self.0 & (1 << signal) != 0
    }

    pub fn iter(self) -> impl Iterator<Item = i32> {
        (1..=MAX_SIGNAL).filter(move |&signal| self.contains(signal))
    }

    /// Blocks the signals in `self`, and returns the subset that was not already blocked.
    pub fn block_signals(self) -> Self {
        let previous_mask = self.change_mask(libc::SIG_BLOCK);
        Self(self.0 & !previous_mask.0)
    }

    pub fn unblock_signals(self) {
        self.change_mask(libc::SIG_UNBLOCK);
    }

    /// Applies `operation` with `self` to the thread's signal mask, and returns the previous mask.
    fn change_mask(self, operation: i32) -> Self {
        let mut previous_mask = Self(0).to_sigset();
        // SAFETY: both pointer arguments refer to a valid `sigset_t`.
        unsafe { libc::pthread_sigmask(operation, &self.to_sigset(), &mut previous_mask) };
        Self::from_sigset(&previous_mask)
    }

    fn from_sigset(sigset: &libc::sigset_t) -> Self {
        // SAFETY: `sigset` refers to a valid `sigset_t`.
        let is_member = |&signal: &i32| unsafe { libc::sigismember(sigset, signal) } == 1;
        (1..=MAX_SIGNAL).filter(is_member).collect()
    }

    fn to_sigset(self) -> libc::sigset_t {
        // SAFETY: all-zero bytes are a valid `sigset_t`, and each call receives a valid pointer to
        // `sigset`.
        unsafe {
            let mut sigset = mem::zeroed();
            libc::sigemptyset(&mut sigset);
            for signal in self.iter() {
                libc::sigaddset(&mut sigset, signal);
            }
            sigset
        }
    }
}

impl FromIterator<i32> for SignalSet {
    fn from_iter<I: IntoIterator<Item = i32>>(signals: I) -> Self {
        Self(
            signals
                .into_iter()
                .fold(0, |bits, signal| bits | (1 << signal)),
        )
    }
}
