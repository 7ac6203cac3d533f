//! Compresses and decompresses node data in Curator's format: exactly one gzip member.

use std::io::{Read, Write};
use std::sync::Arc;

use flate2::{Compression, bufread::GzDecoder, write::GzEncoder};

use crate::error::{Error, ErrorKind, Result};
use crate::threads::run_callback;

pub(crate) async fn compress_data(data: Arc<[u8]>) -> Arc<[u8]> {
    run_callback(move || {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
        // Writing to a vector cannot fail.
        let compressed_data = encoder.write_all(&data).and_then(|()| encoder.finish());
        compressed_data.unwrap_or_default().into()
    })
    .await
}

/// Decompresses `data` to at most `max_size` bytes. `path` is used only in errors.
pub(crate) fn decompress_data(path: &str, data: &[u8], max_size: usize) -> Result<Vec<u8>> {
    let mut decoder = GzDecoder::new(data);
    let mut decompressed_data = Vec::new();
    let result = (&mut decoder)
        .take((max_size as u64).saturating_add(1))
        .read_to_end(&mut decompressed_data);
    let (kind, cause) = match result {
        Err(error) => (
            ErrorKind::InvalidData,
            format!("the data is not valid gzip: {error}"),
        ),
        Ok(size) if size > max_size => (
            ErrorKind::LimitExceeded,
            format!("the decompressed data exceeds max_decompressed_size ({max_size} bytes)"),
        ),
        Ok(_) if !decoder.into_inner().is_empty() => (
            ErrorKind::InvalidData,
            "the data has trailing bytes after the gzip member".into(),
        ),
        Ok(_) => return Ok(decompressed_data),
    };
    Err(Error::new(kind, "decompress", path, cause))
}
