//! Tests the request and round-trip counts of locks, which do not depend on the machine.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::join_all;
use test_support::{
    LockType, TestFixture, await_with_timeout, count_requests, expect_error_kind, wait_until,
};
use zk_curator_recipes::{
    Curator, ErrorKind, Guard, InterProcessMutex, InterProcessReadWriteLock, Owner, ReentrantMutex,
    Result,
};
use zk_curator_test::Operation::{
    Create, Delete, GetChildren, GetData, Heartbeat, Other, Transaction,
};
use zk_curator_test::{Direction, FaultyLink, Request};

/// The proxy withholds responses until the client has sent the requests of the acquire, and then
/// blocks further requests. An acquire that needed a second round trip would time out.
#[tokio::test]
async fn uncontended_acquire_takes_one_round_trip() {
    let fixture = TestFixture::with_dedicated_server().await;
    for lock_type in LockType::ALL
        .into_iter()
        .filter(|&lock_type| lock_type != LockType::Multi)
    {
        let (client, proxy) = fixture.connect_through_proxy().await;
        let expected_listing_count =
            if matches!(lock_type, LockType::Semaphore | LockType::SemaphoreMutex) {
                2
            } else {
                1
            };
        // The first iteration uses a new path. The second iteration acquires immediately after it
        // drops `guard`.
        let mut guard = None;
        for _ in 0..2 {
            proxy.silence(Direction::ToClient);
            drop(guard.take());
            let acquire_task = tokio::spawn(
                lock_type
                    .create_lock(&client, &format!("/{lock_type:?}"))
                    .acquire_owned(),
            );
            let listing_count = Cell::new(0);
            wait_until(async || {
                let new_listing_count = count_requests(&proxy.take_traffic(), GetChildren);
                listing_count.replace(listing_count.get() + new_listing_count)
                    == expected_listing_count
            })
            .await;
            proxy.silence(Direction::ToServer);
            guard = Some(await_with_timeout(acquire_task).await.unwrap());
        }
    }
}

#[tokio::test]
async fn grant_costs_one_create_one_listing_and_one_delete() {
    const GRANT_COUNT: usize = 100;
    // Each grant takes three requests. `MAX_REQUEST_COUNT` also allows 50 background requests.
    const MAX_REQUEST_COUNT: usize = 3 * GRANT_COUNT + 50;

    let fixture = TestFixture::new().await;
    fixture.admin.create("/l").await.unwrap();
    let (client, proxy) = fixture.connect_through_proxy().await;
    let mutex = InterProcessMutex::new(&client, "/l").unwrap();
    for _ in 0..GRANT_COUNT {
        mutex.acquire().await.unwrap().release().await.unwrap();
    }
    let traffic = proxy.take_traffic();
    assert_eq!(
        [Create, GetChildren, Delete].map(|operation| count_requests(&traffic, operation)),
        [GRANT_COUNT; 3]
    );
    assert!(traffic.requests() < MAX_REQUEST_COUNT, "{traffic:?}");
}

#[tokio::test]
async fn writes_replace_heartbeats_while_client_is_busy() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.session_timeout(Duration::from_secs(8)))
        .await;
    let guard = LockType::Mutex
        .create_lock(&client, "/held")
        .acquire_owned()
        .await;
    let busy_lock = LockType::Mutex.create_lock(&client, "/l");
    let (heartbeat_sender, last_heartbeat_at) = tokio::sync::watch::channel(Instant::now());
    proxy.drop_request(move |request| {
        if request.operation == Heartbeat && request.path == "/" {
            heartbeat_sender.send_replace(Instant::now());
        }
        false
    });
    // An idle holder sends a heartbeat every 1/16 of `session_timeout`, which is four heartbeats in
    // 2 seconds.
    wait_until(async || {
        drop(busy_lock.acquire_owned().await);
        last_heartbeat_at.borrow().elapsed() > Duration::from_secs(2)
    })
    .await;
    assert!(guard.is_held());
}

