//! Defines the credentials and the session with which a connection is opened.

use std::time::Duration;

use zookeeper_client::{self as zk, Connector};

use super::errors::AUTH_FAILED_CAUSE;
use super::{Address, Protocol};
use crate::types::SessionInfo;

/// The sessions that a caller or a connection attempt accepts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SessionAccess {
    Any,
    Writable,
}

/// The session that a connection attempt requests.
pub(crate) enum SessionRequest<'a> {
    New(SessionAccess),
    Resume(&'a SessionInfo),
}

#[derive(Clone)]
enum Sasl {
    None,
    #[cfg(feature = "sasl")]
    Digest(zk::SaslOptions),
    #[cfg(feature = "sasl-gssapi")]
    Kerberos {
        service_user: String,
    },
}

// `ConnectOptions` does not implement `Debug`, because its fields hold credentials.
pub(crate) struct ConnectOptions {
    connector: Connector,
    sasl: Sasl,
    default_protocol: Protocol,
    has_credentials: bool,
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self {
            connector: zk::Client::connector().with_fail_eagerly(),
            sasl: Sasl::None,
            default_protocol: Protocol::Tcp,
            has_credentials: false,
        }
    }
}

impl ConnectOptions {
    pub fn add_credentials(&mut self, scheme: &str, credentials: &[u8]) {
        self.connector = self.connector.clone().with_auth(scheme, credentials);
        self.has_credentials = true;
    }

    #[cfg(feature = "tls")]
    pub fn set_tls(&mut self, options: zk::TlsOptions) {
        self.connector = self.connector.clone().with_tls(options);
        self.default_protocol = Protocol::Tls;
        self.has_credentials = true;
    }

    #[cfg(feature = "sasl")]
    pub fn set_sasl_digest(&mut self, user: &str, password: &str) {
        let options = zk::SaslOptions::digest_md5(user.to_owned(), password.to_owned());
        self.sasl = Sasl::Digest(options.into());
        self.has_credentials = true;
    }

    #[cfg(feature = "sasl-gssapi")]
    pub fn set_kerberos(&mut self, service_user: &str) {
        self.sasl = Sasl::Kerberos {
            service_user: service_user.into(),
        };
        self.has_credentials = true;
    }

    /// The protocol of a server that is listed without a scheme.
    pub fn default_protocol(&self) -> Protocol {
        self.default_protocol
    }

    /// Whether a session may have an authenticated identity, to which the servers expand an `auth`
    /// ACL entry.
    pub fn has_credentials(&self) -> bool {
        self.has_credentials
    }

    /// Returns a message suffix with the failures that `zookeeper-client` cannot distinguish from
    /// an unreachable server.
    pub fn describe_possible_causes(&self) -> String {
        let mut causes =
            String::from("; this also occurs if a server has reached maxClientCnxns for this host");
        if self.default_protocol == Protocol::Tls {
            causes += "; this also occurs if the TLS handshake fails";
        }
        #[cfg(feature = "sasl-gssapi")]
        if matches!(self.sasl, Sasl::Kerberos { .. }) {
            causes +=
                "; this also occurs with a missing Kerberos ticket or an unknown service principal";
        }
        causes
    }

    /// Returns the possible causes of an authentication failure, because the server sends the same
    /// error code for every cause.
    pub(super) fn describe_auth_failure(&self) -> &'static str {
        match self.sasl {
            #[cfg(feature = "sasl")]
            Sasl::Digest(_) => {
                "the server rejected the credentials; it rejects correct DIGEST-MD5 credentials \
                 too, unless the server setting zookeeper.fips-mode is false"
            }
            _ => AUTH_FAILED_CAUSE,
        }
    }

    /// Builds a connector that makes one attempt to connect to `address`. The connector's read
    /// timeout stays at the default of 0.4 times `session_timeout`, so that the event loop's
    /// shorter `read_timeout` applies.
    #[cfg_attr(not(feature = "sasl-gssapi"), expect(unused_variables))]
    pub(super) fn build_connector(
        &self,
        address: &Address,
        request: SessionRequest<'_>,
        session_timeout: Duration,
    ) -> Connector {
        let connector = self.connector.clone().with_session_timeout(session_timeout);
        let connector = match self.sasl.clone() {
            Sasl::None => connector,
            #[cfg(feature = "sasl")]
            Sasl::Digest(options) => connector.with_sasl(options),
            // The service principal contains the server's name, not its IP address.
            #[cfg(feature = "sasl-gssapi")]
            Sasl::Kerberos { service_user } => connector.with_sasl(
                zk::SaslOptions::gssapi()
                    .with_username(service_user)
                    .with_hostname(address.host_name().to_owned()),
            ),
        };
        match request {
            SessionRequest::New(access) => connector.with_readonly(access == SessionAccess::Any),
            SessionRequest::Resume(session_info) => connector.with_session(session_info.clone()),
        }
    }
}
