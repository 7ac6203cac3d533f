//! Tests that a user's callback that panics or blocks affects only the recipe that called it.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use futures::{Stream, StreamExt};
use test_support::{TestFixture, await_with_timeout, create_world_acl, wait_until};
use zk_curator_recipes::threads::run_callback;
use zk_curator_recipes::{
    Acl, Curator, CuratorCache, Error, GroupMember, Held, InterProcessMutex, LeaderLatch,
    LeaderLatchListener, Loss, Permission, PersistentNode, PersistentTtlNode, Result, async_trait,
};
use zk_curator_test::Operation;

use super::background_retries::assert_no_error;

/// Asserts that `result` and the only item of `errors` both describe the panic.
async fn assert_panic_reported<T>(
    result: Result<T>,
    errors: &mut (impl Stream<Item = Error> + Unpin),
) {
    for error in [result.err(), await_with_timeout(errors.next()).await] {
        let message = error.unwrap().to_string();
        assert!(
            message.contains("panicked (intentional)"),
            "expected an error that contains `panicked (intentional)`, got: {message}"
        );
    }
    assert_no_error(errors);
}

/// Panics without calling the panic hook, which would print a message.
fn panic_silently() -> ! {
    std::panic::resume_unwind(Box::new("intentional"))
}

/// A callback, `block_thread`, that increments `call_count` and then blocks until `unblock_sender`
/// is dropped.
struct BlockingCallback<F> {
    block_thread: F,
    call_count: Arc<AtomicUsize>,
    unblock_sender: mpsc::Sender<()>,
}

fn create_blocking_callback() -> BlockingCallback<impl Fn() + Send + Sync> {
    let (unblock_sender, unblock_receiver) = mpsc::channel();
    let unblock_receiver = Mutex::new(unblock_receiver);
    let call_count = Arc::new(AtomicUsize::new(0));
    let shared_call_count = call_count.clone();
    let block_thread = move || {
        shared_call_count.fetch_add(1, SeqCst);
        let _ = unblock_receiver.lock().unwrap().recv();
    };
    BlockingCallback {
        block_thread,
        call_count,
        unblock_sender,
    }
}

/// Waits until `/ttl/touch` exists, and then until its version has increased by `touch_count`.
async fn wait_for_touches(client: &Curator, touch_count: i32) {
    let get_touch_stat = async || client.check_exists("/ttl/touch").await.unwrap();
    wait_until(async || get_touch_stat().await.is_some()).await;
    let min_version = get_touch_stat().await.map_or(0, |stat| stat.version) + touch_count;
    wait_until(async || {
        get_touch_stat()
            .await
            .is_some_and(|stat| stat.version >= min_version)
    })
    .await;
}

#[tokio::test]
async fn acl_provider_panic_is_reported_by_each_recipe() {
    let acl_provider = |path: &str| -> Vec<Acl> {
        if path.contains("/bad") {
            panic_silently()
        }
        create_world_acl(Permission::ALL).into()
    };
    let client = TestFixture::new()
        .await
        .builder()
        .acl_provider(acl_provider)
        .connect()
        .await
        .unwrap();
    let mut errors = client.background_errors();
    let latch = LeaderLatch::start(&client, "/bad", "").unwrap();
    assert_panic_reported(
        await_with_timeout(latch.await_leadership()).await,
        &mut errors,
    )
    .await;
    let node = PersistentNode::builder(&client, "/bad", "")
        .start()
        .unwrap();
    assert_panic_reported(
        await_with_timeout(node.wait_for_initial_create()).await,
        &mut errors,
    )
    .await;
    node.close().await.unwrap();
    let ttl_node = PersistentTtlNode::start(&client, "/bad", Duration::from_secs(60), "").unwrap();
    assert_panic_reported(
        await_with_timeout(ttl_node.wait_for_initial_create()).await,
        &mut errors,
    )
    .await;
    let member = GroupMember::start(&client, "/bad", "member", "").unwrap();
    assert_panic_reported(await_with_timeout(member.joined()).await, &mut errors).await;
}

