//! `RetryPolicy`: a custom policy retries a read while the server restarts.

mod support;

use std::time::Duration;

use support::{ExampleResult, ZooKeeper};
use zk_curator_recipes::Error;
use zk_curator_recipes::retry::RetryPolicy;

/// Uses retry delays that are Fibonacci multiples of 50 ms, and stops retrying after 60 seconds.
/// Each client call uses its own clone of the policy, so the sequence restarts for each call.
#[derive(Clone)]
struct FibonacciBackoff {
    current_multiplier: u32,
    next_multiplier: u32,
}

impl RetryPolicy for FibonacciBackoff {
    fn retry_after(
        &mut self,
        retry_count: u32,
        elapsed: Duration,
        error: &Error,
    ) -> Option<Duration> {
        *self = Self {
            current_multiplier: self.next_multiplier,
            next_multiplier: self.current_multiplier + self.next_multiplier,
        };
        let retry_delay = Duration::from_millis(50) * self.current_multiplier;
        println!("retry {} in {retry_delay:?}: {error}", retry_count + 1);
        (elapsed < Duration::from_secs(60)).then_some(retry_delay)
    }
}

#[tokio::main]
async fn main() -> ExampleResult {
    let zookeeper = ZooKeeper::find_or_start_servers().await?;
    let builder = zookeeper.client_builder().retry_policy(FibonacciBackoff {
        current_multiplier: 0,
        next_multiplier: 1,
    });
    let client = builder
        .connection_timeout(Duration::from_millis(250))
        .start()?;
    client.wait_until_connected().await?;

    if let Some(server) = &zookeeper.test_server {
        println!("restarting the server");
        server.stop()?;
        server.launch()?;
    }
    println!("the read succeeded: {:?}", client.get_children("/").await?);
    client.close().await;
    Ok(())
}
