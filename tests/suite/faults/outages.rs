//! Tests early loss notification and tolerance of brief disconnects, under network partitions and
//! server restarts.

use std::time::{Duration, Instant};

use futures::future::{join, join_all};
use futures::{FutureExt, StreamExt};
use test_support::{LockType, TestFixture, await_with_timeout, expect_error_kind, wait_until};
use tokio::task::JoinSet;
use zk_curator_recipes::{
    ConnectionState, Curator, ErrorKind, InterProcessMutex, InterProcessSemaphore, Loss,
    SharedCount,
};
use zk_curator_test::{Direction, FaultyLink, Operation};

pub const SESSION_TIMEOUT: Duration = Duration::from_secs(6);
/// The minimum time from a lock's loss to the next grant, as a fraction of the session timeout.
const MIN_MARGIN_FRACTION: f64 = 0.2;

/// The instants at which a holder lost a lock and a waiter was granted the lock.
struct GrantTiming {
    lost_at: Instant,
    granted_at: Instant,
    /// Whether the holder's guard reported `is_held()` at `granted_at`.
    is_held_at_grant: bool,
}

/// Acquires every lock type through `holder`, queues a conflicting acquire through `waiter_client`,
/// and runs `inject_fault`. Asserts that the margin from each loss to the waiter's grant is at
/// least `MIN_MARGIN_FRACTION` of `holder.session_timeout()`. Prints `scenario` and the smallest
/// margin for `docs/testing.md`, in units of the session timeout (`T`).
pub async fn assert_loss_margin(
    scenario: &str,
    holder: &Curator,
    waiter_client: &Curator,
    inject_fault: impl AsyncFnOnce(),
) {
    let session_timeout = holder.session_timeout().unwrap();
    let mut task_pairs = Vec::new();
    for lock_type in LockType::ALL {
        let path = format!("/{lock_type:?}");
        let guard = lock_type.create_lock(holder, &path).acquire_owned().await;
        let loss_task = tokio::spawn(guard.lost().map(|_| Instant::now()));
        // `grant_task` retains `guard`, to simulate a holder that ignores the loss notification.
        let grant_task = tokio::spawn(
            lock_type
                .conflicting_type()
                .create_lock(waiter_client, &path)
                .acquire_owned()
                .map(move |_| (guard.is_held(), Instant::now())),
        );
        task_pairs.push((loss_task, grant_task));
    }
    let started_at = Instant::now();
    let timings = join_all(task_pairs.into_iter().map(async |(loss_task, grant_task)| {
        let lost_at = loss_task.await.unwrap();
        let (is_held_at_grant, granted_at) = grant_task.await.unwrap();
        GrantTiming {
            lost_at,
            granted_at,
            is_held_at_grant,
        }
    }));
    let (timings, ()) = await_with_timeout(join(timings, inject_fault())).await;

    assert!(timings.iter().all(|timing| !timing.is_held_at_grant));
    let GrantTiming {
        lost_at,
        granted_at,
        ..
    } = timings
        .into_iter()
        .min_by_key(|timing| timing.granted_at - timing.lost_at)
        .unwrap();
    let margin = (granted_at - lost_at).div_duration_f64(session_timeout);
    println!(
        "{scenario}: lost at {:.2?}, granted at {:.2?}, margin {margin:.2} T",
        lost_at - started_at,
        granted_at - started_at
    );
    assert!(
        margin >= MIN_MARGIN_FRACTION,
        "{scenario}: the loss margin is {margin} of the session timeout ({session_timeout:?}), \
         expected at least {MIN_MARGIN_FRACTION}"
    );
}

/// Whether the client under test runs `spawn_write_load`.
#[derive(Clone, Copy, PartialEq)]
pub enum Workload {
    Idle,
    Busy,
}

