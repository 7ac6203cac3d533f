//! Parses the parts of ZooKeeper's client protocol that are needed to count and filter requests.

/// A request that passes through a [`FaultyLink`](crate::FaultyLink).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Request {
    /// The requested operation.
    pub operation: Operation,
    /// The node's full path on the server. For a transaction, `path` is the path of the first
    /// operation. `path` is empty for a ping and for [`Operation::Other`].
    pub path: String,
    /// The request's id. The client numbers a connection's requests from 1. Pings have a negative
    /// xid.
    pub(crate) xid: i32,
    pub(crate) is_watch_removal: bool,
}

/// The operation of a [`Request`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Operation {
    /// Creates a node, in any create mode.
    Create,
    /// Deletes a node.
    Delete,
    /// Reads a node's stat.
    Exists,
    /// Reads a node's data.
    GetData,
    /// Writes a node's data.
    SetData,
    /// Lists a node's children.
    GetChildren,
    /// Runs a transaction (ZooKeeper's `multi`).
    Transaction,
    /// Keeps the session alive: a ping, or an `exists` request or a transaction on the path `/`.
    Heartbeat,
    /// Any other operation.
    Other,
}

/// The xid of a frame that contains a watch event.
pub(super) const EVENT_XID: i32 = -1;

/// The size in bytes of the length field that precedes a frame or a string.
const LENGTH_PREFIX_SIZE: usize = 4;
const XID_OFFSET: usize = LENGTH_PREFIX_SIZE;
const OPCODE_OFFSET: usize = XID_OFFSET + size_of::<i32>();
const PATH_OFFSET: usize = OPCODE_OFFSET + size_of::<i32>();
/// The offset of a transaction's first path, which follows the 9-byte header of its operation.
const TRANSACTION_PATH_OFFSET: usize = PATH_OFFSET + 9;

/// The offset of a response's error code, which follows the xid and the zxid.
const ERROR_CODE_OFFSET: usize = OPCODE_OFFSET + size_of::<i64>();
/// `THROTTLEDOP` in ZooKeeper's `KeeperException.Code`.
const THROTTLED_CODE: i32 = -127;

/// The request types in ZooKeeper's `ZooDefs.OpCode`.
mod opcode {
    pub const CREATE: i32 = 1;
    pub const DELETE: i32 = 2;
    pub const EXISTS: i32 = 3;
    pub const GET_DATA: i32 = 4;
    pub const SET_DATA: i32 = 5;
    pub const GET_CHILDREN: i32 = 8;
    pub const PING: i32 = 11;
    pub const GET_CHILDREN2: i32 = 12;
    pub const MULTI: i32 = 14;
    pub const CREATE2: i32 = 15;
    pub const REMOVE_WATCHES: i32 = 18;
    pub const CREATE_CONTAINER: i32 = 19;
    pub const CREATE_TTL: i32 = 21;
}

fn read_i32(frame: &[u8], offset: usize) -> Option<i32> {
    Some(i32::from_be_bytes(*frame.get(offset..)?.first_chunk()?))
}

/// Returns the size of the first frame in `bytes`, including its length prefix, or `None` if the
/// frame is incomplete.
pub(super) fn parse_frame_size(bytes: &[u8]) -> Option<usize> {
    Some(LENGTH_PREFIX_SIZE + usize::try_from(read_i32(bytes, 0)?).ok()?)
        .filter(|&frame_size| frame_size <= bytes.len())
}

/// Returns the xid of `frame`. A response has the same xid as its request.
pub(super) fn parse_xid(frame: &[u8]) -> i32 {
    read_i32(frame, XID_OFFSET).unwrap_or_default()
}

/// Returns an `exists` request for `/`, without a watch, that has the xid of `request_frame`.
pub(super) fn create_substitute_request(request_frame: &[u8]) -> Vec<u8> {
    let fields = [parse_xid(request_frame), opcode::EXISTS, 1].map(i32::to_be_bytes);
    create_frame(&[fields.as_flattened(), b"/\0"].concat())
}

/// Returns `response_frame` without its body, and with the error code `THROTTLED_CODE`.
pub(super) fn create_throttled_response(response_frame: &[u8]) -> Vec<u8> {
    let xid_and_zxid = &response_frame[XID_OFFSET..ERROR_CODE_OFFSET];
    create_frame(&[xid_and_zxid, &THROTTLED_CODE.to_be_bytes()].concat())
}

fn create_frame(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_be_bytes(), body].concat()
}

impl Request {
    pub(super) fn from_frame(frame: &[u8]) -> Self {
        let (operation, path_offset) = match read_i32(frame, OPCODE_OFFSET).unwrap_or_default() {
            opcode::CREATE | opcode::CREATE2 | opcode::CREATE_CONTAINER | opcode::CREATE_TTL => {
                (Operation::Create, PATH_OFFSET)
            }
            opcode::DELETE => (Operation::Delete, PATH_OFFSET),
            opcode::EXISTS => (Operation::Exists, PATH_OFFSET),
            opcode::GET_DATA => (Operation::GetData, PATH_OFFSET),
            opcode::SET_DATA => (Operation::SetData, PATH_OFFSET),
            opcode::GET_CHILDREN | opcode::GET_CHILDREN2 => (Operation::GetChildren, PATH_OFFSET),
            opcode::PING => (Operation::Heartbeat, frame.len()),
            opcode::MULTI => (Operation::Transaction, TRANSACTION_PATH_OFFSET),
            _ => (Operation::Other, frame.len()),
        };
        let path_length =
            read_i32(frame, path_offset).and_then(|path_length| usize::try_from(path_length).ok());
        let path = path_length
            .and_then(|path_length| {
                frame
                    .get(path_offset + LENGTH_PREFIX_SIZE..)?
                    .get(..path_length)
            })
            .unwrap_or_default();
        let is_heartbeat =
            path == b"/" && matches!(operation, Operation::Exists | Operation::Transaction);
        let operation = if is_heartbeat {
            Operation::Heartbeat
        } else {
            operation
        };
        Self {
            operation,
            path: String::from_utf8_lossy(path).into(),
            xid: parse_xid(frame),
            is_watch_removal: read_i32(frame, OPCODE_OFFSET) == Some(opcode::REMOVE_WATCHES),
        }
    }
}
