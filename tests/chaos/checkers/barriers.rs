//! Checks that no barrier opens early.

use crate::history::{BarrierInterval, MemberRecord};
use crate::workloads::barriers::MEMBER_COUNT;

/// Describes each of `waits` that started and succeeded while its barrier was set.
pub fn find_early_passes(sets: &[BarrierInterval], waits: &[BarrierInterval]) -> Vec<String> {
    let find_violation = |wait: &BarrierInterval| {
        let set = sets.iter().find(|set| {
            set.started_at < wait.started_at
                && wait.ended_at < set.ended_at
                && set.path == wait.path
        })?;
        Some(format!(
            "barrier: the wait {wait:?} succeeded while the barrier was set: {set:?}"
        ))
    };
    waits.iter().filter_map(find_violation).collect()
}

/// Describes each of `members` that entered before `MEMBER_COUNT` members had called `enter`.
pub fn find_early_entries(members: &[MemberRecord]) -> Vec<String> {
    let find_violation = |member: &MemberRecord| {
        let entered_at = member.entered_at?;
        let call_count = members
            .iter()
            .filter(|other_member| {
                other_member.path == member.path && other_member.enter_called_at < entered_at
            })
            .count();
        (call_count < MEMBER_COUNT).then(|| {
            format!(
                "double barrier: entered after {call_count} of {MEMBER_COUNT} calls: {member:?}"
            )
        })
    };
    members.iter().filter_map(find_violation).collect()
}

/// Describes each of `members` whose `leave` succeeded although another member was present for
/// the whole call.
pub fn find_early_leaves(members: &[MemberRecord]) -> Vec<String> {
    let find_violation = |member: &MemberRecord| {
        let left_at = member.left_at?;
        let present_member = members.iter().find(|other_member| {
            other_member.path == member.path
                && other_member.last_present_at > Some(left_at)
                && other_member.entered_at < member.leave_called_at
        })?;
        Some(format!(
            "double barrier: left before {present_member:?} had finished: {member:?}"
        ))
    };
    members.iter().filter_map(find_violation).collect()
}
