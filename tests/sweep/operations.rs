//! Sweeps the node operations: a write is applied at most once, and a watch misses no change.

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use test_support::create_world_acl;
use zk_curator_recipes::ops::{Create, Delete, Op};
use zk_curator_recipes::{CreateMode, Curator, Permission, Result, Stat, Watch};
use zk_curator_test::sweep::{Fault, Scenario};

use crate::outcomes::{assert_applied_once, read_optional_data, run_fallible_operation};

pub fn list_scenarios() -> Vec<Scenario> {
    let create_acl = || create_world_acl(Permission::ALL);
    let count_data_writes = |stat: Stat| stat.version;
    let count_acl_writes = |stat: Stat| stat.aversion;
    vec![
        build_create_scenario("plain", Create::creating_parents_if_needed),
        build_create_scenario("idempotent", |create| {
            create.creating_parents_if_needed().idempotent()
        }),
        build_create_scenario("or-set-data", |create| {
            create.creating_parents_if_needed().or_set_data()
        }),
        build_create_scenario("sequential", |create| {
            create
                .creating_parent_containers_if_needed()
                .mode(CreateMode::PersistentSequential)
        }),
        build_create_scenario("protected", |create| {
            let create = create.creating_parents_if_needed().with_protection();
            create.mode(CreateMode::PersistentSequential)
        }),
        build_protected_ephemeral_create_scenario(),
        build_update_scenario("set-data", count_data_writes, async |client| {
            client.set_data("/node", "new").await.map(drop)
        }),
        build_update_scenario("set-data/versioned", count_data_writes, async |client| {
            client.set_data("/node", "new").version(0).await.map(drop)
        }),
        build_update_scenario("set-data/idempotent", count_data_writes, async |client| {
            client
                .set_data("/node", "new")
                .version(0)
                .idempotent()
                .await
                .map(drop)
        }),
        build_update_scenario("set-acl", count_acl_writes, async move |client| {
            client
                .set_acl("/node", create_acl())
                .version(0)
                .await
                .map(drop)
        }),
        build_update_scenario("transaction", count_data_writes, async |client| {
            let create = Op::create("/entry-", "").mode(CreateMode::PersistentSequential);
            client
                .transaction()
                .set_data("/node", "new")
                .op(create)
                .await
                .map(drop)
        }),
        build_delete_scenario("plain", "/tree/a/b", |delete| delete),
        build_delete_scenario("versioned", "/tree/a/b", |delete| delete.version(0)),
        build_delete_scenario("quiet", "/tree/a/b", Delete::quietly),
        build_delete_scenario("recursive", "/tree", Delete::deleting_children_if_needed),
        build_guaranteed_delete_scenario(),
        build_read_scenario(),
        build_watch_scenario("exists", |client| {
            async { Ok(client.check_exists("/node").watched().await?.1) }.boxed_local()
        }),
        build_watch_scenario("data", |client| {
            async { Ok(client.get_data("/node").watched().await?.1) }.boxed_local()
        }),
        build_watch_scenario("children", |client| {
            async { Ok(client.get_children("/node").watched().await?.1) }.boxed_local()
        }),
    ]
}

fn build_create_scenario(variant: &str, configure_operation: fn(Create) -> Create) -> Scenario {
    Scenario::new(format!("create/{variant}"), async move |trial| {
        let create = configure_operation(trial.client().create("/a/b/node").data("data"));
        let output = run_fallible_operation(trial, create).await?;
        let names = trial.peer().get_children("/a/b").await.unwrap_or_default();
        assert_applied_once(trial, &output, names.len());
        Ok(())
    })
}

/// The sweep's leak check detects a node whose create has failed or was dropped.
fn build_protected_ephemeral_create_scenario() -> Scenario {
    Scenario::new("create/protected-ephemeral", async |trial| {
        let create = trial.client().create("/node-").with_protection();
        let create = create.mode(CreateMode::EphemeralSequential);
        if let Some(created_node) = run_fallible_operation(trial, create).await? {
            trial.peer().delete(created_node.path).quietly().await?;
        }
        Ok(())
    })
}

fn build_update_scenario(
    name: &str,
    count_writes: fn(Stat) -> i32,
    update_node: impl AsyncFn(&Curator) -> Result<()> + 'static,
) -> Scenario {
    Scenario::new(name, async move |trial| {
        trial.peer().create("/node").await?;
        let output = run_fallible_operation(trial, update_node(trial.client())).await?;
        let stat = trial.peer().check_exists("/node").await?;
        assert_applied_once(trial, &output, stat.map_or(0, count_writes) as usize);
        Ok(())
    })
}

fn build_delete_scenario(
    variant: &str,
    path: &'static str,
    configure_operation: fn(Delete) -> Delete,
) -> Scenario {
    Scenario::new(format!("delete/{variant}"), async move |trial| {
        trial
            .peer()
            .create("/tree/a/b")
            .creating_parents_if_needed()
            .await?;
        let output =
            run_fallible_operation(trial, configure_operation(trial.client().delete(path))).await?;
        let is_deleted = trial.peer().check_exists(path).await?.is_none();
        assert_applied_once(trial, &output, is_deleted.into());
        Ok(())
    })
}

fn build_guaranteed_delete_scenario() -> Scenario {
    Scenario::new("delete/guaranteed", async |trial| {
        trial.peer().create("/node").await?;
        run_fallible_operation(trial, trial.client().delete("/node").guaranteed()).await?;
        if !trial.has_fault(Fault::Kill) {
            let read_node = || read_optional_data(trial.peer(), "/node");
            trial.wait_until(async || read_node().await.is_none()).await;
        }
        Ok(())
    })
}

fn build_read_scenario() -> Scenario {
    Scenario::new("reads", async |trial| {
        let stat = trial.peer().create("/node").data("data").await?.stat;
        let client = trial.client();
        run_fallible_operation(trial, async {
            client.sync("/node").await?;
            assert_eq!(client.get_data("/node").await?, (b"data".into(), stat));
            assert_eq!(client.get_children("/node").await?, [""; 0]);
            assert_eq!(client.get_acl("/node").await?.1, stat);
            assert!(client.check_exists("/missing").await?.is_none());
            Ok(())
        })
        .await?;
        Ok(())
    })
}

/// The first watch must fire. The second watch is dropped, so the leak check covers its removal.
fn build_watch_scenario(
    variant: &str,
    set_watch: fn(&Curator) -> LocalBoxFuture<Result<Watch>>,
) -> Scenario {
    Scenario::new(format!("watch/{variant}"), async move |trial| {
        trial.peer().create("/node").await?;
        run_fallible_operation(trial, async {
            let watch = set_watch(trial.client()).await?;
            trial.client().sync("/").await?;
            trial.peer().delete("/node").quietly().await?;
            trial.peer().create("/node").await?;
            watch.await;
            set_watch(trial.client()).await.map(drop)
        })
        .await?;
        Ok(())
    })
}
