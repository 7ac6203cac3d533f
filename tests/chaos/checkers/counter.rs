//! Checks that the calls on the counter are linearizable.
//!
//! The counter starts at 0 and is only incremented by 1, so the values determine the only possible
//! order of the calls, and the check needs no search. That order must have exactly one increment
//! for each value, and must be consistent with the real-time order.

use std::collections::BTreeMap;

use crate::history::{CounterEffect, CounterRecord};

pub fn find_violations(calls: &[CounterRecord]) -> Vec<String> {
    let (mut linearization, mut unknown_calls): (Vec<CounterRecord>, Vec<_>) = calls
        .iter()
        .filter(|call| call.effect != CounterEffect::Failure)
        .partition(|call| call.returned_at.is_some());
    let mut violations = Vec::new();

    let mut increments = BTreeMap::new();
    for call in linearization
        .iter()
        .filter(|call| call.effect == CounterEffect::Increment)
    {
        if let Some(other_call) = increments.insert(call.value, *call) {
            violations.push(format!("counter: lost update: {other_call:?} and {call:?}"));
        }
    }

    // A value that no call has returned must come from a call with an unknown outcome. Such a call
    // can take effect at any later time, so the earliest call satisfies the most constraints.
    unknown_calls.sort_by_key(|call| (call.value, call.called_at));
    let max_value = linearization
        .iter()
        .map(|call| call.value)
        .max()
        .unwrap_or(0);
    for value in (1..=max_value).filter(|value| !increments.contains_key(value)) {
        match unknown_calls.iter().find(|call| call.value == value) {
            Some(call) => linearization.push(*call),
            None => violations.push(format!("counter: no call can have written {value}")),
        }
    }

    linearization.sort_by_key(|call| (call.value, call.effect, call.called_at));
    let mut latest_call: Option<&CounterRecord> = None;
    for call in &linearization {
        if let Some(latest_call) = latest_call
            && call
                .returned_at
                .is_some_and(|returned_at| returned_at < latest_call.called_at)
        {
            violations.push(format!(
                "counter: {call:?} returned before {latest_call:?} was called"
            ));
        }
        // A mismatch gives only a lower bound of the value, so the call may follow later values.
        if call.effect != CounterEffect::Mismatch {
            latest_call = latest_call
                .into_iter()
                .chain([call])
                .max_by_key(|call| call.called_at);
        }
    }
    violations
}

pub fn checker_accepts_only_linearizable_histories() {
    use CounterEffect::{Failure, Increment, Mismatch, Read};

    let create_call = |effect, value, called_at| CounterRecord {
        effect,
        value,
        called_at,
        returned_at: Some(called_at + 5),
    };
    let create_unknown_call = |value, called_at| CounterRecord {
        returned_at: None,
        ..create_call(Increment, value, called_at)
    };
    let valid_history = [
        create_call(Increment, 2, 0),
        create_call(Increment, 1, 4),
        create_unknown_call(3, 10),
        create_call(Mismatch, 2, 10),
        create_call(Read, 2, 20),
        create_call(Read, 3, 30),
        create_call(Mismatch, 1, 40),
    ];
    assert_eq!(find_violations(&valid_history), [""; 0]);

    let first_increment = create_call(Increment, 1, 10);
    for (expected_text, calls) in [
        (
            "lost update",
            [first_increment, create_call(Increment, 1, 12)],
        ),
        (
            "no call",
            [create_call(Failure, 1, 0), create_call(Read, 1, 10)],
        ),
        (
            "no call",
            [create_unknown_call(2, 0), create_call(Increment, 2, 10)],
        ),
        (
            "returned before",
            [first_increment, create_call(Read, 0, 20)],
        ),
        (
            "returned before",
            [first_increment, create_call(Increment, 2, 0)],
        ),
        (
            "returned before",
            [first_increment, create_call(Mismatch, 1, 0)],
        ),
        (
            "returned before",
            [create_call(Read, 1, 0), create_unknown_call(1, 10)],
        ),
    ] {
        let violations = find_violations(&calls).concat();
        assert!(
            violations.contains(expected_text),
            "expected {expected_text:?} for {calls:?}, got {violations:?}"
        );
    }
}
