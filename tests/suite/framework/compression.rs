//! Tests the compression and decompression of node data.

use test_support::{TestFixture, expect_error_kind};
use zk_curator_recipes::{ErrorKind, ops};

const MAX_DECOMPRESSED_SIZE: usize = 2 << 20;

#[tokio::test]
async fn decompression_validates_data_and_enforces_size_limit() {
    let client = TestFixture::new()
        .await
        .builder()
        .max_decompressed_size(MAX_DECOMPRESSED_SIZE)
        .connect()
        .await
        .unwrap();
    let max_size_data = vec![b'x'; MAX_DECOMPRESSED_SIZE];
    let oversized_data = vec![b'x'; MAX_DECOMPRESSED_SIZE + 1];
    client
        .create("/z")
        .data(&max_size_data)
        .compressed()
        .await
        .unwrap();
    let watched_read = client.get_data("/z").watched().decompressed();
    let ((data, _), _) = watched_read.await.unwrap();
    assert_eq!(data, max_size_data);
    client
        .set_data("/z", &oversized_data)
        .compressed()
        .await
        .unwrap();
    let result = client.get_data("/z").decompressed().await;
    assert_eq!(expect_error_kind(result), ErrorKind::LimitExceeded);
    client
        .transaction()
        .op(ops::Op::set_data("/z", "").compressed())
        .await
        .unwrap();
    assert_eq!(client.get_data("/z").decompressed().await.unwrap().0, b"");

    let compressed_data = client.get_data("/z").await.unwrap().0;
    for invalid_data in [
        &b""[..],
        b"plain",
        &compressed_data[..compressed_data.len() - 1],
        &compressed_data.repeat(2),
    ] {
        let result = client.decompress("/z", invalid_data);
        assert_eq!(
            expect_error_kind(result),
            ErrorKind::InvalidData,
            "unexpected error kind from decompress of {invalid_data:?}"
        );
    }
}
