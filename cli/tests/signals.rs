//! Tests signals, job control and the lifetime of the command's processes under `zklock run`.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use tempfile::TempPath;
use test_support::{
    ChildProcess, LockType, TestFixture, await_with_timeout, expect_error_kind, send_signal,
    wait_until,
};
use tokio::process::Command;
use zk_curator_recipes::{ErrorKind, request_revocation};

/// The exit code that reports a termination by SIGTERM.
const SIGTERM_CODE: i32 = 128 + libc::SIGTERM;
/// A script that prints `ready`, and then the name of each received signal. The script blocks in
/// `wait` because, unlike `read`, `wait` cannot miss a signal that arrives just before the call.
const PRINT_SIGNALS_SCRIPT: &str = "signals='HUP INT QUIT USR1 USR2 ALRM TERM WINCH'; \
    trap '' $signals; sleep 120 & \
    for name in $signals; do trap \"echo $name\" $name; done; echo ready; until wait; do :; done";

/// Runs `script` under the lock `/l`, in a new process group. `env_arguments` are the arguments of
/// `env` that precede zklock: variable assignments, or a command that executes zklock.
fn spawn_script(fixture: &TestFixture, env_arguments: &[&str], script: &str) -> ChildProcess {
    let mut command = Command::new("env");
    command
        .arg("--default-signal")
        .args(env_arguments)
        .arg(env!("CARGO_BIN_EXE_zklock"));
    command
        .args(["run", "/l", "--", "sh", "-c", script])
        .env("ZK_SERVERS", fixture.connect_string());
    ChildProcess::spawn(command.process_group(0))
}

/// Compiles `preload/<library_name>.c` into a library for `LD_PRELOAD`.
async fn compile_preload_library(library_name: &str) -> TempPath {
    let library_file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let library_path = library_file.into_temp_path();
    let source_path = format!(
        "{}/tests/preload/{library_name}.c",
        env!("CARGO_MANIFEST_DIR")
    );
    let status = Command::new("cc")
        .args(["-shared", "-fPIC", &source_path, "-o"])
        .arg(&library_path)
        .status()
        .await
        .unwrap();
    assert!(status.success(), "cannot compile {source_path}: {status}");
    library_path
}

/// Calls `check_job` on one job for each step of zklock's startup. The job's process group receives
/// `signal` at that step. The job's command reads a line and exits with code 4.
async fn signal_each_startup_step(signal: i32, check_job: impl AsyncFn(&mut ChildProcess)) {
    let fixture = TestFixture::new().await;
    let library_path = compile_preload_library("fork_signal").await;
    for step in [
        "zklock before_fork",
        "reaper start",
        "reaper after_exec",
        "reaper before_fork",
        "reaper after_fork",
        "watchdog start",
        "watchdog before_fork",
        "watchdog after_fork",
        "command start",
    ] {
        println!("sending signal {signal} at step {step:?}");
        let variables: [&str; _] = [
            &format!("LD_PRELOAD={}", library_path.display()),
            &format!("GROUP_SIGNAL={signal}"),
            &format!("GROUP_SIGNAL_STEP={step}"),
        ];
        check_job(&mut spawn_script(&fixture, &variables, "read line; exit 4")).await;
    }
}

/// Returns the state letter from `/proc/<pid>/stat`, or `None` if the process has exited.
fn read_process_state(pid: impl std::fmt::Display) -> Option<char> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?
        .1
        .chars()
        .next()
        .filter(|state| *state != 'Z')
}

/// Asserts that the lock `/l` is granted to a contender only after the process `worker_pid` has
/// been killed.
async fn assert_lock_held_until_worker_exits(fixture: &TestFixture, worker_pid: &str) {
    let lock = LockType::Mutex.create_lock(&fixture.admin, "/l");
    assert_eq!(
        expect_error_kind(lock.acquire_timeout(Duration::from_secs(1)).await),
        ErrorKind::TimedOut
    );
    assert!(send_signal(worker_pid, "KILL"));
    drop(await_with_timeout(lock.acquire_owned()).await);
}

#[tokio::test]
async fn lock_is_held_for_worker_when_signal_kills_command() {
    for (signal_name, launcher) in [("TERM", ""), ("HUP", ""), ("USR1", ""), ("TERM", "setsid")] {
        let fixture = TestFixture::new().await;
        let script = format!(
            "{launcher} sh -c 'trap \"\" {signal_name}; echo $$; exec sleep 60'; echo done"
        );
        let mut zklock = spawn_script(&fixture, &[], &script);
        let worker_pid = zklock.read_line().await;
        zklock.send_signal(signal_name);
        assert_lock_held_until_worker_exits(&fixture, &worker_pid).await;
        let exit_code = zklock.wait_for_exit_code().await;
        assert!(
            exit_code > Some(128),
            "expected an exit code above 128 after signal {signal_name}, got {exit_code:?}"
        );
    }
}

