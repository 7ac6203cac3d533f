//! Resolves a server list to addresses, in a thread pool, and caches the results.
//!
//! A connection attempt uses the cached addresses if a lookup exceeds the `timeout` of
//! `refresh_addresses`, because a resolver can block for longer than the session timeout.

use std::fmt;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::servers::{Protocol, Server, Servers};
use crate::clock;
use crate::thread_pool::spawn_blocking;

/// One server to connect to. `Display` prints the format that `zookeeper-client` parses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    server: Arc<Server>,
    /// `None` with TLS, because `zookeeper-client` verifies the certificate against the address
    /// string that it receives. A host name is then one server, which `zookeeper-client` resolves.
    socket_address: Option<SocketAddr>,
}

impl Address {
    #[cfg(feature = "sasl-gssapi")]
    pub(super) fn host_name(&self) -> &str {
        &self.server.host
    }

    /// Returns the socket addresses. Blocks on name resolution if `socket_address` is `None` and
    /// the server has a host name.
    pub(super) fn resolve_socket_addresses(&self) -> Vec<SocketAddr> {
        match self.socket_address {
            Some(socket_address) => vec![socket_address],
            None => look_up_server(&self.server),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.socket_address {
            Some(socket_address) => socket_address.fmt(f),
            None => self.server.fmt(f),
        }
    }
}

fn look_up_server(server: &Server) -> Vec<SocketAddr> {
    (&*server.host, server.port)
        .to_socket_addrs()
        .inspect_err(|error| tracing::debug!(%server, %error, "name lookup failed"))
        .map_or_default(Iterator::collect)
}

/// The latest known addresses of a server list.
pub(crate) struct AddressCache {
    servers: Servers,
    entries: watch::Sender<Vec<ServerEntry>>,
}

struct ServerEntry {
    server: Arc<Server>,
    addresses: Vec<Option<SocketAddr>>,
    lookup_state: LookupState,
}

#[derive(PartialEq)]
enum LookupState {
    NotNeeded,
    Idle,
    Running,
}

impl AddressCache {
    pub fn new(servers: Servers) -> Arc<Self> {
        let create_entry = |server: &Server| {
            let (addresses, lookup_state) = match server.host.parse::<IpAddr>() {
                _ if server.protocol == Protocol::Tls => (vec![None], LookupState::NotNeeded),
                Ok(ip) => (vec![Some((ip, server.port).into())], LookupState::NotNeeded),
                Err(_) => (Vec::new(), LookupState::Idle),
            };
            ServerEntry {
                server: Arc::new(server.clone()),
                addresses,
                lookup_state,
            }
        };
        let entries = watch::Sender::new(servers.entries.iter().map(create_entry).collect());
        Arc::new(Self { servers, entries })
    }

    pub fn servers(&self) -> &Servers {
        &self.servers
    }

    /// Returns the known addresses in random order, which distributes clients across the servers.
    pub fn list_addresses(&self) -> Vec<Address> {
        let mut addresses = Vec::new();
        for entry in self.entries.borrow().iter() {
            addresses.extend(entry.addresses.iter().map(|&socket_address| Address {
                server: entry.server.clone(),
                socket_address,
            }));
        }
        fastrand::shuffle(&mut addresses);
        addresses
    }

    /// Looks up each host name again, and waits at most `timeout` for the results. A stale address
    /// can be unresponsive, or belong to another ensemble.
    pub async fn refresh_addresses(self: &Arc<Self>, timeout: Duration) {
        self.start_lookups();
        let is_lookup_finished = |entry: &ServerEntry| entry.lookup_state != LookupState::Running;
        let mut entries_receiver = self.entries.subscribe();
        let _ = clock::timeout(
            timeout,
            entries_receiver.wait_for(|entries| entries.iter().all(is_lookup_finished)),
        )
        .await;
    }

    /// Starts a lookup of each host name, unless its previous lookup is still running.
    fn start_lookups(self: &Arc<Self>) {
        self.entries.send_modify(|entries| {
            for (index, entry) in entries.iter_mut().enumerate() {
                if entry.lookup_state == LookupState::Idle {
                    entry.lookup_state = LookupState::Running;
                    let cache = self.clone();
                    let server = entry.server.clone();
                    spawn_blocking(move || cache.record_lookup(index, look_up_server(&server)))
                        .detach();
                }
            }
        });
    }

    /// Stores `addresses` in the entry at `index`. If `addresses` is empty, the lookup has failed
    /// and the entry retains its previous addresses, so that a resolver outage does not end a
    /// session.
    fn record_lookup(&self, index: usize, addresses: Vec<SocketAddr>) {
        self.entries.send_modify(|entries| {
            entries[index].lookup_state = LookupState::Idle;
            if !addresses.is_empty() {
                entries[index].addresses = addresses.into_iter().map(Some).collect();
            }
        });
    }
}
