//! Reserves loopback ports, so that a port remains available while its server is stopped.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::ops::Range;

/// The ports that can be reserved. The range is below the ephemeral ports, which the operating
/// system assigns to outgoing connections.
const PORT_RANGE: Range<u16> = 12_000..32_000;
const MAX_BIND_ATTEMPTS: usize = 1000;

/// A reserved TCP port. The reservation is a bound UDP socket with the same port number, which
/// prevents other test processes from reserving the port.
#[derive(Debug)]
pub(crate) struct ReservedPort {
    pub address: SocketAddr,
    _udp_socket: UdpSocket,
}

impl ReservedPort {
    pub fn reserve_random_port() -> io::Result<Self> {
        let mut rng = fastrand::Rng::new();
        let try_reserve_port = |_| {
            let address = SocketAddr::from((Ipv4Addr::LOCALHOST, rng.u16(PORT_RANGE)));
            let udp_socket = UdpSocket::bind(address).ok()?;
            TcpListener::bind(address).is_ok().then_some(Self {
                address,
                _udp_socket: udp_socket,
            })
        };
        (0..MAX_BIND_ATTEMPTS)
            .find_map(try_reserve_port)
            .ok_or_else(|| {
                io::Error::other(format!(
                    "cannot reserve a loopback port in {PORT_RANGE:?} after {MAX_BIND_ATTEMPTS} \
                 attempts"
                ))
            })
    }
}
