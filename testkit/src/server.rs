//! Starts, stops and queries one ZooKeeper test server.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use zk_curator::Curator;

use crate::port::ReservedPort;
use crate::process::ProcessSupervisor;
use crate::{ServerOptions, distribution, expiry};

const START_TIMEOUT: Duration = Duration::from_secs(60);
const COMMAND_TIMEOUT: Duration = Duration::from_secs(5);
const START_POLL_INTERVAL: Duration = Duration::from_millis(25);

/// A real ZooKeeper server in a child process. Dropping the `TestingServer` kills the process and
/// deletes the server's data.
#[derive(Debug)]
pub struct TestingServer {
    supervisor: ProcessSupervisor,
    directory: PathBuf,
    port: ReservedPort,
    tls_port: Option<ReservedPort>,
}

impl TestingServer {
    /// Starts a server with the default [`ServerOptions`], and waits until the server accepts
    /// clients.
    ///
    /// # Errors
    /// Fails if Java or Maven is missing. The error message names the program to install.
    pub async fn start() -> io::Result<Self> {
        Self::start_with(ServerOptions::default()).await
    }

    /// Starts a server with `options`, and waits until the server accepts clients.
    pub async fn start_with(options: ServerOptions) -> io::Result<Self> {
        let server = Self::create_stopped_server(options).await?;
        server.restart().await?;
        Ok(server)
    }

    /// Reserves the server's ports and writes `zoo.cfg` from `options`, without starting the
    /// server's process.
    pub(crate) async fn create_stopped_server(options: ServerOptions) -> io::Result<Self> {
        let version = options.version.clone();
        let resolve_class_path = move || distribution::resolve_class_path(version.as_deref());
        let class_path = tokio::task::spawn_blocking(resolve_class_path).await??;
        let port = ReservedPort::reserve_random_port()?;
        let tls_port = options
            .has_tls_port
            .then(ReservedPort::reserve_random_port)
            .transpose()?;
        let directory = tempfile::Builder::new()
            .prefix("zk-curator-test-")
            .tempdir()?;

        let mut options = options
            .property("java.io.tmpdir", directory.path().display())
            .setting("dataDir", directory.path().join("data").display())
            .setting("clientPortAddress", port.address.ip())
            .setting("clientPort", port.address.port());
        if let Some(ReservedPort { address, .. }) = &tls_port {
            options = options
                .setting("secureClientPortAddress", address.ip())
                .setting("secureClientPort", address.port());
        }
        let config_file = directory.path().join("zoo.cfg");
        fs::write(&config_file, options.format_config_file())?;
        fs::create_dir(directory.path().join("data"))?;

        let main_class = "org.apache.zookeeper.server.quorum.QuorumPeerMain";
        let arguments = [
            "-cp".into(),
            class_path,
            main_class.into(),
            config_file.display().to_string(),
        ];
        let command_line: Vec<_> = ["java".into()]
            .into_iter()
            .chain(options.build_java_flags())
            .chain(arguments)
            .collect();
        Ok(Self {
            supervisor: ProcessSupervisor::new(directory.path(), &command_line)?,
            directory: directory.keep(),
            port,
            tls_port,
        })
    }

    /// Returns the server's address as a server list for [`Curator::builder`]. The address does not
    /// change across restarts.
    pub fn connect_string(&self) -> String {
        self.address().to_string()
    }

    /// Returns the address of the TLS port as a server list, or `None` if the server was started
    /// without [`ServerOptions::with_tls_port`].
    pub fn tls_connect_string(&self) -> Option<String> {
        self.tls_port.as_ref().map(|port| port.address.to_string())
    }

    /// Returns the address of the plaintext client port.
    pub fn address(&self) -> SocketAddr {
        self.port.address
    }

    /// Returns the server's directory, which contains `zoo.cfg`, `data` and `server.log`.
    pub fn folder(&self) -> &Path {
        &self.directory
    }

    /// Returns the id of the server's process, or `None` if the server is stopped.
    pub fn process_id(&self) -> Option<u32> {
        self.supervisor.send_command("status").ok()?
    }

    /// Kills the server's process with SIGKILL, to simulate a crash. The server's data is retained.
    pub fn stop(&self) -> io::Result<()> {
        self.supervisor.send_command("stop").map(drop)
    }

    /// Stops the server if it is running, starts it with the same port and data, and waits until it
    /// accepts clients.
    ///
    /// A member of a cluster accepts clients only when there is a quorum, so use
    /// [`launch`](Self::launch) to start several stopped members.
    pub async fn restart(&self) -> io::Result<()> {
        self.stop()?;
        self.launch()?;
        self.serving().await
    }

    /// Starts the server if it is stopped, without waiting until it accepts clients.
    pub fn launch(&self) -> io::Result<()> {
        self.supervisor.send_command("start").map(drop)
    }

    /// Waits until the server accepts clients.
    ///
    /// # Errors
    /// Fails if the server's process is not running, or if the server does not accept clients
    /// within 60 seconds. The error message includes `server.log`.
    pub async fn serving(&self) -> io::Result<()> {
        let started_at = Instant::now();
        while self.mode().await.is_none() {
            let is_stopped = self.process_id().is_none();
            if is_stopped || started_at.elapsed() > START_TIMEOUT {
                let cause = if is_stopped {
                    "the server process is not running".into()
                } else {
                    format!("timed out after {START_TIMEOUT:?}")
                };
                let server_log =
                    fs::read_to_string(self.directory.join("server.log")).unwrap_or_default();
                return Err(io::Error::other(format!(
                    "the server at {} did not start ({cause}); server.log:\n{server_log}",
                    self.address()
                )));
            }
            sleep(START_POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// Returns the server's mode (`standalone`, `leader`, `follower`, `observer` or `read-only`),
    /// or `None` while the server does not accept clients.
    pub async fn mode(&self) -> Option<String> {
        let response = self.command("srvr").await.ok()?;
        response
            .lines()
            .find_map(|line| line.strip_prefix("Mode: "))
            .map(String::from)
    }

    /// Sends the four-letter `command`, such as `mntr` or `wchp`, and returns the response.
    ///
    /// # Errors
    /// Fails if the connection fails, or with [`io::ErrorKind::TimedOut`] after 5 seconds.
    pub async fn command(&self, command: &str) -> io::Result<String> {
        let execute_command = async {
            let mut stream = TcpStream::connect(self.address()).await?;
            stream.write_all(command.as_bytes()).await?;
            let mut response = String::new();
            stream.read_to_string(&mut response).await.map(|_| response)
        };
        timeout(COMMAND_TIMEOUT, execute_command)
            .await
            .map_err(|_| {
                let message = format!(
                    "command {command:?} to {} timed out after {COMMAND_TIMEOUT:?}",
                    self.address()
                );
                io::Error::new(io::ErrorKind::TimedOut, message)
            })?
    }

    /// Ends the current session of `client` on the server, and waits until `client` has detected
    /// the end of the session.
    ///
    /// The server deletes the session's ephemeral nodes immediately, before `client` can be
    /// notified. This method therefore simulates an operator who closes the session, not a session
    /// timeout.
    ///
    /// `client` may report `Suspended` and reconnect once or twice before it reports `Lost`. The
    /// server occasionally ignores the handshake of such a reconnect, and this method then takes an
    /// eighth of the session timeout.
    #[doc(alias = "KillSession")]
    pub async fn expire_session(&self, client: &Curator) -> io::Result<()> {
        expiry::expire_session(self.address(), client).await
    }
}
