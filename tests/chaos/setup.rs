//! Derives the configuration of a run's servers and clients from the run's seed.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use rcgen::{CertifiedKey, generate_simple_self_signed};
use serde::{Deserialize, Serialize};
use test_support::TestFixture;
use zk_curator_recipes::{
    Acl, AuthId, CuratorBuilder, Permission, TlsCa, TlsCerts, TlsIdentity, TlsOptions,
};
use zk_curator_test::{ServerOptions, TestingServer};

/// The session timeout of a worker. The value is small, so that many sessions expire during a run.
pub const SESSION_TIMEOUT: Duration = Duration::from_secs(4);
/// The ZooKeeper versions that a seed can select. `None` selects the test kit's default version.
const SERVER_VERSIONS: [Option<&str>; 3] = [None, Some("3.9.7"), Some("3.8.8")];
const CHROOT: &str = "/chroot";
const NAMESPACE: &str = "namespace";
const SASL_USER: &str = "worker";
const SASL_PASSWORD: &str = "secret";
const CERTIFICATE_FILE: &str = "certificate.pem";
const KEY_STORE_FILE: &str = "key-store.pem";
const JAAS_FILE: &str = "jaas.conf";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Feature {
    /// TLS applies to the Rust clients. The Java clients use the plaintext port.
    Tls,
    SaslWithAcls,
    ChrootAndNamespace,
    LocalSessions,
    Observer,
    Throttling,
    RollingRestart,
}

const FEATURES: [Feature; 7] = [
    Feature::Tls,
    Feature::SaslWithAcls,
    Feature::ChrootAndNamespace,
    Feature::LocalSessions,
    Feature::Observer,
    Feature::Throttling,
    Feature::RollingRestart,
];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setup {
    pub features: BTreeSet<Feature>,
    server_version: Option<String>,
    /// The directory of the run's credentials, histories and logs. A failed run does not delete the
    /// directory.
    pub directory: PathBuf,
}

impl Setup {
    /// Returns a setup with no feature, for the default server version.
    pub fn new() -> Self {
        let directory = tempfile::Builder::new()
            .prefix("chaos-")
            .tempdir_in(env!("CARGO_TARGET_TMPDIR"));
        let setup = Self {
            features: BTreeSet::new(),
            server_version: None,
            directory: directory.unwrap().keep(),
        };
        setup.write_credentials();
        setup
    }

    /// Selects the server version with `seed % SERVER_VERSIONS.len()`, and one entry of `FEATURES`
    /// with each bit of the quotient. Any 384 consecutive seeds therefore cover every combination.
    pub fn from_seed(seed: u64) -> Self {
        let version_count = SERVER_VERSIONS.len() as u64;
        let feature_bits = seed / version_count;
        Self {
            features: (0..)
                .zip(FEATURES)
                .filter(|(bit_index, _)| feature_bits >> bit_index & 1 == 1)
                .map(|(_, feature)| feature)
                .collect(),
            server_version: SERVER_VERSIONS[(seed % version_count) as usize].map(String::from),
            ..Self::new()
        }
    }

    pub fn has_feature(&self, feature: Feature) -> bool {
        self.features.contains(&feature)
    }

    fn write_credentials(&self) {
        let CertifiedKey { cert, signing_key } =
            generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        let login_module = "org.apache.zookeeper.server.auth.DigestLoginModule required";
        let jaas_config = format!(
            "Server {{ {login_module} user_{SASL_USER}=\"{SASL_PASSWORD}\"; }};\n\
             Client {{ {login_module} username=\"{SASL_USER}\" password=\"{SASL_PASSWORD}\"; }};"
        );
        for (file_name, contents) in [
            (CERTIFICATE_FILE, cert.pem()),
            (KEY_STORE_FILE, signing_key.serialize_pem() + &cert.pem()),
            (JAAS_FILE, jaas_config),
        ] {
            fs::write(self.directory.join(file_name), contents).unwrap();
        }
    }

