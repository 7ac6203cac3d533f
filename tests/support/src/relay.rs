//! A TCP relay with two features that `FaultyLink` does not support: a configurable listen
//! address, and modification of the connect request.

use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};

/// Binds `listen_address` and returns the bound address. A task forwards each accepted connection
/// to `target_address` until the runtime shuts down. `edit_request` may change the body of each
/// connect request.
pub async fn spawn_relay(
    listen_address: SocketAddr,
    target_address: SocketAddr,
    edit_request: fn(&mut [u8]),
) -> SocketAddr {
    let listener = TcpListener::bind(listen_address).await.unwrap();
    let bound_address = listener.local_addr().unwrap();
    let relay_connection = async move |mut client_stream: TcpStream| {
        let mut request = vec![0; client_stream.read_u32().await? as usize];
        client_stream.read_exact(&mut request).await?;
        edit_request(&mut request);
        let mut server_stream = TcpStream::connect(target_address).await?;
        client_stream.set_nodelay(true)?;
        server_stream.set_nodelay(true)?;
        server_stream.write_u32(request.len() as u32).await?;
        server_stream.write_all(&request).await?;
        copy_bidirectional(&mut client_stream, &mut server_stream).await
    };
    tokio::spawn(async move {
        while let Ok((client_stream, _)) = listener.accept().await {
            tokio::spawn(async move { relay_connection(client_stream).await });
        }
    });
    bound_address
}
