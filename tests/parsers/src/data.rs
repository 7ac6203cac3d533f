//! Invariants of the decoders of node data.

use crate::allocation::{run_with_allocation_limit, run_with_linear_allocation};
use crate::codec::{NodeValue, decode_value};
use crate::{ErrorKind, gzip};

/// The value of the setting `max_decompressed_size` in [`check_gzip`].
pub const MAX_DECOMPRESSED_SIZE: usize = 64 << 10;
/// The heap usage of the gzip decoder's state and of the header fields, whose sizes the gzip format
/// limits.
const GZIP_DECODER_HEAP_SIZE: usize = 256 << 10;

/// Returns the decompressed `data`, or `None` if `gzip::decompress_data` rejects `data`. The heap
/// usage must depend only on [`MAX_DECOMPRESSED_SIZE`].
pub fn check_gzip(data: &[u8]) -> Option<Vec<u8>> {
    // During a reallocation, a `Vec` needs three times its length.
    let max_heap_size = GZIP_DECODER_HEAP_SIZE + 3 * MAX_DECOMPRESSED_SIZE;
    let result = run_with_allocation_limit(max_heap_size, || {
        gzip::decompress_data("/node", data, MAX_DECOMPRESSED_SIZE)
    });
    match &result {
        Ok(decompressed_data) => assert!(decompressed_data.len() <= MAX_DECOMPRESSED_SIZE),
        Err(error) => assert!(matches!(
            error.kind(),
            ErrorKind::InvalidData | ErrorKind::LimitExceeded
        )),
    }
    result.ok()
}

/// Checks that `data` decodes as an `i32` or an `i64` if and only if `data` has that type's size,
/// and that the decoded number encodes as `data`.
pub fn check_number(data: &[u8]) {
    check_number_type::<i32>(data);
    check_number_type::<i64>(data);
}

fn check_number_type<T: NodeValue>(data: &[u8]) {
    let result = run_with_linear_allocation(0, || decode_value::<T>("/node", data));
    let expected_data = (data.len() == size_of::<T>()).then(|| data.to_vec());
    assert_eq!(result.ok().map(|number| number.encode()), expected_data);
}
