//! Tests `LeaderLatch` and `LeaderObserver`.

use std::time::{Duration, Instant};

use futures::channel::mpsc;
use futures::future::join_all;
use futures::{FutureExt, StreamExt};
use test_support::{
    SHORT_TIMEOUT, TestFixture, await_with_timeout, create_world_acl, expect_error_kind, wait_until,
};
use zk_curator_recipes::{
    Curator, ErrorKind, Held, LeaderLatch, LeaderLatchListener, LeaderObserver, Loss, Permission,
    Rejoin, async_trait, retry,
};
use zk_curator_test::{Direction, Operation};

const SESSION_TIMEOUT: Duration = Duration::from_secs(6);
/// The minimum time from a leadership loss to the next election, as a fraction of
/// `SESSION_TIMEOUT`.
const MIN_LOSS_MARGIN: f64 = 0.2;

/// Starts a latch of `client` at `/e`, and waits until the latch's node is in the queue.
async fn start_candidate(
    fixture: &TestFixture,
    client: &Curator,
    id: &str,
    rejoin_policy: Rejoin,
) -> LeaderLatch {
    let previous_node_count = fixture.list_ephemeral_nodes().await.len();
    let latch = LeaderLatch::start_with(client, "/e", id, rejoin_policy).unwrap();
    fixture.wait_for_node_count_above(previous_node_count).await;
    latch
}

/// Two latches at `/e`: `leader`, which holds `leadership`, and `waiter`, which is queued next.
struct Election {
    leader: LeaderLatch,
    leadership: Held,
    waiter: LeaderLatch,
}

/// Starts a leader with the ID `first`, which uses `leader_client` and `rejoin_policy`, and a
/// waiter with the ID `second`, which uses `fixture.admin`.
async fn start_leader_and_waiter(
    fixture: &TestFixture,
    leader_client: &Curator,
    rejoin_policy: Rejoin,
) -> Election {
    let leader = start_candidate(fixture, leader_client, "first", rejoin_policy).await;
    let leadership = await_with_timeout(leader.await_leadership()).await.unwrap();
    let waiter = start_candidate(fixture, &fixture.admin, "second", Rejoin::AtOnce).await;
    Election {
        leader,
        leadership,
        waiter,
    }
}

async fn list_participant_ids(latch: &LeaderLatch) -> Vec<String> {
    latch
        .participants()
        .await
        .unwrap()
        .iter()
        .map(|participant| participant.id().into())
        .collect()
}

#[tokio::test]
async fn latches_lead_in_queue_order_with_increasing_tokens() {
    let fixture = TestFixture::new().await;
    let clients = [
        fixture.connect_client().await,
        fixture.connect_client().await,
    ];
    let mut latches = Vec::new();
    for index in 0..10 {
        // `client` changes after every second latch, so that some latches have a predecessor in
        // the same session, and some latches have a predecessor in a different session.
        let client = &clients[index / 2 % 2];
        latches.push(start_candidate(&fixture, client, &index.to_string(), Rejoin::AtOnce).await);
    }
    // `close` waits for the delete, so the next listing must not contain the ID 3.
    latches.remove(3).close().await.unwrap();
    let participant_ids = list_participant_ids(&latches[4]).await;
    assert_eq!(
        participant_ids,
        ["0", "1", "2", "4", "5", "6", "7", "8", "9"]
    );
    let mut previous_leadership: Option<Held> = None;
    while !latches.is_empty() {
        let leader = latches.remove(0);
        let leadership = await_with_timeout(leader.await_leadership()).await.unwrap();
        assert!(!latches.iter().any(LeaderLatch::has_leadership));
        assert!(
            previous_leadership.is_none_or(|previous_grant| !previous_grant.is_held()
                && previous_grant.fencing_token() < leadership.fencing_token())
        );
        assert_eq!(
            leader.leader().await.unwrap().unwrap().token,
            leadership.fencing_token()
        );
        leadership.transaction().await.unwrap();
        previous_leadership = Some(leadership);
    }
    fixture.wait_for_cleanup().await;
}

#[tokio::test]
async fn resign_applies_rejoin_policy() {
    for rejoin_policy in [
        Rejoin::AtOnce,
        Rejoin::After(SHORT_TIMEOUT),
        Rejoin::After(Duration::MAX),
        Rejoin::Never,
    ] {
        let fixture = TestFixture::new().await;
        let Election {
            leader,
            leadership,
            waiter,
        } = start_leader_and_waiter(&fixture, &fixture.connect_client().await, rejoin_policy).await;
        let result = waiter.await_leadership_timeout(SHORT_TIMEOUT).await;
        assert_eq!(expect_error_kind(result), ErrorKind::TimedOut);
        waiter.resign().await.unwrap();
        leader.resign().await.unwrap();
        let result = leadership.transaction().await;
        assert_eq!(expect_error_kind(result), ErrorKind::LockLost);
        await_with_timeout(waiter.await_leadership()).await.unwrap();
        drop(waiter);
        match rejoin_policy {
            Rejoin::Never => {
                let result = await_with_timeout(leader.await_leadership()).await;
                assert_eq!(expect_error_kind(result), ErrorKind::LockLost);
            }
            Rejoin::After(Duration::MAX) => {
                let result = leader.await_leadership_timeout(SHORT_TIMEOUT).await;
                assert!(result.is_err());
            }
            _ => {
                let new_leadership = await_with_timeout(leader.await_leadership()).await.unwrap();
                assert!(new_leadership.is_held());
            }
        }
    }
}