/// Spawns a task that writes through `client` every `SESSION_TIMEOUT / WRITES_PER_SESSION_TIMEOUT`,
/// so that `client` sends no heartbeat. Dropping the returned `JoinSet` stops the writes.
pub fn spawn_write_load(client: &Curator) -> JoinSet<()> {
    const WRITES_PER_SESSION_TIMEOUT: u32 = 200;

    let client = client.clone();
    JoinSet::from_iter([async move {
        let mut interval = tokio::time::interval(SESSION_TIMEOUT / WRITES_PER_SESSION_TIMEOUT);
        loop {
            interval.tick().await;
            let _ = client.create("/busy").or_set_data().await;
        }
    }])
}

/// Whether the server sends watch events to the holder during the partition.
#[derive(Clone, Copy, PartialEq)]
enum WatchTraffic {
    None,
    Continuous,
}

async fn assert_margin_in_partition(
    scenario: &str,
    direction: Direction,
    watch_traffic: WatchTraffic,
) {
    const WATCH_COUNT: u32 = 100;
    const EVENTS_PER_SESSION_TIMEOUT: u32 = 60;

    let fixture = TestFixture::new().await;
    let (holder, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.session_timeout(SESSION_TIMEOUT))
        .await;
    let watched_reads = (0..WATCH_COUNT).map(|index| {
        holder
            .check_exists(format!("/watched-{index}"))
            .watched()
            .into_future()
    });
    let _watches = join_all(watched_reads).await;
    let mut states = holder.connection_states();
    let start_partition = async || {
        proxy.silence(direction);
        // Each watch event makes the connection appear responsive to `holder`, although no request
        // reaches the server.
        let mut interval = tokio::time::interval(SESSION_TIMEOUT / EVENTS_PER_SESSION_TIMEOUT);
        for index in
            (0..EVENTS_PER_SESSION_TIMEOUT).filter(|_| watch_traffic == WatchTraffic::Continuous)
        {
            interval.tick().await;
            fixture
                .admin
                .create(format!("/watched-{index}"))
                .await
                .unwrap();
        }
    };
    assert_loss_margin(scenario, &holder, &fixture.admin, start_partition).await;
    assert_eq!(states.next().await, Some(ConnectionState::Suspended));
}

#[tokio::test]
async fn loss_margin_holds_during_partition() {
    tokio::join!(
        assert_margin_in_partition(
            "requests and responses dropped",
            Direction::Both,
            WatchTraffic::None
        ),
        assert_margin_in_partition("responses dropped", Direction::ToClient, WatchTraffic::None),
        assert_margin_in_partition(
            "requests dropped, watch events delivered",
            Direction::ToServer,
            WatchTraffic::Continuous
        ),
    );
}

#[tokio::test]
async fn loss_margin_holds_when_server_outage_exceeds_session_timeout() {
    let fixture = TestFixture::with_dedicated_server().await;
    let holder = fixture
        .builder()
        .session_timeout(SESSION_TIMEOUT)
        .connect()
        .await
        .unwrap();
    let session = holder.session().await.unwrap();
    // The restarted server restores the session that `holder` has abandoned, with all its nodes.
    let run_outage = async || {
        fixture.server.stop().unwrap();
        session.ended().await;
        fixture.server.restart().await.unwrap();
    };
    assert_loss_margin(
        "server stopped for longer than the session timeout",
        &holder,
        &fixture.admin,
        run_outage,
    )
    .await;
}

#[tokio::test]
async fn waiter_is_not_granted_on_node_of_previous_session() {
    let fixture = TestFixture::with_dedicated_server().await;
    let client = fixture
        .builder()
        .session_timeout(SESSION_TIMEOUT / 2)
        .connect()
        .await
        .unwrap();
    let guard = LockType::Mutex
        .create_lock(&fixture.admin, "/l")
        .acquire_owned()
        .await;
    let waiter = fixture
        .spawn_contender(LockType::Mutex.create_lock(&client, "/l").acquire_owned())
        .await;
    let session = client.session().await.unwrap();
    fixture.server.stop().unwrap();
    drop(guard);
    await_with_timeout(session.ended()).await;
    fixture.server.restart().await.unwrap();

    let guard = await_with_timeout(waiter).await.unwrap();
    let participants = InterProcessMutex::new(&client, "/l")
        .unwrap()
        .participants()
        .await
        .unwrap();
    assert_eq!(
        (
            participants.len(),
            participants[0].token,
            Some(participants[0].session_id)
        ),
        (1, guard.fencing_token(), client.session_id())
    );
}

