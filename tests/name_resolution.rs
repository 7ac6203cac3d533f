//! Tests host names with several addresses, and a resolver that blocks.
//!
//! This binary overrides `getaddrinfo`, so that the `.test` host names resolve to loopback
//! addresses.
#![cfg(all(target_os = "linux", target_env = "gnu"))]
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::net::Ipv4Addr;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use libc::addrinfo;
use test_support::{LockType, TestFixture, await_with_timeout, spawn_relay};
use tokio::time::timeout;
use zk_curator_test::{Direction, FaultyLink};

type GetAddrInfo = unsafe extern "C" fn(
    *const c_char,
    *const c_char,
    *const addrinfo,
    *mut *mut addrinfo,
) -> c_int;

static IS_RESOLVER_BLOCKED: AtomicBool = AtomicBool::new(false);

/// Maps `host_name` to numeric addresses and passes only those addresses to glibc, so that no DNS
/// query is sent. Concatenates the `addrinfo` lists of the addresses into `result`.
#[unsafe(no_mangle)]
unsafe extern "C" fn getaddrinfo(
    host_name: *const c_char,
    service: *const c_char,
    hints: *const addrinfo,
    result: *mut *mut addrinfo,
) -> c_int {
    // SAFETY: the arguments follow the contract of `getaddrinfo`, and glibc frees each entry of a
    // list separately.
    unsafe {
        let addresses: &[&CStr] = match CStr::from_ptr(host_name).to_bytes() {
            b"pair.test" => &[c"127.0.0.1", c"127.0.0.2"],
            b"blocking.test" if !IS_RESOLVER_BLOCKED.swap(true, SeqCst) => &[c"127.0.0.1"],
            b"blocking.test" => loop {
                std::thread::park();
            },
            _ => return libc::EAI_NONAME,
        };
        let glibc_getaddrinfo: GetAddrInfo =
            std::mem::transmute(libc::dlsym(libc::RTLD_NEXT, c"getaddrinfo".as_ptr()));
        let mut list_end = result;
        *list_end = null_mut();
        for address in addresses {
            glibc_getaddrinfo(address.as_ptr(), service, hints, list_end);
            while !(*list_end).is_null() {
                list_end = &raw mut (**list_end).ai_next;
            }
        }
        0
    }
}

#[tokio::test]
async fn lock_survives_when_one_resolved_address_is_unresponsive() {
    let fixture = TestFixture::new().await;
    let proxies = [(); 2].map(|()| FaultyLink::start(fixture.server.address()).unwrap());
    let port = proxies[0].address().port();
    let second_address = (Ipv4Addr::new(127, 0, 0, 2), port).into();
    spawn_relay(second_address, proxies[1].address(), |_| {}).await;
    let create_builder = || {
        let connect_string = format!("unknown.test,pair.test:{port}{}", fixture.chroot);
        TestFixture::builder_with_retries(connect_string).session_timeout(Duration::from_secs(6))
    };
    let client = create_builder().connect().await.unwrap();
    let guard = LockType::Mutex
        .create_lock(&client, "/l")
        .acquire_owned()
        .await;
    for proxy in &proxies {
        proxy.silence(Direction::Both);
        let (loss_result, new_client) = tokio::join!(
            timeout(Duration::from_secs(6), guard.lost()),
            create_builder().connect()
        );
        assert!(
            loss_result.is_err(),
            "the lock was lost while one of two addresses was unresponsive: {loss_result:?}"
        );
        new_client.unwrap().close().await;
        proxy.cut();
        proxy.heal();
    }
}

#[tokio::test]
async fn sessions_are_resumed_and_opened_while_resolver_blocks() {
    let fixture = TestFixture::new().await;
    let proxy = FaultyLink::start(fixture.server.address()).unwrap();
    let connect_string = format!("blocking.test:{}", proxy.address().port());
    let client = TestFixture::builder_with_retries(connect_string)
        .connect()
        .await
        .unwrap();
    let first_session_id = client.session_id();
    proxy.reset();
    await_with_timeout(client.sync("/")).await.unwrap();
    assert_eq!(client.session_id(), first_session_id);
    fixture.expire_session(&client).await;
    await_with_timeout(client.sync("/")).await.unwrap();
    assert_ne!(client.session_id(), first_session_id);
}