#[tokio::test]
async fn listener_is_notified_of_each_leadership_gain_and_loss() {
    /// Sends `None` when the latch gains the leadership, and the `Loss` when the leadership ends.
    struct RecordingListener(mpsc::UnboundedSender<Option<Loss>>);
    #[async_trait]
    impl LeaderLatchListener for RecordingListener {
        async fn is_leader(&self, _: Held) {
            self.0.unbounded_send(None).unwrap();
        }
        async fn not_leader(&self, loss: Loss) {
            self.0.unbounded_send(Some(loss)).unwrap();
        }
    }
    let fixture = TestFixture::new().await;
    let latch = LeaderLatch::start(&fixture.admin, "/e", "").unwrap();
    let (sender, receiver) = mpsc::unbounded();
    let leadership = await_with_timeout(latch.await_leadership()).await.unwrap();
    latch.add_listener(RecordingListener(sender)).unwrap();
    fixture
        .admin
        .delete(&leadership.node_paths()[0])
        .await
        .unwrap();
    await_with_timeout(leadership.lost()).await;
    await_with_timeout(latch.await_leadership()).await.unwrap();
    latch.close().await.unwrap();
    assert_eq!(
        await_with_timeout(receiver.collect::<Vec<_>>()).await,
        [None, Some(Loss::NodeDeleted), None, Some(Loss::Released)]
    );
}

#[tokio::test]
async fn brief_disconnect_keeps_leader_and_participants() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let Election {
        leader,
        leadership,
        waiter: _waiter,
    } = start_leader_and_waiter(&fixture, &client, Rejoin::AtOnce).await;
    let initial_participants = leader.participants().await.unwrap();
    let mut changes = leader.changes().skip(1);
    proxy.reset();
    assert_eq!(leader.participants().await.unwrap(), initial_participants);
    assert!(leadership.is_held() && changes.next().now_or_never().is_none());
}

#[tokio::test]
async fn loss_precedes_next_election_by_margin_when_leader_is_partitioned() {
    #[derive(Clone, Copy, Debug, PartialEq)]
    enum PartitionEnd {
        AfterLoss,
        AfterNextElection,
    }

    let assert_margin = async |partition_end: PartitionEnd| {
        let fixture = TestFixture::new().await;
        let (client, proxy) = fixture
            .connect_through_proxy_with(|builder| builder.session_timeout(SESSION_TIMEOUT))
            .await;
        let Election {
            leader,
            leadership,
            waiter,
        } = start_leader_and_waiter(&fixture, &client, Rejoin::AtOnce).await;
        proxy.silence(Direction::Both);
        let lost_at = await_with_timeout(leadership.lost())
            .map(|_| Instant::now())
            .await;
        if partition_end == PartitionEnd::AfterLoss {
            proxy.heal();
        }
        await_with_timeout(waiter.await_leadership()).await.unwrap();
        let margin = lost_at.elapsed().div_duration_f64(SESSION_TIMEOUT);
        println!("leader partitioned, partition ends {partition_end:?}: margin {margin:.2} T");
        assert!(margin >= MIN_LOSS_MARGIN && !leader.has_leadership());
        proxy.heal();
        wait_until(async || list_participant_ids(&waiter).await == ["second", "first"]).await;
    };
    tokio::join!(
        assert_margin(PartitionEnd::AfterNextElection),
        assert_margin(PartitionEnd::AfterLoss)
    );
}

#[tokio::test]
async fn election_has_one_leader_after_long_outage_or_data_loss() {
    let fixture = TestFixture::with_dedicated_server().await;
    let create_builder_without_retries = || {
        fixture
            .builder()
            .session_timeout(SESSION_TIMEOUT / 2)
            .retry_policy(retry::RetryNTimes::new(0, Duration::ZERO))
    };
    let clients = [
        create_builder_without_retries().connect().await.unwrap(),
        create_builder_without_retries().connect().await.unwrap(),
    ];
    let latches = [
        start_candidate(&fixture, &clients[0], "a", Rejoin::AtOnce).await,
        start_candidate(&fixture, &clients[1], "b", Rejoin::AtOnce).await,
    ];
    for should_delete_data in [false, true] {
        let get_session = async |client: &Curator| client.session().await.unwrap();
        let sessions = join_all(clients.iter().map(get_session)).await;
        fixture.server.stop().unwrap();
        await_with_timeout(join_all(sessions.iter().map(|session| session.ended()))).await;
        assert!(!latches.iter().any(LeaderLatch::has_leadership));
        if should_delete_data {
            std::fs::remove_dir_all(fixture.server.folder().join("data/version-2")).unwrap();
        }
        fixture.server.restart().await.unwrap();
        wait_until(async || {
            latches.iter().any(LeaderLatch::has_leadership)
                && fixture.list_ephemeral_nodes().await.len() == 2
        })
        .await;
        let leaderships: Vec<_> = latches.iter().filter_map(LeaderLatch::leadership).collect();
        assert_eq!(leaderships.len(), 1);
        leaderships[0].transaction().await.unwrap();
        await_with_timeout(join_all(clients.iter().map(Curator::wait_until_connected))).await;
    }
}

