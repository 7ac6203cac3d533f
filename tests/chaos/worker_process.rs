//! Controls one worker process, and injects faults into the process and its connections.

use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde::de::DeserializeOwned;
use test_support::{ChildProcess, spawn_java};
use tokio::process::Command;
use tokio::time::{sleep, timeout};
use zk_curator_test::{Direction, FaultyLink, Operation, Request, TestingServer, Trap};

use crate::fault_log::FaultLog;
use crate::setup::{Feature, SESSION_TIMEOUT, Setup};
use crate::worker::WorkerConfig;
use crate::workloads::Behavior;

/// The maximum time between two faults of one worker. With a short interval, a fault occurs during
/// the recovery from the previous fault.
const MAX_FAULT_INTERVAL: Duration = Duration::from_secs(3);
/// Replaces `MAX_FAULT_INTERVAL` for a Java worker, which takes longer than a Rust worker to resume
/// its calls.
const MAX_JAVA_FAULT_INTERVAL: Duration = Duration::from_secs(6);
const IDLE_TIMEOUT: Duration = Duration::from_secs(150);
/// The average number of outages per outage that can exceed `SESSION_TIMEOUT`.
const OUTAGES_PER_LONG_OUTAGE: u8 = 6;

/// A fault of one worker. No variant ends a session or deletes a lock node, because mutual
/// exclusion is not guaranteed when an operator performs either action.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkerFault {
    Kill,
    Pause,
    CancelBurst,
    Reset,
    Cut,
    BlockBoth,
    BlockRequests,
    BlockResponses,
    DropRequest,
    DropResponse,
    Delay,
}

impl WorkerFault {
    pub const ALL: [Self; 11] = [
        Self::Kill,
        Self::Pause,
        Self::CancelBurst,
        Self::Reset,
        Self::Cut,
        Self::BlockBoth,
        Self::BlockRequests,
        Self::BlockResponses,
        Self::DropRequest,
        Self::DropResponse,
        Self::Delay,
    ];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Language {
    Rust,
    Java,
}

pub struct WorkerProcess {
    pub language: Language,
    /// The faults that `run_phase` chooses from.
    pub faults: Vec<WorkerFault>,
    process: ChildProcess,
    /// One proxy per server, used by this worker only.
    proxies: Vec<FaultyLink>,
    config: WorkerConfig,
    rng: Rng,
}

impl WorkerProcess {
    /// Starts an idle worker that accepts every fault that applies to `language` and `setup`.
    pub async fn start(
        language: Language,
        behavior: Behavior,
        setup: &Setup,
        servers: &[TestingServer],
        mut rng: Rng,
    ) -> Self {
        let uses_tls = language == Language::Rust && setup.has_feature(Feature::Tls);
        let start_proxy = |server: &TestingServer| {
            if uses_tls {
                FaultyLink::start_opaque_proxy(Setup::get_client_address(server).parse().unwrap())
            } else {
                FaultyLink::start(server.address())
            }
        };
        let proxies: Vec<_> = servers
            .iter()
            .map(|server| start_proxy(server).unwrap())
            .collect();
        let config = WorkerConfig {
            setup: setup.clone(),
            connect_string: setup
                .format_connect_string(proxies.iter().map(FaultyLink::connect_string)),
            seed: rng.u64(..),
            behavior,
        };
        let is_applicable = |fault: &WorkerFault| match fault {
            WorkerFault::CancelBurst => language == Language::Rust,
            WorkerFault::DropRequest | WorkerFault::DropResponse => !uses_tls,
            _ => true,
        };
        Self {
            language,
            faults: WorkerFault::ALL.into_iter().filter(is_applicable).collect(),
            process: spawn_process(language, &config).await,
            proxies,
            config,
            rng,
        }
    }

    /// Sends `command`, and parses the JSON response.
    pub async fn query_json<T: DeserializeOwned>(&mut self, command: &str) -> T {
        serde_json::from_str(&self.process.send_request(command).await).unwrap()
    }

    /// Runs the workloads under faults until `deadline`, and then waits until the worker is idle.
    pub async fn run_phase(&mut self, deadline: Instant, fault_log: &FaultLog) {
        self.process.send_line("resume").await;
        while Instant::now() < deadline {
            let max_interval = match self.language {
                Language::Rust => MAX_FAULT_INTERVAL,
                Language::Java => MAX_JAVA_FAULT_INTERVAL,
            };
            sleep(max_interval.mul_f64(self.rng.f64())).await;
            if let Some(fault) = self.rng.choice(self.faults.clone()) {
                let target = self.describe_worker();
                fault_log
                    .record_fault(fault, &target, self.inject_fault(fault))
                    .await;
            }
        }
        let response = timeout(IDLE_TIMEOUT, self.process.send_request("idle")).await;
        assert!(
            response.is_ok(),
            "the {} completed no iteration of some workload within IDLE_TIMEOUT \
             ({IDLE_TIMEOUT:?}) after its last fault",
            self.describe_worker()
        );
    }

