//! Tests the evidence of each state that a node can have after an unacknowledged write.

use super::Evidence::{
    Applied, Inconclusive, NotApplied, NotAppliedUnlessDeleted, SafeToResend,
    SafeToResendUnlessDeleted,
};
use super::{
    Evidence, InitialState, NodeOwner, UnacknowledgedCreate, UnacknowledgedDelete,
    UnacknowledgedSet, prove_no_delete,
};
use crate::{Acl, AuthId, Permission, Stat};

const ZXID_BEFORE_SEND: i64 = 10;
const LATER_ZXID: i64 = ZXID_BEFORE_SEND + 1;
const SENDER_SESSION_ID: i64 = 7;
const OTHER_SESSION_ID: i64 = 8;
const SENT_DATA: &[u8] = b"sent";
const OTHER_DATA: &[u8] = b"other";

/// A persistent node that was created by the last transaction before the write was sent.
const OLD_NODE: Stat = Stat {
    czxid: ZXID_BEFORE_SEND,
    mzxid: ZXID_BEFORE_SEND,
    pzxid: ZXID_BEFORE_SEND,
    ctime: 0,
    mtime: 0,
    version: 0,
    cversion: 0,
    aversion: 0,
    ephemeral_owner: 0,
    data_length: 0,
    num_children: 0,
};
/// A persistent node that was created by the first transaction after the write was sent.
const NEW_NODE: Stat = Stat {
    czxid: LATER_ZXID,
    mzxid: LATER_ZXID,
    pzxid: LATER_ZXID,
    ..OLD_NODE
};
const NEW_OWN_NODE: Stat = with_owner(NEW_NODE, SENDER_SESSION_ID);

const PERSISTENT_CREATE: UnacknowledgedCreate = UnacknowledgedCreate {
    initial_state: InitialState {
        data: SENT_DATA,
        ephemeral_owner: 0,
    },
    is_idempotent: false,
    is_from_current_session: true,
    sender_session_id: SENDER_SESSION_ID,
    zxid_before_send: ZXID_BEFORE_SEND,
};
const EPHEMERAL_CREATE: UnacknowledgedCreate = UnacknowledgedCreate {
    initial_state: InitialState {
        data: SENT_DATA,
        ephemeral_owner: SENDER_SESSION_ID,
    },
    ..PERSISTENT_CREATE
};
const IDEMPOTENT_CREATE: UnacknowledgedCreate = UnacknowledgedCreate {
    is_idempotent: true,
    ..PERSISTENT_CREATE
};

const PLAIN_DELETE: UnacknowledgedDelete = UnacknowledgedDelete {
    is_quiet: false,
    is_guaranteed: false,
    max_own_czxid: None,
    zxid_before_send: ZXID_BEFORE_SEND,
};

const fn with_owner(stat: Stat, ephemeral_owner: i64) -> Stat {
    Stat {
        ephemeral_owner,
        ..stat
    }
}

/// Returns `stat` after a data write at `LATER_ZXID` has set the node's version to `version`.
fn with_data_version(stat: Stat, version: i32) -> Stat {
    Stat {
        version,
        mzxid: LATER_ZXID,
        ..stat
    }
}

fn with_previous_session(create: UnacknowledgedCreate) -> UnacknowledgedCreate {
    UnacknowledgedCreate {
        is_from_current_session: false,
        ..create
    }
}

fn describe_set<T>(value: &[T], version: Option<i32>) -> UnacknowledgedSet<'_, T> {
    UnacknowledgedSet {
        value,
        version,
        is_idempotent: false,
        zxid_before_send: ZXID_BEFORE_SEND,
    }
}

fn describe_idempotent_set<T>(value: &[T], version: Option<i32>) -> UnacknowledgedSet<'_, T> {
    UnacknowledgedSet {
        is_idempotent: true,
        ..describe_set(value, version)
    }
}

fn create_acl(permission: Permission) -> [Acl; 1] {
    [Acl::new(permission, AuthId::anyone())]
}

fn assess_create(create: &UnacknowledgedCreate, data: &[u8], stat: Stat) -> Evidence<()> {
    assert_eq!(create.find_owner(data, &stat), None);
    create.assess_existing_node(data, &stat)
}

#[test]
fn old_ancestor_proves_no_delete_if_children_are_unchanged_or_only_created() {
    let prove_no_child_delete = |server_path, pzxid, cversion| {
        let stat = Stat {
            pzxid,
            cversion,
            num_children: 3,
            ..OLD_NODE
        };
        prove_no_delete(server_path, &stat, ZXID_BEFORE_SEND)
    };
    assert_eq!(prove_no_child_delete("/a", ZXID_BEFORE_SEND, 5), Some(true));
    assert_eq!(prove_no_child_delete("/a", LATER_ZXID, 3), Some(true));
    assert_eq!(prove_no_child_delete("/a", LATER_ZXID, 5), Some(false));
    assert_eq!(prove_no_child_delete("/", LATER_ZXID, 1), Some(true));
    assert_eq!(prove_no_child_delete("/", LATER_ZXID, 3), Some(false));
}

