//! Tests `DistributedBarrier` and `DistributedDoubleBarrier`.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{join, join_all, try_join, try_join_all};
use test_support::{
    LockType, SHORT_TIMEOUT, TestFixture, await_with_timeout, expect_error_kind, wait_until,
};
use zk_curator_recipes::{
    BarrierMember, ConnectionState, Curator, CuratorBuilder, DistributedBarrier,
    DistributedDoubleBarrier, ErrorKind, retry,
};
use zk_curator_test::{Direction, Operation, Request};

fn create_double_barrier(client: &Curator, member_count: usize) -> DistributedDoubleBarrier {
    DistributedDoubleBarrier::new(client, "/b", member_count).unwrap()
}

fn enter_barrier(
    client: &Curator,
    member_count: usize,
) -> impl Future<Output = BarrierMember> + use<> {
    let barrier = create_double_barrier(client, member_count);
    async move { barrier.enter().await.unwrap() }
}

async fn wait_for_empty_chroot(fixture: &TestFixture) {
    wait_until(async || fixture.admin.get_children("/").await.unwrap().is_empty()).await;
}

#[tokio::test]
async fn barrier_opens_only_on_delete() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let [admin_barrier, client_barrier] =
        [&fixture.admin, &client].map(|client| DistributedBarrier::new(client, "/a/b").unwrap());
    client_barrier
        .wait_on_barrier_timeout(Duration::ZERO)
        .await
        .unwrap();
    admin_barrier.set_barrier().await.unwrap();
    client_barrier.set_barrier().await.unwrap();
    let result = client_barrier.wait_on_barrier_timeout(Duration::ZERO).await;
    assert_eq!(expect_error_kind(result), ErrorKind::TimedOut);
    let result = client_barrier.wait_on_barrier_timeout(SHORT_TIMEOUT).await;
    assert_eq!(expect_error_kind(result), ErrorKind::TimedOut);
    fixture.wait_for_cleanup().await;

    let waiter = tokio::spawn(async move { client_barrier.wait_on_barrier().await });
    let is_watching = async || fixture.list_watched_paths().await == ["/a/b"];
    wait_until(is_watching).await;
    fixture.admin.set_data("/a/b", "update").await.unwrap();
    proxy.reset();
    fixture.expire_session(&client).await;
    wait_until(is_watching).await;
    assert!(!waiter.is_finished());
    admin_barrier.remove_barrier().await.unwrap();
    await_with_timeout(waiter).await.unwrap().unwrap();
    admin_barrier.remove_barrier().await.unwrap();
}

#[tokio::test]
async fn barrier_wait_fails_when_retries_are_exhausted() {
    let fixture = TestFixture::new().await;
    let disable_retries = |builder: CuratorBuilder| {
        builder
            .retry_policy(retry::RetryNTimes::new(0, Duration::ZERO))
            .connection_timeout(Duration::from_secs(2))
    };
    let (client, proxy) = fixture.connect_through_proxy_with(disable_retries).await;
    let barrier = DistributedBarrier::new(&client, "/b").unwrap();
    barrier.set_barrier().await.unwrap();
    let outage = async {
        wait_until(async || fixture.list_watched_paths().await.len() == 1).await;
        proxy.cut();
    };
    let result =
        await_with_timeout(async { tokio::join!(barrier.wait_on_barrier(), outage).0 }).await;
    assert_eq!(expect_error_kind(result), ErrorKind::ConnectionLoss);
}

#[tokio::test]
async fn double_barrier_synchronizes_enter_and_leave_in_every_iteration() {
    const MEMBER_COUNT: usize = 5;
    const ITERATION_COUNT: usize = 20;

    let fixture = TestFixture::new().await;
    let enter_count = &AtomicUsize::new(0);
    let leave_count = &AtomicUsize::new(0);
    let run_member = async |client: Curator| {
        for iteration in 1..=ITERATION_COUNT {
            enter_count.fetch_add(1, SeqCst);
            let member = enter_barrier(&client, MEMBER_COUNT).await;
            assert_eq!(enter_count.load(SeqCst), MEMBER_COUNT * iteration);
            leave_count.fetch_add(1, SeqCst);
            member.leave().await.unwrap();
            assert_eq!(leave_count.load(SeqCst), MEMBER_COUNT * iteration);
        }
    };
    let clients = join_all((0..MEMBER_COUNT).map(|_| fixture.connect_client())).await;
    await_with_timeout(join_all(clients.into_iter().map(run_member))).await;
    wait_for_empty_chroot(&fixture).await;
}

#[tokio::test]
async fn late_member_enters_open_barrier_and_blocks_leave() {
    let fixture = TestFixture::new().await;
    let early_members =
        await_with_timeout(join_all([(); 2].map(|()| enter_barrier(&fixture.admin, 2)))).await;
    let late_member = await_with_timeout(enter_barrier(&fixture.admin, 2)).await;
    let mut early_members = early_members.into_iter();
    let first_member = early_members.next().unwrap();
    let result = first_member.leave_timeout(SHORT_TIMEOUT).await;
    assert_eq!(expect_error_kind(result), ErrorKind::TimedOut);
    let leave_task = tokio::spawn(early_members.next().unwrap().leave());
    wait_until(async || !fixture.list_watched_paths().await.is_empty()).await;
    assert!(!leave_task.is_finished());
    drop(late_member);
    await_with_timeout(leave_task).await.unwrap().unwrap();
    wait_for_empty_chroot(&fixture).await;
}

