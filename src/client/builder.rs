//! Configures and starts a client.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::listener::start_listener;
use super::{ConnectionStateListener, Curator};
use crate::acl::AclProvider;
use crate::connection::{ClientHandle, Connection, start_supervisor};
use crate::driver::{Servers, SessionAccess};
use crate::error::{Error, ErrorKind, Result};
use crate::path::Root;
use crate::retry_policy::RetryPolicy;
use crate::session::context::Config;

/// The protocol encodes the session timeout as a signed 32-bit count of milliseconds.
const MAX_SESSION_TIMEOUT: Duration = Duration::from_millis(i32::MAX as u64);

/// A `max_request_size` below `MIN_REQUEST_SIZE` was probably specified in KiB or MiB, and is too
/// small for a lock's requests.
const MIN_REQUEST_SIZE: usize = 1024;

/// The settings of a [`Curator`], from [`Curator::builder`]. The settings apply to every session
/// that the client opens.
#[must_use = "a builder does nothing until `connect` or `start` is called"]
#[doc(alias = "CuratorFrameworkFactory")]
pub struct CuratorBuilder {
    servers: String,
    namespace: String,
    listeners: Vec<Box<dyn ConnectionStateListener>>,
    config: Config,
}

impl CuratorBuilder {
    pub(super) fn new(servers: String) -> Self {
        Self {
            servers,
            namespace: String::new(),
            listeners: Vec::new(),
            config: Config::default(),
        }
    }

