//! Generates and parses the names of lock nodes, which every recipe and Java Curator share.

use std::fmt;

use uuid::Uuid;

pub(crate) const PROTECTED_PREFIX: &str = "_c_";
/// The length of a UUID with hyphens.
const UUID_LENGTH: usize = 36;

/// The role of a node under a lock's parent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum LockKind {
    /// A contender for a mutex or a leader selector: `lock-`.
    Lock,
    /// A reader of a read-write lock: `__READ__`.
    Read,
    /// A writer of a read-write lock: `__WRIT__`.
    Write,
    /// A lease of a semaphore: `lease-`.
    Lease,
    /// A participant of a leader latch: `latch-`.
    Latch,
}

impl LockKind {
    /// The text that precedes the sequence number.
    pub const fn marker(self) -> &'static str {
        match self {
            Self::Lock => "lock-",
            Self::Read => "__READ__",
            Self::Write => "__WRIT__",
            Self::Lease => "lease-",
            Self::Latch => "latch-",
        }
    }

    /// Returns a unique name prefix, `_c_<uuid>-<marker>`, to which the server appends a sequence
    /// number.
    ///
    /// The UUID lets a client find its node if the response to the create is lost.
    pub fn unique_prefix(self) -> String {
        add_protection_prefix(self.marker())
    }

    fn from_marker_suffix(prefix: &str) -> Option<Self> {
        // The markers of kazoo and of ZooKeeper's documented lock recipe, which this crate parses
        // but never writes.
        let foreign_markers = [
            ("__lock__", Self::Lock),
            ("__rlock__", Self::Read),
            ("lock_", Self::Lock),
            ("read-", Self::Read),
            ("write-", Self::Write),
        ];
        let curator_markers = [
            Self::Lock,
            Self::Read,
            Self::Write,
            Self::Lease,
            Self::Latch,
        ]
        .map(|kind| (kind.marker(), kind));
        curator_markers
            .into_iter()
            .chain(foreign_markers)
            .find(|(marker, _)| prefix.ends_with(marker))
            .map(|(_, kind)| kind)
    }
}

/// Prepends Curator's protection prefix, with a new UUID, to `name`.
pub(crate) fn add_protection_prefix(name: &str) -> String {
    format!("{PROTECTED_PREFIX}{}-{name}", Uuid::new_v4())
}

/// The name of a contender's node: `_c_<uuid>-<kind><sequence>`. Names sort in queue order.
///
/// ```
/// use zk_curator::{LockKind, LockName};
///
/// let children = [
///     "lock-0000000012",
///     "notes",
///     "_c_0f8fad5b-d9cb-469f-a165-70867728950e-lock-0000000007",
/// ];
/// let mut queue: Vec<_> = children.into_iter().filter_map(LockName::parse).collect();
/// queue.sort();
/// assert_eq!((queue.len(), queue[0].kind(), queue[0].sequence()), (2, LockKind::Lock, 7));
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[doc(alias = "ProtectedUtils", alias = "LockInternalsSorter")]
pub struct LockName {
    // `sequence` is unsigned, so that sequence numbers after an overflow sort last.
    sequence: u32,
    kind: LockKind,
    name: Box<str>,
}

impl LockName {
    /// Parses a child's `name`. Returns `None` if `name` is not a contender's name.
    ///
    /// Besides Curator's names, `parse` accepts the names of kazoo, go-zookeeper and ZooKeeper's
    /// documented lock recipe.
    pub fn parse(name: impl Into<Box<str>>) -> Option<Self> {
        let name = name.into();
        // The server formats with `%010d`: 10 characters, or 11 for -1,000,000,000 and below.
        let (kind, sequence) = [10, 11].into_iter().find_map(|width| {
            let (prefix, digits) = name.split_at_checked(name.len().checked_sub(width)?)?;
            let sequence = digits
                .parse::<i32>()
                .ok()
                .filter(|_| !digits.starts_with('+'))?;
            (width == 10 || sequence <= -1_000_000_000)
                .then_some((LockKind::from_marker_suffix(prefix)?, sequence))
        })?;
        Some(Self {
            sequence: sequence.cast_unsigned(),
            kind,
            name,
        })
    }

    /// The node's role.
    pub fn kind(&self) -> LockKind {
        self.kind
    }

    /// The sequence number that the server appended. The counter restarts when the parent is
    /// created again, so the number is not a fencing token.
    pub fn sequence(&self) -> i32 {
        self.sequence.cast_signed()
    }

