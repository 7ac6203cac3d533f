//! A timed model of a client with the product's lease clock, a follower and the leader.
//!
//! The client can send any request at any time, so the model covers every heartbeat schedule and
//! every process pause. Each connection delivers messages in order, after any delay, until a fault
//! drops its messages. All traffic can stop in any state, so the margin between the lease end and
//! the session expiry must hold in every state.

mod ensemble;

use std::collections::VecDeque;
use std::time::Duration;

use stateright::{Model, Property};

use self::ensemble::{Ensemble, LeaderPacket};
use crate::checker::CheckedModel;
use crate::lease_clock::{RequestOrigin, ResponseKind};
use crate::verified_clock::VerifiedClock;

pub const SESSION_TIMEOUT: Duration = Duration::from_secs(80);
/// The time between the leader's pings: half a tick, for a session timeout of ten ticks, which is
/// the documented minimum.
pub const PING_INTERVAL: Duration = Duration::from_secs(4);
/// The session opens at time zero, and sends no request before `START_AT`. A renewal that the
/// leader has not recorded therefore ends after the session expires.
const START_AT: Duration = Duration::from_secs(40);

pub const MUTUAL_EXCLUSION: &str = "mutual exclusion";
pub const EARLY_LOSS_NOTIFICATION: &str = "early loss notification";

pub struct LeaseModel {
    /// The resolution of time, which must divide `PING_INTERVAL`.
    pub time_step: Duration,
    pub max_step_count: u32,
    pub max_request_count: u8,
    pub max_in_flight_request_count: usize,
    pub max_fault_count: u8,
    pub mutation: Option<Mutation>,
}

