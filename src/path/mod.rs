//! Validates, joins and splits node paths.
#![doc(alias = "ZKPaths")]

mod root;

use std::sync::Arc;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

pub(crate) use self::root::{Root, find_syntax_error};
use crate::lock_name::PROTECTED_PREFIX;
use crate::{Error, ErrorKind, Result};

/// Validates `path` against the server's rules, and returns `path` without a trailing slash.
///
/// # Errors
/// [`ErrorKind::InvalidInput`], with a message that names the violated rule.
#[doc(alias = "validatePath")]
pub fn normalize(path: &str) -> Result<&str> {
    let reject_path = |cause: &str| {
        Err(Error::new(
            ErrorKind::InvalidInput,
            "use the path",
            path,
            cause,
        ))
    };
    let Some(relative_path) = path.strip_prefix('/') else {
        return reject_path("the path must start with '/'");
    };
    if relative_path.is_empty() {
        return Ok(path);
    }
    let trimmed_path = path.strip_suffix('/').unwrap_or(path);
    for segment in trimmed_path[1..].split('/') {
        match segment {
            "" => return reject_path("the path has two slashes in a row"),
            "." | ".." => return reject_path("ZooKeeper does not allow the segments '.' and '..'"),
            _ => {}
        }
    }
    // The server rejects surrogates, and therefore every character above U+FFFF.
    match path.chars().find(|character| {
        character.is_control() || matches!(character, '\u{e000}'..='\u{f8ff}' | '\u{fff0}'..)
    }) {
        Some(character) => reject_path(&format!(
            "ZooKeeper does not allow the character {character:?}"
        )),
        None => Ok(trimmed_path),
    }
}

/// Returns the path of `child` under `parent`.
#[doc(alias = "makePath")]
pub fn join(parent: &str, child: &str) -> String {
    [
        parent.trim_end_matches('/'),
        "/",
        child.trim_start_matches('/'),
    ]
    .concat()
}

/// Encodes any `key` as one valid path segment. Different keys yield different segments.
///
/// ```
/// use zk_curator::path::escape_segment;
///
/// assert_eq!(format!("/locks/{}", escape_segment("order-17")), "/locks/order-17");
/// assert_eq!(format!("/locks/{}", escape_segment("../a b")), "/locks/%2E.%2Fa%20b");
/// ```
///
/// Every UTF-8 byte except ASCII letters, digits and `-._~` is percent-encoded. The first character
/// is also encoded if `key` starts with `.`, or with the `_c_` of lock nodes. An empty `key`
/// becomes `%`.
pub fn escape_segment(key: &str) -> String {
    const ESCAPED_BYTES: &AsciiSet = &NON_ALPHANUMERIC
        .remove(b'-')
        .remove(b'.')
        .remove(b'_')
        .remove(b'~');
    if key.is_empty() {
        return "%".into();
    }
    let is_reserved = key.starts_with('.') || key.starts_with(PROTECTED_PREFIX);
    let (reserved_prefix, suffix) = key.split_at(usize::from(is_reserved));
    utf8_percent_encode(reserved_prefix, NON_ALPHANUMERIC)
        .chain(utf8_percent_encode(suffix, ESCAPED_BYTES))
        .collect()
}

/// Splits `path` into its parent and its last segment.
#[doc(alias = "getPathAndNode", alias = "getNodeFromPath")]
pub fn split(path: &str) -> (&str, &str) {
    match path.rsplit_once('/') {
        Some((parent, name)) if !parent.is_empty() => (parent, name),
        _ => ("/", path.trim_start_matches('/')),
    }
}

/// A validated path, available with and without the root (the chroot and the namespace).
#[derive(Clone, Debug)]
pub(crate) struct NodePath {
    server_path: Arc<str>,
    /// The length of the chroot and namespace at the start of `server_path`.
    root_len: usize,
}

impl NodePath {
    /// `root` must be empty or normalized, and `path` must have been validated.
    pub fn new(root: &str, path: &str) -> Self {
        let path = if path == "/" && !root.is_empty() {
            ""
        } else {
            path
        };
        Self {
            server_path: [root, path].concat().into(),
            root_len: root.len(),
        }
    }

    pub fn server_path(&self) -> &str {
        &self.server_path
    }

    pub fn shared_server_path(&self) -> Arc<str> {
        self.server_path.clone()
    }

    /// The path without the root, for results and messages. For an ancestor of the root, the result
    /// is `server_path`.
    pub fn client_path(&self) -> &str {
        match self.server_path.get(self.root_len..) {
            Some("") => "/",
            Some(relative_path) => relative_path,
            None => &self.server_path,
        }
    }

    pub fn name(&self) -> &str {
        split(&self.server_path).1
    }

    /// Returns a path for `server_path` that has the same root as `self`.
    pub fn with_server_path(&self, server_path: &str) -> Self {
        Self {
            server_path: server_path.into(),
            root_len: self.root_len,
        }
    }

    pub fn parent(&self) -> Self {
        self.with_server_path(split(&self.server_path).0)
    }

    pub fn join_child(&self, name: &str) -> Self {
        self.with_server_path(&join(&self.server_path, name))
    }

    /// Whether this node is part of the chroot or the namespace.
    pub fn is_in_root(&self) -> bool {
        self.server_path.len() <= self.root_len
    }

    /// Iterates over every ancestor except `/`, outermost first, and then `self`.
    pub fn ancestors_and_self(&self) -> impl Iterator<Item = Self> {
        let end_offsets = self
            .server_path
            .match_indices('/')
            .map(|(index, _)| index)
            .chain([self.server_path.len()]);
        end_offsets
            .filter(|&end_offset| end_offset > 1)
            .map(|end_offset| self.with_server_path(&self.server_path[..end_offset]))
    }
}

#[cfg(test)]
mod tests {
    use super::{NodePath, normalize};
    use crate::ErrorKind;

    #[test]
    fn normalize_removes_trailing_slash() {
        for (path, expected_path) in [
            ("/", "/"),
            ("/a/", "/a"),
            ("/a/b c/é", "/a/b c/é"),
            ("/a/...", "/a/..."),
        ] {
            assert_eq!(normalize(path).unwrap(), expected_path);
        }
    }

    #[test]
    fn normalize_rejects_paths_that_server_rejects() {
        for path in [
            "",
            "a",
            "//",
            "/a//",
            "/a//b",
            "/.",
            "/a/..",
            "/a/./b",
            "/a\n",
            "/\u{1f512}",
            "/\u{e000}",
        ] {
            let error = normalize(path).unwrap_err();
            assert_eq!(
                (error.kind(), error.path()),
                (ErrorKind::InvalidInput, Some(path))
            );
            assert!(!error.to_string().contains('\n'));
        }
    }

    #[test]
    fn ancestors_include_chroot_and_namespace() {
        let path = NodePath::new("/app/ns", "/a/b");
        let actual_ancestors: Vec<_> = path
            .ancestors_and_self()
            .map(|ancestor| (ancestor.client_path().to_owned(), ancestor.is_in_root()))
            .collect();
        let expected_ancestors = [("/app", true), ("/", true), ("/a", false), ("/a/b", false)];
        assert_eq!(
            actual_ancestors,
            expected_ancestors
                .map(|(client_path, is_in_root)| (client_path.to_owned(), is_in_root))
        );
        assert_eq!(NodePath::new("", "/").ancestors_and_self().count(), 0);
    }
}
