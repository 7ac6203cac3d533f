//! Sweeps the recipes that maintain a node: each node converges on its owner's data.

use std::time::Duration;

use zk_curator_recipes::{
    CreateMode, GroupMember, PersistentNode, PersistentNodeBuilder, PersistentTtlNode, SharedValue,
};
use zk_curator_test::sweep::{Fault, Scenario, ScenarioResult, Trial};

use crate::outcomes::{ignore_expected_error, read_optional_data, run_fallible_operation};

const PARENT_PATH: &str = "/services";
const NODE_PATH: &str = "/services/api";
const TTL: Duration = Duration::from_secs(3);

pub fn list_scenarios() -> Vec<Scenario> {
    vec![
        build_persistent_node_scenario("ephemeral", |builder| builder),
        build_persistent_node_scenario("protected", |builder| {
            builder
                .mode(CreateMode::EphemeralSequential)
                .with_protection()
        }),
        build_persistent_node_scenario("persistent", |builder| {
            builder.mode(CreateMode::Persistent)
        }),
        Scenario::new("ttl-node", sweep_ttl_node),
        Scenario::new("group", sweep_group),
        Scenario::new("shared-value", sweep_shared_value),
    ]
}

/// Waits until the children of `PARENT_PATH` have exactly the data in `expected_data`.
async fn wait_for_children(trial: &Trial<'_>, expected_data: &[&[u8]]) {
    let has_expected_children = async || {
        let mut child_data = Vec::new();
        for name in trial
            .peer()
            .get_children(PARENT_PATH)
            .await
            .unwrap_or_default()
        {
            child_data
                .extend(read_optional_data(trial.peer(), &format!("{PARENT_PATH}/{name}")).await);
        }
        child_data == expected_data
    };
    trial.wait_until(has_expected_children).await;
}

fn build_persistent_node_scenario(
    variant: &str,
    configure_builder: fn(PersistentNodeBuilder) -> PersistentNodeBuilder,
) -> Scenario {
    Scenario::new(format!("persistent-node/{variant}"), async move |trial| {
        run_fallible_operation(trial, async {
            let node = configure_builder(PersistentNode::builder(trial.client(), NODE_PATH, "old"))
                .start()?;
            let node_path = node.wait_for_initial_create().await?;
            node.set_data("new").await?;
            wait_for_children(trial, &[b"new"]).await;
            trial.peer().delete(node_path).quietly().await?;
            wait_for_children(trial, &[b"new"]).await;
            node.close().await
        })
        .await?;
        if !trial.has_fault(Fault::Kill) {
            wait_for_children(trial, &[]).await;
        }
        Ok(())
    })
}

async fn sweep_ttl_node(trial: &Trial<'_>) -> ScenarioResult {
    run_fallible_operation(trial, async {
        let node = PersistentTtlNode::start(trial.client(), NODE_PATH, TTL, "old")?;
        node.wait_for_initial_create().await?;
        node.set_data("new").await?;
        wait_for_children(trial, &[b"new"]).await;
        Ok(())
    })
    .await?;
    wait_for_children(trial, &[]).await;
    Ok(())
}

async fn sweep_group(trial: &Trial<'_>) -> ScenarioResult {
    let peer_member = GroupMember::start(trial.peer(), PARENT_PATH, "peer", "old")?;
    peer_member.joined().await?;
    run_fallible_operation(trial, async {
        let member = GroupMember::start(trial.client(), PARENT_PATH, "client", "old")?;
        member.joined().await?;
        member.set_data("new").await?;
        peer_member.set_data("new").await?;
        for member in [&member, &peer_member] {
            let has_converged = async || member.current_members().into_values().eq([b"new"; 2]);
            trial.wait_until(has_converged).await;
        }
        member.close().await
    })
    .await?;
    trial
        .wait_until(async || peer_member.current_members().into_keys().eq(["peer"]))
        .await;
    Ok(())
}

async fn sweep_shared_value(trial: &Trial<'_>) -> ScenarioResult {
    run_fallible_operation(trial, async {
        let value = SharedValue::start(trial.client(), NODE_PATH, b"seed".into()).await?;
        let is_set = ignore_expected_error(
            trial,
            value.try_set(&value.versioned()?, b"cas".into()).await,
        )?;
        assert!(
            is_set != Some(false) || trial.has_fault(Fault::DeleteNode),
            "`try_set` reported a conflict, but had no competing write"
        );
        ignore_expected_error(trial, value.set(b"client".into()).await)?;
        let create = trial.peer().create(NODE_PATH).data("peer");
        create.creating_parents_if_needed().or_set_data().await?;
        let has_converged = async || {
            let server_data = read_optional_data(trial.peer(), NODE_PATH).await;
            server_data.is_none_or(|data| value.get().is_ok_and(|local_data| local_data == data))
        };
        trial.wait_until(has_converged).await;
        Ok(())
    })
    .await?;
    Ok(())
}
