//! Tests the subcommands of the `zklock` binary against a real server.

use std::process::Stdio;

use futures::FutureExt;
use serde_json::Value;
use test_support::{
    ChildProcess, LockType, TestFixture, await_with_timeout, spawn_java, wait_until,
};
use tokio::process::Command;
use zk_curator_recipes::{Curator, InterProcessMutex, LeaderLatch};
use zk_curator_test::{Direction, FaultyLink, ServerOptions, TestingServer};

/// The exit code that reports a termination by SIGTERM.
const SIGTERM_EXIT_CODE: i32 = 128 + libc::SIGTERM;
const ZKLOCK_PATH: &str = env!("CARGO_BIN_EXE_zklock");
/// A shell script that prints the fencing token, reads one input line, and exits.
const HOLDER_SCRIPT: &str = "echo $ZK_LOCK_TOKEN; read line";

fn build_command(servers: &str, arguments: &str) -> Command {
    let mut command = Command::new(ZKLOCK_PATH);
    command
        .env("ZK_SERVERS", servers)
        .args(arguments.split_whitespace());
    command
}

fn spawn_script(servers: &str, options: &str, script: &str) -> ChildProcess {
    ChildProcess::spawn(build_command(servers, &format!("run {options} /l -- sh -c")).arg(script))
}

/// Spawns `zklock run` with `options` on `/l`, and waits until the process holds the lock. An input
/// line releases the lock.
async fn spawn_holder(servers: &str, options: &str) -> ChildProcess {
    let mut process = spawn_script(servers, options, HOLDER_SCRIPT);
    process.read_line().await;
    process
}

struct CommandResult {
    exit_code: i32,
    /// Standard output, followed by standard error.
    output: String,
}

async fn run_command(command: &mut Command) -> CommandResult {
    let output = await_with_timeout(command.stdin(Stdio::null()).output())
        .await
        .unwrap();
    CommandResult {
        exit_code: output.status.code().unwrap(),
        output: String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    }
}

async fn run_zklock(servers: &str, arguments: &str) -> CommandResult {
    run_command(&mut build_command(servers, arguments)).await
}

