//! An untimed model of clients with the product's `QueueOrder`, their followers and the leader.
//!
//! The leader commits a write immediately when the write is sent. A delayed create is equivalent to
//! a later create, and a delayed delete only postpones grants.

mod follower;
mod state;

use stateright::{Model, Property};
use zk_curator::LockKind;

use self::state::{Phase, State};
use crate::checker::CheckedModel;

pub const MUTUAL_EXCLUSION: &str = "mutual exclusion";
pub const PROGRESS: &str = "progress";

pub struct QueueModel {
    /// The contenders, each of which acquires once.
    pub contenders: Vec<Contender>,
    pub permit_limit: usize,
    pub watch_mode: WatchMode,
    pub max_fault_count: u8,
    pub mutation: Option<Mutation>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Contender {
    pub client_index: usize,
    pub kind: LockKind,
}

/// The modes in which the product's `Queue` watches predecessors.
#[derive(Clone, Copy, PartialEq)]
pub enum WatchMode {
    Eager,
    Minimal,
}

/// A weakened queue rule. The model applies the mutation to the inputs of `QueueOrder`.
#[derive(Clone, Copy, PartialEq)]
pub enum Mutation {
    /// A listing reports each remote node as a read node.
    TreatWriterAsReader,
    /// The deletion of a write node causes no listing, so a waiter can miss a downgrade.
    SkipListingAfterWriter,
    GrantExtraPermit,
    /// A reconnect does not restore the client's watches.
    DropWatchesAtReconnect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Node {
    sequence: u8,
    kind: LockKind,
    contender_index: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Enqueue {
        contender_index: usize,
    },
    /// The contender releases its grant, or stops waiting.
    Release {
        contender_index: usize,
    },
    Downgrade {
        contender_index: usize,
    },
    ApplyTransaction {
        client_index: usize,
    },
    ExecuteRead {
        client_index: usize,
    },
    Inject(Fault),
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Fault {
    /// The follower crashes or is partitioned, and the client connects to another follower.
    Reconnect { client_index: usize },
    /// The session's lease ends, and then the leader expires the session.
    ExpireSession { client_index: usize },
    /// A leader election disconnects every client.
    ChangeLeader,
}

impl QueueModel {
    fn count_clients(&self) -> usize {
        let client_indices = self
            .contenders
            .iter()
            .map(|contender| contender.client_index);
        client_indices.max().map_or(0, |index| index + 1)
    }

    fn has_contender_of_kind(&self, kind: LockKind) -> bool {
        self.contenders
            .iter()
            .any(|contender| contender.kind == kind)
    }

    /// Whether an idle contender with a lower index equals the contender at `contender_index`.
    /// Equal contenders enqueue in index order, because any other order yields symmetric states.
    fn has_equal_idle_contender(&self, state: &State, contender_index: usize) -> bool {
        (0..contender_index).any(|index| {
            self.contenders[index] == self.contenders[contender_index]
                && state.phases[index] == Phase::Idle
        })
    }

    /// Whether the holders in `state` are compatible. The rule is independent of `is_blocking`.
    fn has_compatible_holders(&self, state: &State) -> bool {
        let holder_kinds = state.list_holder_kinds();
        holder_kinds.len() <= self.permit_limit
            || holder_kinds.iter().all(|&kind| kind == LockKind::Read)
    }
}

impl Model for QueueModel {
    type State = State;
    type Action = Action;

    fn init_states(&self) -> Vec<State> {
        vec![State::new(self)]
    }

    fn actions(&self, state: &State, actions: &mut Vec<Action>) {
        for (contender_index, phase) in state.phases.iter().enumerate() {
            match phase {
                Phase::Idle if self.has_equal_idle_contender(state, contender_index) => {}
                Phase::Idle => actions.push(Action::Enqueue { contender_index }),
                Phase::Waiting(_) | Phase::Holding(_) => {
                    actions.push(Action::Release { contender_index })
                }
                Phase::Creating | Phase::Downgrading(_) | Phase::Finished => {}
            }
            if matches!(phase, Phase::Holding(node) if node.kind == LockKind::Write) {
                actions.push(Action::Downgrade { contender_index });
            }
        }
        let can_inject_fault = state.fault_count < self.max_fault_count;
        for client_index in state.list_live_clients() {
            actions.push(Action::ApplyTransaction { client_index });
            actions.push(Action::ExecuteRead { client_index });
            if can_inject_fault {
                actions.push(Action::Inject(Fault::Reconnect { client_index }));
                actions.push(Action::Inject(Fault::ExpireSession { client_index }));
            }
        }
        if can_inject_fault {
            actions.push(Action::Inject(Fault::ChangeLeader));
        }
    }

    fn next_state(&self, previous_state: &State, action: Action) -> Option<State> {
        let mut state = previous_state.clone();
        state.apply_action(self, action)?;
        Some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        let mut properties = vec![
            Property::always(MUTUAL_EXCLUSION, Self::has_compatible_holders),
            Property::<Self>::always(PROGRESS, |model, state| {
                !state.is_quiescent()
                    || state.list_holder_kinds().len() >= model.permit_limit
                    || !state.has_waiter()
            }),
            Property::<Self>::sometimes("a waiter is blocked", |_, state| {
                state.is_quiescent() && state.has_waiter()
            }),
        ];
        if self.max_fault_count > 0 {
            properties.extend([
                Property::<Self>::sometimes(
                    "the last contender holds the lock after a session expiry",
                    |model, state| {
                        state.list_live_clients().len() < model.count_clients()
                            && state.is_last_contender_holding()
                    },
                ),
                Property::<Self>::sometimes("a create response is lost", |_, state| {
                    state.has_lost_create_response()
                }),
            ]);
        }
        if self.has_contender_of_kind(LockKind::Read) || self.permit_limit > 1 {
            properties.push(Property::<Self>::sometimes(
                "two contenders hold the lock",
                |_, state| state.list_holder_kinds().len() == 2,
            ));
        }
        if self.has_contender_of_kind(LockKind::Write) {
            properties.push(Property::<Self>::sometimes(
                "a contender waits during a downgrade",
                |_, state| {
                    let is_downgrading = |phase: &Phase| matches!(phase, Phase::Downgrading(_));
                    state.has_waiter() && state.phases.iter().any(is_downgrading)
                },
            ));
        }
        properties
    }
}

impl CheckedModel for QueueModel {}
