//! Selects the ACL of each node that the client creates.

use std::sync::{Arc, LazyLock};

use crate::path::NodePath;
use crate::{Acl, AuthId, Error, ErrorKind, Permission, Result};

/// Provides the ACL of every node that is created without an explicit ACL, including lock nodes,
/// parents and the namespace.
///
/// ```
/// use zk_curator::{Acl, AuthId, Curator, Permission};
///
/// let get_acl = |path: &str| {
///     let auth_id = if path.starts_with("/public") { AuthId::anyone() } else { AuthId::authed() };
///     vec![Acl::new(Permission::ALL, auth_id)]
/// };
/// let builder = Curator::builder("zk1").digest_auth("orders", "secret").acl_provider(get_acl);
/// ```
///
/// Contenders for a lock must be able to read each other's nodes. The provider is called on the
/// caller's thread or, for a node that one of the client's own threads creates, in a thread pool.
#[doc(alias = "ACLProvider")]
pub trait AclProvider: Send + Sync + 'static {
    /// Returns the ACL for `path`, which includes the namespace but not the chroot. For the chroot
    /// node, `path` is `/`.
    #[doc(alias = "getAclForPath", alias = "getDefaultAcl")]
    fn acl_for(&self, path: &str) -> Vec<Acl>;
}

impl<F: Fn(&str) -> Vec<Acl> + Send + Sync + 'static> AclProvider for F {
    fn acl_for(&self, path: &str) -> Vec<Acl> {
        self(path)
    }
}

/// The ACL that applies if no `AclProvider` is set. As in Curator, this ACL grants every permission
/// to every client.
pub(crate) static OPEN_ACL: LazyLock<Arc<[Acl]>> =
    LazyLock::new(|| [Acl::new(Permission::ALL, AuthId::anyone())].into());

pub(crate) fn validate_acl(acl: &[Acl], operation: &str, path: &NodePath) -> Result<()> {
    match acl {
        [] => Err(Error::new(
            ErrorKind::InvalidInput,
            operation,
            path.client_path(),
            "the ACL is empty",
        )),
        _ => Ok(()),
    }
}