fn is_running(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[tokio::test]
async fn run_holds_lock_and_preserves_arguments_and_exit_code() {
    let fixture = TestFixture::new().await;
    let servers = fixture.connect_string();
    let mut holder = spawn_script(
        &servers,
        "--namespace ns",
        "echo $ZK_LOCK_PATH $ZK_LOCK_TOKEN; read line; exit 3",
    );
    let output = holder.read_line().await;
    let queue = InterProcessMutex::new(&fixture.admin, "/ns/l")
        .unwrap()
        .participants()
        .await
        .unwrap();
    assert_eq!(output, format!("/l {}", queue[0].token));
    holder.send_line("").await;
    assert_eq!(holder.wait_for_exit_code().await, Some(3));
    assert_eq!(fixture.list_ephemeral_nodes().await.len(), 0);

    let result = run_zklock(&servers, "run /l/ -- echo $HOME;* --wait").await;
    assert_eq!(result.exit_code, 0);
    assert_eq!(result.output, "$HOME;* --wait\n");

    let exit_code = spawn_script(&servers, "", "kill -9 $$")
        .wait_for_exit_code()
        .await;
    assert_eq!(exit_code, Some(128 + libc::SIGKILL));

    let result = run_zklock(&servers, "run -w 1m /l echo -n --wait").await;
    assert_eq!(result.exit_code, 0);
    assert_eq!(result.output, "--wait");

    let result = run_zklock(&servers, "run /l -- /no/such/program").await;
    assert_eq!(result.exit_code, 127);
}

#[tokio::test]
async fn run_grants_only_compatible_lock_types() {
    struct CompatibilityCase {
        holder_options: &'static str,
        compatible_options: Option<&'static str>,
        conflicting_options: &'static str,
    }
    let cases = [
        CompatibilityCase {
            holder_options: "",
            compatible_options: None,
            conflicting_options: "",
        },
        CompatibilityCase {
            holder_options: "--read",
            compatible_options: Some("--read"),
            conflicting_options: "--write",
        },
        CompatibilityCase {
            holder_options: "--write",
            compatible_options: None,
            conflicting_options: "--read",
        },
        CompatibilityCase {
            holder_options: "--permits 2",
            compatible_options: Some("--permits 2"),
            conflicting_options: "--permits 2",
        },
    ];
    for case in cases {
        let fixture = TestFixture::new().await;
        let servers = fixture.connect_string();
        let mut holders = vec![spawn_holder(&servers, case.holder_options).await];
        if let Some(options) = case.compatible_options {
            holders.push(spawn_holder(&servers, options).await);
        }
        for wait_option in ["--no-wait", "--wait 1s"] {
            let arguments = format!("run {} {wait_option} /l -- true", case.conflicting_options);
            let result = run_zklock(&servers, &arguments).await;
            assert_eq!(
                result.exit_code, 75,
                "exit code of {arguments:?} while a holder runs with {:?}",
                case.holder_options
            );
        }
        let mut waiter = spawn_script(&servers, case.conflicting_options, "true");
        fixture.wait_for_node_count_above(holders.len()).await;
        for holder in &mut holders {
            holder.send_line("").await;
        }
        assert_eq!(waiter.wait_for_exit_code().await, Some(0));
    }
}

#[tokio::test]
async fn exit_code_distinguishes_unreachable_servers_from_invalid_input() {
    let proxy = FaultyLink::start(TestFixture::new().await.server.address()).unwrap();
    proxy.silence(Direction::Both);
    let servers = proxy.connect_string();
    for arguments in [
        "run /l -- true",
        "run --no-wait /l -- true",
        "run --wait 1h /l -- true",
        "status /l",
        "revoke /l",
    ] {
        let result = run_zklock(&servers, &format!("--connection-timeout 200ms {arguments}")).await;
        assert_eq!(result.exit_code, 69, "exit code of {arguments:?}");
    }
    for (arguments, expected_message) in [
        ("run l -- true", "must start with '/'"),
        ("status /l --user me", "password"),
        ("status /l --user me:secret", "contains ':'"),
        ("status /l --tls-ca /dev/null", "no PEM"),
        ("status /l --tls-ca /no/such/file", "cannot read --tls-ca"),
    ] {
        let CommandResult { exit_code, output } = run_zklock(&servers, arguments).await;
        assert!(
            exit_code == 64 && output.contains(expected_message),
            "{arguments:?}: expected exit code 64 and {expected_message:?}, \
             got {exit_code} and {output:?}"
        );
    }
    let result = run_command(build_command(&servers, "run").args(["/l ", "true"])).await;
    assert_eq!(result.exit_code, 64);
    let result = run_command(build_command("", "status /l").env_remove("ZK_SERVERS")).await;
    assert!(result.output.contains("--servers"));
    assert_eq!(result.exit_code, 64);
}

#[tokio::test]
async fn exit_code_reports_internal_error_when_stdout_write_fails() {
    let fixture = TestFixture::new().await;
    for arguments in ["status /l", "revoke /l"] {
        // Every write to `/dev/full` fails with ENOSPC.
        let full_device = std::fs::File::options().write(true).open("/dev/full");
        let process = build_command(&fixture.connect_string(), arguments)
            .stdout(full_device.unwrap())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let output = await_with_timeout(process.wait_with_output())
            .await
            .unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            stderr.contains("os error 28"),
            "stderr of {arguments:?} does not report ENOSPC: {stderr}"
        );
        assert_eq!(
            output.status.code(),
            Some(70),
            "exit code of {arguments:?}; stderr: {stderr}"
        );
    }
}

