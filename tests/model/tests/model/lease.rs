//! Checks the margin between the end of a session lease and the expiry of the session.

use std::time::Duration;

use model_check::lease::{
    EARLY_LOSS_NOTIFICATION, LeaseModel, MUTUAL_EXCLUSION, Mutation, PING_INTERVAL, SESSION_TIMEOUT,
};
use model_check::{CheckedModel, select_bound};

/// The smallest duration by which the tests exceed a threshold.
const EPSILON: Duration = Duration::from_nanos(1);

/// The smallest model in which the client can renew its lease.
const SMALL_MODEL: LeaseModel = LeaseModel {
    time_step: PING_INTERVAL,
    max_step_count: 3,
    max_request_count: 3,
    max_in_flight_request_count: 1,
    max_fault_count: 0,
    mutation: None,
};

fn create_mutant(mutation: Mutation) -> LeaseModel {
    LeaseModel {
        mutation: Some(mutation),
        ..SMALL_MODEL
    }
}

#[test]
fn margin_holds_under_faults() {
    let model = LeaseModel {
        max_step_count: select_bound(3, 4),
        max_request_count: select_bound(3, 4),
        max_fault_count: select_bound(1, 2),
        ..SMALL_MODEL
    };
    model.assert_properties();
}

#[test]
fn margin_holds_with_pipelined_requests() {
    let model = LeaseModel {
        max_in_flight_request_count: select_bound(2, 3),
        max_fault_count: select_bound(0, 1),
        ..SMALL_MODEL
    };
    model.assert_properties();
}

/// A `time_step` of `SESSION_TIMEOUT / 80` represents both `PING_INTERVAL` and the confirmation
/// delay exactly.
#[test]
fn margin_holds_with_shorter_time_step() {
    let model = LeaseModel {
        time_step: SESSION_TIMEOUT / select_bound(40, 80),
        max_step_count: select_bound(4, 7),
        ..SMALL_MODEL
    };
    model.assert_properties();
}

#[test]
fn margin_fails_with_lease_above_four_fifths_of_session_timeout() {
    let max_lease_extension = SESSION_TIMEOUT / 20;
    create_mutant(Mutation::LengthenLease(max_lease_extension)).assert_properties();
    create_mutant(Mutation::LengthenLease(max_lease_extension + EPSILON))
        .assert_violation(EARLY_LOSS_NOTIFICATION);
}

#[test]
fn exclusion_fails_with_lease_above_session_timeout() {
    create_mutant(Mutation::LengthenLease(SESSION_TIMEOUT / 4 + EPSILON))
        .assert_violation(MUTUAL_EXCLUSION);
}

#[test]
fn exclusion_fails_with_confirmation_delay_of_one_ping_interval() {
    let min_unsafe_reduction = SESSION_TIMEOUT / 16 - PING_INTERVAL;
    create_mutant(Mutation::ShortenConfirmationDelay(
        min_unsafe_reduction - EPSILON,
    ))
    .assert_properties();
    create_mutant(Mutation::ShortenConfirmationDelay(min_unsafe_reduction))
        .assert_violation(MUTUAL_EXCLUSION);
}

#[test]
fn exclusion_fails_with_samples_kept_at_disconnect() {
    let model = LeaseModel {
        max_fault_count: 1,
        ..create_mutant(Mutation::KeepSamplesAtDisconnect)
    };
    model.assert_violation(MUTUAL_EXCLUSION);
}

#[test]
fn exclusion_fails_with_confirmation_by_read() {
    create_mutant(Mutation::ConfirmByRead).assert_violation(MUTUAL_EXCLUSION);
}

#[test]
fn exclusion_fails_without_verification() {
    create_mutant(Mutation::SkipVerification).assert_violation(MUTUAL_EXCLUSION);
}
