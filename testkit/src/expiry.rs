//! Ends a client's session by connecting with the session's credentials and sending `closeSession`.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use zk_curator::Curator;
use zk_curator::session::Session;

/// A `closeSession` request: the frame length, an xid and the opcode.
const CLOSE_SESSION_FRAME: [i32; 3] = [8, 1, -11];
const CLOSE_RETRY_DELAY: Duration = Duration::from_millis(200);
/// The time by which `expire_session` may exceed the session timeout before it fails.
const EXPIRY_TIMEOUT_MARGIN: Duration = Duration::from_secs(30);

pub(crate) async fn expire_session(server_address: SocketAddr, client: &Curator) -> io::Result<()> {
    let session = client.session().await.map_err(io::Error::other)?;
    // Send the connect request and `closeSession` in one write. `client` reconnects immediately,
    // and the server would then close `stream` before a separate `closeSession` arrived.
    let request_frames = [
        capture_connect_request(&session).await?,
        CLOSE_SESSION_FRAME.map(i32::to_be_bytes).concat(),
    ]
    .concat();
    let close_session_with_retries = async {
        loop {
            let mut stream = TcpStream::connect(server_address).await?;
            stream.write_all(&request_frames).await?;
            let _ = stream.read_to_end(&mut Vec::new()).await;
            if timeout(CLOSE_RETRY_DELAY, session.ended()).await.is_ok() {
                return Ok(());
            }
        }
    };
    let expiry_timeout = session.timeout() + EXPIRY_TIMEOUT_MARGIN;
    timeout(expiry_timeout, close_session_with_retries)
        .await
        .map_err(|_| {
            let message = format!(
                "expiring the session on {server_address} timed out after {expiry_timeout:?}"
            );
            io::Error::new(io::ErrorKind::TimedOut, message)
        })?
}

/// Returns the connect request frame that resumes `session`. `zookeeper_client` does not expose the
/// session password, so this function connects a `zookeeper_client::Client` to a temporary loopback
/// listener and records the frame.
async fn capture_connect_request(session: &Session) -> io::Result<Vec<u8>> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let listener_address = listener.local_addr()?.to_string();
    let connector = zookeeper_client::Client::connector().with_session(session.credentials());
    let read_frame = async {
        let (mut stream, _) = listener.accept().await?;
        let frame_length = stream.read_u32().await?;
        let mut frame = frame_length.to_be_bytes().to_vec();
        stream
            .take(frame_length.into())
            .read_to_end(&mut frame)
            .await
            .map(|_| frame)
    };
    tokio::select! {
        frame = read_frame => frame,
        _ = connector.with_session_timeout(session.timeout()).connect(&listener_address) => {
            let message = format!(
                "cannot capture the session's connect request within the session timeout ({:?})",
                session.timeout()
            );
            Err(io::Error::new(io::ErrorKind::TimedOut, message))
        }
    }
}
