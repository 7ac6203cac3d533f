//! Tests locks and recipes when the caller's runtime or the session thread blocks, panics or shuts
//! down.

use std::time::{Duration, Instant};

use futures::future::join_all;
use futures::{FutureExt, StreamExt};
use test_support::{
    LockType, SHORT_TIMEOUT, TestFixture, await_with_timeout, expect_error_kind, wait_until,
};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;
use zk_curator_recipes::{
    Curator, CuratorCache, DistributedAtomicLong, DistributedBarrier, DistributedDoubleBarrier,
    Error, ErrorKind, GroupMember, InterProcessMultiLock, InterProcessSemaphoreMutex, LeaderLatch,
    Leadership, Loss, PersistentEvent, PersistentNode, PersistentTtlNode, PersistentWatcher,
    ReentrantMutex, Result, SharedCount, WatchEvent,
};
use zk_curator_test::{Direction, Operation};

use super::outages::{SESSION_TIMEOUT, assert_loss_margin};

fn create_runtimes() -> [Runtime; 2] {
    [Builder::new_current_thread(), Builder::new_multi_thread()]
        .map(|mut builder| builder.enable_all().build().unwrap())
}

#[test]
fn panic_in_critical_section_releases_lock() {
    for (runtime, lock_type) in create_runtimes()
        .iter()
        .flat_map(|runtime| LockType::ALL.map(|lock_type| (runtime, lock_type)))
    {
        runtime.block_on(async {
            let fixture = TestFixture::new().await;
            let panicking_body = async |_| -> Result<()> {
                std::panic::resume_unwind(Box::new("intentional panic in the critical section"))
            };
            let critical_section = lock_type
                .create_lock(&fixture.admin, "/l")
                .acquire_owned()
                .then(move |guard| guard.run(panicking_body));
            assert!(tokio::spawn(critical_section).await.unwrap_err().is_panic());
            fixture.wait_for_cleanup().await;
        });
    }
}

#[test]
fn guard_drop_releases_lock_outside_runtime_and_after_shutdown() {
    let [observer_runtime, _] = create_runtimes();
    for runtime in create_runtimes() {
        let (fixture, client) = runtime.block_on(async {
            let fixture = TestFixture::new().await;
            let client = fixture.connect_client().await;
            (fixture, client)
        });
        let acquire_all_lock_types = |prefix| {
            runtime.block_on(join_all(LockType::ALL.map(|lock_type| {
                lock_type
                    .create_lock(&client, &format!("/{prefix}{lock_type:?}"))
                    .acquire_owned()
            })))
        };
        let early_guards = acquire_all_lock_types("early");
        let late_guards = acquire_all_lock_types("late");
        std::thread::spawn(|| drop(early_guards)).join().unwrap();
        drop(runtime);
        assert!(late_guards.iter().all(|guard| guard.is_held()));
        drop(late_guards);
        observer_runtime.block_on(async { fixture.wait_for_cleanup().await });
        assert!(client.is_responsive());
    }
}

#[tokio::test]
async fn lock_remains_held_while_runtime_is_blocked() {
    let client = TestFixture::new()
        .await
        .builder()
        .session_timeout(Duration::from_secs(3))
        .connect()
        .await
        .unwrap();
    let guard = LockType::Mutex
        .create_lock(&client, "/l")
        .acquire_owned()
        .await;
    let (loss_sender, loss_receiver) = std::sync::mpsc::channel();
    let loss_future = guard.lost();
    std::thread::spawn(move || loss_sender.send(futures::executor::block_on(loss_future)));
    assert!(loss_receiver.recv_timeout(Duration::from_secs(4)).is_err());
    guard.transaction().await.unwrap();
}

#[tokio::test]
async fn blocked_session_thread_delays_neither_loss_nor_next_session() {
    let fixture = TestFixture::new().await;
    let (_unblock_sender, unblock_receiver) = std::sync::mpsc::channel::<()>();

    let holder = fixture
        .builder()
        .session_timeout(Duration::from_secs(4))
        .connect()
        .await
        .unwrap();
    let block_session_thread = async || {
        let session = holder.session().await.unwrap();
        session.spawn(async move {
            _ = unblock_receiver.recv();
        });
    };
    assert_loss_margin(
        "session thread blocked",
        &holder,
        &fixture.admin,
        block_session_thread,
    )
    .await;
    let lock = LockType::Mutex.create_lock(&holder, "/l");
    assert!(await_with_timeout(lock.acquire_owned()).await.is_held());
}

