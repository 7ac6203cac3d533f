//! Defines the faults and points of a sweep, and the text form of a point.

use std::fmt::{self, Display};
use std::io;
use std::str::FromStr;

/// A fault that a [`Sweep`](super::Sweep) injects at one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The connection closes before the server receives the request.
    DropRequest,
    /// The server applies the request, and the connection closes before the response.
    DropResponse,
    /// The request is not applied, and its response has the error code `THROTTLEDOP` (-127).
    Throttle,
    /// The connection closes immediately after the response.
    Reset,
    /// Like `DropResponse`, and the server stays unreachable until the client's session has ended.
    Expire,
    /// The server applies the request, and the future in
    /// [`Trial::run_with_faults`](super::Trial::run_with_faults) is dropped before the response
    /// arrives.
    Cancel,
    /// Like `Cancel`, and no later message of the client reaches the server, as if the client's
    /// process had been killed.
    Kill,
    /// Before the response arrives, another client deletes the client's ephemeral nodes. If no such
    /// node exists, the other client deletes the request's node with its descendants.
    DeleteNode,
}

impl Fault {
    pub(super) const ALL: [Self; 8] = [
        Self::DropRequest,
        Self::DropResponse,
        Self::Throttle,
        Self::Reset,
        Self::Expire,
        Self::Cancel,
        Self::Kill,
        Self::DeleteNode,
    ];
}

/// A `fault`, and the request at which `fault` is injected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Injection {
    /// The zero-based index of the request, counted from the call of `Trial::run_with_faults`, or
    /// from the previous injection if there is one.
    pub request_index: usize,
    pub fault: Fault,
}

/// A scenario and the faults of one trial, written as `mutex/free+2:DropResponse+0:Expire`.
///
/// Each number is the zero-based index of a request, excluding periodic heartbeats. The first index
/// counts from the call of [`Trial::run_with_faults`](super::Trial::run_with_faults), and a later
/// index counts from the previous fault. A point does not fix the timing, so a race can need
/// several runs to recur.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Point {
    pub(super) scenario_name: String,
    pub(super) injections: Vec<Injection>,
}

impl Point {
    pub(super) fn has_fault(&self, fault: Fault) -> bool {
        self.injections
            .iter()
            .any(|injection| injection.fault == fault)
    }

    pub(super) fn ends_session(&self) -> bool {
        self.has_fault(Fault::Expire) || self.has_fault(Fault::Kill)
    }

    pub(super) fn with_injection(&self, request_index: usize, fault: Fault) -> Self {
        let mut point = self.clone();
        point.injections.push(Injection {
            request_index,
            fault,
        });
        point
    }
}

impl Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.scenario_name)?;
        self.injections.iter().try_for_each(|injection| {
            write!(f, "+{}:{:?}", injection.request_index, injection.fault)
        })
    }
}

impl FromStr for Point {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        let parse_injection = |injection_text: &str| {
            let (index_text, fault_name) = injection_text.split_once(':')?;
            Some(Injection {
                request_index: index_text.parse().ok()?,
                fault: Fault::ALL
                    .into_iter()
                    .find(|fault| format!("{fault:?}") == fault_name)?,
            })
        };
        let mut parts = text.trim().split('+');
        let scenario_name = parts.next().unwrap_or_default().into();
        let injections: Option<Vec<_>> = parts.map(parse_injection).collect();
        let injections = injections.ok_or_else(|| {
            let message = format!(
                "{text:?} is not SCENARIO[+INDEX:FAULT]..., where FAULT is one of {:?}",
                Fault::ALL
            );
            io::Error::new(io::ErrorKind::InvalidInput, message)
        })?;
        Ok(Self {
            scenario_name,
            injections,
        })
    }
}