    /// Whether the parent's sequence counter had overflowed when this node was created.
    ///
    /// After an overflow, the server repeats sequence numbers. Overflowed names sort after all
    /// other names, and only the nodes' creation zxids order them among themselves.
    pub fn is_overflowed(&self) -> bool {
        self.sequence >= i32::MAX.cast_unsigned()
    }

    /// Whether a child's `name` starts with Curator's `_c_<uuid>-`.
    ///
    /// Any other name may be the path segment of a nested lock, so such a name identifies a
    /// contender only if its node is ephemeral.
    #[doc(alias = "isProtectedZNode")]
    pub fn is_protected(name: &str) -> bool {
        let uuid_and_suffix = name
            .strip_prefix(PROTECTED_PREFIX)
            .and_then(|name| name.split_at_checked(UUID_LENGTH));
        uuid_and_suffix
            .is_some_and(|(uuid, suffix)| suffix.starts_with('-') && Uuid::try_parse(uuid).is_ok())
    }

    /// The name as it appears in a listing of the parent.
    pub fn as_str(&self) -> &str {
        &self.name
    }
}

impl fmt::Display for LockName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// Returns the names with which a create can have produced the node `name`: `name` itself, and
/// `name` without a sequence number.
pub(crate) fn list_create_prefixes(name: &str) -> impl Iterator<Item = &str> {
    // A sequence number has 10 characters, or 11 after the counter has overflowed.
    let strip_sequence = |length| {
        let (prefix, suffix) = name.split_at_checked(name.len().checked_sub(length)?)?;
        suffix.parse::<i32>().is_ok().then_some(prefix)
    };
    [Some(name), strip_sequence(10), strip_sequence(11)]
        .into_iter()
        .flatten()
}

#[cfg(test)]
mod tests {
    use proptest::test_runner::{Config as ProptestConfig, RngSeed};
    use proptest::{prop_assert_eq, prop_assume, proptest, sample};

    use super::LockKind::{Latch, Lease, Lock, Read, Write};
    use super::{LockKind, LockName};

    fn build_name(kind: LockKind, sequence: i32) -> LockName {
        LockName::parse(format!("{}{sequence:010}", kind.unique_prefix())).unwrap()
    }

    #[test]
    fn parse_accepts_names_of_other_clients() {
        for (name, expected_kind) in [
            ("0123456789abcdef0123456789abcdef__lock__0000000003", Lock),
            ("0123456789abcdef0123456789abcdef__rlock__0000000003", Read),
            ("_c_0123456789abcdef0123456789abcdef-lock-0000000003", Lock),
            ("lock-0000000003", Lock),
            ("lock_0000000003", Lock),
            ("read-0000000003", Read),
            ("guid-write-0000000003", Write),
        ] {
            assert_eq!(
                LockName::parse(name).map(|lock_name| (lock_name.kind(), lock_name.sequence())),
                Some((expected_kind, 3)),
                "{name}"
            );
        }
    }

    #[test]
    fn parse_rejects_non_contender_names() {
        for name in [
            "",
            "0",
            "0000000001",
            "leases",
            "lock-1",
            "lock-00000000001",
            "lock-+000000001",
            "éééééé",
        ] {
            assert_eq!(LockName::parse(name), None, "{name}");
        }
    }

    #[test]
    fn names_sort_last_after_sequence_overflow() {
        let names =
            [i32::MAX - 1, i32::MAX, i32::MIN, -1].map(|sequence| build_name(Lock, sequence));
        assert!(names.is_sorted());
        assert_eq!(
            names.map(|name| name.is_overflowed()),
            [false, true, true, true]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn parse_round_trips_generated_names(
            kind in sample::select(&[Lock, Read, Write, Lease, Latch][..]),
            sequence: i32,
        ) {
            let name = build_name(kind, sequence);
            prop_assert_eq!((name.kind(), name.sequence()), (kind, sequence));
        }

        #[test]
        fn names_order_by_sequence_regardless_of_kind(
            write_sequence in 0..i32::MAX,
            read_sequence in 0..i32::MAX,
        ) {
            prop_assume!(write_sequence != read_sequence);
            prop_assert_eq!(
                build_name(Write, write_sequence) < build_name(Read, read_sequence),
                write_sequence < read_sequence
            );
        }
    }
}
