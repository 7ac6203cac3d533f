//! Asserts that the length of an input, and no value in the input, bounds a parser's heap usage.

/// The heap usage that is allowed for an empty input, in bytes, which covers an error message.
const BASE_HEAP_SIZE: usize = 1024;
/// The heap usage that is allowed per input byte. An error message can quote the input three times,
/// and an escaped byte has up to six characters. During a reallocation, a `String` needs three
/// times its length.
const HEAP_SIZE_PER_INPUT_BYTE: usize = 64;

/// Returns the result of `parse`, whose peak heap usage must be linear in `input_length`.
pub fn run_with_linear_allocation<T>(input_length: usize, parse: impl FnOnce() -> T) -> T {
    run_with_allocation_limit(
        BASE_HEAP_SIZE + HEAP_SIZE_PER_INPUT_BYTE * input_length,
        parse,
    )
}

/// Returns the result of `parse`, whose peak heap usage must not exceed `max_heap_size` bytes.
pub fn run_with_allocation_limit<T>(max_heap_size: usize, parse: impl FnOnce() -> T) -> T {
    let mut result = None;
    let peak_heap_size = allocation_counter::measure(|| result = Some(parse())).bytes_max;
    assert!(
        peak_heap_size <= max_heap_size as u64,
        "the parser allocated {peak_heap_size} bytes, expected at most {max_heap_size}"
    );
    result.unwrap()
}
