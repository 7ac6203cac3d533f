//! Tests `InterProcessReadWriteLock`.

use futures::FutureExt;
use futures::future::join_all;
use test_support::{LockType, TestFixture, await_with_timeout, expect_error_kind, wait_until};
use zk_curator_recipes::{
    Curator, Error, ErrorKind, Held, InterProcessReadWriteLock, LockKind, Loss, Owner, Participant,
};
use zk_curator_test::{Operation, Request};

struct ReadWriteFixture {
    fixture: TestFixture,
    lock: InterProcessReadWriteLock,
    other_client: Curator,
}

async fn create_fixture() -> ReadWriteFixture {
    let fixture = TestFixture::new().await;
    let lock = InterProcessReadWriteLock::new(&fixture.admin, "/l").unwrap();
    let other_client = fixture.connect_client().await;
    ReadWriteFixture {
        fixture,
        lock,
        other_client,
    }
}

#[tokio::test]
async fn readers_share_lock_and_queued_writer_blocks_later_readers() {
    let ReadWriteFixture {
        fixture,
        lock,
        other_client,
    } = create_fixture().await;
    let read_guards = [
        lock.read_lock().acquire().await.unwrap(),
        LockType::Read
            .create_lock(&other_client, "/l")
            .try_acquire()
            .await
            .unwrap(),
    ];
    let writer = fixture
        .spawn_contender(
            LockType::Write
                .create_lock(&other_client, "/l")
                .acquire_owned(),
        )
        .await;
    assert_eq!(
        expect_error_kind(lock.read_lock().try_acquire().await),
        ErrorKind::TimedOut
    );
    let later_readers = [
        fixture
            .spawn_contender(
                LockType::Read
                    .create_lock(&other_client, "/l")
                    .acquire_owned(),
            )
            .await,
        fixture
            .spawn_contender(
                LockType::Read
                    .create_lock(&fixture.admin, "/l")
                    .acquire_owned(),
            )
            .await,
    ];

    let collect_holder_flags = |participants: Vec<Participant>| {
        participants
            .iter()
            .map(|participant| participant.is_holder)
            .collect::<Vec<_>>()
    };
    assert_eq!(
        collect_holder_flags(lock.read_lock().participants().await.unwrap()),
        [true, true, false, false]
    );
    assert_eq!(
        collect_holder_flags(lock.write_lock().participants().await.unwrap()),
        [false]
    );
    drop(read_guards);
    let write_guard = await_with_timeout(writer).await.unwrap();
    assert!(later_readers.iter().all(|reader| !reader.is_finished()));
    drop(write_guard);
    let later_reader_results = await_with_timeout(join_all(later_readers)).await;
    assert!(
        later_reader_results
            .iter()
            .all(|result| result.as_ref().unwrap().is_held())
    );
}

#[tokio::test]
async fn downgrade_grants_readers_blocks_writers_and_keeps_token() {
    for is_writer_local in [false, true] {
        let ReadWriteFixture {
            fixture,
            lock,
            other_client,
        } = create_fixture().await;
        let write_guard = lock
            .clone()
            .with_data("custom")
            .write_lock()
            .acquire()
            .await
            .unwrap();
        let write_grant = Held::clone(&write_guard);
        let write_token = write_guard.fencing_token();
        let reader = fixture
            .spawn_contender(
                LockType::Read
                    .create_lock(&other_client, "/l")
                    .acquire_owned(),
            )
            .await;
        let writer_client = if is_writer_local {
            &fixture.admin
        } else {
            &other_client
        };
        let writer = fixture
            .spawn_contender(
                LockType::Write
                    .create_lock(writer_client, "/l")
                    .acquire_owned(),
            )
            .await;

        let read_guard = write_guard.downgrade().unwrap();
        await_with_timeout(reader)
            .await
            .unwrap()
            .release()
            .await
            .unwrap();
        fixture.wait_for_node_count(2).await;
        let participants = lock.participants().await.unwrap();
        assert_eq!(
            (
                participants[0].name.kind(),
                &*participants[0].data,
                participants[1].is_holder
            ),
            (LockKind::Read, &b"custom"[..], false)
        );
        assert_eq!(
            (read_guard.fencing_token(), write_grant.is_held()),
            (write_token, false)
        );
        read_guard.transaction().await.unwrap();
        assert!(read_guard.is_held() && !writer.is_finished());
        drop(read_guard);
        drop(await_with_timeout(writer).await.unwrap());
        fixture.wait_for_cleanup().await;
    }
}

