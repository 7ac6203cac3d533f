//! Encodes and decodes values in Curator's format.

use std::fmt::Debug;

use zk_curator::{Error, ErrorKind, Result, Stat};

mod sealed {
    pub trait Codec: Sized {
        fn encode(&self) -> Vec<u8>;
        /// Decodes `data`. The error describes the expected format.
        fn decode(data: &[u8]) -> Result<Self, String>;
    }

    pub trait Arithmetic: Copy + Ord + From<i8> {
        fn plus(self, other: Self) -> Self;
        fn minus(self, other: Self) -> Self;
    }
}

/// A type that a node can store: `Vec<u8>` unchanged, and `i32` and `i64` as 4 and 8 big-endian
/// bytes.
pub trait NodeValue:
    sealed::Codec + Clone + Debug + Default + PartialEq + Send + Sync + 'static
{
}

/// A numeric node value: `i32` or `i64`. Arithmetic wraps, as in Java Curator.
pub trait NodeNumber: NodeValue + sealed::Arithmetic {}

impl NodeValue for Vec<u8> {}

impl sealed::Codec for Vec<u8> {
    fn encode(&self) -> Vec<u8> {
        self.clone()
    }

    fn decode(data: &[u8]) -> Result<Self, String> {
        Ok(data.into())
    }
}

macro_rules! impl_node_number {
    ($($number_type:ty),*) => {$(
        impl NodeValue for $number_type {}
        impl NodeNumber for $number_type {}

        impl sealed::Codec for $number_type {
            fn encode(&self) -> Vec<u8> {
                self.to_be_bytes().into()
            }

            fn decode(data: &[u8]) -> Result<Self, String> {
                let describe_size_mismatch = |_| {
                    format!(
                        "the data is {} bytes, but an {} is {} bytes",
                        data.len(),
                        stringify!($number_type),
                        size_of::<Self>()
                    )
                };
                data.try_into().map(Self::from_be_bytes).map_err(describe_size_mismatch)
            }
        }

        impl sealed::Arithmetic for $number_type {
            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            fn minus(self, other: Self) -> Self {
                self.wrapping_sub(other)
            }
        }
    )*};
}
impl_node_number!(i32, i64);

pub(crate) fn decode_value<T: NodeValue>(path: &str, data: &[u8]) -> Result<T> {
    T::decode(data)
        .map_err(|cause| Error::new(ErrorKind::InvalidData, "read the value of", path, cause))
}

/// Returns `stat.version` for a conditional write. Fails if `stat.version` is -1, which would match
/// any version. Old servers reach -1 after 2³² writes.
pub(crate) fn get_exact_version(path: &str, stat: &Stat) -> Result<i32> {
    let cause = "the node's version has wrapped to -1, which matches any version; \
                 one unconditional write increments the version";
    if stat.version == -1 {
        Err(Error::new(ErrorKind::Unsupported, "update", path, cause))
    } else {
        Ok(stat.version)
    }
}
