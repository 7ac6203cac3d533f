//! Seeded property tests of the parsers, with valid, corrupted and arbitrary inputs.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use parser_check::{
    MAX_DECOMPRESSED_SIZE, check_gzip, check_key, check_namespace, check_node_name, check_number,
    check_path, check_server_list, run_with_linear_allocation,
};
use proptest::prelude::{ProptestConfig, Strategy, any, prop_oneof, proptest};
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use proptest::{collection, prop_assert, prop_assert_eq};

// Regular expressions for valid inputs.
const SERVER_LIST_PATTERN: &str = concat!(
    r"( ?(tcp://|tcp\+tls://)?([a-z0-9é._-]{1,8}|\[::[0-9a-f]{1,4}\])(:[1-9][0-9]{0,3})?,){0,4}",
    r"host(:65535)?(/[a-zé_-]{1,4}){0,3}/?",
);
const PATH_PATTERN: &str = r"/|(/[a-zé %_-][a-z.]{0,3}){1,5}/?";
const NAMESPACE_PATTERN: &str = r"|/?[a-zé_-]{1,4}(/[a-z]{1,4}){0,3}/?";
const NODE_NAME_PATTERN: &str = concat!(
    r"(_c_[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}-)?",
    r"(lock-|__READ__|__WRIT__|lease-|latch-|__lock__|__rlock__|lock_|read-|write-)",
    r"(-?1[0-9]{9}|[0-][0-9]{9})",
);
/// Separators, large numbers, and characters that are multi-byte or need an escape.
const FRAGMENT_PATTERN: &str =
    r#"[/.:,@\[\] +\-$%"\\\x00\n\x7f\u{200b}\u{e000}]{0,3}|[0-9]{1,20}|(?s)."#;

/// Generates arbitrary text, and matches of `pattern` in which a match of `FRAGMENT_PATTERN` has
/// replaced up to two characters. Some inputs are repeated, so that their length exceeds
/// `BASE_HEAP_SIZE`, the constant part of the heap limit.
fn generate_text(pattern: &'static str) -> impl Strategy<Value = String> {
    let corrupted_text = (pattern, any::<Index>(), 0..3usize, FRAGMENT_PATTERN).prop_map(
        |(text, index, removed_character_count, fragment)| {
            let mut characters: Vec<_> = text.chars().collect();
            let start_index = index.index(characters.len() + 1);
            let end_index = characters.len().min(start_index + removed_character_count);
            characters.splice(start_index..end_index, fragment.chars());
            String::from_iter(characters)
        },
    );
    let text = prop_oneof![4 => corrupted_text, 1 => FRAGMENT_PATTERN, 1 => "(?s).*"];
    let repeat_count = prop_oneof![9 => 1..2usize, 1 => 2..100usize];
    (text, repeat_count).prop_map(|(text, repeat_count)| text.repeat(repeat_count))
}

fn compress_data(data: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(data).unwrap();
    encoder.finish().unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        ..Default::default()
    })]

    #[test]
    fn parsers_accept_valid_text(
        server_list in SERVER_LIST_PATTERN,
        path in PATH_PATTERN,
        namespace in NAMESPACE_PATTERN,
        node_name in NODE_NAME_PATTERN,
    ) {
        prop_assert!(check_server_list(&server_list));
        prop_assert!(check_path(&path));
        prop_assert!(check_namespace(&namespace));
        prop_assert!(check_node_name(&node_name));
    }

    #[test]
    fn server_list_satisfies_invariants_for_any_text(text in generate_text(SERVER_LIST_PATTERN)) {
        check_server_list(&text);
    }

    #[test]
    fn path_satisfies_invariants_for_any_text(text in generate_text(PATH_PATTERN)) {
        check_path(&text);
    }

    #[test]
    fn namespace_satisfies_invariants_for_any_text(text in generate_text(NAMESPACE_PATTERN)) {
        check_namespace(&text);
    }

    #[test]
    fn escaped_key_is_one_valid_segment_for_any_text(text in generate_text("(_c_)?[./%a]{0,3}")) {
        check_key(&text);
    }

    #[test]
    fn node_name_satisfies_invariants_for_any_text(text in generate_text(NODE_NAME_PATTERN)) {
        check_node_name(&text);
    }

    #[test]
    fn number_decodes_only_from_exact_size(data in collection::vec(any::<u8>(), 0..12)) {
        check_number(&data);
    }

    #[test]
    fn gzip_round_trips_and_returns_no_corrupted_data(
        data in collection::vec(0..4u8, 0..200),
        index: Index,
        replacement_byte: u8,
    ) {
        let mut compressed_data = compress_data(&data);
        prop_assert_eq!(check_gzip(&compressed_data), Some(data.clone()));
        let byte_index = index.index(compressed_data.len());
        prop_assert_eq!(check_gzip(&compressed_data[..byte_index]), None);
        compressed_data[byte_index] = replacement_byte;
        prop_assert!(check_gzip(&compressed_data).is_none_or(|actual_data| actual_data == data));
    }
}

#[test]
fn gzip_rejects_data_above_max_decompressed_size() {
    let is_accepted = |size| check_gzip(&compress_data(&vec![0; size])).is_some();
    assert!(is_accepted(MAX_DECOMPRESSED_SIZE));
    assert!(!is_accepted(MAX_DECOMPRESSED_SIZE + 1));
    assert!(!is_accepted(MAX_DECOMPRESSED_SIZE * 16));
}

#[test]
#[should_panic(expected = "the parser allocated 65535 bytes")]
fn allocation_check_detects_capacity_from_input() {
    let input = "65535";
    run_with_linear_allocation(input.len(), || {
        Vec::<u8>::with_capacity(input.parse().unwrap())
    });
}