#[tokio::test]
async fn downgrade_survives_disconnect_at_each_request() {
    for operation in [Operation::Transaction, Operation::Delete] {
        for drops_response in [false, true] {
            let fixture = TestFixture::new().await;
            let (client, proxy) = fixture.connect_through_proxy().await;
            let write_guard = LockType::Write
                .create_lock(&client, "/l")
                .acquire_owned()
                .await;
            let writer = fixture
                .spawn_contender(
                    LockType::Write
                        .create_lock(&fixture.admin, "/l")
                        .acquire_owned(),
                )
                .await;
            let is_target_request = move |request: &Request| request.operation == operation;
            let fault = if drops_response {
                proxy.drop_reply(is_target_request)
            } else {
                proxy.drop_request(is_target_request)
            };
            let read_guard = write_guard.downgrade().unwrap();
            await_with_timeout(fault.sprung()).await;
            let count_write_nodes = async || {
                let nodes = fixture.list_ephemeral_nodes().await;
                nodes
                    .iter()
                    .filter(|node| node.contains("__WRIT__"))
                    .count()
            };
            wait_until(async || count_write_nodes().await == 1).await;
            read_guard.transaction().await.unwrap();
            assert!(fixture.list_ephemeral_nodes().await.len() == 2 && !writer.is_finished());
            drop(read_guard);
            drop(await_with_timeout(writer).await.unwrap());
        }
    }
}

#[tokio::test]
async fn downgraded_guard_watches_its_read_node() {
    let ReadWriteFixture { fixture, lock, .. } = create_fixture().await;
    let read_guard = lock
        .write_lock()
        .acquire()
        .await
        .unwrap()
        .downgrade()
        .unwrap();
    wait_until(async || read_guard.node_paths()[0].contains("__READ__")).await;
    fixture
        .admin
        .delete(&read_guard.node_paths()[0])
        .await
        .unwrap();
    assert_eq!(
        await_with_timeout(read_guard.lost()).await,
        Loss::NodeDeleted
    );
    let mutex_guard = LockType::Mutex
        .create_lock(&fixture.admin, "/m")
        .acquire_owned()
        .await;
    assert_eq!(
        expect_error_kind(mutex_guard.downgrade()),
        ErrorKind::InvalidInput
    );
}

#[tokio::test]
async fn scopes_reenter_like_java_threads_despite_queued_writer() {
    let ReadWriteFixture {
        fixture,
        lock,
        other_client,
    } = create_fixture().await;
    let read_lock = lock.read_lock();
    let write_lock = lock.write_lock();
    let get_hold_count = async |grant: Held| Ok::<_, Error>(grant.hold_count());
    let read_scope = read_lock.with_lock(async |_| {
        let _writer = fixture
            .spawn_contender(
                LockType::Write
                    .create_lock(&other_client, "/l")
                    .acquire_owned()
                    .map(drop),
            )
            .await;
        let _guard = read_lock.acquire().await?;
        read_lock.with_lock(get_hold_count).await
    });
    assert_eq!(await_with_timeout(read_scope).await.unwrap(), 3);
    let write_scope = write_lock.with_lock(async |_| {
        write_lock
            .with_lock(async |_| {
                read_lock
                    .with_lock(async |_| write_lock.with_lock(get_hold_count).await)
                    .await
            })
            .await
    });
    assert_eq!(await_with_timeout(write_scope).await.unwrap(), 4);
    let result = write_lock
        .with_lock(async |_| write_lock.acquire().await)
        .await;
    assert_eq!(expect_error_kind(result), ErrorKind::WouldDeadlock);
}