#[test]
fn new_ancestor_never_proves_no_delete() {
    assert_eq!(prove_no_delete("/a", &NEW_NODE, ZXID_BEFORE_SEND), None);
    let stat = Stat {
        cversion: 2,
        ..NEW_NODE
    };
    assert_eq!(prove_no_delete("/a", &stat, ZXID_BEFORE_SEND), Some(false));
}

#[test]
fn create_identifies_only_new_unmodified_node_of_its_session() {
    let owner = EPHEMERAL_CREATE.find_owner(SENT_DATA, &NEW_OWN_NODE);
    assert_eq!(owner, Some(NodeOwner::CurrentSession));
    for (data, stat, expected_evidence) in [
        (
            SENT_DATA,
            with_owner(OLD_NODE, SENDER_SESSION_ID),
            NotApplied,
        ),
        (
            SENT_DATA,
            with_owner(NEW_NODE, OTHER_SESSION_ID),
            NotApplied,
        ),
        (SENT_DATA, with_data_version(NEW_NODE, 1), NotApplied),
        (OTHER_DATA, NEW_OWN_NODE, NotApplied),
        (SENT_DATA, with_data_version(NEW_OWN_NODE, 1), Inconclusive),
    ] {
        assert_eq!(
            assess_create(&EPHEMERAL_CREATE, data, stat),
            expected_evidence,
            "unexpected evidence for stat {stat:?}"
        );
    }
}

#[test]
fn ephemeral_create_is_resent_after_its_session_has_ended() {
    let create = with_previous_session(EPHEMERAL_CREATE);
    let owner = create.find_owner(OTHER_DATA, &with_data_version(NEW_OWN_NODE, 1));
    assert_eq!(owner, Some(NodeOwner::PreviousSession));
    assert_eq!(assess_create(&create, SENT_DATA, NEW_NODE), SafeToResend);
    assert_eq!(create.assess_missing_node::<()>(), SafeToResend);
}

#[test]
fn create_may_have_been_applied_if_node_is_missing() {
    for create in [
        PERSISTENT_CREATE,
        EPHEMERAL_CREATE,
        with_previous_session(PERSISTENT_CREATE),
    ] {
        assert_eq!(create.assess_missing_node::<()>(), NotAppliedUnlessDeleted);
    }
}

#[test]
fn persistent_create_is_inconclusive_if_new_node_may_be_its_result() {
    for (data, stat, expected_evidence) in [
        (SENT_DATA, NEW_NODE, Inconclusive),
        (OTHER_DATA, with_data_version(NEW_NODE, 1), Inconclusive),
        (OTHER_DATA, NEW_NODE, NotAppliedUnlessDeleted),
        (SENT_DATA, NEW_OWN_NODE, NotAppliedUnlessDeleted),
        (SENT_DATA, OLD_NODE, NotApplied),
    ] {
        assert_eq!(
            assess_create(&PERSISTENT_CREATE, data, stat),
            expected_evidence,
            "unexpected evidence for stat {stat:?}"
        );
    }
}

#[test]
fn idempotent_create_is_resent_unless_new_node_was_modified() {
    assert_eq!(IDEMPOTENT_CREATE.assess_missing_node::<()>(), SafeToResend);
    for (stat, expected_evidence) in [
        (with_data_version(OLD_NODE, 1), SafeToResend),
        (NEW_NODE, SafeToResend),
        // A resend would report `NodeExists` for a node that the first attempt may have created.
        (with_data_version(NEW_NODE, 1), Inconclusive),
    ] {
        assert_eq!(
            assess_create(&IDEMPOTENT_CREATE, SENT_DATA, stat),
            expected_evidence,
            "unexpected evidence for stat {stat:?}"
        );
    }
}

#[test]
fn data_write_is_resent_unconditionally_only_if_idempotent_and_unversioned() {
    assert!(describe_idempotent_set(SENT_DATA, None).is_resent_unconditionally());
    assert!(!describe_idempotent_set(SENT_DATA, Some(3)).is_resent_unconditionally());
    assert!(!describe_set(SENT_DATA, None).is_resent_unconditionally());
}

#[test]
fn unversioned_data_write_is_applied_only_if_node_changed_to_its_data() {
    let write = describe_set(SENT_DATA, None);
    let written_stat = with_data_version(OLD_NODE, 1);
    for (node, expected_evidence) in [
        (Some((SENT_DATA, written_stat)), Applied(written_stat)),
        (Some((SENT_DATA, OLD_NODE)), NotApplied),
        (Some((OTHER_DATA, written_stat)), Inconclusive),
        (Some((OTHER_DATA, NEW_NODE)), NotAppliedUnlessDeleted),
        (None, Inconclusive),
    ] {
        assert_eq!(
            write.assess_data(node),
            expected_evidence,
            "unexpected evidence for node {node:?}"
        );
    }
}

