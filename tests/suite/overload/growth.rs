//! Tests that the requests and response bytes per unit of work do not grow with the load.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt};
use test_support::{
    TestFixture, await_with_timeout, count_requests, expect_error_kind, wait_until,
};
use tokio::task::JoinSet;
use zk_curator_recipes::{
    CuratorCache, DistributedDoubleBarrier, ErrorKind, InterProcessLock, InterProcessMultiLock,
    InterProcessReadWriteLock, InterProcessSemaphore, LeaderLatch, LeaderObserver, Loss,
    request_revocation,
};
use zk_curator_test::{Direction, Operation};

use super::CALL_COUNT;

#[tokio::test(flavor = "multi_thread")]
async fn semaphore_burst_enforces_permit_limit_with_bounded_bytes_per_grant() {
    const PERMIT_LIMIT: usize = 10;
    /// A listing of `CALL_COUNT` nodes would be 60 times larger than `MAX_BYTES_PER_GRANT`.
    const MAX_BYTES_PER_GRANT: usize = 2000;

    let fixture = TestFixture::with_dedicated_server().await;
    let semaphore = InterProcessSemaphore::new(&fixture.admin, "/s", PERMIT_LIMIT).unwrap();
    let holder_count = Arc::new(AtomicUsize::new(0));
    let mut tasks = JoinSet::new();
    for _ in 0..CALL_COUNT {
        let semaphore = semaphore.clone();
        let holder_count = holder_count.clone();
        tasks.spawn(async move {
            let _guard = semaphore.acquire().await.unwrap();
            assert!(holder_count.fetch_add(1, Relaxed) < PERMIT_LIMIT);
            tokio::task::yield_now().await;
            holder_count.fetch_sub(1, Relaxed);
        });
    }
    await_with_timeout(tasks.join_all()).await;
    let bytes_per_grant = fixture.get_metric("zk_response_bytes").await / CALL_COUNT;
    assert!(
        bytes_per_grant < MAX_BYTES_PER_GRANT,
        "server sent {bytes_per_grant} bytes per grant, expected fewer than {MAX_BYTES_PER_GRANT}"
    );
}

#[tokio::test]
async fn sequential_acquires_skip_listing_after_warm_up() {
    const WARM_UP_COUNT: usize = 40;
    const HOLDER_COUNT: usize = 300;

    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let read_lock = InterProcessReadWriteLock::new(&client, "/rw")
        .unwrap()
        .read_lock();
    let semaphore = InterProcessSemaphore::new(&client, "/s", HOLDER_COUNT).unwrap();
    // A semaphore also lists its inner mutex, which is empty.
    let cases: [(&dyn InterProcessLock, usize); 2] = [(&read_lock, 0), (&semaphore, 1)];
    for (lock, listings_per_grant) in cases {
        let mut guards = Vec::new();
        for _ in 0..WARM_UP_COUNT {
            guards.push(lock.acquire().await.unwrap());
        }
        let first_path = guards[0].node_paths().remove(0);
        wait_until(async || fixture.list_watched_paths().await.contains(&first_path)).await;
        client.check_exists("/").await.unwrap();
        proxy.take_traffic();
        for _ in WARM_UP_COUNT..HOLDER_COUNT {
            guards.push(lock.acquire().await.unwrap());
        }
        assert_eq!(
            count_requests(&proxy.take_traffic(), Operation::GetChildren),
            listings_per_grant * (HOLDER_COUNT - WARM_UP_COUNT)
        );
        if listings_per_grant > 0 {
            assert_eq!(
                expect_error_kind(lock.try_acquire().await),
                ErrorKind::TimedOut
            );
        }
    }
}