#[tokio::test]
async fn owner_downgrades_by_releasing_write_guard_first() {
    let ReadWriteFixture {
        fixture,
        lock,
        other_client,
    } = create_fixture().await;
    let owner = Owner::new();
    let write_guard = lock.write_lock().for_owner(&owner).acquire().await.unwrap();
    let read_guard = lock
        .read_lock()
        .for_owner(&owner)
        .try_acquire()
        .await
        .unwrap();
    assert_eq!(
        expect_error_kind(lock.read_lock().try_acquire().await),
        ErrorKind::TimedOut
    );
    write_guard.release().await.unwrap();
    let other_reader = LockType::Read.create_lock(&other_client, "/l");
    drop(await_with_timeout(other_reader.acquire_owned()).await);
    let conflicting_lock = LockType::Write.create_lock(&other_client, "/l");
    assert!(read_guard.is_held() && conflicting_lock.try_acquire().await.is_err());
    drop(read_guard);
    fixture.wait_for_cleanup().await;
}

#[tokio::test]
async fn upgrade_fails_with_would_deadlock() {
    let ReadWriteFixture {
        fixture: _fixture,
        lock,
        ..
    } = create_fixture().await;
    let owner = Owner::new();
    let read_lock = lock.read_lock();
    let write_lock = lock.write_lock();
    let _read_guard = read_lock.for_owner(&owner).acquire().await.unwrap();
    for result in [
        await_with_timeout(write_lock.for_owner(&owner).acquire()).await,
        await_with_timeout(read_lock.with_lock(async |_| write_lock.acquire().await)).await,
        await_with_timeout(read_lock.with_lock(async |_| {
            write_lock
                .with_lock(async |_| read_lock.acquire().await)
                .await
        }))
        .await,
    ] {
        let error = result.unwrap_err();
        assert!(
            error.kind() == ErrorKind::WouldDeadlock && error.to_string().contains("upgrade"),
            "{error}"
        );
    }
}

#[tokio::test]
async fn write_scopes_are_serialized_inside_read_scopes_that_share_pending_write() {
    let fixture = TestFixture::new().await;
    let predecessor_guard = LockType::Write
        .create_lock(&fixture.connect_client().await, "/l")
        .acquire_owned()
        .await;
    let lock = InterProcessReadWriteLock::new(&fixture.admin, "/l").unwrap();
    let owner = Owner::new();
    let read_lock = lock.read_lock().for_owner(&owner);
    let write_lock = lock.write_lock().for_owner(&owner);
    let mut pending_write = std::pin::pin!(write_lock.acquire());
    assert!(futures::poll!(&mut pending_write).is_pending());

    let overlap_detector = tokio::sync::Mutex::new(());
    let run_exclusive_body = async |_| {
        let _detector_guard = overlap_detector
            .try_lock()
            .expect("`overlap_detector` is locked: two write scopes ran concurrently");
        fixture.admin.sync("/").await
    };
    let run_branch =
        || read_lock.with_lock(async |_| write_lock.with_lock(run_exclusive_body).await);
    let mut branches = std::pin::pin!(futures::future::join(run_branch(), run_branch()));
    assert!(futures::poll!(&mut branches).is_pending());
    drop(predecessor_guard);
    let _write_guard = await_with_timeout(pending_write).await.unwrap();
    let (first_result, second_result) = await_with_timeout(branches).await;
    first_result.and(second_result).unwrap();
}

#[tokio::test]
async fn write_scope_is_not_upgrade_when_sibling_read_scope_waits() {
    let fixture = TestFixture::new().await;
    let lock = InterProcessReadWriteLock::new(&fixture.admin, "/l").unwrap();
    let owner = Owner::new();
    let read_lock = lock.read_lock().for_owner(&owner);
    let write_lock = lock.write_lock().for_owner(&owner);
    let guard = write_lock.acquire().await.unwrap();
    let sync_root = async |_| fixture.admin.sync("/").await;
    let sync_and_release = async |grant| sync_root(grant).await.map(|()| drop(guard));
    // The four scopes are siblings, not nested. `biased` makes the scopes request the scope lock of
    // `owner` in the listed order.
    let scopes = async {
        tokio::join!(
            biased;
            write_lock.with_lock(sync_root),
            read_lock.with_lock(sync_root),
            write_lock.with_lock(sync_and_release),
            write_lock.with_lock(sync_root),
        )
    };
    let (first_write_result, read_result, second_write_result, third_write_result) =
        await_with_timeout(scopes).await;
    first_write_result
        .and(read_result)
        .and(second_write_result)
        .and(third_write_result)
        .unwrap();
}
