//! Fuzzes the parser that the environment variable `PARSER` names.

#![no_main]

use std::sync::LazyLock;

use parser_check::{
    check_gzip, check_key, check_namespace, check_node_name, check_number, check_path,
    check_server_list,
};

static PARSER_NAME: LazyLock<String> =
    LazyLock::new(|| std::env::var("PARSER").unwrap_or_default());

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let text = String::from_utf8_lossy(data);
    match PARSER_NAME.as_str() {
        "server_list" => _ = check_server_list(&text),
        "path" => _ = check_path(&text),
        "namespace" => _ = check_namespace(&text),
        "key" => check_key(&text),
        "node_name" => _ = check_node_name(&text),
        "number" => check_number(data),
        "gzip" => _ = check_gzip(data),
        parser_name => panic!(
            "PARSER is {parser_name:?}, expected server_list, path, namespace, key, node_name, \
             number or gzip"
        ),
    }
});
