//! Implements [`FaultyLink`], a TCP proxy that injects faults between a client and a server.

mod inspector;
mod protocol;
mod relay;

use std::collections::HashMap;
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io, thread};

use parking_lot::{Condvar, Mutex};

use self::inspector::FrameInspector;
pub(crate) use self::inspector::{ProxyFault, RequestFilter};
pub use self::inspector::{Traffic, Trap};
pub use self::protocol::{Operation, Request};
use self::relay::{TO_CLIENT, TO_SERVER};

/// The direction of traffic through a [`FaultyLink`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the client to the server: requests.
    ToServer,
    /// From the server to the client: responses and watch events.
    ToClient,
    /// Both directions.
    Both,
}

/// A TCP proxy on a loopback port that forwards to a ZooKeeper server, and can delay, block or
/// reset its connections.
///
/// Connect the client under test to [`connect_string`](Self::connect_string). The proxy parses
/// ZooKeeper's frames, so TLS requires [`start_opaque_proxy`](Self::start_opaque_proxy). The proxy
/// has one [`Trap`] at a time: arming a fault replaces an earlier fault that has not matched a
/// request yet.
pub struct FaultyLink {
    address: SocketAddr,
    context: Arc<ProxyContext>,
}

#[derive(Clone, Copy)]
enum ProxyMode {
    /// Parses ZooKeeper's client protocol, to count requests and to trigger faults.
    Framed,
    /// Forwards bytes without parsing them, for connections between servers.
    Opaque,
}

struct ProxyContext {
    mode: ProxyMode,
    state: Mutex<ProxyState>,
    state_changed: Condvar,
}

#[derive(Default)]
struct ProxyState {
    one_way_delay: Duration,
    bytes_per_second: Option<NonZeroU64>,
    /// Whether traffic is blocked, indexed by `TO_SERVER` and `TO_CLIENT`.
    is_blocked: [bool; 2],
    is_refusing_connections: bool,
    is_closed: bool,
    /// The client socket and the server socket of each open connection, by connection id.
    connections: HashMap<u64, [Arc<TcpStream>; 2]>,
    inspector: FrameInspector,
}

impl FaultyLink {
    /// Starts a proxy to `server_address`, with no faults active.
    pub fn start(server_address: SocketAddr) -> io::Result<Self> {
        Self::start_listener(server_address, ProxyMode::Framed)
    }

    /// Starts a proxy to `server_address` that forwards bytes without parsing them, as a TLS port
    /// requires. The proxy counts no requests, and never triggers a [`Trap`].
    pub fn start_opaque_proxy(server_address: SocketAddr) -> io::Result<Self> {
        Self::start_listener(server_address, ProxyMode::Opaque)
    }