#[tokio::test]
async fn lock_is_held_for_background_worker_when_command_exits() {
    let fixture = TestFixture::new().await;
    let mut zklock = spawn_script(&fixture, &[], "sleep 60 & echo $!; exit 3");
    assert_lock_held_until_worker_exits(&fixture, &zklock.read_line().await).await;
    assert_eq!(zklock.wait_for_exit_code().await, Some(3));
}

#[tokio::test]
async fn lock_is_released_when_only_daemon_remains() {
    let fixture = TestFixture::new().await;
    let mut zklock = spawn_script(&fixture, &[], "setsid sleep 120 & echo $!");
    let daemon_pid = zklock.read_line().await;
    assert_eq!(zklock.wait_for_exit_code().await, Some(0));
    assert!(fixture.list_ephemeral_nodes().await.is_empty() && send_signal(daemon_pid, "KILL"));
}

#[tokio::test]
async fn revoke_terminates_worker_of_killed_command() {
    let fixture = TestFixture::new().await;
    let mut zklock = spawn_script(&fixture, &[], "sh -c 'echo $$; exec sleep 120'; echo done");
    let worker_pid = zklock.read_line().await;
    let holder_path = &fixture.list_ephemeral_nodes().await[0];
    request_revocation(&fixture.admin, holder_path)
        .await
        .unwrap();
    assert_eq!(zklock.wait_for_exit_code().await, Some(SIGTERM_CODE));
    assert_eq!(read_process_state(worker_pid), None);
}

#[tokio::test]
async fn group_signal_reaches_command_once() {
    let fixture = TestFixture::new().await;
    let mut zklock = spawn_script(&fixture, &[], PRINT_SIGNALS_SCRIPT);
    assert_eq!(zklock.read_line().await, "ready");
    for signal_name in ["HUP", "INT", "QUIT", "USR1", "USR2", "ALRM", "TERM"] {
        // Stop zklock, so that a forwarded duplicate cannot coalesce with the signal that the
        // command receives directly.
        zklock.send_signal("STOP");
        zklock.send_group_signal(signal_name);
        assert_eq!(zklock.read_line().await, signal_name);
        zklock.send_signal("CONT");
        // WINCH has the highest number, so zklock handles WINCH after any other pending signal.
        zklock.send_signal("WINCH");
        assert_eq!(zklock.read_line().await, "WINCH");
        zklock.send_signal(signal_name);
        assert_eq!(zklock.read_line().await, signal_name);
    }
}

#[tokio::test]
async fn group_signal_runs_command_trap_at_startup() {
    let fixture = TestFixture::new().await;
    // The signal races with the start of zklock's helper processes, so run several jobs
    // concurrently.
    let script = "trap 'exit 7' TERM; kill -TERM 0";
    for _ in 0..4 {
        let jobs: Vec<_> = (0..8)
            .map(|_| spawn_script(&fixture, &[], script))
            .collect();
        for mut zklock in jobs {
            assert_eq!(zklock.wait_for_exit_code().await, Some(7));
        }
    }
}

#[tokio::test]
async fn group_signal_terminates_command_at_each_startup_step() {
    signal_each_startup_step(libc::SIGTERM, async |zklock| {
        assert_eq!(zklock.wait_for_exit_code().await, Some(SIGTERM_CODE));
    })
    .await;
}

#[tokio::test]
async fn group_signal_stops_job_once_at_each_startup_step() {
    signal_each_startup_step(libc::SIGTSTP, async |zklock| {
        wait_until(async || read_process_state(zklock.id()) == Some('T')).await;
        zklock.send_group_signal("CONT");
        zklock.send_line("").await;
        assert_eq!(zklock.wait_for_exit_code().await, Some(4));
    })
    .await;
}

#[tokio::test]
async fn command_inherits_signal_mask() {
    let fixture = TestFixture::new().await;
    let script = "exec grep SigBlk /proc/self/status";
    let mut zklock = spawn_script(&fixture, &["--block-signal=USR1"], script);
    let expected_mask = 1 << (libc::SIGUSR1 - 1);
    assert_eq!(
        zklock.read_line().await,
        format!("SigBlk:\t{expected_mask:016x}")
    );
}