#[tokio::test]
async fn late_member_keeps_barrier_open_after_early_members_are_dropped() {
    let client = TestFixture::new().await.admin;
    let early_members =
        await_with_timeout(join_all([(); 3].map(|()| enter_barrier(&client, 3)))).await;
    let late_member = await_with_timeout(enter_barrier(&client, 3)).await;
    drop(early_members);
    let last_member = await_with_timeout(enter_barrier(&client, 3)).await;
    let leave_futures = try_join(late_member.leave(), last_member.leave());
    await_with_timeout(leave_futures).await.unwrap();
}

#[tokio::test]
async fn ready_node_is_deleted_when_last_member_cancels_enter() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let enter_task = fixture.spawn_contender(enter_barrier(&client, 2)).await;
    proxy.silence(Direction::ToClient);
    let other_client = fixture.connect_client().await;
    let _other_member = await_with_timeout(enter_barrier(&other_client, 2)).await;
    other_client.close().await;
    enter_task.abort();
    assert!(enter_task.await.unwrap_err().is_cancelled());
    proxy.heal();
    wait_for_empty_chroot(&fixture).await;
}

#[tokio::test]
async fn ready_node_is_deleted_when_last_member_is_dropped_after_session_expiry() {
    let fixture = TestFixture::new().await;
    let client = fixture.connect_client().await;
    let member = await_with_timeout(enter_barrier(&client, 1)).await;
    fixture.expire_session(&client).await;
    drop(member);
    wait_for_empty_chroot(&fixture).await;
}

#[tokio::test]
async fn member_count_excludes_cancelled_enters_and_foreign_children() {
    let fixture = TestFixture::new().await;
    let result = DistributedDoubleBarrier::new(&fixture.admin, "/b", 0);
    assert_eq!(expect_error_kind(result), ErrorKind::InvalidInput);
    fixture
        .admin
        .create("/b/notes")
        .creating_parents_if_needed()
        .await
        .unwrap();
    let barrier = create_double_barrier(&fixture.admin, 2);
    assert!(barrier.enter().now_or_never().is_none());
    for _ in 0..3 {
        let result = barrier.enter_timeout(SHORT_TIMEOUT).await;
        assert_eq!(expect_error_kind(result), ErrorKind::TimedOut);
    }
    assert_eq!(fixture.admin.get_children("/b").await.unwrap(), ["notes"]);
    fixture.wait_for_cleanup().await;
}

#[tokio::test]
async fn member_counts_once_across_disconnect_and_new_session() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.session_timeout(Duration::from_secs(3)))
        .await;
    let enter_task = fixture.spawn_contender(enter_barrier(&client, 2)).await;
    let session = client.session().await.unwrap();
    // The server still receives the client's requests, so the old session's node still exists when
    // the new session starts.
    proxy.silence(Direction::ToClient);
    await_with_timeout(session.ended()).await;
    let old_session_nodes = fixture.list_ephemeral_nodes().await;
    proxy.heal();
    wait_until(async || {
        let nodes = fixture.list_ephemeral_nodes().await;
        nodes.iter().any(|node| !old_session_nodes.contains(node))
            && !fixture.list_watched_paths().await.is_empty()
    })
    .await;
    proxy.reset();
    client.sync("/").await.unwrap();
    assert!(!enter_task.is_finished());
    let ready_stat = fixture.admin.check_exists("/b/ready").await.unwrap();
    assert!(ready_stat.is_none());
    let (first_member, second_member) =
        await_with_timeout(join(enter_task, enter_barrier(&fixture.admin, 2))).await;
    let leave_futures = try_join(first_member.unwrap().leave(), second_member.leave());
    await_with_timeout(leave_futures).await.unwrap();
}

#[tokio::test]
async fn stale_ready_node_does_not_open_barrier() {
    let fixture = TestFixture::new().await;
    let previous_client = fixture.connect_client().await;
    let _member = await_with_timeout(enter_barrier(&previous_client, 1)).await;
    previous_client.close().await;
    assert_eq!(fixture.admin.get_children("/b").await.unwrap(), ["ready"]);
    let result = create_double_barrier(&fixture.admin, 2)
        .enter_timeout(Duration::from_secs(1))
        .await;
    assert_eq!(expect_error_kind(result), ErrorKind::TimedOut);
    drop(await_with_timeout(join_all([(); 2].map(|()| enter_barrier(&fixture.admin, 2)))).await);
    wait_for_empty_chroot(&fixture).await;
}