    pub fn build_server_options(&self) -> ServerOptions {
        // With a `syncLimit` of 30 ticks, an isolated follower continues to respond to its clients
        // for longer than `SESSION_TIMEOUT`.
        let mut options = ServerOptions::default()
            .setting("syncLimit", 30)
            .property("znode.container.checkIntervalMs", 500);
        if let Some(version) = &self.server_version {
            options = options.version(version);
        }
        let key_store_path = self.directory.join(KEY_STORE_FILE);
        let jaas_path = self.directory.join(JAAS_FILE);
        let apply_feature = |options: ServerOptions, feature: &Feature| match feature {
            Feature::Tls => options
                .with_tls_port()
                .setting("ssl.keyStore.location", key_store_path.display())
                .setting("ssl.trustStore.location", key_store_path.display()),
            Feature::SaslWithAcls => options
                .setting(
                    "authProvider.1",
                    "org.apache.zookeeper.server.auth.SASLAuthenticationProvider",
                )
                .property("java.security.auth.login.config", jaas_path.display())
                .property("zookeeper.fips-mode", false)
                .property("zookeeper.sessionRequireClientSASLAuth", true),
            Feature::LocalSessions => options
                .setting("localSessionsEnabled", true)
                .setting("localSessionsUpgradingEnabled", true),
            // A server rejects a request that has waited for 20 ms behind 8 other requests.
            Feature::Throttling => options
                .property("zookeeper.request_throttle_max_requests", 8)
                .property("zookeeper.throttled_op_wait_time", 20),
            Feature::ChrootAndNamespace | Feature::Observer | Feature::RollingRestart => options,
        };
        self.features.iter().fold(options, apply_feature)
    }

    /// Returns the address at which a Rust client connects to `server`.
    pub fn get_client_address(server: &TestingServer) -> String {
        server
            .tls_connect_string()
            .unwrap_or_else(|| server.connect_string())
    }

    pub fn format_connect_string(&self, addresses: impl Iterator<Item = String>) -> String {
        let chroot = if self.has_feature(Feature::ChrootAndNamespace) {
            CHROOT
        } else {
            ""
        };
        addresses.collect::<Vec<_>>().join(",") + chroot
    }

    pub fn create_client_builder(&self, connect_string: &str) -> CuratorBuilder {
        let mut builder = TestFixture::builder_with_retries(connect_string);
        if self.has_feature(Feature::Tls) {
            let read_pem = |file_name| fs::read_to_string(self.directory.join(file_name)).unwrap();
            let certificate = read_pem(CERTIFICATE_FILE);
            let identity = TlsIdentity::from_pem(&certificate, &read_pem(KEY_STORE_FILE));
            let certs = TlsCerts::builder()
                .with_ca(TlsCa::from_pem(&certificate).unwrap())
                .with_identity(identity.unwrap());
            builder = builder.tls(TlsOptions::new().with_certs(certs.build().unwrap()));
        }
        if self.has_feature(Feature::SaslWithAcls) {
            builder = builder
                .sasl_digest(SASL_USER, SASL_PASSWORD)
                .acl_provider(|_: &str| vec![Acl::new(Permission::ALL, AuthId::authed())]);
        }
        if self.has_feature(Feature::ChrootAndNamespace) {
            builder = builder.namespace(NAMESPACE);
        }
        builder
    }

    /// Returns the system properties that configure `ClientFactory.java`.
    pub fn build_java_properties(&self) -> Vec<String> {
        let mut properties = vec![format!(
            "-DsessionTimeoutMs={}",
            SESSION_TIMEOUT.as_millis()
        )];
        if self.has_feature(Feature::SaslWithAcls) {
            let jaas_path = self.directory.join(JAAS_FILE);
            properties.extend([
                format!("-Djava.security.auth.login.config={}", jaas_path.display()),
                "-Dzookeeper.fips-mode=false".into(),
                "-DusesCreatorAcl=true".into(),
            ]);
        }
        if self.has_feature(Feature::ChrootAndNamespace) {
            properties.push(format!("-Dnamespace={NAMESPACE}"));
        }
        properties
    }
}
