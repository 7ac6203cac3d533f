//! A child process with a line-based protocol on its standard input and output.

use std::fmt::Display;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::time::timeout;

const READ_TIMEOUT: Duration = Duration::from_secs(180);
const EXIT_TIMEOUT: Duration = Duration::from_secs(60);

/// A child process with piped standard input and output. Dropping this value kills the process.
pub struct ChildProcess {
    child: Child,
    stdin: ChildStdin,
    stdout: Lines<BufReader<ChildStdout>>,
}

impl ChildProcess {
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let stdin = child.stdin.take().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap()).lines();
        Self {
            child,
            stdin,
            stdout,
        }
    }

    pub async fn send_line(&mut self, line: impl AsRef<str>) {
        let line = format!("{}\n", line.as_ref());
        self.stdin.write_all(line.as_bytes()).await.unwrap();
    }

    /// Returns the child's next output line. Panics after `READ_TIMEOUT`, or if the line starts
    /// with `error `, the prefix with which a child reports a failure.
    pub async fn read_line(&mut self) -> String {
        let line = timeout(READ_TIMEOUT, self.stdout.next_line())
            .await
            .unwrap_or_else(|_| panic!("read_line timed out after READ_TIMEOUT ({READ_TIMEOUT:?})"))
            .unwrap()
            .expect("read_line failed: the child process closed its standard output");
        assert!(
            !line.starts_with("error "),
            "the child process reported a failure: {line}"
        );
        line
    }

    /// Sends `line` and returns the child's one-line response.
    pub async fn send_request(&mut self, line: impl AsRef<str>) -> String {
        self.send_line(line).await;
        self.read_line().await
    }

    pub async fn wait_for_exit(&mut self) -> ExitStatus {
        timeout(EXIT_TIMEOUT, self.child.wait())
            .await
            .unwrap_or_else(|_| {
                panic!("wait_for_exit timed out after EXIT_TIMEOUT ({EXIT_TIMEOUT:?})")
            })
            .unwrap()
    }

    /// Waits until the child exits, and returns its exit code, or `None` if a signal terminated
    /// the child.
    pub async fn wait_for_exit_code(&mut self) -> Option<i32> {
        self.wait_for_exit().await.code()
    }

    pub fn id(&self) -> u32 {
        self.child.id().unwrap()
    }

    pub fn send_signal(&self, signal_name: &str) {
        assert!(send_signal(self.id(), signal_name));
    }

    /// Sends `signal_name` to the child's process group. The child must have been spawned with
    /// `process_group(0)`.
    pub fn send_group_signal(&self, signal_name: &str) {
        assert!(send_signal(format_args!("-{}", self.id()), signal_name));
    }
}

/// Sends `signal_name`, a value for `kill -s` such as `STOP`, to `pid`. Returns whether the process
/// exists.
pub fn send_signal(pid: impl Display, signal_name: &str) -> bool {
    let output = std::process::Command::new("sh")
        .args(["-c", "kill -s $0 -- $1", signal_name, &pid.to_string()])
        .output();
    output.unwrap().status.success()
}