    fn start_listener(server_address: SocketAddr, mode: ProxyMode) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let context = Arc::new(ProxyContext {
            mode,
            state: Mutex::default(),
            state_changed: Condvar::new(),
        });
        let proxy = Self {
            address: listener.local_addr()?,
            context: context.clone(),
        };
        thread::Builder::new()
            .name("faulty-link".into())
            .spawn(move || {
                for (connection_id, client_socket) in (0..).zip(listener.incoming().flatten()) {
                    let ProxyState {
                        is_closed,
                        is_refusing_connections,
                        ..
                    } = *context.state.lock();
                    if is_closed {
                        return;
                    } else if !is_refusing_connections {
                        // If the connection to `server_address` fails, `client_socket` is closed,
                        // which signals the failure to the client.
                        let _ = relay::start_relay(
                            &context,
                            connection_id,
                            client_socket,
                            server_address,
                        );
                    }
                }
            })?;
        Ok(proxy)
    }

    /// Returns the proxy's address as a server list, for a client that connects through the proxy.
    pub fn connect_string(&self) -> String {
        self.address.to_string()
    }

    /// Returns the address that the proxy listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Delays all traffic by `one_way_delay` in each direction.
    pub fn set_delay(&self, one_way_delay: Duration) {
        self.context.state.lock().one_way_delay = one_way_delay;
    }

    /// Limits each direction of each connection to `bytes_per_second`. Zero removes the limit.
    pub fn set_bandwidth(&self, bytes_per_second: u64) {
        self.context.state.lock().bytes_per_second = NonZeroU64::new(bytes_per_second);
    }

    /// Closes the open connections with a TCP reset. Clients can reconnect immediately.
    pub fn reset(&self) {
        for socket in self
            .context
            .state
            .lock()
            .connections
            .drain()
            .flat_map(|(_, sockets)| sockets)
        {
            // `Shutdown::Read` wakes the reader thread without sending a FIN. With a linger time of
            // zero, closing the last handle then sends a TCP reset.
            let _ = socket2::SockRef::from(&*socket).set_linger(Some(Duration::ZERO));
            let _ = socket.shutdown(Shutdown::Read);
        }
        self.context.state_changed.notify_all();
    }

    /// Closes every new connection immediately, until [`heal`](Self::heal) is called. Open
    /// connections are not affected.
    pub fn refuse_connections(&self) {
        self.context.state.lock().is_refusing_connections = true;
    }

    /// Resets the open connections, and closes new connections until [`heal`](Self::heal) is
    /// called.
    pub fn cut(&self) {
        self.refuse_connections();
        self.reset();
    }

    /// Blocks traffic in `direction` on every connection until [`heal`](Self::heal) is called, as a
    /// network partition does: neither endpoint receives an error. `direction` replaces the
    /// direction of an earlier call.
    pub fn silence(&self, direction: Direction) {
        let is_blocked = &mut self.context.state.lock().is_blocked;
        is_blocked[TO_SERVER] = direction != Direction::ToClient;
        is_blocked[TO_CLIENT] = direction != Direction::ToServer;
        self.context.state_changed.notify_all();
    }

    /// Unblocks both directions, accepts new connections again, and cancels any [`Trap`]. The bytes
    /// that were buffered while traffic was blocked are delivered.
    pub fn heal(&self) {
        self.context.state.lock().inspector.disarm_faults();
        self.unblock_traffic();
    }

    /// Like `heal`, but keeps the armed faults.
    pub(crate) fn unblock_traffic(&self) {
        let mut state = self.context.state.lock();
        state.is_blocked = [false; 2];
        state.is_refusing_connections = false;
        self.context.state_changed.notify_all();
    }

    /// Closes the connection instead of forwarding the next request for which `filter` returns
    /// true.
    pub fn drop_request(&self, filter: impl FnMut(&Request) -> bool + Send + 'static) -> Trap {
        self.arm_single_fault(ProxyFault::DropRequest, Box::new(filter))
    }

    /// Forwards the next request for which `filter` returns true, so that the server applies the
    /// request, and closes the connection instead of forwarding the response.
    pub fn drop_reply(&self, filter: impl FnMut(&Request) -> bool + Send + 'static) -> Trap {
        self.arm_single_fault(ProxyFault::DropResponse, Box::new(filter))
    }

    /// Forwards the response to the next request for which `filter` returns true, and then blocks
    /// traffic in both directions, as [`silence`](Self::silence) does.
    pub fn silence_after_reply(
        &self,
        filter: impl FnMut(&Request) -> bool + Send + 'static,
    ) -> Trap {
        self.arm_single_fault(ProxyFault::BlockAfterResponse, Box::new(filter))
    }

    /// Responds to the next request for which `filter` returns true as a throttling server does:
    /// the request is not applied, and the connection stays open.
    pub fn throttle_request(&self, filter: impl FnMut(&Request) -> bool + Send + 'static) -> Trap {
        self.arm_single_fault(ProxyFault::Throttle, Box::new(filter))
    }

    fn arm_single_fault(&self, fault: ProxyFault, filter: RequestFilter) -> Trap {
        self.arm_faults([(fault, filter)]).remove(0)
    }

    /// Replaces the armed faults by `faults`, which are injected sequentially.
    pub(crate) fn arm_faults(
        &self,
        faults: impl IntoIterator<Item = (ProxyFault, RequestFilter)>,
    ) -> Vec<Trap> {
        self.context.state.lock().inspector.arm_faults(faults)
    }

    /// Returns the traffic counts since the previous call, and resets the counts to zero.
    pub fn take_traffic(&self) -> Traffic {
        self.context.state.lock().inspector.take_traffic()
    }

    /// Returns the number of open connections.
    pub fn connections(&self) -> usize {
        self.context.state.lock().connections.len()
    }
}

impl Drop for FaultyLink {
    fn drop(&mut self) {
        self.context.state.lock().is_closed = true;
        self.cut();
        // Wake the listener thread from `accept`, so that the thread reads `is_closed` and exits.
        let _ = TcpStream::connect(self.address);
    }
}

impl fmt::Debug for FaultyLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FaultyLink").field(&self.address).finish()
    }
}
