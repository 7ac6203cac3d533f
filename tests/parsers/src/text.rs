//! Invariants of the parsers of server lists, paths and node names.

use percent_encoding::percent_decode_str;

use crate::allocation::run_with_linear_allocation;
use crate::lock_name::{LockName, PROTECTED_PREFIX, list_create_prefixes};
use crate::path::{self, Root};
use crate::servers::{Protocol, Servers};
use crate::{ErrorKind, Result};

/// Returns the value that `parse` produces from `input`. An error must have the kind
/// `InvalidInput`, and a message that is safe to log.
fn parse_input<'a, T>(input: &'a str, parse: impl FnOnce(&'a str) -> Result<T>) -> Option<T> {
    let result = run_with_linear_allocation(input.len(), || parse(input));
    if let Err(error) = &result {
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(
            !error.to_string().contains(char::is_control),
            "the error message contains a control character: {error:?}"
        );
    }
    result.ok()
}

/// Returns whether `Servers::parse` accepts `connect_string` for a client with TLS.
pub fn check_server_list(connect_string: &str) -> bool {
    let parse_server_list =
        |protocol| parse_input(connect_string, |text| Servers::parse(text, protocol));
    let tls_servers = parse_server_list(Protocol::Tls);
    for servers in parse_server_list(Protocol::Tcp).iter().chain(&tls_servers) {
        assert!(!servers.entries.is_empty());
        for server in &servers.entries {
            assert!(
                !server.host.is_empty() && server.port != 0,
                "expected a non-empty host and a non-zero port, got {server:?}"
            );
            let reparsed_servers = Servers::parse(&server.to_string(), server.protocol).unwrap();
            assert_eq!(reparsed_servers.entries, std::slice::from_ref(server));
        }
        let chroot = servers.chroot.as_str();
        assert!(chroot.is_empty() || (chroot != "/" && path::normalize(chroot).unwrap() == chroot));
        let reparsed_servers =
            Servers::parse(&format!("{servers}{chroot}"), Protocol::Tls).unwrap();
        assert_eq!(reparsed_servers.chroot, chroot);
        assert_eq!(reparsed_servers.entries.len(), servers.entries.len());
    }
    tls_servers.is_some()
}

/// Returns whether `path::normalize` accepts `text`.
pub fn check_path(text: &str) -> bool {
    run_with_linear_allocation(text.len(), || path::join(text, path::split(text).1));
    let Some(normalized_path) = parse_input(text, path::normalize) else {
        return false;
    };
    assert!(text == normalized_path || text.strip_suffix('/') == Some(normalized_path));
    assert_eq!(path::normalize(normalized_path).unwrap(), normalized_path);
    let (parent, name) = path::split(normalized_path);
    assert_eq!(path::normalize(parent).unwrap(), parent);
    assert_eq!(path::join(parent, name), normalized_path);
    for chroot in ["", "/chroot"] {
        let node_path = Root::new(chroot, "").unwrap().resolve_path(text).unwrap();
        assert_eq!(node_path.client_path(), normalized_path);
        let server_path = node_path.server_path();
        assert_eq!(path::normalize(server_path).unwrap(), server_path);
        let segment_count = server_path.trim_end_matches('/').matches('/').count();
        assert_eq!(node_path.ancestors_and_self().count(), segment_count);
    }
    true
}

/// Returns whether `Root::new` accepts `namespace`.
pub fn check_namespace(namespace: &str) -> bool {
    let Some(root) = parse_input(namespace, |text| Root::new("/chroot", text)) else {
        return false;
    };
    assert_eq!(root.namespace(), namespace.trim_matches('/'));
    let node_path = root.resolve_path("/node").unwrap();
    let expected_path = path::join(&path::join("/chroot", namespace), "node");
    assert_eq!(
        path::normalize(node_path.server_path()).unwrap(),
        expected_path
    );
    true
}

/// Checks that `path::escape_segment` encodes `key` as one valid segment, without loss.
pub fn check_key(key: &str) {
    let segment = run_with_linear_allocation(key.len(), || path::escape_segment(key));
    let node_path = format!("/parent/{segment}");
    assert_eq!(
        path::split(path::normalize(&node_path).unwrap()),
        ("/parent", segment.as_str())
    );
    assert!(!segment.starts_with(PROTECTED_PREFIX));
    let decoded_key = percent_decode_str(&segment).decode_utf8().unwrap();
    assert_eq!(if segment == "%" { "" } else { &decoded_key }, key);
}

/// Returns whether `LockName::parse` accepts `name`.
pub fn check_node_name(name: &str) -> bool {
    let is_protected = run_with_linear_allocation(0, || LockName::is_protected(name));
    assert!(!is_protected || name.starts_with(PROTECTED_PREFIX));
    let prefixes: Vec<_> = run_with_linear_allocation(0, || list_create_prefixes(name).collect());
    assert!(prefixes.iter().all(|prefix| name.starts_with(prefix)));
    let Some(lock_name) = run_with_linear_allocation(name.len(), || LockName::parse(name)) else {
        return false;
    };
    assert_eq!(lock_name.as_str(), name);
    // The search for a late create must recognize every name that the queue treats as a contender.
    let mut suffixes = prefixes.iter().map(|prefix| &name[prefix.len()..]);
    assert!(suffixes.any(|suffix| suffix.parse() == Ok(lock_name.sequence())));
    true
}
