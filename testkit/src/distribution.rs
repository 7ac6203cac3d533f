//! Locates or downloads the ZooKeeper server's jars.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use crate::process::ProcessSupervisor;

const PINNED_VERSION: &str = "3.10.0";
const POM: &str = include_str!("pom.xml");
const MIN_JAVA_VERSION: u32 = 25;
/// The `validate` phase checks the Java and Maven versions that `pom.xml` requires.
const MAVEN_COMMAND: [&str; 6] = [
    "mvn",
    "--batch-mode",
    "--quiet",
    "validate",
    "dependency:copy-dependencies",
    "--file",
];

/// Returns the Java class path of the server `version` or, if `version` is `None`, of the server
/// that the environment selects. The first use of a version on a machine downloads the jars.
pub(crate) fn resolve_class_path(version: Option<&str>) -> io::Result<String> {
    check_java_version()?;
    let installation = env::var_os("ZOOKEEPER_HOME").filter(|directory| !directory.is_empty());
    let zookeeper_home = match (version, installation) {
        (Some(version), _) => ensure_downloaded(version)?,
        (None, Some(installation)) => validate_installation(installation.into())?,
        (None, None) => match env::var("ZOOKEEPER_VERSION").unwrap_or_default().trim() {
            "" => ensure_downloaded(PINNED_VERSION)?,
            version => ensure_downloaded(version)?,
        },
    };
    Ok(format!("{0}/*:{0}/lib/*", zookeeper_home.display()))
}

fn check_java_version() -> io::Result<()> {
    let cause = match Command::new("java").arg("--version").output() {
        Ok(output) if output.status.success() => {
            let stdout = String::from_utf8_lossy(&output.stdout);
            match parse_java_version(&stdout) {
                Some(MIN_JAVA_VERSION..) => return Ok(()),
                Some(version) => format!("the major version of `java` is {version}"),
                None => format!("`java --version` printed no version: {:?}", stdout.trim()),
            }
        }
        Ok(output) => format!(
            "{}: {:?}",
            output.status,
            String::from_utf8_lossy(&output.stderr).trim()
        ),
        Err(error) => error.to_string(),
    };
    let message = format!(
        "cannot run `java` for the test server ({cause}); install Java {MIN_JAVA_VERSION} or later"
    );
    Err(io::Error::new(io::ErrorKind::NotFound, message))
}

/// Returns the major version in the `output` of `java --version`, such as `openjdk 25.0.3
/// 2026-04-21`.
fn parse_java_version(output: &str) -> Option<u32> {
    output
        .split(|character: char| !character.is_ascii_digit())
        .find_map(|digits| digits.parse().ok())
}

fn validate_installation(zookeeper_home: PathBuf) -> io::Result<PathBuf> {
    let mut entries = [zookeeper_home.join("lib"), zookeeper_home.clone()]
        .into_iter()
        .flat_map(fs::read_dir)
        .flatten()
        .flatten();
    let is_server_jar =
        |file_name: &str| file_name.starts_with("zookeeper") && file_name.ends_with(".jar");
    if entries.any(|entry| is_server_jar(&entry.file_name().to_string_lossy())) {
        return Ok(zookeeper_home);
    }
    let message = format!(
        "ZOOKEEPER_HOME is {zookeeper_home:?}, but there is no zookeeper jar in that directory or \
         in its lib subdirectory"
    );
    Err(io::Error::new(io::ErrorKind::NotFound, message))
}

fn ensure_downloaded(version: &str) -> io::Result<PathBuf> {
    let cache_directory = dirs::cache_dir()
        .unwrap_or_else(env::temp_dir)
        .join("zk-curator-test");
    fs::create_dir_all(&cache_directory)?;
    // Tests start concurrently in several threads and processes, and Maven's local repository is
    // not safe for concurrent use.
    let lock_file = fs::File::create(cache_directory.join("lock"))?;
    lock_file.lock()?;
    // The directory name includes the POM's hash, because jars that were downloaded with another
    // POM may lack a dependency.
    let pom_hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(POM);
    let zookeeper_home = cache_directory.join(format!("zookeeper-{version}-{pom_hash:016x}"));
    if !zookeeper_home.exists() {
        download_jars(version, &cache_directory, &zookeeper_home)?;
    }
    Ok(zookeeper_home)
}

fn download_jars(version: &str, cache_directory: &Path, zookeeper_home: &Path) -> io::Result<()> {
    let staging_directory = tempfile::tempdir_in(cache_directory)?;
    let pom_file = staging_directory.path().join("pom.xml");
    let jar_directory = staging_directory.path().join("jars");
    fs::write(&pom_file, POM)?;
    let arguments = [
        pom_file.display().to_string(),
        format!("-DoutputDirectory={}", jar_directory.display()),
        format!("-Dzookeeper.version={version}"),
    ];
    let command_line = [&MAVEN_COMMAND.map(String::from)[..], &arguments].concat();
    let supervisor = ProcessSupervisor::new(staging_directory.path(), &command_line)?;
    match supervisor.run_to_completion(staging_directory.path())? {
        None => fs::rename(jar_directory, zookeeper_home),
        Some(output) => Err(io::Error::other(format!(
            "cannot download ZooKeeper {version:?} with `mvn`; install Maven 3.10 or later, or set \
             ZOOKEEPER_HOME to an unpacked ZooKeeper release\n{output}"
        ))),
    }
}