    fn describe_worker(&self) -> String {
        format!("{:?} worker {}", self.language, self.process.id())
    }

    /// Injects and then ends `fault`. Returns false if `fault` requires a write request, and the
    /// worker sends no such request within `MAX_FAULT_INTERVAL`.
    async fn inject_fault(&mut self, fault: WorkerFault) -> bool {
        let max_duration = match self.rng.u8(..OUTAGES_PER_LONG_OUTAGE) {
            0 => SESSION_TIMEOUT.mul_f64(1.5),
            _ => SESSION_TIMEOUT / 6,
        };
        let duration = max_duration.mul_f64(self.rng.f64());
        let is_write = |request: &Request| {
            use Operation::{Create, Delete, SetData, Transaction};
            matches!(request.operation, Create | Delete | SetData | Transaction)
        };
        let proxies = self.proxies.iter();
        match fault {
            WorkerFault::Kill => self.restart_process().await,
            WorkerFault::CancelBurst => self.process.send_line("cancel-burst").await,
            WorkerFault::Reset => proxies.for_each(FaultyLink::reset),
            WorkerFault::Pause => {
                self.process.send_signal("STOP");
                sleep(duration).await;
                self.process.send_signal("CONT");
            }
            WorkerFault::DropRequest => {
                return self
                    .wait_for_trap(|proxy| proxy.drop_request(is_write))
                    .await;
            }
            WorkerFault::DropResponse => {
                return self.wait_for_trap(|proxy| proxy.drop_reply(is_write)).await;
            }
            WorkerFault::Cut => self.run_outage(duration, FaultyLink::cut).await,
            WorkerFault::BlockBoth => self.block_proxies(duration, Direction::Both).await,
            WorkerFault::BlockRequests => self.block_proxies(duration, Direction::ToServer).await,
            WorkerFault::BlockResponses => self.block_proxies(duration, Direction::ToClient).await,
            WorkerFault::Delay => {
                let one_way_delay = SESSION_TIMEOUT.mul_f64(self.rng.f64() / 10.0);
                self.run_outage(duration, |proxy| proxy.set_delay(one_way_delay))
                    .await;
            }
        }
        true
    }

    async fn restart_process(&mut self) {
        self.process.send_signal("KILL");
        let exit_status = self.process.wait_for_exit().await;
        assert_eq!(
            exit_status.signal(),
            Some(libc::SIGKILL),
            "the worker had exited before SIGKILL, with {exit_status}"
        );
        self.config.seed = self.rng.u64(..);
        self.process = spawn_process(self.language, &self.config).await;
        self.process.send_line("resume").await;
    }

    async fn block_proxies(&self, duration: Duration, direction: Direction) {
        self.run_outage(duration, |proxy| proxy.silence(direction))
            .await;
    }

    async fn run_outage(&self, duration: Duration, start_outage: impl Fn(&FaultyLink)) {
        self.proxies.iter().for_each(start_outage);
        sleep(duration).await;
        self.restore_proxies();
    }

    /// Calls `arm_trap` on each proxy, and returns whether a `Trap` is triggered within
    /// `MAX_FAULT_INTERVAL`.
    async fn wait_for_trap(&self, arm_trap: impl Fn(&FaultyLink) -> Trap) -> bool {
        let traps: Vec<_> = self.proxies.iter().map(arm_trap).collect();
        let triggers = traps.iter().map(|trap| Box::pin(trap.sprung()));
        let first_trigger = futures::future::select_all(triggers);
        let is_triggered = timeout(MAX_FAULT_INTERVAL, first_trigger).await.is_ok();
        self.restore_proxies();
        is_triggered
    }

    fn restore_proxies(&self) {
        for proxy in &self.proxies {
            proxy.set_delay(Duration::ZERO);
            proxy.heal();
        }
    }
}

async fn spawn_process(language: Language, config: &WorkerConfig) -> ChildProcess {
    match language {
        Language::Rust => ChildProcess::spawn(
            Command::new(std::env::current_exe().unwrap())
                .args(["worker", &serde_json::to_string(config).unwrap()]),
        ),
        Language::Java => {
            let properties = config.setup.build_java_properties();
            let mut arguments: Vec<_> = properties.iter().map(String::as_str).collect();
            let seed = config.seed.cast_signed().to_string();
            arguments.extend(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "ChaosWorker"]);
            arguments.extend([
                &config.connect_string,
                config.setup.directory.to_str().unwrap(),
                &seed,
            ]);
            let mut process = spawn_java(&arguments).await;
            // A JVM needs seconds to start, and a fault during startup would affect no call.
            assert_eq!(process.read_line().await, "ready");
            process
        }
    }
}