#[tokio::test]
async fn retry_policy_panic_is_reported_and_node_is_still_deleted() {
    let fixture = TestFixture::new().await;
    let retry_policy = |_: u32, _: Duration, _: &Error| -> Option<Duration> { panic_silently() };
    let (client, proxy) = fixture
        .connect_through_proxy_with(|builder| builder.retry_policy(retry_policy))
        .await;
    let mut errors = client.background_errors();
    let node = PersistentNode::builder(&client, "/n", "").start().unwrap();
    await_with_timeout(node.wait_for_initial_create())
        .await
        .unwrap();
    proxy.drop_request(|request| {
        request.operation == Operation::SetData && request.path.ends_with("/n")
    });
    assert_panic_reported(node.set_data("new").await, &mut errors).await;
    node.close().await.unwrap();
    fixture.wait_for_node_count(0).await;
}

#[tokio::test]
async fn filter_panic_stops_cache_and_discards_its_nodes() {
    let client = TestFixture::new().await.admin;
    let mut errors = client.background_errors();
    client.create("/c").await.unwrap();
    let cache = CuratorCache::builder(&client, "/c")
        .filter(|_| panic_silently())
        .start()
        .unwrap();
    await_with_timeout(cache.initialized()).await.unwrap();
    let events = cache.events();
    client.create("/c/n").await.unwrap();
    // The events are `Created` and `Initialized`, with no `Deleted` for the discarded node.
    assert_eq!(await_with_timeout(events.count()).await, 2);
    assert_panic_reported(cache.initialized().await, &mut errors).await;
    assert_eq!(cache.get("/c"), None);
    assert_eq!(cache.events().count().await, 0);
}

#[tokio::test]
async fn listener_panic_is_reported_and_later_changes_are_delivered() {
    struct PanickingListener(Arc<AtomicBool>);

    #[async_trait]
    impl LeaderLatchListener for PanickingListener {
        async fn is_leader(&self, _: Held) {
            panic_silently()
        }

        async fn not_leader(&self, _: Loss) {
            self.0.store(true, SeqCst);
        }
    }

    let client = TestFixture::new().await.admin;
    let mut errors = client.background_errors();
    let latch = LeaderLatch::start(&client, "/e", "").unwrap();
    let has_lost_leadership = Arc::new(AtomicBool::new(false));
    let add_listener = || latch.add_listener(PanickingListener(has_lost_leadership.clone()));
    std::thread::scope(|scope| scope.spawn(add_listener).join().unwrap()).unwrap();
    let error = await_with_timeout(errors.next()).await.unwrap();
    assert!(
        error.to_string().contains("panicked"),
        "expected an error that contains `panicked`, got: {error}"
    );
    latch.close().await.unwrap();
    wait_until(async || has_lost_leadership.load(SeqCst)).await;
}

/// Asserts that a TTL node, a lock and a cache of `client` all make progress.
async fn assert_recipes_make_progress(fixture: &TestFixture, client: &Curator) {
    wait_for_touches(&fixture.admin, 3).await;
    let cache = CuratorCache::builder(client, "/ttl").start().unwrap();
    await_with_timeout(cache.initialized()).await.unwrap();
    let mutex = InterProcessMutex::new(client, "/lock").unwrap();
    await_with_timeout(mutex.acquire())
        .await
        .unwrap()
        .release()
        .await
        .unwrap();
}

