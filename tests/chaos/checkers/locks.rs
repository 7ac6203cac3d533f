//! Checks mutual exclusion and fencing.

use std::ops::RangeInclusive;

use zk_curator_recipes::Curator;

use crate::history::{EXCLUSIVE_WEIGHT, GrantRecord};
use crate::workloads::locks::FENCED_LOG_PATH;
use crate::workloads::replicas::read_subtree;

/// Returns the tokens of the fenced writes, in commit order.
pub async fn read_fenced_tokens(client: &Curator) -> Vec<i64> {
    let mut entries = read_subtree(client, FENCED_LOG_PATH).await.unwrap();
    entries.remove(FENCED_LOG_PATH);
    let parse_token = |data: &Vec<u8>| str::from_utf8(data).unwrap().parse().unwrap();
    entries.values().map(parse_token).collect()
}

/// Describes each stale or repeated write in `tokens`, the result of `read_fenced_tokens`.
pub fn find_fencing_violations(tokens: &[i64]) -> Vec<String> {
    tokens
        .array_windows()
        .filter(|[previous_token, token]| previous_token >= token)
        .map(|[previous_token, token]| {
            format!("a fenced write with token {token} committed after token {previous_token}")
        })
        .collect()
}

/// Describes each overlap in `records` whose total weight exceeds `EXCLUSIVE_WEIGHT`, and each
/// exclusive grant whose fencing token is not greater than the token of the previous exclusive
/// grant.
pub fn find_violations(records: &[GrantRecord]) -> Vec<String> {
    let mut records: Vec<_> = records.iter().collect();
    records.sort_by_key(|record| (&record.resource, record.granted_at));
    let mut violations = Vec::new();
    for resource_records in records
        .chunk_by(|previous_record, next_record| previous_record.resource == next_record.resource)
    {
        let mut active_records = Vec::<&GrantRecord>::new();
        let mut last_exclusive_token = i64::MIN;
        for &record in resource_records {
            active_records.retain(|active_record| active_record.last_held_at >= record.granted_at);
            active_records.push(record);
            let total_weight: u32 = active_records
                .iter()
                .map(|active_record| active_record.weight)
                .sum();
            if total_weight > EXCLUSIVE_WEIGHT {
                violations.push(format!(
                    "overlap: total weight {total_weight} exceeds {EXCLUSIVE_WEIGHT}: \
                     {active_records:?}"
                ));
            }
            if record.weight == EXCLUSIVE_WEIGHT {
                let previous_token = std::mem::replace(&mut last_exclusive_token, record.token);
                if previous_token >= record.token {
                    violations.push(format!(
                        "fencing token did not increase from {previous_token}: {record:?}"
                    ));
                }
            }
        }
    }
    violations
}

pub fn checker_detects_overlaps_and_token_regressions() {
    let create_record = |weight, token, interval: RangeInclusive<u64>| GrantRecord {
        resource: "r".into(),
        weight,
        token,
        granted_at: *interval.start(),
        last_held_at: *interval.end(),
    };
    let exclusive_weight = EXCLUSIVE_WEIGHT;
    let permit_weight = EXCLUSIVE_WEIGHT / 3;

    let valid_history = [
        create_record(exclusive_weight, 1, 0..=9),
        create_record(permit_weight, 3, 10..=30),
        create_record(permit_weight, 2, 11..=30),
        create_record(permit_weight, 4, 12..=30),
    ];
    assert_eq!(find_violations(&valid_history).concat(), "");

    let overlapping_history = [
        create_record(exclusive_weight, 1, 0..=9),
        create_record(1, 2, 8..=20),
    ];
    let violations = find_violations(&overlapping_history).concat();
    assert!(violations.contains("overlap"));

    let excess_permit_history = [
        create_record(permit_weight, 1, 0..=9),
        create_record(permit_weight, 2, 1..=9),
        create_record(permit_weight, 3, 2..=9),
        create_record(permit_weight, 4, 3..=9),
    ];
    let violations = find_violations(&excess_permit_history).concat();
    assert!(violations.contains("overlap"));

    let decreasing_token_history = [
        create_record(exclusive_weight, 2, 0..=9),
        create_record(exclusive_weight, 1, 10..=20),
    ];
    let violations = find_violations(&decreasing_token_history).concat();
    assert!(violations.contains("token"));

    assert_eq!(find_fencing_violations(&[1, 2, 2, 4, 3, 5]).len(), 2);
}
