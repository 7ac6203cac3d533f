//! Checks mutual exclusion and progress of the lock queue.

use model_check::queue::{Contender, MUTUAL_EXCLUSION, Mutation, PROGRESS, QueueModel, WatchMode};
use model_check::{CheckedModel, select_bound};
use zk_curator::LockKind::{self, Lease, Lock, Read, Write};

/// Creates a model with one client for each element of `client_kinds`, which lists the kinds of
/// that client's contenders.
fn create_model(client_kinds: &[&[LockKind]], max_fault_count: u8) -> QueueModel {
    let mut contenders = Vec::new();
    for (client_index, kinds) in client_kinds.iter().enumerate() {
        contenders.extend(kinds.iter().map(|&kind| Contender { client_index, kind }));
    }
    QueueModel {
        contenders,
        permit_limit: 1,
        watch_mode: WatchMode::Eager,
        max_fault_count,
        mutation: None,
    }
}

fn create_mutant(client_kinds: &[&[LockKind]], mutation: Mutation) -> QueueModel {
    QueueModel {
        mutation: Some(mutation),
        ..create_model(client_kinds, 1)
    }
}

#[test]
fn mutex_excludes_contenders_under_faults() {
    let client_kinds: &[&[_]] =
        select_bound(&[&[Lock], &[Lock, Lock]], &[&[Lock], &[Lock], &[Lock]]);
    for watch_mode in [WatchMode::Eager, WatchMode::Minimal] {
        let model = QueueModel {
            watch_mode,
            ..create_model(client_kinds, 1)
        };
        model.assert_properties();
    }
}

#[test]
fn write_lock_excludes_contenders_with_downgrades_under_faults() {
    create_model(&[&[Write], &[Write]], select_bound(2, 3)).assert_properties();
}

#[test]
fn readers_exclude_writers() {
    create_model(&[&[Write], &[Read, Write]], select_bound(0, 1)).assert_properties();
}

#[test]
fn semaphore_enforces_permit_limit_under_faults() {
    let client_kinds: &[&[_]] = select_bound(
        &[&[Lease], &[Lease, Lease]],
        &[&[Lease, Lease], &[Lease, Lease]],
    );
    let model = QueueModel {
        permit_limit: 2,
        ..create_model(client_kinds, 1)
    };
    model.assert_properties();
}

#[test]
fn exclusion_fails_with_writer_treated_as_reader() {
    create_mutant(&[&[Write], &[Read]], Mutation::TreatWriterAsReader)
        .assert_violation(MUTUAL_EXCLUSION);
}

#[test]
fn exclusion_fails_without_listing_after_writer() {
    create_mutant(&[&[Write], &[Write]], Mutation::SkipListingAfterWriter)
        .assert_violation(MUTUAL_EXCLUSION);
}

#[test]
fn exclusion_fails_with_extra_permit() {
    create_mutant(&[&[Lease], &[Lease]], Mutation::GrantExtraPermit)
        .assert_violation(MUTUAL_EXCLUSION);
}

#[test]
fn progress_fails_without_restored_watches() {
    create_mutant(&[&[Lock], &[Lock]], Mutation::DropWatchesAtReconnect).assert_violation(PROGRESS);
}