#[tokio::test]
async fn fence_panic_on_session_thread_ends_only_current_session() {
    let client = TestFixture::new().await.admin;
    let (_, watch) = client.get_data("/").watched().await.unwrap();
    let caller_thread_id = std::thread::current().id();
    let fence = move || {
        if std::thread::current().id() == caller_thread_id {
            Ok(Vec::new())
        } else {
            std::panic::resume_unwind(Box::new(()))
        }
    };
    let transaction = client.transaction().fenced_by(fence).create("/a", "");
    assert!(await_with_timeout(transaction).await.is_err());
    assert_eq!(await_with_timeout(watch).await, WatchEvent::SessionEnded);
    assert_eq!(
        await_with_timeout(client.check_exists("/a")).await.unwrap(),
        None
    );
}

#[tokio::test]
async fn delete_retries_stay_bounded_across_reconnects() {
    const LOCK_COUNT: usize = 50;
    const RECONNECT_COUNT: usize = 10;
    // The client may send one delete for each lock on each connection.
    const MAX_DELETES_PER_LOCK: usize = RECONNECT_COUNT + 1;

    let fixture = TestFixture::new().await;
    let (client, proxy) = fixture.connect_through_proxy().await;
    let guards = join_all((0..LOCK_COUNT).map(|index| {
        LockType::Mutex
            .create_lock(&client, &format!("/{index}"))
            .acquire_owned()
    }))
    .await;
    proxy.cut();
    drop(guards);
    proxy.take_traffic();
    for _ in 0..RECONNECT_COUNT {
        proxy.heal();
        await_with_timeout(client.wait_until_connected())
            .await
            .unwrap();
        proxy.reset();
    }
    fixture.wait_for_cleanup().await;
    let traffic = proxy.take_traffic();
    assert!(
        traffic.operations[&Operation::Delete] <= LOCK_COUNT * MAX_DELETES_PER_LOCK,
        "expected at most {MAX_DELETES_PER_LOCK} deletes for each of {LOCK_COUNT} locks: \
         {traffic:?}"
    );
}

/// Runs `start_recipes(client)` on a new runtime, shuts the runtime down, and returns the value
/// from `start_recipes`.
async fn run_on_temporary_runtime<T: Send + 'static>(
    client: Curator,
    start_recipes: impl AsyncFnOnce(Curator) -> Result<T> + Send + 'static,
) -> T {
    let run_to_completion = || {
        Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
            .block_on(start_recipes(client))
    };
    tokio::task::spawn_blocking(run_to_completion)
        .await
        .unwrap()
        .unwrap()
}

/// One instance of each background recipe.
struct BackgroundRecipes {
    latch: LeaderLatch,
    cache: CuratorCache,
    watcher: PersistentWatcher,
    shared_count: SharedCount,
    node: PersistentNode,
    ttl_node: PersistentTtlNode,
    member: GroupMember,
}

impl BackgroundRecipes {
    async fn start_recipes(client: Curator) -> Result<Self> {
        Ok(Self {
            shared_count: SharedCount::start(&client, "/count", 1).await?,
            latch: LeaderLatch::start(&client, "/election", "")?,
            cache: CuratorCache::builder(&client, "/count").start()?,
            watcher: PersistentWatcher::node(&client, "/count")?,
            node: PersistentNode::builder(&client, "/node", "").start()?,
            ttl_node: PersistentTtlNode::start(&client, "/ttl", Duration::from_secs(1), "")?,
            member: GroupMember::start(&client, "/group", "first", "")?,
        })
    }

