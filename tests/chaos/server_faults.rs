//! Injects faults into the ensemble.

use std::time::{Duration, Instant};

use fastrand::Rng;
use tokio::time::{sleep, sleep_until};
use zk_curator_test::TestingCluster;

use crate::fault_log::FaultLog;
use crate::setup::{Feature, SESSION_TIMEOUT, Setup};

const MAX_FAULT_INTERVAL: Duration = Duration::from_secs(25);
const VOTER_COUNT: usize = 3;

#[derive(Clone, Copy, Debug)]
enum ServerFault {
    KillLeader,
    KillFollower,
    IsolateFollower,
    LoseQuorum,
    KillObserver,
    IsolateObserver,
    RollingRestart,
}

/// Injects one fault at a time until `deadline`. Every server is serving when the function returns.
pub async fn inject_server_faults(
    cluster: &TestingCluster,
    setup: &Setup,
    deadline: Instant,
    rng: &mut Rng,
    fault_log: &FaultLog,
) {
    let mut faults = vec![
        ServerFault::KillLeader,
        ServerFault::KillFollower,
        ServerFault::IsolateFollower,
        ServerFault::LoseQuorum,
    ];
    if setup.has_feature(Feature::Observer) {
        faults.extend([ServerFault::KillObserver, ServerFault::IsolateObserver]);
    }
    if setup.has_feature(Feature::RollingRestart) {
        faults.extend([ServerFault::RollingRestart; 2]);
    }
    loop {
        let fault_at = Instant::now() + MAX_FAULT_INTERVAL.mul_f64(rng.f64());
        if fault_at > deadline {
            return;
        }
        sleep_until(fault_at.into()).await;
        let fault = *rng.choice(&faults).unwrap();
        let injection = async {
            inject_fault(cluster, fault, rng).await;
            true
        };
        fault_log.record_fault(fault, "ensemble", injection).await;
    }
}

async fn inject_fault(cluster: &TestingCluster, fault: ServerFault, rng: &mut Rng) {
    let servers = cluster.servers();
    let leader_index = cluster.leader().await.unwrap();
    let follower_index = (leader_index + rng.usize(1..VOTER_COUNT)) % VOTER_COUNT;
    let observer_index = VOTER_COUNT;
    let stop_server = |index: usize| servers[index].stop().unwrap();
    match fault {
        ServerFault::KillLeader => stop_server(leader_index),
        ServerFault::KillFollower => stop_server(follower_index),
        ServerFault::KillObserver => stop_server(observer_index),
        ServerFault::IsolateFollower => cluster.isolate(follower_index),
        ServerFault::IsolateObserver => cluster.isolate(observer_index),
        ServerFault::LoseQuorum => [leader_index, follower_index]
            .into_iter()
            .for_each(stop_server),
        ServerFault::RollingRestart => {
            for server in servers {
                server.restart().await.unwrap();
            }
            return cluster.restore().await.unwrap();
        }
    }
    // The outage ranges from a brief disconnect to 1.5 times `SESSION_TIMEOUT`.
    sleep(SESSION_TIMEOUT.mul_f64(rng.f64() * 1.5)).await;
    cluster.restore().await.unwrap();
}