#[tokio::test]
async fn exit_code_reports_internal_error_when_quota_is_exceeded() {
    let options = ServerOptions::default().property("zookeeper.enforceQuota", true);
    let server = TestingServer::start_with(options).await.unwrap();
    let servers = server.connect_string();
    let client = Curator::builder(&servers).connect().await.unwrap();
    client.create("/l").await.unwrap();
    // `/l` itself counts towards `countHardLimit=1`, so the quota allows no lock node.
    for (name_suffix, data) in [
        ("limits", "count=-1,bytes=-1=;countHardLimit=1"),
        ("stats", "count=1,bytes=0"),
    ] {
        client
            .create(format!("/zookeeper/quota/l/zookeeper_{name_suffix}"))
            .data(data)
            .creating_parents_if_needed()
            .await
            .unwrap();
    }
    let CommandResult { exit_code, output } = run_zklock(&servers, "run /l -- true").await;
    assert!(
        output.contains("quota"),
        "output does not report the quota: {output}"
    );
    assert_eq!(exit_code, 70);
}

#[tokio::test]
async fn run_forwards_signals_and_holds_lock_until_command_exits() {
    let fixture = TestFixture::new().await;
    let servers = fixture.connect_string();
    let mut holder = spawn_script(
        &servers,
        "",
        "for s in TERM INT HUP USR1; do trap \"echo $s\" $s; done; \
         echo up; until read line; do :; done",
    );
    holder.read_line().await;
    let mut waiter = spawn_script(&servers, "", "true");
    fixture.wait_for_node_count(2).await;
    for signal_name in ["TERM", "INT", "HUP", "USR1"] {
        holder.send_signal(signal_name);
        assert_eq!(holder.read_line().await, signal_name);
    }
    waiter.send_signal("TERM");
    assert_eq!(waiter.wait_for_exit_code().await, Some(SIGTERM_EXIT_CODE));
    assert_eq!(fixture.list_ephemeral_nodes().await.len(), 1);
    holder.send_line("").await;
    assert_eq!(holder.wait_for_exit_code().await, Some(0));
}

/// A shell script that does not exit on SIGTERM. Its child and an orphan in a separate process
/// session ignore SIGTERM. The script prints the three PIDs, and then `TERM` for each SIGTERM.
const IGNORE_TERM_SCRIPT: &str = "trap '' TERM; sleep 60 & child=$!; \
    orphan=$(setsid sleep 60 >/dev/null & echo $!); \
    trap 'echo TERM' TERM; echo $$ $child $orphan; wait; wait";

#[tokio::test]
async fn lock_loss_kills_descendants_before_next_grant() {
    let fixture = TestFixture::new().await;
    let proxy = FaultyLink::start(fixture.server.address()).unwrap();
    let mut holder = spawn_script(
        &(proxy.connect_string() + &fixture.chroot),
        "--session-timeout 6s",
        IGNORE_TERM_SCRIPT,
    );
    let pids = holder.read_line().await;
    assert!(pids.split(' ').all(is_running));
    proxy.silence(Direction::Both);
    let _next_guard = await_with_timeout(
        LockType::Mutex
            .create_lock(&fixture.admin, "/l")
            .acquire_owned(),
    )
    .await;
    assert!(!pids.split(' ').any(is_running));
    assert_eq!(holder.read_line().await, "TERM");
    assert_eq!(holder.wait_for_exit_code().await, Some(76));
}

#[tokio::test]
async fn descendants_exit_when_zklock_is_killed() {
    let mut holder = spawn_script(
        &TestFixture::new().await.connect_string(),
        "",
        &IGNORE_TERM_SCRIPT.replace("sleep 60", "sleep 600"),
    );
    let pids = holder.read_line().await;
    holder.send_signal("KILL");
    wait_until(async || !pids.split(' ').any(is_running)).await;
}

#[tokio::test]
async fn revoke_terminates_command_unless_ignored() {
    let fixture = TestFixture::new().await;
    let servers = fixture.connect_string();
    let mut revocable_holder = spawn_holder(&servers, "--read").await;
    let mut irrevocable_holder = spawn_holder(&servers, "--read --ignore-revoke").await;
    let library_guard = LockType::Read
        .create_lock(&fixture.admin, "/l")
        .acquire_owned()
        .await;
    let result = run_zklock(&servers, "revoke /l").await;
    assert_eq!(result.exit_code, 0);
    assert_eq!(result.output.lines().count(), 3);
    assert_eq!(
        revocable_holder.wait_for_exit_code().await,
        Some(SIGTERM_EXIT_CODE)
    );
    await_with_timeout(library_guard.revocation_requested()).await;
    irrevocable_holder.send_line("").await;
    assert_eq!(irrevocable_holder.wait_for_exit_code().await, Some(0));
}

