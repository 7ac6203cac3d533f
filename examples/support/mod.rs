//! Provides ZooKeeper for the examples: the servers in `ZK_SERVERS` or, if that variable is unset
//! or empty, a new test server.

use zk_curator_recipes::Curator;
use zk_curator_test::TestingServer;

pub type ExampleResult<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub struct ZooKeeper {
    pub connect_string: String,
    #[allow(
        dead_code,
        reason = "only the examples that inject a fault read this field"
    )]
    pub test_server: Option<TestingServer>,
}

impl ZooKeeper {
    pub async fn find_or_start_servers() -> ExampleResult<Self> {
        if let Some(connect_string) = std::env::var("ZK_SERVERS")
            .ok()
            .filter(|connect_string| !connect_string.is_empty())
        {
            return Ok(Self {
                connect_string,
                test_server: None,
            });
        }
        println!("starting a ZooKeeper test server; set ZK_SERVERS to use existing servers");
        let server = TestingServer::start().await?;
        Ok(Self {
            connect_string: server.connect_string(),
            test_server: Some(server),
        })
    }

    /// Connects a new client, which has its own session, as a client in another process would.
    #[allow(dead_code, reason = "some examples configure their own client")]
    pub async fn connect_client(&self) -> ExampleResult<Curator> {
        Ok(self.client_builder().connect().await?)
    }

    pub fn client_builder(&self) -> zk_curator_recipes::CuratorBuilder {
        Curator::builder(&self.connect_string).namespace("zk-curator-examples")
    }
}