#[tokio::test]
async fn get_data_of_each_batches_reads_up_to_count_and_size_limits() {
    const PATH_COUNT: usize = 400;
    const EXISTING_INDEX: usize = 200;
    const MAX_READS_PER_REQUEST: usize = 80;
    // Two names of `LONG_NAME_LENGTH` bytes do not fit in one request, so the first path is sent
    // separately.
    const LONG_NAME_LENGTH: usize = 600_000;

    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let mut paths = vec!["/missing".to_string(); PATH_COUNT];
    paths[EXISTING_INDEX] = "/".into();
    paths[..2].fill(format!("/{}", "x".repeat(LONG_NAME_LENGTH)));
    let results = client
        .session()
        .await
        .unwrap()
        .get_data_of_each(&paths)
        .await
        .unwrap();
    assert_eq!(
        (results.len(), results.iter().position(Result::is_ok)),
        (PATH_COUNT, Some(EXISTING_INDEX))
    );
    assert_eq!(
        proxy.take_traffic().requests(),
        1 + (PATH_COUNT - 1).div_ceil(MAX_READS_PER_REQUEST)
    );
}

/// Blocks the session thread of `client` while `submit_requests` runs, so that the submitted
/// requests are sent together.
async fn batch_requests<T>(client: &Curator, submit_requests: impl FnOnce() -> T) -> T {
    let (blocked_sender, blocked_receiver) = futures::channel::oneshot::channel();
    let (resume_sender, resume_receiver) = std::sync::mpsc::channel::<()>();
    client.session().await.unwrap().spawn(async move {
        blocked_sender.send(()).unwrap();
        resume_receiver.recv().unwrap_err();
    });
    blocked_receiver.await.unwrap();
    let output = submit_requests();
    drop(resume_sender);
    output
}

/// Drops `guard` and starts an acquire of `path` on `client`, so that the delete and the create are
/// sent together.
async fn release_and_acquire(
    client: &Curator,
    guard: Guard,
    path: &str,
) -> impl Future<Output = Guard> + use<> {
    let mut acquire_future = LockType::Mutex
        .create_lock(client, path)
        .acquire_owned()
        .boxed();
    let first_poll_result = batch_requests(client, || {
        drop(guard);
        (&mut acquire_future).now_or_never()
    })
    .await;
    assert!(first_poll_result.is_none());
    acquire_future
}

#[tokio::test]
async fn release_and_next_acquire_share_one_write_and_survive_faults() {
    #[derive(Debug, PartialEq)]
    enum Fault {
        None,
        DropRequest,
        DropResponse,
        DeleteNode,
    }

    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let mut guard = LockType::Mutex
        .create_lock(&client, "/l")
        .acquire_owned()
        .await;
    for fault in [
        Fault::None,
        Fault::DropRequest,
        Fault::DropResponse,
        Fault::DeleteNode,
    ] {
        let is_transaction = |request: &Request| request.operation == Transaction;
        match fault {
            Fault::DropRequest => drop(proxy.drop_request(is_transaction)),
            Fault::DropResponse => drop(proxy.drop_reply(is_transaction)),
            Fault::DeleteNode => fixture.admin.delete(&guard.node_paths()[0]).await.unwrap(),
            Fault::None => drop(proxy.take_traffic()),
        }
        let previous_token = guard.fencing_token();
        guard = await_with_timeout(release_and_acquire(&client, guard, "/l").await).await;
        assert!(
            guard.fencing_token() > previous_token
                && fixture.list_ephemeral_nodes().await == guard.node_paths(),
            "{fault:?}"
        );
        let traffic = proxy.take_traffic();
        let write_counts =
            [Transaction, Create, Delete].map(|operation| count_requests(&traffic, operation));
        assert!(fault != Fault::None || write_counts == [1, 0, 0]);
    }
    drop(release_and_acquire(&client, guard, "/l").await);
    fixture.wait_for_cleanup().await;
}

