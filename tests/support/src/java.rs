//! Builds and starts the programs in `tests/java`, which use the real Apache Curator.

use std::sync::LazyLock;

use tokio::process::Command;

use crate::process::ChildProcess;

const PROJECT_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../java");

/// The class path of the Java programs. The first access to `CLASS_PATH` compiles the Maven
/// project.
static CLASS_PATH: LazyLock<String> = LazyLock::new(|| {
    let build_output = std::process::Command::new("mvn")
        .current_dir(PROJECT_DIRECTORY)
        .args(["--batch-mode", "--quiet"])
        .args(["compile", "dependency:copy-dependencies"])
        .output()
        .expect("failed to run `mvn`: tests/java requires Maven 3.10 and JDK 25, or later");
    assert!(
        build_output.status.success(),
        "`mvn compile` in {PROJECT_DIRECTORY} failed with {}:\n{}",
        build_output.status,
        String::from_utf8_lossy(&build_output.stdout)
    );
    format!("{PROJECT_DIRECTORY}/target/classes:{PROJECT_DIRECTORY}/target/dependency/*")
});

/// Starts a JVM. `arguments` are the JVM options, the main class and the program arguments.
pub async fn spawn_java(arguments: &[&str]) -> ChildProcess {
    let class_path = tokio::task::spawn_blocking(|| &*CLASS_PATH).await.unwrap();
    ChildProcess::spawn(
        Command::new("java")
            .args(["-XX:-UsePerfData", "-cp", class_path])
            .args(arguments),
    )
}
