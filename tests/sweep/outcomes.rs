//! Decides which results the faults of a trial allow.

use zk_curator_recipes::{Curator, ErrorKind, Result};
use zk_curator_test::sweep::{Fault, Trial};

/// The faults after which a write can be unacknowledged.
const DISCONNECT_FAULTS: [Fault; 5] = [
    Fault::DropRequest,
    Fault::DropResponse,
    Fault::Reset,
    Fault::Expire,
    Fault::Kill,
];
/// The faults after which a holder can lose its lock.
const LOSS_FAULTS: [Fault; 3] = [Fault::Expire, Fault::Kill, Fault::DeleteNode];

/// Returns `None` for an error that a fault of `trial` explains, and any other error unchanged.
pub fn ignore_expected_error<T>(trial: &Trial, result: Result<T>) -> Result<Option<T>> {
    let is_expected = |kind| match kind {
        ErrorKind::OutcomeUnknown => DISCONNECT_FAULTS
            .iter()
            .any(|&fault| trial.has_fault(fault)),
        ErrorKind::LockLost => LOSS_FAULTS.iter().any(|&fault| trial.has_fault(fault)),
        ErrorKind::NoNode => trial.has_fault(Fault::DeleteNode),
        _ => false,
    };
    match result {
        Err(error) if is_expected(error.kind()) => Ok(None),
        result => result.map(Some),
    }
}

/// Runs `future` under the faults of `trial`. Returns `None` if a fault has dropped `future`, or
/// explains the error of `future`.
pub async fn run_fallible_operation<T>(
    trial: &Trial<'_>,
    future: impl IntoFuture<Output = Result<T>>,
) -> Result<Option<T>> {
    let result = trial.run_with_faults(future).await;
    result.map_or(Ok(None), |result| ignore_expected_error(trial, result))
}

/// Asserts that a write was applied at most once, and exactly once if `output` is `Some`.
#[track_caller]
pub fn assert_applied_once<T>(trial: &Trial, output: &Option<T>, applied_count: usize) {
    let min_applied_count = usize::from(output.is_some() && !trial.has_fault(Fault::DeleteNode));
    assert!(
        (min_applied_count..=1).contains(&applied_count),
        "the write was applied {applied_count} times, expected {min_applied_count} to 1"
    );
}

/// Returns the data of the node at `path`, or `None` if the node does not exist.
pub async fn read_optional_data(client: &Curator, path: &str) -> Option<Vec<u8>> {
    match client.get_data(path).await {
        Err(error) if error.kind() == ErrorKind::NoNode => None,
        result => Some(result.unwrap().0),
    }
}