#[tokio::test]
async fn bulk_acquires_on_new_paths_take_one_request_each_and_stay_exclusive() {
    // After `INITIAL_PATH_COUNT` new parents, the client creates each parent speculatively with its
    // lock node.
    const INITIAL_PATH_COUNT: usize = 40;
    const BULK_PATH_COUNT: usize = 10;

    let fixture = TestFixture::with_dedicated_server().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let conflicting_guard = LockType::Mutex
        .create_lock(&fixture.admin, "/contended")
        .acquire_owned()
        .await;
    let acquire_path = |index| {
        LockType::Mutex
            .create_lock(&client, &format!("/{index}"))
            .acquire_owned()
    };
    let mut guards = join_all((0..INITIAL_PATH_COUNT).map(acquire_path)).await;

    proxy.silence(Direction::ToClient);
    let pending_sync = client.session().await.unwrap().sync("/");
    wait_until(async || count_requests(&proxy.take_traffic(), Other) > 0).await;
    let bulk_acquires: Vec<_> = (INITIAL_PATH_COUNT..INITIAL_PATH_COUNT + BULK_PATH_COUNT)
        .map(|index| tokio::spawn(acquire_path(index)))
        .collect();
    // The parent `/contended` exists, so the speculative create of that parent fails.
    let contended_acquire = release_and_acquire(&client, guards.pop().unwrap(), "/contended").await;
    let transaction_count = Cell::new(0);
    wait_until(async || {
        let traffic = proxy.take_traffic();
        assert_eq!(
            count_requests(&traffic, Create) + count_requests(&traffic, GetChildren),
            0
        );
        transaction_count.replace(transaction_count.get() + count_requests(&traffic, Transaction))
            == BULK_PATH_COUNT + 1
    })
    .await;
    proxy.heal();
    pending_sync.await.unwrap();
    guards.extend(
        await_with_timeout(join_all(bulk_acquires))
            .await
            .into_iter()
            .map(Result::unwrap),
    );

    let waiter = tokio::spawn(contended_acquire);
    let count_contenders = async || {
        let nodes = fixture.list_ephemeral_nodes().await;
        nodes
            .iter()
            .filter(|node| node.starts_with("/contended/"))
            .count()
    };
    wait_until(async || count_contenders().await == 2).await;
    let bulk_path = format!("/{}", INITIAL_PATH_COUNT + BULK_PATH_COUNT / 2);
    let conflicting_lock = LockType::Mutex.create_lock(&fixture.admin, &bulk_path);
    assert!(!waiter.is_finished() && conflicting_lock.try_acquire().await.is_err());
    drop((conflicting_guard, guards));
    drop(await_with_timeout(waiter).await.unwrap());
    fixture.wait_for_cleanup().await;
}

#[tokio::test]
async fn reentry_sends_no_request() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let owner = Owner::new();
    let read_write_lock = InterProcessReadWriteLock::new(&client, "/rw").unwrap();
    let mutex = ReentrantMutex::new(&client, "/m")
        .unwrap()
        .for_owner(&owner);
    let read_lock = read_write_lock.read_lock().for_owner(&owner);
    let write_lock = read_write_lock.write_lock().for_owner(&owner);
    let _mutex_guard = mutex.acquire().await.unwrap();
    let _write_guard = write_lock.acquire().await.unwrap();
    wait_until(async || fixture.list_watched_paths().await.len() == 2).await;
    proxy.take_traffic();
    for lock in [mutex, read_lock, write_lock] {
        lock.with_lock(async |_| lock.acquire().await?.release().await)
            .await
            .unwrap();
    }
    client.sync("/").await.unwrap();
    assert_eq!(proxy.take_traffic().requests(), 1);
}

#[tokio::test]
async fn waiter_needs_no_request_for_grant_after_release() {
    for is_holder_local in [false, true] {
        let fixture = TestFixture::new().await;
        let (client, proxy) = fixture.connect_through_proxy().await;
        let holder_client = if is_holder_local {
            &client
        } else {
            &fixture.admin
        };
        let guard = LockType::Mutex
            .create_lock(holder_client, "/l")
            .acquire_owned()
            .await;
        let waiter = fixture
            .spawn_contender(LockType::Mutex.create_lock(&client, "/l").acquire_owned())
            .await;
        let expected_watch_count = if is_holder_local { 2 } else { 3 };
        let get_watch_report = async || fixture.server.command("wchc").await.unwrap();
        wait_until(async || {
            get_watch_report().await.matches(&fixture.chroot).count() == expected_watch_count
        })
        .await;
        client.sync("/").await.unwrap();
        proxy.silence(Direction::ToServer);
        drop(guard);
        assert!(await_with_timeout(waiter).await.unwrap().is_held());
    }
}

