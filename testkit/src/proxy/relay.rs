//! Forwards the bytes of one proxied connection. Each direction has a reader thread and a writer
//! thread, because an async runtime's timer is too coarse for a 1 ms delay.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::num::NonZeroU64;
use std::ops::ControlFlow;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use super::inspector::ProxyFault;
use super::{ProxyContext, ProxyMode, ProxyState, protocol};

/// The index of the client-to-server direction in `ProxyState::is_blocked`.
pub(super) const TO_SERVER: usize = 0;
/// The index of the server-to-client direction in `ProxyState::is_blocked`.
pub(super) const TO_CLIENT: usize = 1;
const QUORUM_CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const CONNECT_RETRY_DELAY: Duration = Duration::from_millis(10);
const READ_BUFFER_SIZE: usize = 16 * 1024;
const RATE_LIMITED_WRITE_SIZE: usize = 64 * 1024;

struct DelayedChunk {
    deliver_at: Instant,
    bytes: Vec<u8>,
    /// Whether the direction was blocked when the chunk arrived. A chunk that was already in flight
    /// when the direction became blocked is still delivered.
    arrived_while_blocked: bool,
    closes_connection: bool,
}

#[derive(Clone)]
struct RelayDirection {
    context: Arc<ProxyContext>,
    connection_id: u64,
    direction_index: usize,
    source_socket: Arc<TcpStream>,
    destination_socket: Arc<TcpStream>,
}

pub(super) fn start_relay(
    context: &Arc<ProxyContext>,
    connection_id: u64,
    client_socket: TcpStream,
    server_address: SocketAddr,
) -> io::Result<()> {
    let sockets = [
        Arc::new(client_socket),
        Arc::new(connect_to_server(context, server_address)?),
    ];
    sockets
        .iter()
        .try_for_each(|socket| socket.set_nodelay(true))?;
    let mut state = context.state.lock();
    if state.is_refusing_connections {
        return Ok(());
    }
    state.connections.insert(connection_id, sockets.clone());
    for direction_index in [TO_SERVER, TO_CLIENT] {
        let source_socket = sockets[direction_index].clone();
        let destination_socket = sockets[1 - direction_index].clone();
        let reader = RelayDirection {
            context: context.clone(),
            connection_id,
            direction_index,
            source_socket,
            destination_socket,
        };
        let writer = reader.clone();
        let (sender, receiver) = mpsc::channel();
        thread::Builder::new().spawn(move || reader.read_chunks(&sender))?;
        thread::Builder::new().spawn(move || writer.write_chunks(&receiver))?;
    }
    Ok(())
}

/// Connects to `server_address`. In `ProxyMode::Opaque`, retries for `QUORUM_CONNECT_TIMEOUT`. A
/// follower retries if a new leader is not listening yet, but not if the follower's connection is
/// accepted and then closed. The proxy has already accepted that connection, so the proxy must
/// retry instead of the follower.
fn connect_to_server(context: &ProxyContext, server_address: SocketAddr) -> io::Result<TcpStream> {
    let retry_timeout = match context.mode {
        ProxyMode::Framed => Duration::ZERO,
        ProxyMode::Opaque => QUORUM_CONNECT_TIMEOUT,
    };
    let deadline = Instant::now() + retry_timeout;
    loop {
        match TcpStream::connect(server_address) {
            Err(_) if Instant::now() < deadline => thread::sleep(CONNECT_RETRY_DELAY),
            result => return result,
        }
    }
}