#[tokio::test]
async fn group_signal_reaches_command_in_another_group() {
    let fixture = TestFixture::new().await;
    // `setsid` changes the group without a fork. `timeout(1)` forks, and does not forward a signal
    // that arrives before `fork` has returned.
    let mut zklock = spawn_script(
        &fixture,
        &[],
        "exec setsid sh -c 'echo ready; exec sleep 120'",
    );
    zklock.read_line().await;
    zklock.send_group_signal("TERM");
    assert_eq!(zklock.wait_for_exit_code().await, Some(SIGTERM_CODE));
}

#[tokio::test]
async fn ignored_signal_stays_ignored_under_nohup() {
    let fixture = TestFixture::new().await;
    let guard = LockType::Mutex
        .create_lock(&fixture.admin, "/l")
        .acquire_owned()
        .await;
    let mut zklock = spawn_script(&fixture, &["nohup"], "kill -HUP $$; echo survived");
    fixture.wait_for_node_count(2).await;
    zklock.send_signal("HUP");
    drop(guard);
    assert_eq!(zklock.read_line().await, "survived");
}

#[tokio::test]
async fn exit_code_is_preserved_when_sigchld_is_ignored_or_blocked() {
    let fixture = TestFixture::new().await;
    for option in ["--ignore-signal=CHLD", "--block-signal=CHLD"] {
        let mut zklock = spawn_script(&fixture, &[option], "echo ready; read line; exit 4");
        zklock.read_line().await;
        zklock.send_line("").await;
        assert_eq!(
            zklock.wait_for_exit_code().await,
            Some(4),
            "zklock's exit code differs from the command's under `env {option}`"
        );
    }
}

#[tokio::test]
async fn zklock_terminates_by_sigint_after_release() {
    let fixture = TestFixture::new().await;
    let mut zklock = spawn_script(&fixture, &[], "echo ready; exec sleep 120");
    zklock.read_line().await;
    zklock.send_group_signal("INT");
    assert_eq!(zklock.wait_for_exit().await.signal(), Some(libc::SIGINT));
    assert!(fixture.list_ephemeral_nodes().await.is_empty());
}

#[tokio::test]
async fn zklock_does_not_stop_when_command_ignores_sigtstp() {
    let fixture = TestFixture::new().await;
    let mut zklock = spawn_script(
        &fixture,
        &[],
        &format!("trap '' TSTP; {PRINT_SIGNALS_SCRIPT}"),
    );
    zklock.read_line().await;
    zklock.send_group_signal("TSTP");
    zklock.send_signal("WINCH");
    assert_eq!(await_with_timeout(zklock.read_line()).await, "WINCH");
}

#[tokio::test]
async fn job_stops_and_continues_on_sigtstp_and_sigcont() {
    let fixture = TestFixture::new().await;
    for send_signal in [ChildProcess::send_group_signal, ChildProcess::send_signal] {
        // Each iteration has its own job, because a late SIGCONT discards a pending SIGTSTP.
        let script = "sh -c 'trap \"\" TSTP; echo $$; read line'; exit 4";
        let mut zklock = spawn_script(&fixture, &[], script);
        let worker_pid = zklock.read_line().await;
        send_signal(&zklock, "TSTP");
        wait_until(async || {
            read_process_state(zklock.id()) == Some('T')
                && read_process_state(&worker_pid) == Some('T')
        })
        .await;
        send_signal(&zklock, "CONT");
        wait_until(async || read_process_state(&worker_pid) == Some('S')).await;
        zklock.send_line("").await;
        assert_eq!(zklock.wait_for_exit_code().await, Some(4));
    }
}

#[tokio::test]
async fn zklock_resumes_when_command_is_continued_before_zklock_stops() {
    let fixture = TestFixture::new().await;
    let library_path = compile_preload_library("early_continue").await;
    let preload_variable = format!("LD_PRELOAD={}", library_path.display());
    let script = format!("echo $$; kill -TSTP $$; {PRINT_SIGNALS_SCRIPT}");
    let mut zklock = spawn_script(&fixture, &[&preload_variable], &script);
    let command_pid = zklock.read_line().await;
    wait_until(async || read_process_state(zklock.id()) == Some('T')).await;
    assert!(send_signal(command_pid, "CONT"));
    assert_eq!(zklock.read_line().await, "ready");
    // Only a running zklock forwards a signal.
    zklock.send_signal("USR1");
    assert_eq!(await_with_timeout(zklock.read_line()).await, "USR1");
}

