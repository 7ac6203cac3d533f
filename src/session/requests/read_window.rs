//! Limits the reads in flight whose response size is not known in advance.
//!
//! A heartbeat's response follows all earlier responses on the connection. A few hundred reads of
//! large nodes would delay the heartbeat's response until the session lease has ended.

use std::time::Duration;

/// The window size before the first response and after `IDLE_TIMEOUT` without a response, when the
/// size of the nodes is unknown.
const INITIAL_WINDOW_SIZE: usize = 8;
const MAX_WINDOW_SIZE: usize = 256;
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// The target for the response bytes in flight, once responses have shown the size of the nodes.
const TARGET_BYTES_IN_FLIGHT: usize = 2 << 20;
/// The assumed bandwidth of 100 Mbit/s, in bytes per second.
const ASSUMED_BYTES_PER_SECOND: f64 = 12.5e6;
/// An upper bound on a node's size under the server's default `jute.maxbuffer`.
const DEFAULT_MAX_NODE_SIZE: usize = 1 << 20;

/// A window that grows up to `max_size` while responses are small, and shrinks at the first
/// response whose average node size exceeds `TARGET_BYTES_IN_FLIGHT / size`.
#[derive(Debug)]
pub(crate) struct ReadWindow {
    size: usize,
    max_size: usize,
    in_flight_read_count: usize,
    /// Whether the window has delayed a read. An unused window does not grow.
    is_limiting: bool,
    last_response_at: Duration,
}

/// Returns the maximum window size, which bounds the delay when large nodes follow a series of
/// small nodes.
pub(crate) fn compute_max_window_size(session_timeout: Duration, max_request_size: usize) -> usize {
    count_deliverable_nodes(ASSUMED_BYTES_PER_SECOND, session_timeout, max_request_size)
        .clamp(INITIAL_WINDOW_SIZE, MAX_WINDOW_SIZE)
}

/// Returns how many nodes of `max(max_request_size, DEFAULT_MAX_NODE_SIZE)` bytes arrive at
/// `bytes_per_second` in `session_timeout / 4`, a delay that the session lease tolerates.
pub(super) fn count_deliverable_nodes(
    bytes_per_second: f64,
    session_timeout: Duration,
    max_request_size: usize,
) -> usize {
    ((session_timeout / 4).as_secs_f64() * bytes_per_second) as usize
        / max_request_size.max(DEFAULT_MAX_NODE_SIZE)
}

impl ReadWindow {
    pub fn new(max_size: usize) -> Self {
        Self {
            size: INITIAL_WINDOW_SIZE,
            max_size,
            in_flight_read_count: 0,
            is_limiting: false,
            last_response_at: Duration::ZERO,
        }
    }

    /// Adds a request for `read_count` nodes if the window has capacity for them, or if no other
    /// read is in flight.
    pub fn try_add_request(&mut self, read_count: usize, now: Duration) -> bool {
        if read_count == 0 {
            return true;
        }
        if self.in_flight_read_count == 0 {
            self.is_limiting = false;
            if now > self.last_response_at + IDLE_TIMEOUT {
                self.size = self.size.min(INITIAL_WINDOW_SIZE);
            }
        } else if self.in_flight_read_count + read_count > self.size {
            self.is_limiting = true;
            return false;
        }
        self.in_flight_read_count += read_count;
        true
    }

    pub fn record_response(&mut self, read_count: usize, response_size: usize, now: Duration) {
        let Some(node_size) = response_size.checked_div(read_count) else {
            return;
        };
        self.remove_request(read_count);
        self.last_response_at = now;
        let size_increment = if self.is_limiting { read_count } else { 0 };
        self.size = (self.size + size_increment)
            .min(TARGET_BYTES_IN_FLIGHT / node_size.max(1))
            .clamp(1, self.max_size);
    }

    /// Removes a request for `read_count` nodes that was not sent.
    pub fn remove_request(&mut self, read_count: usize) {
        self.in_flight_read_count -= read_count;
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::{
        IDLE_TIMEOUT, INITIAL_WINDOW_SIZE, MAX_WINDOW_SIZE, ReadWindow, compute_max_window_size,
    };

    /// Fills `window`, completes every read with `node_size` bytes, and returns the number of
    /// reads.
    fn run_round_trip(window: &mut ReadWindow, node_size: usize, now: Duration) -> usize {
        let read_count = (0..).take_while(|_| window.try_add_request(1, now)).count();
        (0..read_count).for_each(|_| window.record_response(1, node_size, now));
        read_count
    }

    #[test]
    fn window_doubles_for_small_nodes_and_shrinks_for_large_nodes() {
        let mut window = ReadWindow::new(compute_max_window_size(Duration::from_secs(10), 1 << 20));
        let node_sizes = [100, 100, 100, 1_000_000, 100, 100];
        let read_counts =
            node_sizes.map(|node_size| run_round_trip(&mut window, node_size, Duration::ZERO));
        assert_eq!(read_counts, [8, 16, 29, 29, 2, 4]);
    }

    #[test]
    fn window_returns_to_initial_size_when_idle() {
        let mut window = ReadWindow::new(MAX_WINDOW_SIZE);
        run_round_trip(&mut window, 100, Duration::ZERO);
        assert_eq!(
            run_round_trip(&mut window, 100, 2 * IDLE_TIMEOUT),
            INITIAL_WINDOW_SIZE
        );
    }
}
