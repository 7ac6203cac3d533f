//! Runs an ensemble of test servers, with proxies on their quorum connections.

use std::time::Duration;
use std::{fs, io};

use futures::future::try_join_all;
use tokio::time::{sleep, timeout};
use zk_curator::Curator;

use crate::port::ReservedPort;
use crate::{Direction, FaultyLink, ServerOptions, TestingServer};

const VOTER_COUNT: usize = 3;
const ELECTION_TIMEOUT: Duration = Duration::from_secs(60);
const LEADER_POLL_INTERVAL: Duration = Duration::from_millis(25);

/// An ensemble of three real ZooKeeper servers, with the indices 0 to 2, and optional observers.
#[derive(Debug)]
pub struct TestingCluster {
    servers: Vec<TestingServer>,
    quorum_proxies: Vec<QuorumProxy>,
    _peer_ports: Vec<PeerPorts>,
}

/// The proxy through which the server at `source_index` connects to the quorum port of the server
/// at `target_index`. Each ordered pair of servers has one proxy.
#[derive(Debug)]
struct QuorumProxy {
    source_index: usize,
    target_index: usize,
    proxy: FaultyLink,
}

/// The ports on which a server listens for the other servers.
#[derive(Debug)]
struct PeerPorts {
    quorum_port: ReservedPort,
    election_port: ReservedPort,
}

impl TestingCluster {
    /// Starts the ensemble with the default [`ServerOptions`], and waits until every server accepts
    /// clients.
    pub async fn start() -> io::Result<Self> {
        Self::start_with(ServerOptions::default()).await
    }

    /// Starts the ensemble with `options` on each server, and waits until every server accepts
    /// clients.
    pub async fn start_with(options: ServerOptions) -> io::Result<Self> {
        Self::start_with_observers(options, 0).await
    }

    /// Starts the ensemble as [`start_with`](Self::start_with) does, and adds `observer_count`
    /// servers that do not vote. The indices of the observers start at 3.
    pub async fn start_with_observers(
        options: ServerOptions,
        observer_count: usize,
    ) -> io::Result<Self> {
        let server_count = VOTER_COUNT + observer_count;
        let get_peer_type = |server_index| match server_index {
            ..VOTER_COUNT => "participant",
            _ => "observer",
        };
        let peer_ports = (0..server_count)
            .map(|_| {
                Ok(PeerPorts {
                    quorum_port: ReservedPort::reserve_random_port()?,
                    election_port: ReservedPort::reserve_random_port()?,
                })
            })
            .collect::<io::Result<Vec<_>>>()?;
        let mut servers = Vec::new();
        let mut quorum_proxies = Vec::new();
        for source_index in 0..server_count {
            let mut options = options
                .clone()
                .setting("peerType", get_peer_type(source_index));
            for (
                target_index,
                PeerPorts {
                    quorum_port,
                    election_port,
                },
            ) in peer_ports.iter().enumerate()
            {
                let mut quorum_address = quorum_port.address;
                if source_index != target_index {
                    let proxy = FaultyLink::start_opaque_proxy(quorum_address)?;
                    quorum_address = proxy.address();
                    quorum_proxies.push(QuorumProxy {
                        source_index,
                        target_index,
                        proxy,
                    });
                }
                options = options.setting(
                    &format!("server.{}", target_index + 1),
                    format!(
                        "{quorum_address}:{}:{}",
                        election_port.address.port(),
                        get_peer_type(target_index)
                    ),
                );
            }
            let server = TestingServer::create_stopped_server(options).await?;
            fs::write(
                server.folder().join("data/myid"),
                (source_index + 1).to_string(),
            )?;
            servers.push(server);
        }
        let cluster = Self {
            servers,
            quorum_proxies,
            _peer_ports: peer_ports,
        };
        cluster.restore().await?;
        Ok(cluster)
    }

    /// Returns the comma-separated addresses of all servers, for [`Curator::builder`].
    pub fn connect_string(&self) -> String {
        self.servers
            .iter()
            .map(TestingServer::connect_string)
            .collect::<Vec<_>>()
            .join(",")
    }

    /// Returns the servers in index order, so that a test can stop, restart or connect to each
    /// server.
    #[doc(alias = "getInstances", alias = "killServer", alias = "restartServer")]
    pub fn servers(&self) -> &[TestingServer] {
        &self.servers
    }

    /// Returns the index of the leader in [`servers`](Self::servers). If there is no leader, waits
    /// for an election.
    ///
    /// # Errors
    /// [`io::ErrorKind::TimedOut`] if no leader is elected within 60 seconds.
    pub async fn leader(&self) -> io::Result<usize> {
        let poll_for_leader = async {
            loop {
                for (index, server) in self.servers.iter().enumerate() {
                    if server.mode().await.as_deref() == Some("leader") {
                        return index;
                    }
                }
                sleep(LEADER_POLL_INTERVAL).await;
            }
        };
        timeout(ELECTION_TIMEOUT, poll_for_leader)
            .await
            .map_err(|_| {
                let message = format!(
                    "the ensemble {} elected no leader within {ELECTION_TIMEOUT:?}",
                    self.connect_string()
                );
                io::Error::new(io::ErrorKind::TimedOut, message)
            })
    }

    /// Partitions the follower at `server_index` from its leader until [`restore`](Self::restore)
    /// is called, by blocking the follower's quorum traffic without closing any connection. The
    /// follower continues to serve its clients' reads until its `syncLimit` has elapsed.
    pub fn isolate(&self, server_index: usize) {
        for quorum_proxy in &self.quorum_proxies {
            if [quorum_proxy.source_index, quorum_proxy.target_index].contains(&server_index) {
                quorum_proxy.proxy.silence(Direction::Both);
            }
        }
    }

    /// Blocks one `direction` of the quorum traffic of the follower at `server_index`, as
    /// [`FaultyLink::silence`] does. The follower is the client of its leader.
    pub fn block_follower(&self, server_index: usize, direction: Direction) {
        for quorum_proxy in &self.quorum_proxies {
            if quorum_proxy.source_index == server_index {
                quorum_proxy.proxy.silence(direction);
            }
        }
    }

    /// Ends every partition from [`isolate`](Self::isolate) or
    /// [`block_follower`](Self::block_follower), starts the stopped servers, and waits until
    /// every server accepts clients.
    pub async fn restore(&self) -> io::Result<()> {
        self.quorum_proxies
            .iter()
            .for_each(|quorum_proxy| quorum_proxy.proxy.heal());
        self.servers.iter().try_for_each(TestingServer::launch)?;
        try_join_all(self.servers.iter().map(TestingServer::serving))
            .await
            .map(drop)
    }

    /// Ends the current session of `client` on the leader. See [`TestingServer::expire_session`].
    pub async fn expire_session(&self, client: &Curator) -> io::Result<()> {
        self.servers[self.leader().await?]
            .expire_session(client)
            .await
    }
}