#[tokio::test]
async fn watchdog_sends_no_sigcont_after_zklock_resumes() {
    let fixture = TestFixture::new().await;
    let script = "echo $$; echo $PPID; kill -TSTP $$; trap 'echo USR1' USR1; \
        sleep 120 & echo $!; until wait; do :; done";
    let mut zklock = spawn_script(&fixture, &[], script);
    let command_pid = zklock.read_line().await;
    let watchdog_pid = zklock.read_line().await;
    wait_until(async || read_process_state(zklock.id()) == Some('T')).await;
    assert!(send_signal(&command_pid, "CONT"));
    let worker_pid = zklock.read_line().await;
    // The watchdog handles this forwarded signal after zklock's `Resumed` request.
    zklock.send_signal("USR1");
    assert_eq!(zklock.read_line().await, "USR1");

    zklock.send_signal("STOP");
    // Two separate exits make the watchdog run a full iteration of its loop before it exits.
    assert!(send_signal(&command_pid, "KILL"));
    wait_until(async || !std::path::Path::new("/proc").join(&command_pid).exists()).await;
    assert!(send_signal(worker_pid, "KILL"));
    wait_until(async || read_process_state(&watchdog_pid).is_none()).await;
    wait_until(async || read_process_state(zklock.id()) == Some('T')).await;
}

#[tokio::test]
async fn password_is_absent_from_child_environments() {
    let fixture = TestFixture::new().await;
    let script = "cat /proc/$$/environ /proc/$PPID/environ | tr '\\0' '\\n' | grep -c ^ZK_PASSWORD";
    let mut zklock = spawn_script(&fixture, &["ZK_USER=me", "ZK_PASSWORD=hunter2"], script);
    assert_eq!(zklock.read_line().await, "0");
}

#[tokio::test]
async fn group_kill_terminates_worker_in_another_group() {
    let fixture = TestFixture::new().await;
    let mut zklock = spawn_script(
        &fixture,
        &[],
        "setsid sh -c 'echo $$; exec sleep 120'; echo done",
    );
    let worker_pid = zklock.read_line().await;
    zklock.send_group_signal("KILL");
    wait_until(async || read_process_state(&worker_pid).is_none()).await;
}

#[tokio::test]
async fn stopped_job_is_killed_before_next_grant() {
    let fixture = TestFixture::new().await;
    let mut command = Command::new(env!("CARGO_BIN_EXE_zklock"));
    command.args([
        "run",
        "--servers",
        &fixture.connect_string(),
        "--session-timeout",
        "4s",
        "/l",
        "--",
    ]);
    let mut zklock = ChildProcess::spawn(
        command
            .args(["sh", "-c", "echo $$; exec sleep 120"])
            .process_group(0),
    );
    let command_pid = zklock.read_line().await;
    zklock.send_group_signal("TSTP");
    let _guard = await_with_timeout(
        LockType::Mutex
            .create_lock(&fixture.admin, "/l")
            .acquire_owned(),
    )
    .await;
    assert_eq!(read_process_state(command_pid), None);
    assert_eq!(zklock.wait_for_exit_code().await, Some(76));
}

#[tokio::test]
async fn exit_code_reports_signal_that_terminates_remaining_processes() {
    let fixture = TestFixture::new().await;
    let mut zklock = spawn_script(&fixture, &[], "sleep 120 & echo $$");
    let command_pid = zklock.read_line().await;
    wait_until(async || !std::path::Path::new("/proc").join(&command_pid).exists()).await;
    zklock.send_signal("TERM");
    assert_eq!(zklock.wait_for_exit_code().await, Some(SIGTERM_CODE));
}

#[tokio::test]
async fn shell_reports_stopped_job_when_command_stops_itself() {
    let fixture = TestFixture::new().await;
    let job_command = "\"$ZKLOCK\" run /l -- sh -c 'kill -STOP $$; exit 5'";
    let mut command = Command::new("script");
    command
        .env("ZK_SERVERS", fixture.connect_string())
        .env("ZKLOCK", env!("CARGO_BIN_EXE_zklock"));
    command.env(
        "JOB_SCRIPT",
        format!("set -m; {job_command}; echo status $?; fg; echo status $?"),
    );
    let mut terminal =
        ChildProcess::spawn(command.args(["-qec", "bash -c \"$JOB_SCRIPT\"", "/dev/null"]));
    for expected_status in [128 + libc::SIGSTOP, 5] {
        let expected_line = format!("status {expected_status}");
        while await_with_timeout(terminal.read_line()).await != expected_line {}
    }
}
