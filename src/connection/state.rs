//! Derives the public connection states from session events, as a pure state machine.

use crate::session::status::SessionEvent;

/// The state of the client's connection and session.
///
/// Locks do not depend on these states. Use a guard's `is_held` to check whether a lock is still
/// held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ConnectionState {
    /// The client has its first writable session.
    Connected,
    /// The connection was lost. The session may still be alive.
    Suspended,
    /// The client is connected again: with a new session if the state was `Lost`, and otherwise
    /// with the same session.
    Reconnected,
    /// The session has ended, which deletes its ephemeral nodes and removes its watches. The client
    /// opens a new session.
    Lost,
    /// The client is connected to a server without a quorum, which serves only reads.
    ReadOnly,
}

impl ConnectionState {
    /// Whether requests can be sent.
    pub fn is_connected(self) -> bool {
        matches!(self, Self::Connected | Self::Reconnected | Self::ReadOnly)
    }
}

#[derive(Debug, Default)]
pub(super) struct StateMachine {
    pub state: Option<ConnectionState>,
    was_connected: bool,
}

impl StateMachine {
    /// Applies `event`, and returns the new state if `self.state` has changed.
    pub fn apply_event(&mut self, event: SessionEvent) -> Option<ConnectionState> {
        use ConnectionState::{Connected, Lost, ReadOnly, Reconnected, Suspended};
        let next_state = match (self.state, event) {
            (Some(ReadOnly), SessionEvent::Connected { is_read_only: true }) => return None,
            (_, SessionEvent::Connected { is_read_only: true }) => ReadOnly,
            (Some(Connected | Reconnected), SessionEvent::Connected { .. }) => return None,
            (_, SessionEvent::Connected { .. }) if self.was_connected => Reconnected,
            (_, SessionEvent::Connected { .. }) => Connected,
            (None | Some(Lost), _) | (Some(Suspended), SessionEvent::Disconnected) => return None,
            (_, SessionEvent::Disconnected) => Suspended,
            (_, SessionEvent::Ended) => Lost,
        };
        self.was_connected |= next_state == Connected;
        self.state = Some(next_state);
        self.state
    }
}

#[cfg(test)]
mod tests {
    use proptest::test_runner::{Config as ProptestConfig, RngSeed};
    use proptest::{collection, prop_assert, prop_assert_eq, prop_assert_ne, proptest, sample};

    use super::ConnectionState::{Connected, Lost, Reconnected, Suspended};
    use super::{SessionEvent, StateMachine};

    const EVENTS: [SessionEvent; 4] = [
        SessionEvent::Connected {
            is_read_only: false,
        },
        SessionEvent::Connected { is_read_only: true },
        SessionEvent::Disconnected,
        SessionEvent::Ended,
    ];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn published_states_match_session_events(
            events in collection::vec(sample::select(&EVENTS[..]), 0..40),
        ) {
            let mut state_machine = StateMachine::default();
            let mut states = Vec::new();
            for event in events {
                states.extend(state_machine.apply_event(event));
                let is_connected = states.last().is_some_and(|state| state.is_connected());
                prop_assert_eq!(is_connected, matches!(event, SessionEvent::Connected { .. }));
                prop_assert!(
                    event != SessionEvent::Ended || matches!(states.last(), None | Some(Lost))
                );
            }
            prop_assert!(
                states.windows(2).all(|pair| pair[0] != pair[1] && pair != [Lost, Suspended])
            );
            let mut writable_states =
                states.into_iter().filter(|state| matches!(state, Connected | Reconnected));
            prop_assert_ne!(writable_states.next(), Some(Reconnected));
            prop_assert!(writable_states.all(|state| state == Reconnected));
        }
    }
}