/// Acquires every lock type and queues a waiter for each type, all through `client`, and runs
/// `inject_fault`. Asserts that the session, the grants and the waiters survive.
pub async fn assert_locks_survive(client: &Curator, inject_fault: impl AsyncFnOnce()) {
    let mut guards_and_waiters = Vec::new();
    for lock_type in LockType::ALL {
        let path = format!("/{lock_type:?}");
        let guard = lock_type.create_lock(client, &path).acquire_owned().await;
        let conflicting_lock = lock_type.conflicting_type().create_lock(client, &path);
        let waiter = tokio::spawn(conflicting_lock.acquire_owned());
        guards_and_waiters.push((guard, waiter));
    }
    let mutex = InterProcessMutex::new(client, "/Mutex").unwrap();
    wait_until(async || mutex.participants().await.unwrap().len() == 2).await;
    let initial_participants = mutex.participants().await.unwrap();
    let session_id = client.session_id();

    inject_fault().await;
    assert_eq!(
        (mutex.participants().await.unwrap(), client.session_id()),
        (initial_participants, session_id)
    );
    for (guard, waiter) in guards_and_waiters {
        guard.transaction().await.unwrap();
        assert!(!waiter.is_finished());
        drop(guard);
        assert!(await_with_timeout(waiter).await.unwrap().is_held());
    }
}

#[tokio::test]
async fn locks_survive_server_restart() {
    let fixture = TestFixture::with_dedicated_server().await;
    assert_locks_survive(&fixture.admin, async || {
        fixture.server.restart().await.unwrap()
    })
    .await;
}

#[tokio::test]
async fn locks_survive_resets_brief_outage_and_unresponsive_server() {
    tokio::join!(
        assert_locks_survive_brief_disconnects(Workload::Idle),
        assert_locks_survive_brief_disconnects(Workload::Busy)
    );
}

async fn assert_locks_survive_brief_disconnects(workload: Workload) {
    const RESET_COUNT: usize = 5;

    let fixture = TestFixture::new().await;
    let proxies = [(); 2].map(|()| FaultyLink::start(fixture.server.address()).unwrap());
    let connect_string = format!(
        "{},{}{}",
        proxies[0].connect_string(),
        proxies[1].connect_string(),
        fixture.chroot
    );
    let client = TestFixture::builder_with_retries(connect_string)
        .session_timeout(SESSION_TIMEOUT)
        .connect()
        .await
        .unwrap();
    let _write_load = (workload == Workload::Busy).then(|| spawn_write_load(&client));
    let inject_faults = async || {
        let monitored_guard = LockType::Mutex
            .create_lock(&client, "/monitored")
            .acquire_owned()
            .await;
        let assert_lock_held_for = async |duration| {
            let result = tokio::time::timeout(duration, monitored_guard.lost()).await;
            assert!(result.is_err());
        };
        for _ in 0..RESET_COUNT {
            proxies.iter().for_each(FaultyLink::reset);
            client.sync("/").await.unwrap();
        }
        assert_lock_held_for(SESSION_TIMEOUT / 4).await;
        proxies.iter().for_each(FaultyLink::cut);
        assert_lock_held_for(SESSION_TIMEOUT / 6).await;
        proxies.iter().for_each(FaultyLink::heal);
        assert_lock_held_for(SESSION_TIMEOUT / 2).await;
        proxies
            .iter()
            .find(|proxy| proxy.connections() > 0)
            .unwrap()
            .silence(Direction::Both);
        assert_lock_held_for(SESSION_TIMEOUT).await;
    };
    assert_locks_survive(&client, inject_faults).await;
}

