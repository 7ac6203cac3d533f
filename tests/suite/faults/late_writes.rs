//! Tests late writes: writes that a server delays, so that the writes commit after the client has
//! checked their outcome and found the nodes unchanged.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use futures::{FutureExt, TryFutureExt};
use test_support::{
    LONG_SYNC_LIMIT, LockType, TestFixture, await_with_timeout, expect_error_kind, wait_until,
};
use zk_curator_recipes::{CreateMode, Curator, DistributedAtomicLong, ErrorKind, path};
use zk_curator_test::{FaultyLink, Operation, ServerOptions, TestingCluster};
use zookeeper_client as zk;

const SESSION_TIMEOUT: Duration = Duration::from_secs(16);
/// The number of transactions that fill the leader's queue before the delayed writes.
const BULK_TRANSACTION_COUNT: usize = 50;
const CHECKS_PER_TRANSACTION: usize = 2000;

/// An ensemble and a `client` that is connected to a follower through `follower_proxy`. The client
/// can fail over to the leader once `leader_proxy` accepts connections.
struct LateWriteFixture {
    cluster: TestingCluster,
    follower_index: usize,
    follower_proxy: FaultyLink,
    leader_proxy: FaultyLink,
    client: Curator,
    admin: Curator,
}

impl LateWriteFixture {
    async fn new() -> Self {
        let options = ServerOptions::default().setting("syncLimit", LONG_SYNC_LIMIT);
        let cluster = TestingCluster::start_with(options).await.unwrap();
        let leader_index = cluster.leader().await.unwrap();
        let follower_index = (leader_index + 1) % cluster.servers().len();
        let [follower_proxy, leader_proxy] = [follower_index, leader_index]
            .map(|index| FaultyLink::start(cluster.servers()[index].address()).unwrap());
        leader_proxy.refuse_connections();
        let connect_string = format!("{},{}", follower_proxy.address(), leader_proxy.address());
        let client = TestFixture::builder_with_retries(connect_string)
            .session_timeout(SESSION_TIMEOUT)
            .connect()
            .await
            .unwrap();
        let admin =
            TestFixture::builder_with_retries(cluster.servers()[leader_index].connect_string())
                .connect()
                .await
                .unwrap();
        Self {
            cluster,
            follower_index,
            follower_proxy,
            leader_proxy,
            client,
            admin,
        }
    }

    /// Causes the follower to delay the writes of `client_calls`, followed by a handshake of the
    /// same session, until `client_calls` has completed on the leader. The handshake then moves the
    /// session back to the follower, which allows the writes to commit.
    async fn run_with_delayed_writes<T>(&self, client_calls: impl Future<Output = T>) -> T {
        let follower = &self.cluster.servers()[self.follower_index];
        let session_field = format!("sid={:#x},", self.client.session_id().unwrap().0);
        let is_handshake_pending = async || {
            let connection_report = follower.command("cons").await.unwrap();
            connection_report
                .lines()
                .any(|line| line.contains(&session_field) && line.contains("sent=0,"))
        };
        let connector = zk::Client::connector().with_session_timeout(Duration::from_secs(120));
        let load_client = connector.connect(&follower.connect_string()).await.unwrap();
        self.cluster.isolate(self.follower_index);

        // The leader processes a handshake immediately but queues a write, so with a long queue the
        // handshake is processed before the earlier writes.
        let bulk_transactions = [(); BULK_TRANSACTION_COUNT].map(|()| {
            let mut multi_writer = load_client.new_multi_writer();
            (0..CHECKS_PER_TRANSACTION)
                .for_each(|_| multi_writer.add_check_version("/", -1).unwrap());
            multi_writer.commit()
        });
        wait_until(async || {
            let status_report = follower.command("srvr").await.unwrap();
            status_report.contains(&format!("Outstanding: {BULK_TRANSACTION_COUNT}"))
        })
        .await;
        let switch_to_leader = async {
            wait_until(&is_handshake_pending).await;
            self.follower_proxy.cut();
            self.leader_proxy.heal();
        };
        let output =
            await_with_timeout(async { tokio::join!(client_calls, switch_to_leader).0 }).await;

        self.cluster.restore().await.unwrap();
        await_with_timeout(join_all(bulk_transactions)).await;
        load_client.set_data("/", &[], None).await.unwrap();
        output
    }
}

