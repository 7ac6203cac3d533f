//! Tests the test kit's startup errors, and its cleanup of processes and directories.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use test_support::{ChildProcess, send_signal, wait_until};
use tokio::process::Command;
use zk_curator_test::TestingServer;

use crate::read_command;

/// Starts a server and prints its address and directory, or the startup error. Keeps the server
/// running until the next input line.
pub async fn run_server_owner() {
    let server = TestingServer::start().await;
    match &server {
        Ok(server) => println!("{}\n{}", server.address(), server.folder().display()),
        Err(error) => println!("{error}"),
    }
    read_command().await;
}

fn spawn_server_owner(
    configure_command: impl FnOnce(&mut Command) -> &mut Command,
) -> ChildProcess {
    ChildProcess::spawn(configure_command(
        Command::new(std::env::current_exe().unwrap()).args(["role", "server-owner"]),
    ))
}

fn list_file_names(directory: &Path) -> Vec<String> {
    directory
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().file_name().display().to_string())
        .collect()
}

pub async fn server_creates_no_sibling_of_non_ascii_temp_directory() {
    let root_directory = tempfile::tempdir().unwrap();
    let temp_directory = root_directory.path().join("josé");
    std::fs::create_dir(&temp_directory).unwrap();
    let mut owner = spawn_server_owner(|command| {
        command
            .env("TMPDIR", &temp_directory)
            .env("LC_ALL", "C.UTF-8")
    });
    owner
        .read_line()
        .await
        .parse::<std::net::SocketAddr>()
        .unwrap();
    owner.send_line("").await;
    owner.wait_for_exit_code().await;
    assert_eq!(list_file_names(root_directory.path()), ["josé"]);
}

pub async fn download_is_cleaned_up_when_owner_is_killed() {
    let root_directory = tempfile::tempdir().unwrap();
    let fake_maven_path = root_directory.path().join("mvn");
    let pid_file = root_directory.path().join("mvn.pid");
    std::fs::write(
        &fake_maven_path,
        "#!/bin/sh\necho $$ > \"$0.new\"; mv \"$0.new\" \"$0.pid\"; exec sleep 100\n",
    )
    .unwrap();
    std::fs::set_permissions(&fake_maven_path, PermissionsExt::from_mode(0o755)).unwrap();
    let search_path = format!(
        "{}:{}",
        root_directory.path().display(),
        std::env::var("PATH").unwrap()
    );
    let mut owner = spawn_server_owner(|command| {
        command
            .env("PATH", search_path)
            .env("XDG_CACHE_HOME", root_directory.path())
            .env_remove("ZOOKEEPER_HOME")
    });
    wait_until(async || pid_file.exists()).await;
    let maven_pid = std::fs::read_to_string(&pid_file).unwrap();
    owner.send_signal("KILL");
    owner.wait_for_exit_code().await;
    wait_until(async || {
        !send_signal(maven_pid.trim(), "0")
            && list_file_names(&root_directory.path().join("zk-curator-test")) == ["lock"]
    })
    .await;
}

pub async fn server_exits_on_sigterm() {
    let server = TestingServer::start().await.unwrap();
    assert!(send_signal(server.process_id().unwrap(), "TERM"));
    wait_until(async || server.process_id().is_none()).await;
}

pub async fn start_error_names_missing_tool() {
    let tool_directory = tempfile::tempdir().unwrap();
    let read_start_error = async |variable_names: &[&str]| {
        let env_variables = variable_names
            .iter()
            .map(|name| (name, tool_directory.path()));
        spawn_server_owner(|command| command.env_clear().envs(env_variables))
            .read_line()
            .await
    };
    let missing_java_error = read_start_error(&["PATH"]).await;
    assert!(
        missing_java_error.contains("No such file")
            && missing_java_error.contains("install Java 25"),
        "expected `No such file` and `install Java 25` in the start error: {missing_java_error}"
    );
    let search_path = std::env::var_os("PATH").unwrap();
    for tool_name in ["java", "sh", "rm"] {
        let tool_path = std::env::split_paths(&search_path)
            .map(|directory| directory.join(tool_name))
            .find(|candidate_path| candidate_path.exists());
        std::os::unix::fs::symlink(tool_path.unwrap(), tool_directory.path().join(tool_name))
            .unwrap();
    }
    let missing_maven_error = read_start_error(&["PATH", "HOME"]).await;
    assert!(missing_maven_error.contains("install Maven"));
    let missing_jar_error = read_start_error(&["PATH", "ZOOKEEPER_HOME"]).await;
    assert!(missing_jar_error.contains("no zookeeper jar"));
}

pub async fn server_and_directory_are_removed_when_owner_is_killed() {
    let mut owner = spawn_server_owner(|command| command);
    let address = owner.read_line().await;
    let server_directory = owner.read_line().await;
    let is_listening = || std::net::TcpStream::connect(&address).is_ok();
    let directory_exists = || Path::new(&server_directory).exists();
    assert!(is_listening());
    assert!(directory_exists());
    owner.send_signal("KILL");
    wait_until(async || !is_listening() && !directory_exists()).await;
}
