//! Tests that a process sends its releases before it exits, without a call of `close`.

use std::time::Duration;

use test_support::{LockType, TestFixture};
use zk_curator_recipes::Curator;
use zk_curator_test::{Direction, FaultyLink};

use crate::{read_command, spawn_role};

/// Acquires a lock of each type, and drops the guards after it reads a command. If `exit_method`
/// is "exit", exits the process without dropping the client. Otherwise returns, which drops the
/// client.
pub async fn run_exiting_holder(connect_string: &str, exit_method: &str) {
    let client = Curator::builder(connect_string).connect().await.unwrap();
    let mut guards = Vec::new();
    for lock_type in LockType::ALL {
        let lock = lock_type.create_lock(&client, &format!("/{lock_type:?}"));
        guards.push(lock.acquire_owned().await);
    }
    println!("ready");
    read_command().await;
    drop(guards);
    if exit_method == "exit" {
        std::process::exit(0);
    }
}

pub async fn releases_are_sent_before_exit() {
    let fixture = TestFixture::new().await;
    for (exit_method, has_disconnect) in [("return", false), ("exit", false), ("return", true)] {
        let proxy = FaultyLink::start(fixture.server.address()).unwrap();
        let connect_string = proxy.connect_string() + &fixture.chroot;
        let mut holder = spawn_role(&["exiting-holder", &connect_string, exit_method]);
        holder.read_line().await;
        // With a proxy delay of 100 ms, a `holder` that does not wait for its deletes exits before
        // the server receives them.
        proxy.set_delay(Duration::from_millis(100));
        if has_disconnect {
            proxy.reset();
        }
        holder.send_line("").await;
        assert_eq!(holder.wait_for_exit_code().await, Some(0));
        let ephemeral_nodes = fixture.list_ephemeral_nodes().await;
        assert!(
            ephemeral_nodes.is_empty(),
            "ephemeral nodes remain after the exit (exit_method={exit_method}, \
             has_disconnect={has_disconnect}): {ephemeral_nodes:?}"
        );
    }
}

pub async fn exit_does_not_wait_for_end_of_outage() {
    let fixture = TestFixture::new().await;
    let proxy = FaultyLink::start(fixture.server.address()).unwrap();
    let connect_string = proxy.connect_string() + &fixture.chroot;
    let mut holder = spawn_role(&["exiting-holder", &connect_string, "exit"]);
    holder.read_line().await;
    proxy.silence(Direction::Both);
    holder.send_line("").await;
    let exit_result =
        tokio::time::timeout(Duration::from_secs(15), holder.wait_for_exit_code()).await;
    assert_eq!(exit_result, Ok(Some(0)));
}