#[tokio::test]
async fn loss_is_final_and_node_remains_until_guard_is_dropped() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.session_timeout(SESSION_TIMEOUT))
        .await;
    let guard = LockType::Mutex
        .create_lock(&client, "/l")
        .acquire_owned()
        .await;
    let session_id = client.session_id();
    // The server still receives the client's requests, so the session survives.
    proxy.silence(Direction::ToClient);
    assert_eq!(await_with_timeout(guard.lost()).await, Loss::Unconfirmed);
    proxy.heal();
    let other_lock = LockType::Mutex.create_lock(&client, "/other");
    let new_guard = await_with_timeout(other_lock.acquire_owned()).await;
    assert!(new_guard.is_held() && !guard.is_held() && client.session_id() == session_id);
    let result = LockType::Mutex
        .create_lock(&fixture.admin, "/l")
        .try_acquire()
        .await;
    assert_eq!(expect_error_kind(result), ErrorKind::TimedOut);
    drop((guard, new_guard));
    fixture.wait_for_cleanup().await;
}

#[tokio::test]
async fn idle_client_commits_no_write_and_acquires_in_two_round_trips() {
    let fixture = TestFixture::with_dedicated_server().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.session_timeout(SESSION_TIMEOUT * 3))
        .await;
    let get_server_zxid = async || {
        let report = fixture.server.command("srvr").await.unwrap();
        report
            .lines()
            .find(|line| line.starts_with("Zxid"))
            .map(String::from)
    };
    let initial_zxid = get_server_zxid().await;
    let session = client.session().await.unwrap();
    wait_until(async || session.lease().is_none()).await;
    assert_eq!(get_server_zxid().await, initial_zxid);
    // The acquire starts directly after a regular heartbeat, so that the next heartbeat is not due.
    let (heartbeat_sender, mut heartbeat_receiver) = tokio::sync::watch::channel(());
    proxy.drop_request(move |request| {
        if request.operation == Operation::Heartbeat && request.path == "/" {
            heartbeat_sender.send_replace(());
        }
        false
    });
    await_with_timeout(heartbeat_receiver.changed())
        .await
        .unwrap();
    // The second round trip has the heartbeat that verifies the lease, and then the read of the
    // contender's node.
    proxy.silence_after_reply(|request| request.operation == Operation::GetData);
    let lock = LockType::Mutex.create_lock(&client, "/l");
    assert!(await_with_timeout(lock.acquire_owned()).await.is_held());
}

#[tokio::test]
async fn returned_session_lease_lasts_at_least_half_of_session_timeout() {
    let client = TestFixture::new()
        .await
        .builder()
        .session_timeout(Duration::from_secs(4))
        .connect()
        .await
        .unwrap();
    let session = client.session().await.unwrap();
    // An idle session sends no writes, so its session lease is not renewed.
    let last_lease = std::cell::RefCell::new(None);
    let is_lease_unavailable = async || {
        let requested_at = Instant::now();
        session
            .lease()
            .map(|lease| last_lease.replace(Some((requested_at, lease))))
            .is_none()
    };
    wait_until(is_lease_unavailable).await;
    let (requested_at, lease) = last_lease.take().unwrap();
    await_with_timeout(lease.ended()).await;
    assert!(requested_at.elapsed() >= session.timeout() / 2);
}

#[tokio::test]
async fn locks_are_granted_when_latency_shortens_session_lease() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.session_timeout(Duration::from_secs(8)))
        .await;
    let max_permits = SharedCount::start(&client, "/limit", 1).await.unwrap();
    let session = client.session().await.unwrap();
    // A round trip takes 2/21 of `session.timeout()`, slightly less than a tenth.
    proxy.set_delay(session.timeout() / 21);
    wait_until(async || session.lease().is_none()).await;

    // A semaphore with a shared limit reads again after it waits for the session lease, so
    // `semaphore` needs a session lease that lasts one more round trip.
    let semaphore = InterProcessSemaphore::with_shared_limit(&client, "/s", &max_permits).unwrap();
    let acquires = LockType::ALL.map(|lock_type| {
        lock_type
            .create_lock(&client, &format!("/{lock_type:?}"))
            .acquire_owned()
    });
    let (permit_result, _guards) =
        await_with_timeout(join(semaphore.acquire(), join_all(acquires))).await;
    assert!(permit_result.is_ok());
    assert_eq!(client.session_id(), Some(session.id()));
}
