//! Reads the counters of the server and of this process, excluding the cost of reading them.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::str::FromStr;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The capacity of `Monitor::report`, in bytes. The value exceeds the size of a `mntr` report, so
/// that reading a report does not raise the peak heap.
const REPORT_CAPACITY: usize = 1 << 20;
const READ_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub struct Counters {
    pub request_count: usize,
    pub response_bytes: usize,
    /// The count can be negative, because the server counts a request only after dispatching it.
    pub outstanding_request_count: isize,
    pub ephemeral_count: usize,
    pub watch_count: usize,
    pub cpu_time: Duration,
}

pub struct Monitor {
    server_address: SocketAddr,
    report: String,
    /// The number of `mntr` commands sent. The server counts each command as a request.
    command_count: usize,
    overhead_cpu_time: Duration,
}

impl Monitor {
    pub fn new(server_address: SocketAddr) -> Self {
        Self {
            server_address,
            report: String::with_capacity(REPORT_CAPACITY),
            command_count: 0,
            overhead_cpu_time: Duration::ZERO,
        }
    }

    /// Reads the counters with blocking I/O, so that the thread's CPU clock measures this call and
    /// no other task.
    pub fn read_counters(&mut self) -> Counters {
        let start_thread_cpu_time = read_clock(ClockId::ThreadCPUTime);
        let cpu_time = read_clock(ClockId::ProcessCPUTime) - self.overhead_cpu_time;
        if let Err(error) = self.fetch_report() {
            panic!(
                "the mntr command to {} failed: {error}",
                self.server_address
            );
        }
        let counters = Counters {
            request_count: self.parse_value::<usize>("zk_packets_received") - self.command_count,
            response_bytes: self.parse_value("zk_response_bytes"),
            outstanding_request_count: self.parse_value("zk_outstanding_requests"),
            ephemeral_count: self.parse_value("zk_ephemerals_count"),
            watch_count: self.parse_value("zk_watch_count"),
            cpu_time,
        };
        self.overhead_cpu_time += read_clock(ClockId::ThreadCPUTime) - start_thread_cpu_time;
        counters
    }

    fn fetch_report(&mut self) -> std::io::Result<()> {
        let mut stream = TcpStream::connect(self.server_address)?;
        stream.set_read_timeout(Some(READ_TIMEOUT))?;
        stream.write_all(b"mntr")?;
        self.command_count += 1;
        self.report.clear();
        stream.read_to_string(&mut self.report).map(drop)
    }

    fn parse_value<T: FromStr>(&self, key: &str) -> T {
        self.report
            .lines()
            .find_map(|line| line.strip_prefix(key)?.strip_prefix('\t')?.parse().ok())
            .unwrap_or_else(|| panic!("the mntr report has no integer for the key {key}"))
    }
}

fn read_clock(clock: ClockId) -> Duration {
    clock_gettime(clock).try_into().unwrap()
}
