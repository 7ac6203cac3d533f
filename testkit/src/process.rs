//! Runs a process under a supervisor shell, which kills the process and deletes its directory even
//! if the test process is killed.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use parking_lot::Mutex;

const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A shell that runs `supervisor.sh`.
#[derive(Debug)]
pub(crate) struct ProcessSupervisor(Mutex<Child>);

impl ProcessSupervisor {
    pub fn new(directory: &Path, command_line: &[String]) -> io::Result<Self> {
        let mut shell_command = Command::new("sh");
        shell_command
            .args(["-c", include_str!("supervisor.sh"), "zk-supervisor"])
            .arg(directory)
            .args(command_line);
        // The supervisor has its own process group, so that a signal to the test's group cannot
        // kill the supervisor before the supervisor has killed the server.
        shell_command
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        Ok(Self(Mutex::new(shell_command.spawn()?)))
    }

    /// Starts the supervised process and waits until it exits. Returns the process's output on
    /// failure, and `None` on success. `directory` must be the directory that was passed to `new`.
    pub fn run_to_completion(&self, directory: &Path) -> io::Result<Option<String>> {
        self.send_command("start")?;
        while self.send_command("status")?.is_some() {
            thread::sleep(EXIT_POLL_INTERVAL);
        }
        let read_output = || {
            fs::read(directory.join("server.log"))
                .map(|log_bytes| String::from_utf8_lossy(&log_bytes).into_owned())
        };
        (!directory.join("succeeded").exists())
            .then(read_output)
            .transpose()
    }

    /// Sends `command` (`start`, `stop` or `status`) to the supervisor. Returns the pid of the
    /// supervised process if that process is running after `command`.
    pub fn send_command(&self, command: &str) -> io::Result<Option<u32>> {
        let Child {
            stdin: Some(stdin),
            stdout: Some(stdout),
            ..
        } = &mut *self.0.lock()
        else {
            let message =
                format!("cannot send {command:?} to the supervisor: stdin or stdout is closed");
            return Err(io::Error::new(io::ErrorKind::BrokenPipe, message));
        };
        writeln!(stdin, "{command}")?;
        let mut response = String::new();
        BufReader::new(stdout).read_line(&mut response)?;
        Ok(response.trim().parse().ok())
    }
}

impl Drop for ProcessSupervisor {
    fn drop(&mut self) {
        // `wait` first closes the supervisor's standard input, which triggers its cleanup and exit.
        let _ = self.0.get_mut().wait();
    }
}