#[tokio::test]
async fn enter_and_leave_survive_disconnect_at_any_request_or_response() {
    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    for (drops_response, enters_first) in
        [(false, false), (false, true), (true, false), (true, true)]
    {
        for fault_index in 0.. {
            let mut request_indices = 0..;
            let is_target_request = move |request: &Request| {
                request.operation != Operation::Heartbeat
                    && request_indices.next() == Some(fault_index)
            };
            let fault = if drops_response {
                proxy.drop_reply(is_target_request)
            } else {
                proxy.drop_request(is_target_request)
            };
            let [first_client, second_client] = if enters_first {
                [&client, &fixture.admin]
            } else {
                [&fixture.admin, &client]
            };
            let first_task = fixture
                .spawn_contender(enter_barrier(first_client, 2).then(BarrierMember::leave))
                .await;
            await_with_timeout(enter_barrier(second_client, 2).then(BarrierMember::leave))
                .await
                .unwrap();
            await_with_timeout(first_task).await.unwrap().unwrap();
            proxy.heal();
            fixture.wait_for_cleanup().await;
            if fault.caught().is_none() {
                break;
            }
        }
    }
}

#[tokio::test]
async fn cancelled_member_does_not_count_while_its_delete_is_pending() {
    // Releasing `LOCK_COUNT` locks requires more deletes than the client's
    // `MAX_CONCURRENT_DELETES` (128).
    const LOCK_COUNT: usize = 500;

    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let barrier = create_double_barrier(&client, 2);
    let guards = join_all((0..LOCK_COUNT).map(|index| {
        LockType::Mutex
            .create_lock(&client, &format!("/l/{index}"))
            .acquire_owned()
    }))
    .await;
    let enter_task = fixture.spawn_contender(enter_barrier(&client, 2)).await;
    wait_until(async || {
        let watched_paths = fixture.list_watched_paths().await;
        watched_paths.contains(&"/b/ready".into())
    })
    .await;
    proxy.cut();
    wait_until(async || client.connection_state() == Some(ConnectionState::Suspended)).await;
    // Dropping `guards` before aborting `enter_task` queues the member's pending delete after the
    // pending deletes of the locks.
    drop(guards);
    enter_task.abort();
    enter_task.await.unwrap_err();
    proxy.set_delay(Duration::from_millis(10));
    proxy.heal();
    client.wait_until_connected().await.unwrap();
    let result = barrier.enter_timeout(Duration::from_secs(2)).await;
    assert_eq!(expect_error_kind(result), ErrorKind::TimedOut);
}

#[tokio::test]
async fn member_count_excludes_nested_container_named_by_uuid() {
    let client = TestFixture::new().await.admin;
    let mut guards = Vec::new();
    for uuid in [
        "00000000-0000-4000-8000-000000000000",
        "ffffffff-ffff-4fff-8fff-ffffffffffff",
    ] {
        let lock = LockType::Mutex.create_lock(&client, &format!("/b/{uuid}"));
        guards.push(lock.acquire_owned().await);
    }
    for _ in 0..2 {
        let result = create_double_barrier(&client, 2)
            .enter_timeout(Duration::ZERO)
            .await;
        assert_eq!(expect_error_kind(result), ErrorKind::TimedOut);
        let members = [(); 2].map(|()| enter_barrier(&client, 2).then(BarrierMember::leave));
        await_with_timeout(try_join_all(members)).await.unwrap();
    }
}

#[tokio::test]
async fn enter_and_leave_succeed_with_zero_timeout_when_barrier_is_open() {
    let client = TestFixture::new().await.admin;
    let first_member = create_double_barrier(&client, 1)
        .enter_timeout(Duration::ZERO)
        .await
        .unwrap();
    let second_member = create_double_barrier(&client, 1)
        .enter_timeout(Duration::ZERO)
        .await
        .unwrap();
    let result = first_member.leave_timeout(Duration::ZERO).await;
    assert_eq!(expect_error_kind(result), ErrorKind::TimedOut);
    second_member.leave_timeout(Duration::ZERO).await.unwrap();
}

#[tokio::test]
async fn set_barrier_fails_on_container_of_nested_barrier() {
    let client = TestFixture::new().await.admin;
    let nested_barrier = DistributedBarrier::new(&client, "/b/step").unwrap();
    nested_barrier.set_barrier().await.unwrap();
    let parent_barrier = DistributedBarrier::new(&client, "/b").unwrap();
    let result = parent_barrier.set_barrier().await;
    assert_eq!(expect_error_kind(result), ErrorKind::InvalidData);
}

#[tokio::test]
async fn waiting_member_enters_again_when_its_node_is_deleted() {
    let fixture = TestFixture::new().await;
    let barrier = DistributedDoubleBarrier::new(&fixture.connect_client().await, "/b", 2).unwrap();
    let waiting_barrier = barrier.clone();
    let first_member = fixture
        .spawn_contender(async move { waiting_barrier.enter().await })
        .await;
    wait_until(async || {
        fixture
            .list_watched_paths()
            .await
            .contains(&"/b/ready".into())
    })
    .await;
    let node_paths = fixture.list_ephemeral_nodes().await;
    fixture.admin.delete(&node_paths[0]).await.unwrap();

    let _second_member = await_with_timeout(barrier.enter()).await.unwrap();
    drop(await_with_timeout(first_member).await.unwrap().unwrap());
}