#[tokio::test]
async fn permit_count_above_session_capacity_fails_without_request() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.max_request_size(20_000))
        .await;
    let semaphore = InterProcessSemaphore::new(&client, "/s", usize::MAX).unwrap();
    for permit_count in [1000, usize::MAX] {
        assert_eq!(
            expect_error_kind(semaphore.leases(permit_count)),
            ErrorKind::LimitExceeded
        );
    }
    assert_eq!(count_requests(&proxy.take_traffic(), Operation::Create), 0);

    let max_permit_count = (1..)
        .take_while(|&permit_count| semaphore.leases(permit_count).is_ok())
        .count();
    let guard = semaphore
        .leases(max_permit_count)
        .unwrap()
        .acquire()
        .await
        .unwrap();
    assert_eq!(guard.node_paths().len(), max_permit_count);
}

#[tokio::test]
async fn multi_lock_guard_reports_revocation_and_loss_of_any_of_many_members() {
    let fixture = TestFixture::new().await;
    let client = fixture.connect_client().await;
    let paths: Vec<_> = (0..200).map(|index| format!("/l/{index:03}")).collect();
    let guard = InterProcessMultiLock::new(&client, &paths)
        .unwrap()
        .acquire()
        .await
        .unwrap();
    let tokens: Vec<_> = paths
        .iter()
        .map(|path| guard.fencing_token_of(path).unwrap())
        .collect();
    assert!(tokens.is_sorted_by(|previous_token, next_token| previous_token < next_token));

    let node_paths = guard.node_paths();
    request_revocation(&fixture.admin, &node_paths[70])
        .await
        .unwrap();
    await_with_timeout(guard.revocation_requested()).await;
    assert!(guard.is_held());
    fixture.admin.delete(&node_paths[130]).await.unwrap();
    assert_eq!(await_with_timeout(guard.lost()).await, Loss::NodeDeleted);
    let held_member_count = guard
        .split()
        .iter()
        .filter(|member| member.is_held())
        .count();
    assert_eq!(held_member_count, paths.len() - 1);
}

#[tokio::test]
async fn double_barrier_members_of_one_client_share_listings() {
    const MEMBER_COUNT: usize = 500;

    let fixture = TestFixture::new().await;
    fixture.admin.create("/b").await.unwrap();
    let (client, proxy) = fixture.connect_through_proxy().await;
    let barrier = DistributedDoubleBarrier::new(&client, "/b", MEMBER_COUNT).unwrap();
    let members =
        await_with_timeout(try_join_all((0..MEMBER_COUNT).map(|_| barrier.enter()))).await;
    let leave_futures = members.unwrap().into_iter().map(|member| member.leave());
    await_with_timeout(try_join_all(leave_futures))
        .await
        .unwrap();
    let traffic = proxy.take_traffic();
    assert!(
        count_requests(&traffic, Operation::GetChildren) < MEMBER_COUNT / 5,
        "expected fewer than {} GetChildren requests, got {traffic:?}",
        MEMBER_COUNT / 5
    );
    assert!(fixture.admin.get_children("/b").await.unwrap().is_empty());
}

#[tokio::test]
async fn observer_lists_once_for_successive_leaders() {
    const CANDIDATE_COUNT: usize = 20;

    let fixture = TestFixture::new().await;
    let mut latches = Vec::new();
    for index in 0..CANDIDATE_COUNT {
        latches.push(LeaderLatch::start(&fixture.admin, "/e", index.to_string()).unwrap());
        fixture.wait_for_node_count(index + 1).await;
    }
    let (client, proxy) = fixture.connect_through_proxy().await;
    let mut leaders = LeaderObserver::of_latches(&client, "/e").unwrap().changes();
    for (index, latch) in latches.iter().enumerate() {
        let leader = await_with_timeout(leaders.try_next())
            .await
            .unwrap()
            .flatten()
            .unwrap();
        assert_eq!(leader.id(), index.to_string());
        latch.close().await.unwrap();
        fixture
            .wait_for_node_count(CANDIDATE_COUNT - index - 1)
            .await;
    }
    assert_eq!(
        count_requests(&proxy.take_traffic(), Operation::GetChildren),
        1
    );
}

