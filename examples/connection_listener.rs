//! `ConnectionStateListener`: a listener registers the service again in each new session.

mod support;

use support::{ExampleResult, ZooKeeper};
use tokio::sync::mpsc;
use zk_curator_recipes::{
    ConnectionState, ConnectionStateListener, CreateMode, Curator, async_trait,
};

struct RegistrationListener {
    attempt_sender: mpsc::UnboundedSender<()>,
}

#[async_trait]
impl ConnectionStateListener for RegistrationListener {
    async fn state_changed(&self, client: &Curator, state: ConnectionState) {
        println!("connection state: {state:?}");
        if state.is_connected()
            && let Some(session_id) = client.session_id()
        {
            let create_request = client
                .create(format!("/services/{session_id}"))
                .mode(CreateMode::Ephemeral);
            match create_request
                .idempotent()
                .creating_parent_containers_if_needed()
                .await
            {
                Ok(node) => println!("registered as {}", node.path),
                Err(error) => println!("registration of session {session_id} failed: {error}"),
            }
            let _ = self.attempt_sender.send(());
        }
    }
}

#[tokio::main]
async fn main() -> ExampleResult {
    let zookeeper = ZooKeeper::find_or_start_servers().await?;
    let (attempt_sender, mut attempt_receiver) = mpsc::unbounded_channel();
    let client = zookeeper
        .client_builder()
        .listener(RegistrationListener { attempt_sender })
        .connect()
        .await?;
    attempt_receiver.recv().await;

    if let Some(server) = &zookeeper.test_server {
        println!("expiring the session");
        server.expire_session(&client).await?;
        attempt_receiver.recv().await;
    }
    client.close().await;
    Ok(())
}