#[tokio::test]
async fn close_leaks_no_node_during_create_or_while_disconnected() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.connection_timeout(Duration::from_secs(2)))
        .await;
    let create_fault =
        proxy.silence_after_reply(|request| request.operation == Operation::Transaction);
    let latch = LeaderLatch::start(&client, "/e", "").unwrap();
    await_with_timeout(create_fault.sprung()).await;
    let result = latch.close().await;
    assert_eq!(expect_error_kind(result), ErrorKind::ConnectionLoss);
    proxy.cut();
    let disconnected_latch = LeaderLatch::start(&client, "/e", "").unwrap();
    disconnected_latch.close().await.unwrap();
    proxy.heal();
    let successor = LeaderLatch::start(&fixture.admin, "/e", "").unwrap();
    await_with_timeout(successor.await_leadership())
        .await
        .unwrap();
    drop(successor);
    client.sync("/").await.unwrap();
    fixture.wait_for_cleanup().await;
}

#[tokio::test]
async fn latch_reports_terminal_error() {
    let fixture = TestFixture::new().await;
    fixture
        .admin
        .create("/e")
        .acl(create_world_acl(Permission::READ))
        .await
        .unwrap();
    let unauthorized_latch = LeaderLatch::start(&fixture.admin, "/e", "").unwrap();
    let result = await_with_timeout(unauthorized_latch.await_leadership()).await;
    assert_eq!(expect_error_kind(result), ErrorKind::NoAuth);
    fixture.admin.close().await;
    let closed_client_latch = LeaderLatch::start(&fixture.admin, "/f", "").unwrap();
    let result = await_with_timeout(closed_client_latch.await_leadership()).await;
    assert_eq!(expect_error_kind(result), ErrorKind::Closed);
}

#[tokio::test]
async fn observer_tracks_leader_across_own_session_expiry() {
    let fixture = TestFixture::new().await;
    let observer_client = fixture.connect_client().await;
    let observer = LeaderObserver::of_latches(&observer_client, "/e").unwrap();
    let mut leader_ids = observer
        .changes()
        .map(|result| result.map(|leader| leader.map(|participant| participant.id().into_owned())));
    let mut read_next_leader = async || await_with_timeout(leader_ids.next()).await.unwrap();
    let observed_leader = read_next_leader().await.unwrap();
    let queried_leader = observer.leader().await.unwrap();
    assert_eq!((observed_leader, queried_leader), (None, None));

    let (observed_leader, Election { leader, waiter, .. }) = tokio::join!(
        read_next_leader(),
        start_leader_and_waiter(&fixture, &fixture.admin, Rejoin::Never)
    );
    assert_eq!(observed_leader.unwrap().unwrap(), "first");
    let (observed_leader, ()) = tokio::join!(read_next_leader(), async {
        fixture.expire_session(&observer_client).await;
        drop(leader);
    });
    assert_eq!(observed_leader.unwrap().unwrap(), "second");
    drop(waiter);
    assert_eq!(read_next_leader().await.unwrap(), None);
    let result = tokio::join!(read_next_leader(), observer_client.close()).0;
    assert_eq!(expect_error_kind(result), ErrorKind::Closed);
}

#[tokio::test]
async fn close_of_waiting_latch_returns_after_node_is_deleted() {
    let fixture = TestFixture::new().await;
    let leader = LeaderLatch::start(&fixture.admin, "/e", "leader").unwrap();
    await_with_timeout(leader.await_leadership()).await.unwrap();
    let (client, proxy) = fixture.connect_through_proxy().await;
    proxy.set_delay(SHORT_TIMEOUT);
    for is_create_acknowledged in [true, false] {
        let waiter = LeaderLatch::start(&client, "/e", "waiter").unwrap();
        fixture.wait_for_node_count(2).await;
        if is_create_acknowledged {
            client.sync("/").await.unwrap();
        }
        waiter.close().await.unwrap();
        assert_eq!(
            fixture.list_ephemeral_nodes().await.len(),
            1,
            "node count after close, with is_create_acknowledged = {is_create_acknowledged}"
        );
    }
}
