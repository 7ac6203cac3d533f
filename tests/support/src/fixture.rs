//! `TestFixture` provides an isolated chroot on a real server, and clients that use the chroot.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OnceCell;
use zk_curator_recipes::retry::RetryNTimes;
use zk_curator_recipes::{Curator, CuratorBuilder};
use zk_curator_test::{FaultyLink, ServerOptions, TestingServer};

use crate::wait_until;

/// A chroot that no other test uses, and the client `admin` for inspecting and changing its nodes.
pub struct TestFixture {
    pub server: Arc<TestingServer>,
    pub chroot: String,
    pub admin: Curator,
}

impl TestFixture {
    /// Uses the server that all tests of this process share. The server deletes empty containers
    /// every 100 ms, to cause races between a container's deletion and a create.
    pub async fn new() -> Self {
        static SHARED_SERVER: OnceCell<Arc<TestingServer>> = OnceCell::const_new();
        let options = ServerOptions::default()
            .property("znode.container.checkIntervalMs", 100)
            .property("znode.container.maxPerMinute", 6_000_000);
        let start_server = async || Arc::new(TestingServer::start_with(options).await.unwrap());
        Self::with_server(SHARED_SERVER.get_or_init(start_server).await.clone()).await
    }

    /// Starts a server that no other test uses, for a test that stops the server or reads its
    /// metrics.
    pub async fn with_dedicated_server() -> Self {
        Self::with_options(ServerOptions::default()).await
    }

    pub async fn with_options(options: ServerOptions) -> Self {
        Self::with_server(Arc::new(TestingServer::start_with(options).await.unwrap())).await
    }

    pub async fn with_server(server: Arc<TestingServer>) -> Self {
        let chroot = format!("/t{:012x}", fastrand::u64(..1 << 48));
        let admin = Self::builder_with_retries(server.connect_string() + &chroot)
            .connect()
            .await
            .unwrap();
        admin.check_exists("/").await.unwrap();
        Self {
            server,
            chroot,
            admin,
        }
    }

    /// Returns a builder for `connect_string` that retries 100 times, with a retry delay of 10 ms.
    pub fn builder_with_retries(connect_string: impl Into<String>) -> CuratorBuilder {
        Curator::builder(connect_string)
            .retry_policy(RetryNTimes::new(100, Duration::from_millis(10)))
    }

    pub fn connect_string(&self) -> String {
        self.server.connect_string() + &self.chroot
    }

    pub fn builder(&self) -> CuratorBuilder {
        Self::builder_with_retries(self.connect_string())
    }

    pub async fn connect_client(&self) -> Curator {
        self.builder().connect().await.unwrap()
    }

    pub async fn connect_through_proxy(&self) -> (Curator, FaultyLink) {
        self.connect_through_proxy_with(|builder| builder).await
    }

    pub async fn connect_through_proxy_with(
        &self,
        configure_builder: impl FnOnce(CuratorBuilder) -> CuratorBuilder,
    ) -> (Curator, FaultyLink) {
        let proxy = FaultyLink::start(self.server.address()).unwrap();
        let builder = Self::builder_with_retries(proxy.connect_string() + &self.chroot);
        let client = configure_builder(builder).connect().await.unwrap();
        // The client's first operation also checks the chroot, which would increase a test's
        // request count. `get_children` triggers that check, and `take_traffic` resets the count.
        client.get_children("/").await.unwrap();
        proxy.take_traffic();
        (client, proxy)
    }

    pub async fn expire_session(&self, client: &Curator) {
        self.server.expire_session(client).await.unwrap();
    }

    /// Lists the ephemeral nodes under the chroot, from the server's `dump` command.
    pub async fn list_ephemeral_nodes(&self) -> Vec<String> {
        self.list_reported_paths("dump").await
    }

    /// Lists the paths under the chroot that have a data watch.
    pub async fn list_watched_paths(&self) -> Vec<String> {
        self.list_reported_paths("wchp").await
    }

    async fn list_reported_paths(&self, command: &str) -> Vec<String> {
        let report = self.server.command(command).await.unwrap();
        report
            .lines()
            .filter_map(|line| line.trim().strip_prefix(&self.chroot))
            .map(String::from)
            .collect()
    }

    #[track_caller]
    pub fn wait_for_node_count(&self, node_count: usize) -> impl Future<Output = ()> {
        wait_until(move || async move { self.list_ephemeral_nodes().await.len() == node_count })
    }

    #[track_caller]
    pub fn wait_for_node_count_above(&self, node_count: usize) -> impl Future<Output = ()> {
        wait_until(move || async move { self.list_ephemeral_nodes().await.len() > node_count })
    }

    /// Waits until no ephemeral node and no data watch remains under the chroot.
    #[track_caller]
    pub fn wait_for_cleanup(&self) -> impl Future<Output = ()> {
        wait_until(async || {
            self.list_ephemeral_nodes().await.is_empty()
                && self.list_watched_paths().await.is_empty()
        })
    }

    /// Spawns `acquisition`, and waits until a new ephemeral node exists under the chroot.
    pub async fn spawn_contender<T: Send + 'static>(
        &self,
        acquisition: impl Future<Output = T> + Send + 'static,
    ) -> tokio::task::JoinHandle<T> {
        let previous_nodes = self.list_ephemeral_nodes().await;
        let task = tokio::spawn(acquisition);
        wait_until(async || {
            self.list_ephemeral_nodes()
                .await
                .iter()
                .any(|node| !previous_nodes.contains(node))
        })
        .await;
        task
    }

    /// Returns the server's count of watches of all kinds, in all chroots.
    pub async fn get_watch_count(&self) -> usize {
        self.get_metric("zk_watch_count").await
    }

    /// Returns the value of `metric_name` in the server's `mntr` report.
    pub async fn get_metric(&self, metric_name: &str) -> usize {
        let report = self.server.command("mntr").await.unwrap();
        let value = report
            .lines()
            .find_map(|line| line.strip_prefix(metric_name)?.strip_prefix('\t'));
        value.unwrap().parse().unwrap()
    }
}