#[test]
fn versioned_data_write_is_applied_only_if_idempotent_and_next_version_has_its_data() {
    // The server's version counter wraps around after `i32::MAX`.
    for version in [3, i32::MAX] {
        let write = describe_set(SENT_DATA, Some(version));
        let idempotent_write = describe_idempotent_set(SENT_DATA, Some(version));
        let [previous_stat, current_stat, next_stat, later_stat] =
            [-1, 0, 1, 2].map(|offset| with_data_version(OLD_NODE, version.wrapping_add(offset)));
        for (node, expected_evidence, expected_idempotent_evidence) in [
            (Some((SENT_DATA, previous_stat)), NotApplied, SafeToResend),
            (Some((SENT_DATA, current_stat)), NotApplied, SafeToResend),
            (
                Some((SENT_DATA, next_stat)),
                Inconclusive,
                Applied(next_stat),
            ),
            (Some((OTHER_DATA, next_stat)), NotApplied, SafeToResend),
            (Some((SENT_DATA, later_stat)), Inconclusive, Inconclusive),
            (None, Inconclusive, SafeToResend),
        ] {
            assert_eq!(
                write.assess_data(node),
                expected_evidence,
                "unexpected evidence for node {node:?}"
            );
            assert_eq!(
                idempotent_write.assess_data(node),
                expected_idempotent_evidence,
                "unexpected evidence for node {node:?}"
            );
        }
    }
}

#[test]
fn unversioned_acl_write_is_applied_if_node_has_its_acl() {
    let sent_acl = create_acl(Permission::READ);
    let other_acl = create_acl(Permission::ALL);
    let write = describe_set(&sent_acl, None);
    let written_stat = Stat {
        aversion: 1,
        ..OLD_NODE
    };
    assert_eq!(
        write.assess_acl(&sent_acl, written_stat),
        Applied(written_stat)
    );
    assert_eq!(write.assess_acl(&other_acl, written_stat), Inconclusive);
    assert_eq!(write.assess_acl(&other_acl, OLD_NODE), NotApplied);
    assert_eq!(
        write.assess_acl(&other_acl, NEW_NODE),
        NotAppliedUnlessDeleted
    );
    let idempotent_write = describe_idempotent_set(&sent_acl, None);
    assert_eq!(
        idempotent_write.assess_acl(&other_acl, written_stat),
        SafeToResend
    );
}

#[test]
fn versioned_acl_write_is_applied_only_if_idempotent_and_next_version_has_its_acl() {
    let sent_acl = create_acl(Permission::READ);
    let other_acl = create_acl(Permission::ALL);
    let write = describe_set(&sent_acl, Some(3));
    let idempotent_write = describe_idempotent_set(&sent_acl, Some(3));
    let [current_stat, next_stat, later_stat] = [3, 4, 5].map(|aversion| Stat {
        aversion,
        ..OLD_NODE
    });
    for ((acl, stat), expected_evidence, expected_idempotent_evidence) in [
        ((&sent_acl, current_stat), NotApplied, SafeToResend),
        ((&sent_acl, next_stat), Inconclusive, Applied(next_stat)),
        ((&other_acl, next_stat), Inconclusive, Inconclusive),
        ((&sent_acl, later_stat), Inconclusive, Inconclusive),
    ] {
        assert_eq!(
            write.assess_acl(acl, stat),
            expected_evidence,
            "unexpected evidence for stat {stat:?}"
        );
        assert_eq!(
            idempotent_write.assess_acl(acl, stat),
            expected_idempotent_evidence,
            "unexpected evidence for stat {stat:?}"
        );
    }
}

#[test]
fn plain_delete_is_inconclusive_if_node_is_missing() {
    assert_eq!(PLAIN_DELETE.assess_node(None), Inconclusive);
    assert_eq!(PLAIN_DELETE.assess_node(Some(&OLD_NODE)), NotApplied);
    assert_eq!(
        PLAIN_DELETE.assess_node(Some(&NEW_NODE)),
        NotAppliedUnlessDeleted
    );
}

#[test]
fn quiet_delete_is_resent_unless_node_may_be_recreated() {
    let delete = UnacknowledgedDelete {
        is_quiet: true,
        ..PLAIN_DELETE
    };
    assert_eq!(delete.assess_node(None), Applied(()));
    assert_eq!(delete.assess_node(Some(&OLD_NODE)), SafeToResend);
    assert_eq!(
        delete.assess_node(Some(&NEW_NODE)),
        SafeToResendUnlessDeleted
    );
}

#[test]
fn guaranteed_delete_is_resent_if_any_node_exists() {
    let delete = UnacknowledgedDelete {
        is_guaranteed: true,
        ..PLAIN_DELETE
    };
    assert_eq!(delete.assess_node(None), Applied(()));
    assert_eq!(delete.assess_node(Some(&NEW_NODE)), SafeToResend);
}

#[test]
fn delete_of_own_node_is_applied_if_node_is_missing_or_replaced() {
    let delete = UnacknowledgedDelete {
        max_own_czxid: Some(OLD_NODE.czxid),
        ..PLAIN_DELETE
    };
    assert_eq!(delete.assess_node(None), Applied(()));
    assert_eq!(delete.assess_node(Some(&NEW_NODE)), Applied(()));
    assert_eq!(delete.assess_node(Some(&OLD_NODE)), NotApplied);
}
