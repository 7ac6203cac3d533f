//! Disables Nagle's algorithm on the client's socket.
//!
//! `zookeeper-client` neither sets `TCP_NODELAY` nor exposes its socket, and without the option a
//! second small request waits for the response to the first request. This module therefore sets the
//! option on each of the process's file descriptors whose peer is the connected server. Errors are
//! ignored, because only latency depends on `TCP_NODELAY`.
#![allow(unsafe_code)]

use std::net::SocketAddr;

use super::Address;
use crate::thread_pool::{Task, spawn_blocking};

/// Sets `TCP_NODELAY` for `address` in a thread pool, because a process can have many descriptors.
/// The caller must detach or await the returned task.
pub(crate) fn enable_nodelay(address: &Address) -> Task<()> {
    let address = address.clone();
    spawn_blocking(move || enable_nodelay_for_peers(&address.resolve_socket_addresses()))
}

#[cfg(unix)]
fn enable_nodelay_for_peers(peer_addresses: &[SocketAddr]) {
    use std::os::fd::{BorrowedFd, RawFd};

    use rustix::net::{getpeername, sockopt::set_tcp_nodelay};

    let descriptor_entries = std::fs::read_dir("/dev/fd").into_iter().flatten().flatten();
    for raw_descriptor in
        descriptor_entries.filter_map(|entry| entry.file_name().to_str()?.parse::<RawFd>().ok())
    {
        // SAFETY: `raw_descriptor` is not negative, and the descriptor is neither closed,
        // duplicated, read nor written. If its owner closes the descriptor concurrently,
        // `getpeername` and `set_tcp_nodelay` fail. If the descriptor number is reused between the
        // two calls, Nagle's algorithm is disabled on another socket, which changes none of that
        // socket's data.
        let descriptor = unsafe { BorrowedFd::borrow_raw(raw_descriptor) };
        let peer = getpeername(descriptor)
            .ok()
            .flatten()
            .and_then(|peer| SocketAddr::try_from(peer).ok());
        if peer.is_some_and(|peer| peer_addresses.contains(&peer)) {
            let _ = set_tcp_nodelay(descriptor, true);
        }
    }
}

#[cfg(not(unix))]
fn enable_nodelay_for_peers(_peer_addresses: &[SocketAddr]) {}
