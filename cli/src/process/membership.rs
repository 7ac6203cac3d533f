//! Checks whether another process is in the session or the process group of this process.
//!
//! The kernel reports id 0 for a session or group whose leader is outside this PID namespace, as
//! under `docker exec`. rustix's wrappers require a positive id and panic on 0, so these functions
//! call libc.
#![allow(unsafe_code)]

use rustix::process::Pid;

/// Whether the process `pid` is in another session. Returns false if `pid` has exited.
pub fn is_in_other_session(pid: Pid) -> bool {
    // SAFETY: `getsid` takes no pointers.
    let get_session_id = |raw_pid| unsafe { libc::getsid(raw_pid) };
    let session_id = get_session_id(pid.as_raw_pid());
    let own_session_id = get_session_id(0);
    session_id != -1 && session_id != own_session_id
}

/// Whether the process `pid` is in this process's group. Returns false if `pid` has exited.
pub fn is_in_own_group(pid: Pid) -> bool {
    // SAFETY: `getpgid` and `getpgrp` take no pointers.
    unsafe { libc::getpgid(pid.as_raw_pid()) == libc::getpgrp() }
}