/// A weakened safety rule. The model applies the mutation to the clock's inputs or outputs.
#[derive(Clone, Copy, PartialEq)]
pub enum Mutation {
    LengthenLease(Duration),
    ShortenConfirmationDelay(Duration),
    KeepSamplesAtDisconnect,
    ConfirmByRead,
    /// A renewal applies without the write that verifies the delivery of the report.
    SkipVerification,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct State {
    now: Duration,
    next_ping_at: Duration,
    ensemble: Ensemble,
    clock: VerifiedClock,
    /// The unacknowledged requests of the client's connection, oldest first.
    requests: VecDeque<Request>,
    request_count: u8,
    fault_count: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
struct Request {
    sent_at: Duration,
    kind: ResponseKind,
    /// Whether the follower has sent the response.
    is_completed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    AdvanceTime,
    SendPing,
    SendRead,
    SendWrite,
    DeliverToLeader,
    DeliverToFollower,
    /// A `RequestOrigin` affects only the clock, so the model selects the origin when a response is
    /// delivered.
    DeliverHeartbeatResponse,
    DeliverCallerResponse,
    Inject(Fault),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    PartitionFollower,
    /// The follower crashes or the connection fails, and the client connects to another follower.
    Reconnect,
    ChangeLeader,
}

const ACTIONS: [Action; 11] = [
    Action::AdvanceTime,
    Action::SendPing,
    Action::SendRead,
    Action::SendWrite,
    Action::DeliverToLeader,
    Action::DeliverToFollower,
    Action::DeliverHeartbeatResponse,
    Action::DeliverCallerResponse,
    Action::Inject(Fault::PartitionFollower),
    Action::Inject(Fault::Reconnect),
    Action::Inject(Fault::ChangeLeader),
];

impl State {
    /// The follower receives the request immediately. A delay would only make the touch later than
    /// `sent_at`, which increases the margin.
    fn send_request(&mut self, kind: ResponseKind) {
        self.request_count += 1;
        self.requests.push_back(Request {
            sent_at: self.now,
            kind,
            is_completed: kind == ResponseKind::Read,
        });
        self.ensemble.touch_follower();
        if kind == ResponseKind::Committed {
            self.ensemble.forward_write();
        }
    }

    fn deliver_to_follower(&mut self) -> Option<()> {
        if self.ensemble.deliver_to_follower()? == LeaderPacket::Commit {
            let mut requests = self.requests.iter_mut();
            requests.find(|request| !request.is_completed)?.is_completed = true;
        }
        Some(())
    }

    fn is_lease_renewed(&self) -> bool {
        self.clock.ends_at > create_initial_clock().ends_at
    }

    /// Returns the earliest time at which the leader can expire the session, so that a waiter can
    /// acquire the session's lock.
    fn compute_expiry_time(&self) -> Duration {
        self.ensemble.touched_at + SESSION_TIMEOUT
    }
}

fn create_initial_clock() -> VerifiedClock {
    VerifiedClock::new(SESSION_TIMEOUT, Duration::ZERO)
}

impl LeaseModel {
    fn is_action_enabled(&self, state: &State, action: Action) -> bool {
        match action {
            Action::AdvanceTime => {
                let ends_at = START_AT + self.time_step * self.max_step_count;
                state.now < ends_at.min(state.next_ping_at)
            }
            Action::SendPing => state.now == state.next_ping_at,
            Action::SendRead | Action::SendWrite => {
                state.request_count < self.max_request_count
                    && state.requests.len() < self.max_in_flight_request_count
            }
            Action::DeliverToLeader | Action::DeliverToFollower => true,
            Action::DeliverHeartbeatResponse | Action::DeliverCallerResponse => state
                .requests
                .front()
                .is_some_and(|request| request.is_completed),
            Action::Inject(_) => state.fault_count < self.max_fault_count,
        }
    }

    fn deliver_response(&self, state: &mut State, origin: RequestOrigin) -> Option<()> {
        let request = state.requests.pop_front()?;
        let received_at = match self.mutation {
            Some(Mutation::ShortenConfirmationDelay(delay_reduction)) => {
                state.now.saturating_sub(delay_reduction)
            }
            _ => state.now,
        };
        let kind = match self.mutation {
            Some(Mutation::ConfirmByRead) => ResponseKind::Committed,
            _ => request.kind,
        };
        state
            .clock
            .record_response(request.sent_at, received_at, origin, kind);
        Some(())
    }

    fn inject_fault(&self, state: &mut State, fault: Fault) {
        state.fault_count += 1;
        match fault {
            Fault::PartitionFollower => state.ensemble.partition_follower(),
            Fault::ChangeLeader => state.ensemble.change_leader(state.now),
            // A real handshake also touches the session (`Leader.revalidateSession`). The model
            // omits the touch, because the proof in `docs/sessions.md` does not rely on handshakes.
            Fault::Reconnect => {
                state.ensemble.replace_follower();
                state.requests.clear();
                if self.mutation != Some(Mutation::KeepSamplesAtDisconnect) {
                    state.clock.record_disconnect();
                }
            }
        }
    }

    /// Returns the time at which `is_held()` becomes false and `lost()` resolves, for the clock in
    /// `state`.
    fn compute_lease_end(&self, state: &State) -> Duration {
        match self.mutation {
            Some(Mutation::LengthenLease(lease_extension)) => state.clock.ends_at + lease_extension,
            Some(Mutation::SkipVerification) => state.clock.unverified_clock.ends_at,
            _ => state.clock.ends_at,
        }
    }
}

impl Model for LeaseModel {
    type State = State;
    type Action = Action;

    /// Returns one state for each phase of the leader's pings.
    fn init_states(&self) -> Vec<State> {
        let mut ensemble = Ensemble::default();
        ensemble.replace_follower();
        (0..)
            .map(|step_count| self.time_step * step_count)
            .take_while(|&ping_offset| ping_offset < PING_INTERVAL)
            .map(|ping_offset| State {
                now: START_AT,
                next_ping_at: START_AT + ping_offset,
                ensemble: ensemble.clone(),
                clock: create_initial_clock(),
                requests: VecDeque::new(),
                request_count: 0,
                fault_count: 0,
            })
            .collect()
    }

    fn actions(&self, state: &State, actions: &mut Vec<Action>) {
        // After the last response, the lease end is constant and the expiry time cannot decrease.
        if state.request_count == self.max_request_count && state.requests.is_empty() {
            return;
        }
        actions.extend(
            ACTIONS
                .iter()
                .filter(|&&action| self.is_action_enabled(state, action)),
        );
    }

    fn next_state(&self, previous_state: &State, action: Action) -> Option<State> {
        let mut state = previous_state.clone();
        match action {
            Action::AdvanceTime => state.now += self.time_step,
            Action::SendPing => {
                state.next_ping_at += PING_INTERVAL;
                state.ensemble.send_ping();
            }
            Action::SendRead => state.send_request(ResponseKind::Read),
            Action::SendWrite => state.send_request(ResponseKind::Committed),
            Action::DeliverToLeader => state.ensemble.deliver_to_leader(state.now)?,
            Action::DeliverToFollower => state.deliver_to_follower()?,
            Action::DeliverHeartbeatResponse => {
                self.deliver_response(&mut state, RequestOrigin::Heartbeat)?
            }
            Action::DeliverCallerResponse => {
                self.deliver_response(&mut state, RequestOrigin::Caller)?
            }
            Action::Inject(fault) => self.inject_fault(&mut state, fault),
        }
        Some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        let mut properties = vec![
            Property::<Self>::always(MUTUAL_EXCLUSION, |model, state| {
                model.compute_lease_end(state) <= state.compute_expiry_time()
            }),
            Property::<Self>::always(EARLY_LOSS_NOTIFICATION, |model, state| {
                model.compute_lease_end(state) + SESSION_TIMEOUT / 5 <= state.compute_expiry_time()
            }),
            Property::<Self>::sometimes("a renewed lease has a margin of T/4", |_, state| {
                state.is_lease_renewed()
                    && state.clock.ends_at + SESSION_TIMEOUT / 4 == state.compute_expiry_time()
            }),
            Property::<Self>::sometimes("the follower has not reported a sample", |_, state| {
                state.request_count == 1
                    && state.clock != create_initial_clock()
                    && state.ensemble.has_unreported_touch
            }),
        ];
        if self.max_fault_count > 0 {
            properties.extend([
                Property::<Self>::sometimes("a partitioned follower responds", |_, state| {
                    state.ensemble.is_partitioned()
                        && state.requests.iter().any(|request| request.is_completed)
                }),
                Property::<Self>::sometimes("a lease is renewed despite a fault", |_, state| {
                    state.fault_count > 0 && state.is_lease_renewed()
                }),
            ]);
        }
        properties
    }
}

impl CheckedModel for LeaseModel {}
