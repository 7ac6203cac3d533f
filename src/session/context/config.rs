//! Holds the settings that every session of a client is opened with.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::acl::{AclProvider, OPEN_ACL};
use crate::driver::{ConnectOptions, SessionAccess};
use crate::error::{Error, ErrorKind, Result};
use crate::path::NodePath;
use crate::retry_policy::{ExponentialBackoffRetry, RetryPolicy};
use crate::threads::run_callback;
use crate::types::Acl;

/// `DEFAULT_SESSION_TIMEOUT` is Curator's default, which exceeds most process pauses and leader
/// changes, but makes failover after a crash slow.
const DEFAULT_SESSION_TIMEOUT: Duration = Duration::from_secs(60);
/// `DEFAULT_CONNECTION_TIMEOUT` is Curator's default.
const DEFAULT_CONNECTION_TIMEOUT: Duration = Duration::from_secs(15);
/// `DEFAULT_MAX_REQUEST_SIZE` is the default of the server's `jute.maxbuffer`. The server closes
/// the connection on a larger request.
const DEFAULT_MAX_REQUEST_SIZE: usize = 0xf_ffff;

/// Without `max_decompressed_size`, a node of 1 MiB can decompress to a thousand times that size.
const DEFAULT_MAX_DECOMPRESSED_SIZE: usize = 16 << 20;

pub(crate) struct Config {
    pub connect_options: ConnectOptions,
    pub session_access: SessionAccess,
    pub chroot: String,
    pub session_timeout: Duration,
    pub connection_timeout: Duration,
    pub max_request_size: usize,
    pub max_decompressed_size: usize,
    pub default_data: Arc<[u8]>,
    pub acl_provider: Option<Arc<dyn AclProvider>>,
    pub retry_policy: Box<dyn Fn() -> Box<dyn RetryPolicy> + Send + Sync>,
}

impl Config {
    /// Returns the ACL for `path`. Calls `acl_provider` on the current thread.
    pub fn get_acl(&self, path: &NodePath) -> Arc<[Acl]> {
        match &self.acl_provider {
            Some(provider) => provider.acl_for(self.strip_chroot(path)).into(),
            None => OPEN_ACL.clone(),
        }
    }

    /// Returns the same ACL as `get_acl`, but never calls `acl_provider` on the client's own
    /// threads. The future can be pending only on those threads.
    pub async fn resolve_acl(&self, path: &NodePath) -> Arc<[Acl]> {
        let Some(provider) = self.acl_provider.clone() else {
            return OPEN_ACL.clone();
        };
        let path = self.strip_chroot(path).to_owned();
        run_callback(move || provider.acl_for(&path).into()).await
    }

    fn strip_chroot<'a>(&self, path: &'a NodePath) -> &'a str {
        let path_below_chroot = path.server_path().get(self.chroot.len()..);
        path_below_chroot
            .filter(|path| !path.is_empty())
            .unwrap_or("/")
    }

    pub fn check_size(&self, size: usize, operation: &str, path: &NodePath) -> Result<()> {
        if size <= self.max_request_size {
            return Ok(());
        }
        let cause = format!(
            "the request is {size} bytes, but max_request_size is {}",
            self.max_request_size
        );
        Err(Error::new(
            ErrorKind::LimitExceeded,
            operation,
            path.client_path(),
            cause,
        ))
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            connect_options: ConnectOptions::default(),
            session_access: SessionAccess::Writable,
            chroot: String::new(),
            session_timeout: DEFAULT_SESSION_TIMEOUT,
            connection_timeout: DEFAULT_CONNECTION_TIMEOUT,
            max_request_size: DEFAULT_MAX_REQUEST_SIZE,
            max_decompressed_size: DEFAULT_MAX_DECOMPRESSED_SIZE,
            default_data: find_local_address()
                .map(|ip| ip.to_string())
                .unwrap_or_default()
                .into_bytes()
                .into(),
            acl_provider: None,
            // Curator's getting-started guide uses the same policy.
            retry_policy: Box::new(|| {
                Box::new(ExponentialBackoffRetry::new(Duration::from_secs(1), 3))
            }),
        }
    }
}

/// Returns a local IP address. The address is Curator's default node data, from which an operator
/// can identify a lock's holder.
fn find_local_address() -> Option<IpAddr> {
    let addresses = if_addrs::get_if_addrs()
        .ok()?
        .into_iter()
        .map(|interface| interface.ip());
    addresses.min_by_key(|ip| (ip.is_loopback(), ip.is_ipv6()))
}

#[cfg(test)]
mod tests {
    use super::{Config, DEFAULT_MAX_REQUEST_SIZE};
    use crate::error::ErrorKind;
    use crate::path::NodePath;

    #[test]
    fn size_check_rejects_only_requests_above_max_request_size() {
        let check_size =
            |size| Config::default().check_size(size, "write", &NodePath::new("", "/"));
        check_size(DEFAULT_MAX_REQUEST_SIZE).unwrap();
        let error = check_size(DEFAULT_MAX_REQUEST_SIZE + 1).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::LimitExceeded);
    }
}
