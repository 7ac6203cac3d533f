//! A service ported from Java Curator, with a retry policy, a connection state listener, nested
//! locking, leader election and a cache.
//!
//! Two instances process orders for one product. The leader restocks the product to a level that
//! operators configure.

mod support;

use std::time::Duration;

use support::{ExampleResult, ZooKeeper};
use zk_curator_recipes::futures::future::try_join_all;
use zk_curator_recipes::{Curator, CuratorCache, Error, Held, LeaderSelector, ReentrantMutex};

const STOCK_PATH: &str = "/shop/stock";
const RESTOCK_LEVEL_PATH: &str = "/shop/config/restock-level";
const MAX_RETRY_COUNT: u32 = 5;
const ORDERS_PER_INSTANCE: u32 = 4;

struct OrderService {
    instance_name: &'static str,
    client: Curator,
    config_cache: CuratorCache,
    stock_lock: ReentrantMutex,
}

fn parse_number(data: &[u8]) -> ExampleResult<u32> {
    Ok(str::from_utf8(data)?.parse()?)
}

impl OrderService {
    async fn start(zookeeper: &ZooKeeper, instance_name: &'static str) -> ExampleResult<Self> {
        let linear_backoff = |retry_count, _elapsed, _error: &Error| {
            (retry_count < MAX_RETRY_COUNT).then(|| Duration::from_millis(100) * (retry_count + 1))
        };
        // In Java Curator, the `log_state` listener must also stop the work when the connection is
        // lost. In zk-curator, `with_lock` and `lead_repeatedly` cancel the work when the lock or
        // the leadership is lost.
        let log_state = move |state| println!("{instance_name}: {state:?}");
        let client = zookeeper
            .client_builder()
            .retry_policy(linear_backoff)
            .listener(log_state)
            .connect()
            .await?;
        let config_cache = CuratorCache::builder(&client, "/shop/config").start()?;
        config_cache.initialized().await?;
        Ok(Self {
            instance_name,
            stock_lock: ReentrantMutex::new(&client, "/shop/locks/stock")?,
            config_cache,
            client,
        })
    }

    async fn read_stock(&self) -> ExampleResult<u32> {
        self.stock_lock
            .with_lock(async |_| parse_number(&self.client.get_data(STOCK_PATH).await?.0))
            .await
    }

    /// Decrements the stock. Returns false if the stock is already 0.
    async fn process_order(&self) -> ExampleResult<bool> {
        let stock_update = self.stock_lock.with_lock(async |held_lock| {
            let Some(remaining_stock) = self.read_stock().await?.checked_sub(1) else {
                return Ok(false);
            };
            held_lock
                .transaction()
                .set_data(STOCK_PATH, remaining_stock.to_string())
                .await?;
            println!(
                "{}: processed an order; the stock is {remaining_stock}",
                self.instance_name
            );
            Ok(true)
        });
        stock_update.await
    }

    /// Restocks the product whenever the stock is 0. This method corresponds to Java Curator's
    /// `takeLeadership`.
    async fn run_restock_loop(&self, _leadership: Held) -> ExampleResult {
        loop {
            let restock_level = parse_number(
                self.config_cache
                    .get(RESTOCK_LEVEL_PATH)
                    .ok_or_else(|| format!("the node {RESTOCK_LEVEL_PATH:?} does not exist"))?
                    .data(),
            )?;
            let stock_update = self
                .stock_lock
                .with_lock(async |held_lock| -> ExampleResult {
                    if self.read_stock().await? == 0 {
                        held_lock
                            .transaction()
                            .set_data(STOCK_PATH, restock_level.to_string())
                            .await?;
                        println!(
                            "{}: is the leader, and sets the stock to {restock_level}",
                            self.instance_name
                        );
                    }
                    Ok(())
                });
            stock_update.await?;
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    async fn serve_orders(&self, mut remaining_order_count: u32) -> ExampleResult {
        let selector = LeaderSelector::new(&self.client, "/shop/election", self.instance_name)?;
        let process_orders = async {
            while remaining_order_count > 0 {
                remaining_order_count -= u32::from(self.process_order().await?);
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            Ok(())
        };
        // When `select!` completes, it drops the selector's future, which corresponds to Java
        // Curator's `close()`.
        tokio::select! {
            error = selector.lead_repeatedly(|leadership| self.run_restock_loop(leadership)) => {
                Err(error)
            }
            result = process_orders => result,
        }
    }
}

#[tokio::main]
async fn main() -> ExampleResult {
    let zookeeper = ZooKeeper::find_or_start_servers().await?;
    let operator_client = zookeeper.connect_client().await?;
    for (path, value) in [(RESTOCK_LEVEL_PATH, "3"), (STOCK_PATH, "0")] {
        operator_client
            .create(path)
            .data(value)
            .or_set_data()
            .creating_parents_if_needed()
            .await?;
    }
    let run_instance = async |instance_name| -> ExampleResult {
        let service = OrderService::start(&zookeeper, instance_name).await?;
        service.serve_orders(ORDERS_PER_INSTANCE).await?;
        service.client.close().await;
        Ok(())
    };
    try_join_all(["east", "west"].map(run_instance)).await?;

    // The leader has restocked three times, to 3 items each time.
    assert_eq!(
        parse_number(&operator_client.get_data(STOCK_PATH).await?.0)?,
        3 * 3 - 2 * ORDERS_PER_INSTANCE
    );
    operator_client
        .delete("/shop")
        .deleting_children_if_needed()
        .await?;
    operator_client.close().await;
    Ok(())
}
