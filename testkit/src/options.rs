//! Defines a test server's options, and converts them to `zoo.cfg` and JVM flags.

use std::collections::BTreeMap;
use std::fmt::Display;

/// Settings for a [`TestingServer`](crate::TestingServer) or a
/// [`TestingCluster`](crate::TestingCluster).
///
/// The defaults are intended for tests: a `tickTime` of 200 ms, session timeouts from 0.4 to 120
/// seconds, TTL nodes enabled, no limit on the number of connections, no `fsync`, and JVM flags
/// that minimize startup time.
#[derive(Clone, Debug)]
#[must_use]
#[doc(alias = "InstanceSpec")]
pub struct ServerOptions {
    pub(crate) settings: BTreeMap<String, String>,
    pub(crate) java_options: Vec<String>,
    pub(crate) has_tls_port: bool,
    pub(crate) version: Option<String>,
    is_tuned_for_startup: bool,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            settings: BTreeMap::new(),
            java_options: Vec::new(),
            has_tls_port: false,
            version: None,
            is_tuned_for_startup: true,
        }
        .setting("tickTime", 200)
        .setting("initLimit", 25)
        .setting("syncLimit", 25)
        .setting("maxSessionTimeout", 120_000)
        .setting("maxClientCnxns", 0)
        .setting("forceSync", "no")
        .setting("preAllocSize", 1024)
        .setting("admin.enableServer", false)
        .setting("4lw.commands.whitelist", "*")
        .property("zookeeper.extendedTypesEnabled", true)
        .property("org.slf4j.simpleLogger.defaultLogLevel", "warn")
    }
}

impl ServerOptions {
    /// Sets `key` to `value` in `zoo.cfg`.
    pub fn setting(mut self, key: &str, value: impl Display) -> Self {
        self.settings.insert(key.into(), value.to_string());
        self
    }

    /// Sets the Java system property `key` to `value`.
    pub fn property(mut self, key: &str, value: impl Display) -> Self {
        self.java_options.push(format!("-D{key}={value}"));
        self
    }

    /// Selects the ZooKeeper `version`, such as `3.8.8`, regardless of `ZOOKEEPER_VERSION` and
    /// `ZOOKEEPER_HOME`.
    pub fn version(mut self, version: &str) -> Self {
        self.version = Some(version.into());
        self
    }

    /// Opens a TLS port in addition to the plaintext port.
    /// [`TestingServer::tls_connect_string`](crate::TestingServer::tls_connect_string) returns the
    /// TLS port's address. Configure the server's certificate with the `ssl.*`
    /// [settings](Self::setting).
    pub fn with_tls_port(self) -> Self {
        Self {
            has_tls_port: true,
            ..self
        }
        .setting(
            "serverCnxnFactory",
            "org.apache.zookeeper.server.NettyServerCnxnFactory",
        )
    }

    /// Enables `fsync` and the JVM's optimizing compiler, so that benchmarks run against a server
    /// that is configured as in production.
    pub fn for_benchmarks(self) -> Self {
        Self {
            is_tuned_for_startup: false,
            ..self
        }
        .setting("forceSync", "yes")
        .setting("preAllocSize", 65_536)
    }

    /// Returns the contents of `zoo.cfg`. Java reads the file as Latin-1 with backslash escapes, so
    /// values are escaped to printable ASCII.
    pub(crate) fn format_config_file(&self) -> String {
        let escape_code_unit = |code_unit: u16| match char::from_u32(code_unit.into()) {
            Some(character @ ' '..='~') if character != '\\' => character.into(),
            _ => format!("\\u{code_unit:04x}"),
        };
        let format_line = |(key, value): (_, &String)| {
            format!(
                "{key}={}\n",
                value
                    .encode_utf16()
                    .map(escape_code_unit)
                    .collect::<String>()
            )
        };
        self.settings.iter().map(format_line).collect()
    }

    pub(crate) fn build_java_flags(&self) -> impl Iterator<Item = String> {
        let startup_flags = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
            .into_iter()
            .filter(|_| self.is_tuned_for_startup);
        // Without `-XX:-UsePerfData`, a killed JVM leaves a file in the system's temporary
        // directory.
        startup_flags
            .chain(["-XX:-UsePerfData"])
            .map(String::from)
            .chain(self.java_options.iter().cloned())
    }
}
