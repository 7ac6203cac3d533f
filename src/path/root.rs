//! Applies the chroot and the namespace, together called the root, to a client's paths.

use crate::error::{Error, ErrorKind, Result};
use crate::path::{self, NodePath};

#[derive(Debug)]
pub(crate) struct Root {
    /// `prefix` is empty or a normalized path. Sessions are opened without a chroot, so that one
    /// session serves all views.
    prefix: String,
    namespace_offset: usize,
}

impl Root {
    pub fn new(chroot: &str, namespace: &str) -> Result<Self> {
        let create_namespace_error = |cause| {
            Error::new(
                ErrorKind::InvalidInput,
                "use the namespace",
                namespace,
                cause,
            )
        };
        if let Some(cause) = find_syntax_error(namespace) {
            return Err(create_namespace_error(format!("the namespace {cause}")));
        }
        let path = format!("/{}", namespace.strip_prefix('/').unwrap_or(namespace));
        let path =
            path::normalize(&path).map_err(|error| create_namespace_error(error.to_string()))?;
        Ok(Self {
            prefix: [chroot, path.trim_end_matches('/')].concat(),
            namespace_offset: chroot.len(),
        })
    }

    pub fn namespace(&self) -> &str {
        self.prefix[self.namespace_offset..].trim_start_matches('/')
    }

    /// The path of the root itself, or `None` if the root is `/`.
    pub fn path(&self) -> Option<NodePath> {
        (!self.prefix.is_empty()).then(|| NodePath::new(&self.prefix, "/"))
    }

    pub fn resolve_path(&self, path: &str) -> Result<NodePath> {
        Ok(NodePath::new(&self.prefix, path::normalize(path)?))
    }

    /// Whether a missing root can have caused `error`. If so, the request was rejected, and is safe
    /// to repeat.
    pub fn may_have_caused_error(&self, error: &Error) -> bool {
        let is_root_or_child = |path: &str| path::split(path).0 == "/";
        error.kind() == ErrorKind::NoNode
            && !self.prefix.is_empty()
            && error.path().is_some_and(is_root_or_child)
    }
}

/// Describes text in `name`, a chroot or a namespace, that was probably included by mistake.
///
/// Java Curator keeps such text, so neither keeping nor removing it is certain to select the
/// intended lock paths.
pub(crate) fn find_syntax_error(name: &str) -> Option<String> {
    let is_invisible = |character: &char| {
        matches!(
            character,
            '\u{ad}'
                | '\u{200b}'..='\u{200f}'
                | '\u{202a}'..='\u{202e}'
                | '\u{2060}'..='\u{2069}'
                | '\u{feff}'
        )
    };
    let quotes = [
        '"', '\'', '`', '\u{2018}', '\u{2019}', '\u{201c}', '\u{201d}',
    ];
    let has_quote = |segment: &str| segment.starts_with(quotes) || segment.ends_with(quotes);
    let is_variable = |segment: &str| {
        matches!(
            segment.as_bytes(),
            [b'$', _, ..] | [b'%', .., b'%'] | [b'<', .., b'>']
        )
    };
    if name.split('/').any(|segment| segment != segment.trim()) {
        Some("has a segment that starts or ends with whitespace".into())
    } else if name.split('/').any(has_quote) {
        Some("has a segment that starts or ends with a quote".into())
    } else if name.contains(" #") {
        Some("contains a comment".into())
    } else if name.contains('\\') {
        Some("contains a backslash".into())
    } else if name.trim_end_matches('/').ends_with([',', ';', ':']) {
        Some("ends with a separator".into())
    } else if ["${", "$(", "{{"]
        .iter()
        .any(|marker| name.contains(marker))
        || name.split('/').any(is_variable)
    {
        Some("contains an unexpanded variable".into())
    } else {
        name.chars().find(is_invisible).map(|character| {
            format!(
                "contains the invisible character {}",
                character.escape_unicode()
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Root;
    use crate::ErrorKind;

    #[test]
    fn root_reports_cause_for_mistyped_namespace() {
        for (namespace, expected_cause) in [
            ("app /", "whitespace"),
            ("team/ app", "whitespace"),
            ("\"app\"", "quote"),
            ("app # production", "comment"),
            ("${NAMESPACE}", "variable"),
            ("team/$ENV", "variable"),
            ("%ENV%", "variable"),
            ("<env>", "variable"),
            ("app,", "separator"),
            ("app\\n", "backslash"),
            ("a//b", "namespace"),
            ("\u{feff}app", "invisible"),
        ] {
            let error = Root::new("", namespace).unwrap_err();
            assert!(
                error.kind() == ErrorKind::InvalidInput
                    && error.to_string().contains(expected_cause),
                "expected InvalidInput with {expected_cause:?} for {namespace:?}, got: {error}"
            );
        }
        assert_eq!(
            Root::new("", "/my app/o'brien/").unwrap().namespace(),
            "my app/o'brien"
        );
    }
}