impl RelayDirection {
    fn read_chunks(&self, sender: &mpsc::Sender<DelayedChunk>) {
        let mut read_buffer = vec![0; READ_BUFFER_SIZE];
        let mut buffered_bytes = Vec::new();
        let mut is_handshake = true;
        loop {
            let read_size = (&*self.source_socket).read(&mut read_buffer).unwrap_or(0);
            let received_at = Instant::now();
            buffered_bytes.extend_from_slice(&read_buffer[..read_size]);

            let mut state = self.context.state.lock();
            let mut chunk = DelayedChunk {
                deliver_at: received_at + state.one_way_delay,
                bytes: Vec::new(),
                arrived_while_blocked: state.is_blocked[self.direction_index],
                closes_connection: false,
            };
            if let ProxyMode::Opaque = self.context.mode {
                chunk.bytes = std::mem::take(&mut buffered_bytes);
            }
            let mut parsed_size = 0;
            while let Some(frame_size) = protocol::parse_frame_size(&buffered_bytes[parsed_size..])
            {
                let frame = &buffered_bytes[parsed_size..parsed_size + frame_size];
                parsed_size += frame_size;
                let fault = match self.direction_index {
                    _ if std::mem::take(&mut is_handshake) => None,
                    TO_SERVER => state.inspector.inspect_request(self.connection_id, frame),
                    _ => state.inspector.inspect_response(self.connection_id, frame),
                };
                if self
                    .append_frame(&mut chunk, &mut state, frame, fault)
                    .is_break()
                {
                    break;
                }
            }
            drop(state);
            buffered_bytes.drain(..parsed_size);
            chunk.closes_connection |= read_size == 0;
            let closes_connection = chunk.closes_connection;
            if sender.send(chunk).is_err() || closes_connection {
                return;
            }
        }
    }

    /// Appends `frame` to `chunk`, as changed by `fault`. Returns `Break` if no later frame may be
    /// delivered with `chunk`.
    fn append_frame(
        &self,
        chunk: &mut DelayedChunk,
        state: &mut ProxyState,
        frame: &[u8],
        fault: Option<ProxyFault>,
    ) -> ControlFlow<()> {
        match fault {
            None => chunk.bytes.extend_from_slice(frame),
            Some(ProxyFault::Throttle) => chunk.bytes.extend(match self.direction_index {
                TO_SERVER => protocol::create_substitute_request(frame),
                _ => protocol::create_throttled_response(frame),
            }),
            Some(ProxyFault::BlockResponse) => {
                chunk.bytes.extend_from_slice(frame);
                chunk.arrived_while_blocked = true;
                state.is_blocked = [true; 2];
            }
            Some(ProxyFault::BlockAfterResponse) => {
                chunk.bytes.extend_from_slice(frame);
                state.is_blocked = [true; 2];
                return ControlFlow::Break(());
            }
            Some(ProxyFault::CloseAfterResponse) => {
                chunk.bytes.extend_from_slice(frame);
                chunk.closes_connection = true;
            }
            Some(ProxyFault::DropResponseAndRefuseConnections) => {
                state.is_refusing_connections = true;
                chunk.closes_connection = true;
            }
            Some(ProxyFault::DropRequest | ProxyFault::DropResponse) => {
                chunk.closes_connection = true
            }
        }
        match chunk.closes_connection {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        }
    }

    fn write_rate_limited_bytes(
        &self,
        bytes: &[u8],
        bytes_per_second: Option<NonZeroU64>,
    ) -> io::Result<()> {
        let Some(bytes_per_second) = bytes_per_second else {
            return (&*self.destination_socket).write_all(bytes);
        };
        let mut send_at = Instant::now();
        for segment in bytes.chunks(RATE_LIMITED_WRITE_SIZE) {
            send_at +=
                Duration::from_secs_f64(segment.len() as f64 / bytes_per_second.get() as f64);
            thread::sleep(send_at.saturating_duration_since(Instant::now()));
            (&*self.destination_socket).write_all(segment)?;
        }
        Ok(())
    }

    fn write_chunks(&self, receiver: &mpsc::Receiver<DelayedChunk>) {
        for chunk in receiver {
            thread::sleep(chunk.deliver_at.saturating_duration_since(Instant::now()));
            let mut state = self.context.state.lock();
            // A blocked direction delays both the data and the end of the stream, as TCP does until
            // a partition ends.
            while state.connections.contains_key(&self.connection_id)
                && state.is_blocked[self.direction_index]
                && chunk.arrived_while_blocked
            {
                self.context.state_changed.wait(&mut state);
            }
            if !state.connections.contains_key(&self.connection_id) {
                return;
            }
            let bytes_per_second = state.bytes_per_second;
            drop(state);
            if self
                .write_rate_limited_bytes(&chunk.bytes, bytes_per_second)
                .is_err()
                || chunk.closes_connection
            {
                break;
            }
        }
        for socket in self
            .context
            .state
            .lock()
            .connections
            .remove(&self.connection_id)
            .into_iter()
            .flatten()
        {
            let _ = socket.shutdown(Shutdown::Both);
        }
        self.context.state_changed.notify_all();
    }
}