    /// Expires the session of `client`, and asserts that every recipe observes later changes.
    async fn assert_recipes_running(mut self, fixture: &TestFixture, client: &Curator) {
        let admin = &fixture.admin;
        let leadership = await_with_timeout(self.latch.await_leadership())
            .await
            .unwrap();
        await_with_timeout(self.node.wait_for_initial_create())
            .await
            .unwrap();
        let first_event = await_with_timeout(self.watcher.next()).await.unwrap();
        assert_eq!(first_event.unwrap(), PersistentEvent::Reset);
        let mut node_creations = self.node.creations();
        fixture.expire_session(client).await;
        await_with_timeout(leadership.lost()).await;
        await_with_timeout(self.latch.await_leadership())
            .await
            .unwrap();
        await_with_timeout(node_creations.next()).await.unwrap();
        let second_event = await_with_timeout(self.watcher.next()).await.unwrap();
        assert_eq!(second_event.unwrap(), PersistentEvent::Reset);

        admin.set_data("/count", 2i32.to_be_bytes()).await.unwrap();
        let _second_member = GroupMember::start(admin, "/group", "second", "").unwrap();
        await_with_timeout(self.watcher.next())
            .await
            .unwrap()
            .unwrap();
        wait_until(async || {
            self.shared_count.get().unwrap() == 2
                && self
                    .cache
                    .get("/count")
                    .is_some_and(|node| node.stat().version == 1)
                && self.member.current_members().len() == 2
                && admin
                    .check_exists("/ttl/touch")
                    .await
                    .unwrap()
                    .is_some_and(|stat| stat.version >= 2)
        })
        .await;
        self.ttl_node.set_data("new").await.unwrap();
        self.node.close().await.unwrap();
        assert_eq!(admin.check_exists("/node").await.unwrap(), None);
    }
}

#[tokio::test]
async fn background_recipes_continue_after_runtime_shutdown() {
    let fixture = TestFixture::new().await;
    let client = fixture.connect_client().await;
    let recipes = run_on_temporary_runtime(client.clone(), BackgroundRecipes::start_recipes).await;
    recipes.assert_recipes_running(&fixture, &client).await;
}

#[test]
fn background_recipes_continue_while_runtime_is_parked() {
    let [parked_runtime, active_runtime] = create_runtimes();
    let fixture = active_runtime.block_on(TestFixture::new());
    let client = parked_runtime.block_on(fixture.connect_client());
    let recipes = parked_runtime
        .block_on(BackgroundRecipes::start_recipes(client.clone()))
        .unwrap();
    active_runtime.block_on(recipes.assert_recipes_running(&fixture, &client));
}

/// Exercises the timer of every recipe through `client`, in calls that time out and in calls that
/// complete.
async fn exercise_recipe_timers(client: &Curator) {
    // The `INCREMENT_COUNT` concurrent increments conflict, so they wait for a retry delay.
    const INCREMENT_COUNT: i64 = 8;

    let long_timeout = Duration::from_secs(60);
    for lock_type in LockType::ALL {
        let path = format!("/{lock_type:?}");
        let lock = lock_type.create_lock(client, &path);
        let guard = lock.acquire_timeout(long_timeout).await.unwrap();
        let contended_lock = InterProcessMultiLock::from_locks(vec![Box::new(
            InterProcessSemaphoreMutex::new(client, "/contended").unwrap(),
        )])
        .unwrap();
        let holder_guard = contended_lock.try_acquire().await.unwrap();
        let started_at = Instant::now();
        assert!(contended_lock.acquire_timeout(SHORT_TIMEOUT).await.is_err());
        assert!(started_at.elapsed() >= SHORT_TIMEOUT);
        holder_guard.release().await.unwrap();
        guard.release().await.unwrap();
    }
    let mutex = ReentrantMutex::new(client, "/scope").unwrap();
    let nested_scope = async |_| {
        mutex
            .with_lock_timeout(long_timeout, async |_| Ok::<_, Error>(()))
            .await
    };
    mutex
        .with_lock_timeout(long_timeout, nested_scope)
        .await
        .unwrap();

    let barrier = DistributedBarrier::new(client, "/barrier").unwrap();
    barrier.wait_on_barrier_timeout(long_timeout).await.unwrap();
    barrier.set_barrier().await.unwrap();
    assert!(
        barrier
            .wait_on_barrier_timeout(SHORT_TIMEOUT)
            .await
            .is_err()
    );
    let double_barrier = DistributedDoubleBarrier::new(client, "/double", 1).unwrap();
    let member = double_barrier.enter_timeout(long_timeout).await.unwrap();
    member.leave_timeout(long_timeout).await.unwrap();

    let counter = DistributedAtomicLong::new(client, "/counter").unwrap();
    join_all((0..INCREMENT_COUNT).map(|_| counter.increment())).await;
    assert_eq!(counter.get().await.unwrap(), INCREMENT_COUNT);

    let recipes = BackgroundRecipes::start_recipes(client.clone())
        .await
        .unwrap();
    recipes
        .latch
        .await_leadership_timeout(long_timeout)
        .await
        .unwrap();
    recipes
        .cache
        .initialized_timeout(long_timeout)
        .await
        .unwrap();
    recipes.node.set_data("new").await.unwrap();
    recipes.node.close().await.unwrap();
    recipes.latch.close().await.unwrap();
}