/// Reduces `json`, the output of `status --json`, to a comma-separated list of `STATE KIND` pairs.
fn summarize_queue(json: &str) -> String {
    let queue: Vec<Value> = serde_json::from_str(json).unwrap();
    queue
        .iter()
        .map(|participant| {
            format!("{} {}", participant["state"], participant["kind"]).replace('"', "")
        })
        .collect::<Vec<_>>()
        .join(", ")
}

#[tokio::test]
async fn status_lists_java_and_rust_contenders_by_kind() {
    let fixture = TestFixture::new().await;
    let servers = fixture.connect_string();
    let client = &fixture.admin;
    let get_queue_summary = async |path: &str| {
        let result = run_zklock(&servers, &format!("status --json {path}")).await;
        summarize_queue(&result.output)
    };
    let mut java_peer = spawn_java(&["LockPeer", &servers]).await;
    for (lock_type, expected_summary) in [
        (LockType::Mutex, "holder mutex, waiter mutex"),
        (LockType::Read, "holder read, waiter write"),
        (LockType::SemaphoreMutex, "holder lease, waiter lease"),
    ] {
        let path = format!("/{lock_type:?}");
        java_peer
            .send_request(format!("acquire {lock_type:?} {path}"))
            .await;
        let _waiter = fixture
            .spawn_contender(
                lock_type
                    .conflicting_type()
                    .create_lock(client, &path)
                    .acquire_owned(),
            )
            .await;
        assert_eq!(get_queue_summary(&path).await, expected_summary);
    }
    let result = run_zklock(&servers, "status --namespace typo /l").await;
    assert!(result.output.contains("no such node"));
    assert_eq!(client.check_exists("/typo").await.unwrap(), None);
    let latch = LeaderLatch::start(client, "/e", "me").unwrap();
    await_with_timeout(latch.await_leadership()).await.unwrap();
    assert_eq!(get_queue_summary("/e/").await, "holder latch");
    assert_eq!(get_queue_summary("/none").await, "");
}

#[tokio::test]
async fn output_escapes_control_characters_in_node_data() {
    let fixture = TestFixture::new().await;
    let control_sequences = "\x1b[2J\r\n\u{9b}31m\u{202e}\x7f é";
    let guard = InterProcessMutex::new(&fixture.admin, "/l")
        .unwrap()
        .with_data(control_sequences)
        .acquire()
        .await
        .unwrap();
    let servers = fixture.connect_string();
    let get_output = async |arguments| run_zklock(&servers, arguments).await.output;
    let table = get_output("status /l").await;
    let json = get_output("status --json /l").await;
    let revoke_output = get_output("revoke /l").await;
    for (output, line_count) in [(&table, 2), (&json, 1), (&revoke_output, 1)] {
        assert_eq!(
            output.lines().count(),
            line_count,
            "line count of {output:?}"
        );
        let is_printable = |character| matches!(character, ' '..='~' | '\n' | 'é');
        assert!(
            output.chars().all(is_printable),
            "output contains a non-printable character: {output:?}"
        );
    }
    let session_id = fixture.admin.session_id().unwrap().to_string();
    let token = guard.fencing_token().to_string();
    let node_name = &guard.node_paths()[0]["/l/".len()..];
    for expected_text in [&token, &session_id, node_name, "é"] {
        assert!(table.contains(expected_text));
    }
    assert_eq!(
        serde_json::from_str::<Value>(&json).unwrap()[0]["data"],
        control_sequences
    );
}