#[tokio::test]
async fn blocked_filter_delays_no_other_recipe() {
    let fixture = TestFixture::new().await;
    let client = fixture.connect_client().await;
    let _ttl_node = PersistentTtlNode::start(&client, "/ttl", Duration::from_secs(1), "").unwrap();
    let BlockingCallback {
        block_thread,
        call_count,
        unblock_sender,
    } = create_blocking_callback();
    let cache = CuratorCache::builder(&client, "/ttl")
        .filter(move |_| {
            block_thread();
            true
        })
        .start()
        .unwrap();
    wait_until(async || call_count.load(SeqCst) > 0).await;
    assert_recipes_make_progress(&fixture, &client).await;
    drop(unblock_sender);
    wait_until(async || cache.get("/ttl/touch").is_some()).await;
}

#[tokio::test]
async fn blocked_acl_provider_delays_no_other_recipe() {
    let fixture = TestFixture::new().await;
    let BlockingCallback {
        block_thread,
        call_count,
        unblock_sender,
    } = create_blocking_callback();
    let acl_provider = move |path: &str| -> Vec<Acl> {
        if path.contains("/slow") {
            block_thread();
        }
        create_world_acl(Permission::ALL).into()
    };
    let client = fixture
        .builder()
        .acl_provider(acl_provider)
        .connect()
        .await
        .unwrap();
    let _ttl_node = PersistentTtlNode::start(&client, "/ttl", Duration::from_secs(1), "").unwrap();
    let latch = LeaderLatch::start(&client, "/slow-election", "").unwrap();
    let node = PersistentNode::builder(&client, "/slow-node", "")
        .start()
        .unwrap();
    wait_until(async || call_count.load(SeqCst) >= 2).await;
    assert_recipes_make_progress(&fixture, &client).await;
    drop(unblock_sender);
    await_with_timeout(latch.await_leadership()).await.unwrap();
    await_with_timeout(node.wait_for_initial_create())
        .await
        .unwrap();
}

#[tokio::test]
async fn ttl_refresh_does_not_call_acl_provider() {
    let fixture = TestFixture::new().await;
    let call_count = Arc::new(AtomicUsize::new(0));
    let shared_call_count = call_count.clone();
    let acl_provider = move |path: &str| -> Vec<Acl> {
        shared_call_count.fetch_add(usize::from(path.ends_with("/touch")), SeqCst);
        create_world_acl(Permission::ALL).into()
    };
    let client = fixture
        .builder()
        .acl_provider(acl_provider)
        .connect()
        .await
        .unwrap();
    let _ttl_node = PersistentTtlNode::start(&client, "/ttl", Duration::from_secs(2), "").unwrap();
    wait_for_touches(&fixture.admin, 0).await;
    let initial_call_count = call_count.load(SeqCst);
    wait_for_touches(&fixture.admin, 2).await;
    assert_eq!(call_count.load(SeqCst), initial_call_count);
}

#[tokio::test]
async fn pool_threads_exit_after_burst_of_blocking_callbacks() {
    const CALLBACK_COUNT: usize = 50;
    thread_local! {
        /// A clone of `thread_counter`, which is dropped when the thread exits.
        static THREAD_COUNTER: Cell<Option<Arc<()>>> = const { Cell::new(None) };
    }

    let client = TestFixture::new().await.admin;
    let thread_counter = Arc::new(());
    let (unblock_sender, unblock_receiver) = mpsc::channel::<()>();
    let unblock_receiver = Arc::new(Mutex::new(unblock_receiver));
    for _ in 0..CALLBACK_COUNT {
        let thread_counter = Arc::downgrade(&thread_counter);
        let unblock_receiver = unblock_receiver.clone();
        let callback = run_callback(move || {
            THREAD_COUNTER.set(thread_counter.upgrade());
            let _ = unblock_receiver.lock().unwrap().recv();
        });
        client.spawn(callback).unwrap();
    }
    // The pool is shared with the other tests, which can keep some of its threads in use.
    let has_many_threads = || Arc::strong_count(&thread_counter) > CALLBACK_COUNT / 2;
    wait_until(async || has_many_threads()).await;
    drop(unblock_sender);
    wait_until(async || !has_many_threads()).await;
}
