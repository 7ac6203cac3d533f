//! Starts a ZooKeeper test server, prints its address, and stops the server at the end of standard
//! input.

use zk_curator_test::TestingServer;

#[tokio::main(flavor = "current_thread")]
async fn main() -> std::io::Result<()> {
    let server = TestingServer::start().await?;
    println!("{}", server.connect_string());
    std::io::copy(&mut std::io::stdin(), &mut std::io::sink()).map(drop)
}
