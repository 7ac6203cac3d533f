//! Computes upper bounds on the size of an operation, both as a request and as the transaction that
//! the servers store.
//!
//! A server closes the connection on a request above its `jute.maxbuffer`. A stored transaction
//! above `jute.maxbuffer` affects the whole ensemble: the followers cannot read the transaction,
//! and the leader cannot replay its own log.

use crate::driver::{MultiOp, NewNode};
use crate::types::{Acl, AuthUser};

/// The size of the header and the fixed fields of any one operation.
const OPERATION_OVERHEAD: usize = 40;
/// The size of the length field that precedes an encoded string.
pub(super) const LENGTH_PREFIX_SIZE: usize = 4;
/// The size of the suffix of a sequential node.
pub(super) const SEQUENCE_SIZE: usize = 11;
/// The size of the prefix `_c_<uuid>-`.
const PROTECTION_SIZE: usize = 40;
/// The size of the permissions and two string lengths of an ACL entry.
const ACL_ENTRY_OVERHEAD: usize = 12;
/// The size of a colon and a Base64 SHA-512 hash, the longest hash that the server setting
/// `digestAlg` can select.
const DIGEST_SUFFIX_SIZE: usize = 89;

/// Returns the stored size of one `auth` ACL entry, which the server replaces with an entry for
/// each authenticated identity in `identities`.
pub(crate) fn measure_auth_entry(identities: &[AuthUser]) -> usize {
    let measure_entry = |identity: &AuthUser| {
        let suffix_size = if identity.scheme() == "digest" {
            DIGEST_SUFFIX_SIZE
        } else {
            0
        };
        ACL_ENTRY_OVERHEAD + identity.scheme().len() + identity.user().len() + suffix_size
    };
    // Every connection has an `ip` identity, which does not count as authenticated.
    identities
        .iter()
        .filter(|identity| identity.scheme() != "ip")
        .map(measure_entry)
        .sum()
}

pub(crate) fn measure_acl(acl: &[Acl], auth_entry_size: usize) -> usize {
    let measure_entry = |entry: &Acl| {
        let sent_size = ACL_ENTRY_OVERHEAD + entry.scheme().len() + entry.id().len();
        if entry.scheme() == "auth" {
            sent_size.max(auth_entry_size)
        } else {
            sent_size
        }
    };
    acl.iter().map(measure_entry).sum()
}

/// Returns the size in bytes of the create of `node`, excluding the header and the path.
pub(super) fn measure_node_payload(node: &NewNode, auth_entry_size: usize) -> usize {
    let suffix_size = if node.is_sequential() {
        SEQUENCE_SIZE
    } else {
        0
    };
    suffix_size + node.data.len() + measure_acl(&node.acl, auth_entry_size)
}

pub(super) fn measure_op(op: &MultiOp, auth_entry_size: usize) -> usize {
    let payload_size = match op {
        MultiOp::Create(node) => measure_node_payload(node, auth_entry_size),
        MultiOp::SetData { data, .. } => data.len(),
        MultiOp::Delete(..) | MultiOp::Check(..) => 0,
    };
    measure_request(op.path().server_path(), payload_size)
}

/// Returns the size of an operation at `server_path` with a payload of `payload_size` bytes, as a
/// request or as part of a transaction.
pub(crate) fn measure_request(server_path: &str, payload_size: usize) -> usize {
    OPERATION_OVERHEAD + server_path.len() + payload_size
}

/// Returns the size of a transaction whose operations have `total_op_size` bytes.
pub(crate) fn measure_transaction(total_op_size: usize) -> usize {
    OPERATION_OVERHEAD + total_op_size
}

/// Returns the size, excluding the data, of a protected sequential create at `server_path`. No
/// other create at `server_path` with an ACL of `acl_size` bytes is larger.
pub(crate) fn measure_max_create_overhead(server_path: &str, acl_size: usize) -> usize {
    measure_request(server_path, PROTECTION_SIZE + SEQUENCE_SIZE + acl_size)
}

#[cfg(test)]
mod tests {
    use super::{
        OPERATION_OVERHEAD, SEQUENCE_SIZE, measure_acl, measure_auth_entry,
        measure_max_create_overhead, measure_op, measure_request, measure_transaction,
    };
    use crate::driver::{MultiOp, NewNode};
    use crate::lock_name::add_protection_prefix;
    use crate::path::NodePath;
    use crate::types::{Acl, AuthId, AuthUser, CreateMode, Permission};

    /// Returns the size of an ACL entry in ZooKeeper's wire format: the permissions, and two
    /// length-prefixed strings.
    fn measure_encoded_entry(scheme: &str, id: &str) -> usize {
        3 * size_of::<i32>() + scheme.len() + id.len()
    }

    #[test]
    fn auth_entry_size_covers_each_authenticated_identity() {
        let identities = [
            ("ip", "127.0.0.1"),
            ("digest", "alice"),
            ("sasl", "bob"),
            ("x509", "carol"),
        ]
        .map(|(scheme, user)| AuthUser::new(scheme, user));
        let base64_sha512 = "A".repeat(4 * 64usize.div_ceil(3));
        assert_eq!(
            measure_auth_entry(&identities),
            measure_encoded_entry("digest", &format!("alice:{base64_sha512}"))
                + measure_encoded_entry("sasl", "bob")
                + measure_encoded_entry("x509", "carol")
        );
    }

    #[test]
    fn acl_size_counts_auth_entry_as_larger_of_sent_and_stored_size() {
        let acl = [AuthId::anyone(), AuthId::authed()].map(|id| Acl::new(Permission::ALL, id));
        let world_entry_size = measure_encoded_entry("world", "anyone");
        assert_eq!(measure_acl(&acl, 500), world_entry_size + 500);
        assert_eq!(
            measure_acl(&acl, 0),
            world_entry_size + measure_encoded_entry("auth", "")
        );
    }

    #[test]
    fn transaction_size_counts_its_own_header() {
        assert_eq!(measure_transaction(100), measure_request("", 100));
    }

    #[test]
    fn max_create_overhead_equals_size_of_empty_protected_sequential_create() {
        let longest_path = format!("/{}{}", add_protection_prefix("node"), i32::MIN);
        assert_eq!(
            measure_max_create_overhead("/node", 500),
            measure_request(&longest_path, 500)
        );
    }

    #[test]
    fn op_size_counts_server_path_data_acl_and_sequence_number() {
        let path = NodePath::new("/chroot", "/node");
        let data = [0; 100];
        let describe_create = |mode| {
            MultiOp::Create(NewNode {
                path: path.clone(),
                data: data.into(),
                mode,
                acl: [Acl::new(Permission::ALL, AuthId::authed())].into(),
                ttl: None,
                is_parent_container: false,
                tracker: None,
            })
        };
        let data_write = MultiOp::SetData {
            path: path.clone(),
            data: data.into(),
            version: None,
        };
        let auth_entry_size = 500;
        let create_size = data.len() + auth_entry_size;
        for (op, payload_size) in [
            (MultiOp::Delete(path.clone(), None), 0),
            (data_write, data.len()),
            (describe_create(CreateMode::Persistent), create_size),
            (
                describe_create(CreateMode::EphemeralSequential),
                create_size + SEQUENCE_SIZE,
            ),
        ] {
            assert_eq!(
                measure_op(&op, auth_entry_size),
                OPERATION_OVERHEAD + "/chroot/node".len() + payload_size
            );
        }
    }
}
