//! Runs a set of workers against running servers, and inspects the result.

use std::time::{Duration, Instant};

use fastrand::Rng;
use futures::future::join_all;
use tokio::task::JoinSet;
use tokio::time::sleep;
use zk_curator_recipes::Curator;
use zk_curator_test::TestingServer;

use crate::checkers::find_history_violations;
use crate::checkers::locks::{find_fencing_violations, read_fenced_tokens};
use crate::checkers::nodes::{find_divergent_views, find_orphaned_nodes};
use crate::checkers::resources::{Resource, ResourceUsage, parse_metric};
use crate::fault_log::FaultLog;
use crate::history::{History, HistoryWriter};
use crate::setup::Setup;
use crate::worker_process::{Language, WorkerProcess};
use crate::workloads::Behavior;
use crate::workloads::barriers::{DOUBLE_BARRIER_PATH, operate_barriers};
use crate::workloads::locks::FENCED_LOG_PATH;
use crate::workloads::replicas::{REPLICATED_PATH, View, read_subtree};

const CONVERGENCE_TIMEOUT: Duration = Duration::from_secs(60);
const CONVERGENCE_POLL_INTERVAL: Duration = Duration::from_millis(200);

pub struct Deployment<'a> {
    pub workers: Vec<WorkerProcess>,
    /// A client that connects to the servers without a proxy.
    pub admin_client: Curator,
    setup: &'a Setup,
    servers: &'a [TestingServer],
    _barrier_operator: JoinSet<()>,
}

impl<'a> Deployment<'a> {
    /// Starts one idle worker for each entry of `languages`.
    pub async fn start(
        setup: &'a Setup,
        servers: &'a [TestingServer],
        languages: &[Language],
        behavior: Behavior,
        rng: &mut Rng,
    ) -> Self {
        let connect_string =
            setup.format_connect_string(servers.iter().map(Setup::get_client_address));
        let admin_client = setup
            .create_client_builder(&connect_string)
            .start()
            .unwrap();
        admin_client
            .create(FENCED_LOG_PATH)
            .idempotent()
            .await
            .unwrap();
        let mut barrier_operator = JoinSet::new();
        barrier_operator.spawn(operate_barriers(
            admin_client.clone(),
            HistoryWriter::new(&setup.directory),
        ));
        let mut workers = Vec::new();
        for &language in languages {
            workers
                .push(WorkerProcess::start(language, behavior, setup, servers, rng.fork()).await);
        }
        Self {
            workers,
            admin_client,
            setup,
            servers,
            _barrier_operator: barrier_operator,
        }
    }

    /// Runs the workers under independent faults until `deadline`, and waits until every worker is
    /// idle.
    pub async fn run_phase(&mut self, deadline: Instant, fault_log: &FaultLog) {
        join_all(
            self.workers
                .iter_mut()
                .map(|worker| worker.run_phase(deadline, fault_log)),
        )
        .await;
    }

    /// Describes the orphaned nodes, and the views that differ from the servers' nodes.
    pub async fn find_state_violations(&mut self) -> Vec<String> {
        let mut violations = join_all(self.servers.iter().map(find_orphaned_nodes))
            .await
            .concat();
        self.admin_client.sync("/").await.unwrap();
        let server_nodes = read_subtree(&self.admin_client, REPLICATED_PATH)
            .await
            .unwrap();
        for worker in &mut self.workers {
            if worker.language == Language::Rust {
                let views: Vec<View> = worker.query_json("views").await;
                violations.extend(find_divergent_views(&views, &server_nodes));
            }
        }
        violations
    }

    /// Waits until `find_state_violations` returns no violation. Panics after
    /// `CONVERGENCE_TIMEOUT`.
    pub async fn wait_for_convergence(&mut self) {
        let started_at = Instant::now();
        loop {
            let violations = self.find_state_violations().await;
            if violations.is_empty() {
                return;
            }
            assert!(
                started_at.elapsed() < CONVERGENCE_TIMEOUT,
                "violations remain {CONVERGENCE_TIMEOUT:?} after the workers became idle: \
                 {violations:#?}"
            );
            sleep(CONVERGENCE_POLL_INTERVAL).await;
        }
    }

    /// Returns the `mntr` metric `name` of each server.
    pub async fn read_server_metrics(&self, name: &str) -> Vec<usize> {
        let read_metric = async |server: &TestingServer| {
            parse_metric(&server.command("mntr").await.unwrap(), name).unwrap()
        };
        join_all(self.servers.iter().map(read_metric)).await
    }

    /// Returns the usage of each worker, followed by the usage of the servers.
    pub async fn measure_usage(&mut self) -> Vec<ResourceUsage> {
        let mut usages = join_all(
            self.workers
                .iter_mut()
                .map(|worker| worker.query_json("usage")),
        )
        .await;
        let watch_count = self
            .read_server_metrics("zk_watch_count")
            .await
            .iter()
            .sum();
        // Each fenced write deliberately adds a node, so `node_count` excludes those nodes.
        let fenced_write_count = self
            .admin_client
            .get_children(FENCED_LOG_PATH)
            .await
            .unwrap()
            .len();
        let node_count = self.read_server_metrics("zk_znode_count").await[0] - fenced_write_count;
        let barrier_nodes = read_subtree(&self.admin_client, DOUBLE_BARRIER_PATH)
            .await
            .unwrap();
        let ready_paths = barrier_nodes.keys().filter(|path| path.ends_with("/ready"));
        usages.push(
            [
                (Resource::ServerWatches, watch_count),
                (Resource::ServerNodes, node_count),
                (Resource::ReadyNodes, ready_paths.count()),
            ]
            .into(),
        );
        usages
    }

    /// Prints the size of the history, and asserts that the history has no violation.
    pub async fn assert_history_is_valid(&self) {
        let history = History::from_directory(&self.setup.directory);
        let tokens = read_fenced_tokens(&self.admin_client).await;
        let entry_count = history
            .members
            .iter()
            .filter_map(|member| member.entered_at)
            .count();
        println!(
            "history: {} grants, {} fenced writes, {} counter calls, {} barrier waits, \
             {entry_count} double barrier entries; {} records are from Java",
            history.grants.len(),
            tokens.len(),
            history.counter_calls.len(),
            history.barrier_waits.len(),
            history.java_record_count
        );
        let violations = [
            find_history_violations(&history),
            find_fencing_violations(&tokens),
        ];
        assert_eq!(violations.concat(), [""; 0]);
    }
}
