//! Compares the nodes on the servers with the state of idle workers.

use zk_curator_test::TestingServer;

use crate::workloads::replicas::{NodeMap, REPLICATED_PATH, View};

/// Describes each of `views` that differs from its part of `server_nodes`.
pub fn find_divergent_views(views: &[View], server_nodes: &NodeMap) -> Vec<String> {
    let describe_difference = |nodes: &NodeMap, other_nodes: &NodeMap| {
        nodes
            .iter()
            .filter(|(path, data)| other_nodes.get(*path) != Some(data))
            .map(|(path, data)| format!("{path}={}", data.escape_ascii()))
            .collect::<Vec<_>>()
    };
    let find_violation = |view: &View| {
        let mut expected_nodes = server_nodes.clone();
        expected_nodes.retain(|path, _| path.starts_with(&view.path_prefix));
        (view.nodes != expected_nodes).then(|| {
            format!(
                "the view {:?} has not converged: only the view has {:?}, and only the servers \
                 have {:?}",
                view.name,
                describe_difference(&view.nodes, &expected_nodes),
                describe_difference(&expected_nodes, &view.nodes)
            )
        })
    };
    views.iter().filter_map(find_violation).collect()
}

/// Describes each ephemeral node on `server` that is outside `REPLICATED_PATH`.
pub async fn find_orphaned_nodes(server: &TestingServer) -> Vec<String> {
    let dump = server.command("dump").await.unwrap_or_default();
    if !dump.contains("ephemeral nodes dump") {
        return vec![format!(
            "the server at {} is not serving: {dump:?}",
            server.address()
        )];
    }
    dump.lines()
        .filter(|line| line.starts_with("\t/") && !line.contains(REPLICATED_PATH))
        .map(|line| format!("orphaned node on {}: {}", server.address(), line.trim()))
        .collect()
}