    /// Prefixes every path with `namespace`, which follows the chroot. The namespace node is
    /// created on demand.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = namespace.into();
        self
    }

    /// Sets the `timeout` after which the servers expire the session, and so release its locks, if
    /// they receive no request from the client. The default is 60 seconds.
    ///
    /// The negotiated timeout may differ from `timeout`: by default the servers allow 4 to 40
    /// seconds.
    pub fn session_timeout(mut self, timeout: Duration) -> Self {
        self.config.session_timeout = timeout.min(MAX_SESSION_TIMEOUT);
        self
    }

    /// Sets the `timeout` for which one attempt of a call waits for a connection. The default is 15
    /// seconds.
    ///
    /// `timeout` also bounds [`connect`](Self::connect), [`Curator::close`], and a lock's
    /// `try_acquire` and `release`.
    pub fn connection_timeout(mut self, timeout: Duration) -> Self {
        self.config.connection_timeout = timeout;
        self
    }

    /// Sets the `policy` that determines when calls are retried. The default is
    /// `ExponentialBackoffRetry::new(1 s, 3)`.
    pub fn retry_policy(mut self, policy: impl RetryPolicy + Clone) -> Self {
        let policy_template = Mutex::new(policy);
        self.config.retry_policy = Box::new(move || Box::new(policy_template.lock().clone()));
        self
    }

    /// Adds `user` and `password` as credentials of ZooKeeper's `digest` scheme.
    ///
    /// The server accepts any password, so an incorrect `password` results in [`ErrorKind::NoAuth`]
    /// on nodes that have a restrictive ACL.
    pub fn digest_auth(self, user: &str, password: &str) -> Self {
        self.authorization("digest", format!("{user}:{password}"))
    }

    /// Adds `credentials` for the authentication scheme `scheme`.
    pub fn authorization(mut self, scheme: &str, credentials: impl AsRef<[u8]>) -> Self {
        self.config
            .connect_options
            .add_credentials(scheme, credentials.as_ref());
        self
    }

    /// Sets the `provider` of created nodes' ACLs. By default every client has every permission, as
    /// in Curator.
    pub fn acl_provider(mut self, provider: impl AclProvider) -> Self {
        self.config.acl_provider = Some(Arc::new(provider));
        self
    }

    /// Sets the `data` of nodes that are created without explicit data. The default is this host's
    /// IP address as text, as in Curator.
    pub fn default_data(mut self, data: impl AsRef<[u8]>) -> Self {
        self.config.default_data = data.as_ref().into();
        self
    }

    /// If `is_allowed` is true, the client accepts a read-only session from a server that has lost
    /// its quorum. Reads, caches and watchers work on such a session, and locks wait for a writable
    /// session.
    ///
    /// A writable session never becomes read-only, so a connected client gets a read-only session
    /// only after its session timeout has elapsed.
    pub fn can_be_read_only(mut self, is_allowed: bool) -> Self {
        self.config.session_access = if is_allowed {
            SessionAccess::Any
        } else {
            SessionAccess::Writable
        };
        self
    }

    /// Sets the maximum request size to `bytes`, which must match the servers' `jute.maxbuffer`,
    /// whose default is 1,048,575 bytes.
    ///
    /// A larger request fails with [`ErrorKind::LimitExceeded`] and is not sent. The limit on a
    /// session's ephemeral paths is derived from this setting too.
    pub fn max_request_size(mut self, bytes: usize) -> Self {
        self.config.max_request_size = bytes;
        self
    }

    /// Sets the maximum size of one node's data after decompression to `bytes`. The default is 16
    /// MiB.
    pub fn max_decompressed_size(mut self, bytes: usize) -> Self {
        self.config.max_decompressed_size = bytes;
        self
    }

    /// Connects with TLS, configured by `options`, to every server that is not written as
    /// `tcp://host:port`. A host name then counts as one server even if it has several addresses,
    /// so list each server by its own name.
    ///
    /// The client uses the process's default rustls `CryptoProvider`. If no provider is installed
    /// at startup, the client installs `aws-lc-rs`.
    #[cfg(feature = "tls")]
    pub fn tls(mut self, options: crate::TlsOptions) -> Self {
        self.config.connect_options.set_tls(options);
        self
    }

    /// Authenticates as `user` with `password` through SASL DIGEST-MD5, which the server disables
    /// unless its `zookeeper.fips-mode` is false.
    #[cfg(feature = "sasl")]
    pub fn sasl_digest(mut self, user: &str, password: &str) -> Self {
        self.config.connect_options.set_sasl_digest(user, password);
        self
    }

    /// Authenticates with Kerberos, from the system's ticket cache, to the principal
    /// `service_user/<host>`.
    ///
    /// Without a ticket the client keeps retrying, so it connects once a ticket exists.
    /// `zookeeper_client` logs the cause as a warning.
    #[cfg(feature = "sasl-gssapi")]
    pub fn sasl_gssapi(mut self, service_user: &str) -> Self {
        self.config.connect_options.set_kerberos(service_user);
        self
    }

    /// Adds `listener` for the lifetime of the client. `listener` is also notified of the first
    /// `Connected` state.
    pub fn listener(mut self, listener: impl ConnectionStateListener) -> Self {
        self.listeners.push(Box::new(listener));
        self
    }

    /// Starts the client and waits for its first session.
    ///
    /// # Errors
    /// The errors of [`start`](Self::start), [`ErrorKind::AuthFailed`], and
    /// [`ErrorKind::ConnectionLoss`] if no server responds within
    /// [`connection_timeout`](Self::connection_timeout).
    pub async fn connect(self) -> Result<Curator> {
        let client = self.start()?;
        client.session().await?;
        Ok(client)
    }

    /// Starts the client and returns immediately, for a service that may start before ZooKeeper
    /// does.
    ///
    /// The client keeps connecting in the background; see [`Curator::wait_until_connected`].
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] if the server list or the namespace is invalid, `session_timeout` is below 1 ms, `connection_timeout` is zero, or `max_request_size` is below 1,024 bytes.
    pub fn start(mut self) -> Result<Curator> {
        if self.config.session_timeout < Duration::from_millis(1) {
            let timeout = self.config.session_timeout;
            let message = format!("session_timeout is {timeout:?}, but must be at least 1ms");
            return Err(Error::without_path(ErrorKind::InvalidInput, message));
        }
        if self.config.connection_timeout.is_zero() {
            let message = "connection_timeout is zero, but must be greater than zero";
            return Err(Error::without_path(ErrorKind::InvalidInput, message));
        }
        if self.config.max_request_size < MIN_REQUEST_SIZE {
            let size = self.config.max_request_size;
            let message = format!(
                "max_request_size is {size} bytes, but must be at least {MIN_REQUEST_SIZE}"
            );
            return Err(Error::without_path(ErrorKind::InvalidInput, message));
        }
        #[cfg(feature = "tls")]
        if self.config.connect_options.default_protocol() == crate::driver::Protocol::Tls {
            // rustls panics if it has to choose between several compiled-in providers.
            // `install_default` does not replace an installed provider.
            let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        }
        let servers = Servers::parse(
            &self.servers,
            self.config.connect_options.default_protocol(),
        )?;
        let root = Root::new(&servers.chroot, &self.namespace)?;
        self.config.chroot.clone_from(&servers.chroot);
        let connection = Arc::new(Connection::new(self.config, servers));
        let client = Curator {
            handle: ClientHandle::new(connection.clone(), root),
        };
        for listener in self.listeners {
            start_listener(&client, listener)?;
        }
        start_supervisor(connection)?;
        Ok(client)
    }
}

impl fmt::Debug for CuratorBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CuratorBuilder")
            .field("namespace", &self.namespace)
            .finish_non_exhaustive()
    }
}