#[tokio::test]
async fn late_writes_apply_at_most_once_and_leave_no_orphaned_nodes() {
    let fixture = LateWriteFixture::new().await;
    let LateWriteFixture { client, admin, .. } = &fixture;
    for path in [
        "/lock", "/queue", "/members", "/unique", "/set", "/counter", "/delete",
    ] {
        client.create(path).data([]).await.unwrap();
    }
    let lock = LockType::Mutex.create_lock(client, "/lock");
    let session = client.session().await.unwrap();
    let counter = DistributedAtomicLong::new(client, "/counter").unwrap();
    let create_protected = |path, mode| client.create(path).mode(mode).with_protection();
    let client_calls = async {
        let writes = [
            // The increment is submitted first, because its read would otherwise be queued after
            // the other writes.
            counter.increment().map_ok(drop).boxed(),
            client
                .set_data("/set", "once")
                .into_future()
                .map_ok(drop)
                .boxed(),
            client.create("/create").into_future().map_ok(drop).boxed(),
            client.delete("/delete").into_future(),
            create_protected("/queue/job-", CreateMode::PersistentSequential)
                .into_future()
                .map_ok(drop)
                .boxed(),
        ];
        tokio::join!(
            biased;
            join_all(writes),
            create_protected("/members/member-", CreateMode::EphemeralSequential),
            async { session.create_unique("/unique/name", Arc::default()).await },
            lock.acquire(),
        )
    };
    let (write_results, member_result, unique_result, lock_result) =
        fixture.run_with_delayed_writes(client_calls).await;

    for path in ["/set", "/counter"] {
        assert!(admin.check_exists(path).await.unwrap().unwrap().version <= 1);
    }
    let error_kinds: Vec<_> = write_results.into_iter().map(expect_error_kind).collect();
    assert_eq!(error_kinds, [ErrorKind::OutcomeUnknown; 5]);
    assert_eq!(expect_error_kind(unique_result), ErrorKind::ConnectionLoss);
    let member_path = member_result.unwrap().path;
    let guard = lock_result.unwrap();
    for (parent, expected_paths) in [
        ("/queue", vec![]),
        ("/unique", vec![]),
        ("/members", vec![member_path]),
        ("/lock", guard.node_paths()),
    ] {
        let build_paths =
            |names: Vec<String>| names.into_iter().map(|name| path::join(parent, &name));
        wait_until(async || {
            build_paths(admin.get_children(parent).await.unwrap()).eq(expected_paths.clone())
        })
        .await;
    }
    assert_eq!(client.session_id(), Some(session.id()));
}

#[tokio::test]
async fn idempotent_write_retry_succeeds_when_first_attempt_commits_late() {
    let LateWriteFixture {
        client,
        admin,
        follower_proxy: proxy,
        cluster: _cluster,
        ..
    } = LateWriteFixture::new().await;
    client.create("/n").await.unwrap();
    // A resumed session first reads the node that changed last. That node must not be "/n", because
    // `silence_after_reply` would then match that read instead of the read before the resend.
    client.create("/last-change").await.unwrap();
    proxy.refuse_connections();
    let write_fault = proxy.drop_request(|request| request.operation == Operation::SetData);
    // `admin` simulates the first attempt, which must commit after `client` has read the node and
    // before `client` sends the second attempt.
    let commit_first_attempt = async {
        write_fault.sprung().await;
        proxy.heal();
        proxy
            .silence_after_reply(|request| request.path == "/n")
            .sprung()
            .await;
        admin.set_data("/n", "data").await.unwrap();
        proxy.heal();
    };
    let idempotent_write = client.set_data("/n", "data").version(0).idempotent();
    let result =
        await_with_timeout(async { tokio::join!(idempotent_write, commit_first_attempt).0 }).await;
    assert_eq!(result.unwrap().version, 1);
}

#[tokio::test]
async fn late_protected_node_of_abandoned_session_is_deleted() {
    tokio::join!(
        assert_late_node_is_deleted(NextSessionOutcome::Survives),
        assert_late_node_is_deleted(NextSessionOutcome::Ends)
    );
}

/// Selects whether the successor of the abandoned session also ends before the late create commits.
#[derive(PartialEq)]
enum NextSessionOutcome {
    Survives,
    Ends,
}

async fn assert_late_node_is_deleted(next_session_outcome: NextSessionOutcome) {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.session_timeout(Duration::from_secs(3)))
        .await;
    let abandoned_session = client.session().await.unwrap();
    proxy.refuse_connections();
    let create_fault = proxy.drop_request(|request| request.operation == Operation::Create);
    let protected_create = client
        .create("/job-")
        .mode(CreateMode::PersistentSequential)
        .with_protection();
    let (result, ()) = await_with_timeout(async {
        tokio::join!(
            protected_create,
            abandoned_session.ended().map(|_| proxy.heal())
        )
    })
    .await;
    assert_eq!(expect_error_kind(result), ErrorKind::OutcomeUnknown);

    // `protected_create` has listed the parent once. The background cleanup sends the second
    // listing.
    let mut listing_count = 0;
    wait_until(|| {
        listing_count += proxy
            .take_traffic()
            .operations
            .get(&Operation::GetChildren)
            .unwrap_or(&0);
        std::future::ready(listing_count >= 2)
    })
    .await;
    client.sync("/").await.unwrap();
    if next_session_outcome == NextSessionOutcome::Ends {
        let session = client.session().await.unwrap();
        proxy.cut();
        await_with_timeout(session.ended()).await;
    }
    let dropped_request = create_fault.sprung().await;
    let path_prefix = dropped_request.path.strip_prefix(&fixture.chroot).unwrap();
    let late_path = fixture
        .admin
        .create(path_prefix)
        .mode(CreateMode::PersistentSequential)
        .await
        .unwrap()
        .path;
    proxy.heal();
    wait_until(async || {
        let stat = fixture.admin.check_exists(&late_path).await.unwrap();
        stat.is_none()
    })
    .await;
}