#[tokio::test]
async fn recipes_work_on_thread_without_runtime() {
    let client = TestFixture::new().await.admin;
    let thread =
        std::thread::spawn(move || futures::executor::block_on(exercise_recipe_timers(&client)));
    wait_until(async || thread.is_finished()).await;
    thread.join().unwrap();
}

#[tokio::test]
async fn recipes_work_under_paused_clock() {
    let client = TestFixture::new().await.admin;
    tokio::time::pause();
    exercise_recipe_timers(&client).await;
}

#[tokio::test]
async fn latch_loss_margin_holds_when_runtime_shuts_down_before_or_after_loss() {
    #[derive(Clone, Copy, PartialEq)]
    enum RuntimeShutdown {
        BeforeLoss,
        AfterLoss,
    }

    let assert_margin = async |shutdown: RuntimeShutdown| {
        let fixture = TestFixture::new().await;
        let (client, proxy) = fixture
            .connect_through_proxy_with(|builder| builder.session_timeout(SESSION_TIMEOUT))
            .await;
        let (grant_sender, grant_receiver) = oneshot::channel();
        let start_leader = async move |client| {
            let latch = LeaderLatch::start(&client, "/e", "")?;
            grant_sender.send(latch.await_leadership().await?).unwrap();
            if shutdown == RuntimeShutdown::AfterLoss {
                latch
                    .changes()
                    .any(async |change| matches!(change, Leadership::Lost(_)))
                    .await;
            }
            Ok(latch)
        };
        let latch_task = tokio::spawn(run_on_temporary_runtime(client, start_leader));
        let leadership = grant_receiver.await.unwrap();
        let successor = LeaderLatch::start(&fixture.admin, "/e", "").unwrap();
        // The server still receives the client's requests, so the session and the node survive.
        proxy.silence(Direction::ToClient);
        assert_eq!(
            await_with_timeout(leadership.lost()).await,
            Loss::Unconfirmed
        );
        let lost_at = Instant::now();
        proxy.heal();
        await_with_timeout(successor.await_leadership())
            .await
            .unwrap();
        assert!(lost_at.elapsed() >= SESSION_TIMEOUT / 5);
        assert!(!latch_task.await.unwrap().has_leadership());
    };
    tokio::join!(
        assert_margin(RuntimeShutdown::BeforeLoss),
        assert_margin(RuntimeShutdown::AfterLoss)
    );
}

#[tokio::test]
async fn latch_changes_end_after_client_close_and_runtime_shutdown() {
    let start_leader = async |client| {
        let latch = LeaderLatch::start(&client, "/e", "")?;
        latch.await_leadership().await?;
        client.close().await;
        Ok(latch)
    };
    let latch = run_on_temporary_runtime(TestFixture::new().await.admin, start_leader).await;
    await_with_timeout(latch.changes().count()).await;
    assert_eq!(latch.changes().count().await, 0);
    assert_eq!(
        expect_error_kind(latch.await_leadership().await),
        ErrorKind::Closed
    );
}