#[tokio::test]
async fn status_watch_prints_each_change() {
    let fixture = TestFixture::new().await;
    let mut watcher = ChildProcess::spawn(&mut build_command(
        &fixture.connect_string(),
        "status --json --watch /l",
    ));
    assert_eq!(watcher.read_line().await, "[]");
    let guard = LockType::Write
        .create_lock(&fixture.admin, "/l")
        .acquire_owned()
        .await;
    assert_eq!(summarize_queue(&watcher.read_line().await), "holder write");
    drop(guard);
    assert_eq!(watcher.read_line().await, "[]");
}

#[tokio::test]
async fn run_reports_queue_position_and_forwards_input_on_terminal() {
    let fixture = TestFixture::new().await;
    let guard = InterProcessMutex::new(&fixture.admin, "/l")
        .unwrap()
        .with_data("backup")
        .acquire()
        .await
        .unwrap();
    let _predecessor = fixture
        .spawn_contender(
            LockType::Mutex
                .create_lock(&fixture.admin, "/l")
                .acquire_owned()
                .map(drop),
        )
        .await;
    let shell_command =
        format!("exec '{ZKLOCK_PATH}' run /l -- sh -c 'echo in; read word; echo got $word'");
    let mut terminal = ChildProcess::spawn(
        Command::new("script")
            .env("ZK_SERVERS", fixture.connect_string())
            .args(["-qec", &shell_command, "/dev/null"]),
    );
    let progress_line = terminal.read_line().await;
    assert!(progress_line.contains("held by backup; position 2 of 2"));
    drop(guard);
    while terminal.read_line().await != "in" {}
    terminal.send_line("hello").await;
    while terminal.read_line().await != "got hello" {}
}

#[tokio::test]
async fn run_authenticates_over_tls_with_password_from_environment_or_file() {
    let rcgen::CertifiedKey { cert, signing_key } =
        rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let temp_directory = tempfile::tempdir().unwrap();
    let pem_path = temp_directory.path().join("all.pem");
    let password_path = temp_directory.path().join("password");
    std::fs::write(&pem_path, signing_key.serialize_pem() + &cert.pem()).unwrap();
    std::fs::write(&password_path, "\u{feff}open sesame\r\n").unwrap();
    let options = ServerOptions::default()
        .with_tls_port()
        .setting("ssl.keyStore.location", pem_path.display())
        .setting("ssl.trustStore.location", pem_path.display());
    let server = TestingServer::start_with(options).await.unwrap();

    let security_options = format!(
        "--tls-ca {0} --tls-cert {0} --tls-key {0} --user me --private",
        pem_path.display()
    );
    let build_run_command = |extra_options: &str| {
        build_command(
            &server.tls_connect_string().unwrap(),
            &format!("run {security_options} {extra_options} /locks/l -- true"),
        )
    };
    let result = run_command(build_run_command("").env("ZK_PASSWORD", "open sesame")).await;
    assert_eq!(result.exit_code, 0);
    assert_eq!(result.output, "");

    let password_file_option = format!("--password-file {}", password_path.display());
    let result = run_command(&mut build_run_command(&password_file_option)).await;
    assert_eq!(result.exit_code, 0);

    std::fs::write(&password_path, "open sesame \n").unwrap();
    let result = run_command(&mut build_run_command(&password_file_option)).await;
    assert!(result.output.contains("spaces"));

    // The parent `/locks/l`, whose ACL `--private` restricts, exists only while the lock is in use,
    // so keep a holder running.
    let mut holder_command = build_command(
        &server.tls_connect_string().unwrap(),
        &format!("run {security_options} /locks/l -- sh -c"),
    );
    let mut holder = ChildProcess::spawn(
        holder_command
            .arg(HOLDER_SCRIPT)
            .env("ZK_PASSWORD", "open sesame"),
    );
    holder.read_line().await;
    // Connect without TLS, because the client certificate is a separate identity that would be
    // authorized regardless of the password.
    let mut unauthorized_command =
        build_command(&server.connect_string(), "run --user me /locks/l -- true");
    let CommandResult { exit_code, output } =
        run_command(unauthorized_command.env("ZK_PASSWORD", "hunter2")).await;
    assert!(
        exit_code == 77 && !output.contains("hunter2"),
        "expected exit code 77 and no password in the output, got {exit_code} and {output:?}"
    );
}