/// The proxy withholds the cache's requests, but still delivers the watch events.
#[tokio::test]
async fn cache_reads_each_node_at_most_twice_after_write_burst() {
    const NODE_COUNT: usize = 2000;
    const WRITES_PER_NODE: usize = 5;
    /// An upper bound on the size of the response to one read. That response is larger than a watch
    /// event.
    const MAX_READ_RESPONSE_BYTES: usize = 1200;

    let fixture = TestFixture::with_dedicated_server().await;
    let paths: Vec<_> = (0..NODE_COUNT)
        .map(|index| format!("/tree/{index}"))
        .collect();
    let creates = fixture.admin.transaction().create("/tree", "");
    paths
        .iter()
        .fold(creates, |creates, path| creates.create(path, ""))
        .await
        .unwrap();
    let write_all_nodes = async |data: &[u8]| {
        for path_chunk in paths.chunks(NODE_COUNT / 10) {
            let writes = path_chunk
                .iter()
                .fold(fixture.admin.transaction(), |writes, path| {
                    writes.set_data(path, data)
                });
            writes.await.unwrap();
        }
    };
    let (client, proxy) = fixture.connect_through_proxy().await;
    let cache = CuratorCache::builder(&client, "/tree").start().unwrap();
    cache.initialized().await.unwrap();
    proxy.silence(Direction::ToServer);
    for _ in 1..WRITES_PER_NODE {
        write_all_nodes(b"").await;
    }
    write_all_nodes(&[1; 1000]).await;
    fixture.admin.set_data("/tree", "last").await.unwrap();
    let event_count = AtomicUsize::new(0);
    wait_until(async || {
        event_count.fetch_add(proxy.take_traffic().events, Relaxed) > NODE_COUNT * WRITES_PER_NODE
    })
    .await;
    let initial_response_bytes = fixture.get_metric("zk_response_bytes").await;
    proxy.heal();
    wait_until(async || cache.get("/tree").unwrap().data() == b"last").await;
    let read_response_bytes =
        fixture.get_metric("zk_response_bytes").await - initial_response_bytes;
    assert!(
        read_response_bytes < 2 * NODE_COUNT * MAX_READ_RESPONSE_BYTES,
        "server sent {read_response_bytes} bytes, expected less than two reads of \
         {MAX_READ_RESPONSE_BYTES} bytes for each of {NODE_COUNT} nodes"
    );
    assert!(
        cache
            .children("/tree")
            .iter()
            .all(|node| node.data() == [1; 1000])
    );
}

#[tokio::test]
async fn cache_converges_after_discarding_events_of_transient_nodes() {
    const BATCH_SIZE: usize = 2000;
    /// `BATCH_COUNT * BATCH_SIZE` exceeds the number of changed paths that a cache of one node
    /// records (`MIN_PATH_CAPACITY` + 2).
    const BATCH_COUNT: usize = 6;

    let fixture = TestFixture::new().await;
    fixture
        .admin
        .create("/tree/old")
        .creating_parents_if_needed()
        .await
        .unwrap();
    let (client, proxy) = fixture.connect_through_proxy().await;
    let cache = CuratorCache::builder(&client, "/tree")
        .children_only()
        .start()
        .unwrap();
    cache.initialized().await.unwrap();
    proxy.silence(Direction::ToServer);
    for batch_index in 0..BATCH_COUNT {
        let paths = (0..BATCH_SIZE).map(|index| format!("/tree/{batch_index}-{index}"));
        let writes = paths.fold(fixture.admin.transaction(), |writes, path| {
            writes.create(&path, "").delete(&path)
        });
        writes.await.unwrap();
    }
    fixture
        .admin
        .transaction()
        .delete("/tree/old")
        .create("/tree/new", "")
        .await
        .unwrap();
    let mut events = cache.events();
    proxy.heal();
    while !cache
        .nodes()
        .iter()
        .map(|node| node.path())
        .eq(["/tree/new"])
    {
        await_with_timeout(events.next()).await.unwrap();
    }
}