#[tokio::test]
async fn release_notifies_bounded_number_of_waiters() {
    const WAITER_COUNT: usize = 24;
    // Notifying all `WAITER_COUNT` waiters of each release would take 12.5 watch events per waiter.
    const MAX_EVENTS_PER_WAITER: usize = 6;

    for lock_type in [LockType::Mutex, LockType::Write, LockType::SemaphoreMutex] {
        let fixture = TestFixture::new().await;
        let proxy = FaultyLink::start(fixture.server.address()).unwrap();
        let guard = lock_type
            .create_lock(&fixture.admin, "/l")
            .acquire_owned()
            .await;
        let mut waiters = Vec::new();
        for _ in 0..WAITER_COUNT {
            let client =
                TestFixture::builder_with_retries(proxy.connect_string() + &fixture.chroot)
                    .connect()
                    .await
                    .unwrap();
            waiters.push(
                fixture
                    .spawn_contender(
                        lock_type
                            .create_lock(&client, "/l")
                            .acquire_owned()
                            .map(drop),
                    )
                    .await,
            );
        }
        proxy.take_traffic();
        drop(guard);
        await_with_timeout(join_all(waiters)).await;
        let traffic = proxy.take_traffic();
        assert!(
            traffic.events <= WAITER_COUNT * MAX_EVENTS_PER_WAITER,
            "{lock_type:?}: {traffic:?}"
        );
    }
}

#[tokio::test]
async fn local_waiters_share_listings() {
    const WAITER_COUNT: usize = 100;
    const MAX_LISTING_COUNT: usize = 5;
    const MAX_ROUND_TRIP_COUNT: usize = 6;

    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    // The proxy delay of 250 ms far exceeds the time to send the requests, so requests that are
    // sent together count as one round trip.
    proxy.set_delay(Duration::from_millis(250));
    let mutex = LockType::Mutex.create_lock(&client, "/l");
    await_with_timeout(join_all(
        (0..WAITER_COUNT).map(|_| mutex.acquire_owned().map(drop)),
    ))
    .await;
    let traffic = proxy.take_traffic();
    assert!(
        count_requests(&traffic, GetChildren) <= MAX_LISTING_COUNT
            && traffic.round_trips <= MAX_ROUND_TRIP_COUNT,
        "{traffic:?}"
    );
}

#[tokio::test]
async fn contender_defers_listing_and_keeps_order_when_rejoining_long_queue() {
    const OTHER_WAITER_COUNT: usize = 40;
    // `QUEUE_LENGTH` counts the nodes of `first_guard`, `waiter` and `OTHER_WAITER_COUNT` other
    // waiters.
    const QUEUE_LENGTH: usize = 2 + OTHER_WAITER_COUNT;

    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let lock = LockType::Mutex.create_lock(&client, "/l");
    let conflicting_lock = LockType::Mutex.create_lock(&fixture.admin, "/l");
    let first_guard = conflicting_lock.acquire_owned().await;
    let waiter = fixture.spawn_contender(lock.acquire_owned()).await;
    let (release_sender, release_receiver) = tokio::sync::watch::channel(false);
    let spawn_waiter = || {
        let acquire_future = conflicting_lock.acquire_owned();
        let mut release_receiver = release_receiver.clone();
        tokio::spawn(async move {
            let _guard = acquire_future.await;
            _ = release_receiver.wait_for(|may_release| *may_release).await;
        })
    };
    let mut waiter_tasks: Vec<_> = (0..OTHER_WAITER_COUNT).map(|_| spawn_waiter()).collect();
    fixture.wait_for_node_count(QUEUE_LENGTH).await;
    // The listing in `try_acquire` updates the queue length that the client has cached.
    assert_eq!(
        expect_error_kind(lock.try_acquire().await),
        ErrorKind::TimedOut
    );
    waiter_tasks.push(spawn_waiter());
    fixture.wait_for_node_count(QUEUE_LENGTH + 1).await;
    drop(first_guard);
    let guard = await_with_timeout(waiter).await.unwrap();

    proxy.take_traffic();
    let second_acquire = tokio::spawn(release_and_acquire(&client, guard, "/l").await);
    let watch_count = Cell::new(0);
    wait_until(async || {
        let traffic = proxy.take_traffic();
        assert_eq!(count_requests(&traffic, GetChildren), 0);
        watch_count.replace(watch_count.get() + count_requests(&traffic, GetData)) >= 2
    })
    .await;
    assert!(!second_acquire.is_finished());
    release_sender.send_replace(true);
    let guard = await_with_timeout(second_acquire).await.unwrap();
    assert_eq!(fixture.list_ephemeral_nodes().await, guard.node_paths());
}
