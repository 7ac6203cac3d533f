//! Tests that a process which exits immediately after it drops a recipe leaves no node.

use std::time::Duration;

use futures::FutureExt;
use futures::executor::block_on;
use test_support::{TestFixture, wait_until};
use zk_curator_recipes::{
    Curator, InterProcessMutex, InterProcessSemaphore, LeaderLatch, PersistentNode, Result,
};

use crate::spawn_role;

async fn start_and_drop_recipe(client: &Curator, recipe_name: &str) -> Result<()> {
    match recipe_name {
        "node" => {
            _ = PersistentNode::builder(client, "/node", "")
                .start()?
                .wait_for_initial_create()
                .await?
        }
        "latch" => {
            let latch = LeaderLatch::start(client, "/election", "")?;
            while latch.participants().await?.len() < 2 {}
        }
        "mutex" => drop(
            InterProcessMutex::new(client, "/mutex")?
                .acquire()
                .now_or_never(),
        ),
        _ => {
            let semaphore = InterProcessSemaphore::new(client, "/semaphore", 1)?;
            let wait_for_node = async {
                while semaphore.participants().await?.len() < 2 {}
                Ok(())
            };
            tokio::select! {
                result = semaphore.acquire() => return result.map(drop),
                result = wait_for_node => return result,
            }
        }
    }
    Ok(())
}

/// Starts and drops the recipe that `recipe_name` selects, without a tokio runtime, and then exits
/// the process.
pub fn run_recipe_user(connect_string: &str, recipe_name: &str) {
    let client = block_on(Curator::builder(connect_string).connect()).unwrap();
    block_on(start_and_drop_recipe(&client, recipe_name)).unwrap();
    // `client` is not dropped, so only the recipe's own cleanup can delete its node.
    std::process::exit(0);
}

pub async fn exit_after_drop_leaves_no_node() {
    const RUNS_PER_RECIPE: usize = 5;

    let fixture = TestFixture::new().await;
    let leader_latch = LeaderLatch::start(&fixture.admin, "/election", "").unwrap();
    leader_latch.await_leadership().await.unwrap();
    let _permit = InterProcessSemaphore::new(&fixture.admin, "/semaphore", 1)
        .unwrap()
        .acquire()
        .await
        .unwrap();
    fixture.admin.create("/mutex").await.unwrap();
    for recipe_name in ["node", "latch", "mutex", "semaphore"].repeat(RUNS_PER_RECIPE) {
        let mut child_process =
            spawn_role(&["recipe-user", &fixture.connect_string(), recipe_name]);
        assert_eq!(
            child_process.wait_for_exit_code().await,
            Some(0),
            "unexpected exit code for recipe `{recipe_name}`"
        );
        // The 3-second timeout is shorter than the child's session timeout, because session expiry
        // would also delete a leaked node.
        let wait_for_cleanup = wait_until(async || fixture.list_ephemeral_nodes().await.len() == 2);
        let result = tokio::time::timeout(Duration::from_secs(3), wait_for_cleanup).await;
        assert!(
            result.is_ok(),
            "the node of recipe `{recipe_name}` was not deleted within 3 s of the process exit"
        );
    }
}
