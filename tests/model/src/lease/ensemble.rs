//! Models how the ZooKeeper leader and one follower record the activity of a session.
//!
//! The comments name the methods of ZooKeeper 3.10.0 that the transitions represent.

use std::collections::VecDeque;
use std::time::Duration;

#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct Ensemble {
    /// The time at which the leader last touched the session. `ExpiryQueue.update` schedules the
    /// expiry for at least one session timeout after `touched_at`.
    pub touched_at: Duration,
    /// Whether the follower's touch table contains the session.
    pub has_unreported_touch: bool,
    /// The follower's TCP connection to the leader, or `None` after a partition.
    connection: Option<QuorumConnection>,
}

#[derive(Clone, Debug, Default, PartialEq, Hash)]
struct QuorumConnection {
    packets_to_leader: VecDeque<FollowerPacket>,
    packets_to_follower: VecDeque<LeaderPacket>,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum FollowerPacket {
    /// A ping response that lists the session. The model omits ping responses that do not list the
    /// session.
    Touch,
    Write,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum LeaderPacket {
    Ping,
    Commit,
}

impl Ensemble {
    /// Replaces the follower with a new follower, which is connected to the leader. The model omits
    /// later reports of the previous follower, which could only postpone the expiry.
    pub fn replace_follower(&mut self) {
        self.has_unreported_touch = false;
        self.connection = Some(QuorumConnection::default());
    }

    /// Drops all in-flight and future packets between the follower and the leader. The follower
    /// still responds to reads.
    pub fn partition_follower(&mut self) {
        self.connection = None;
    }

    pub fn is_partitioned(&self) -> bool {
        self.connection.is_none()
    }

    /// A new leader restarts every session's timeout at `now` (the constructor of
    /// `SessionTrackerImpl`). The follower still receives the packets that the previous leader has
    /// sent.
    pub fn change_leader(&mut self, now: Duration) {
        self.touched_at = now;
        if let Some(connection) = &mut self.connection {
            connection.packets_to_leader.clear();
        }
    }

    /// `ZooKeeperServer.submitRequestNow` touches the session on the follower, for every request.
    pub fn touch_follower(&mut self) {
        self.has_unreported_touch = !self.is_partitioned();
    }

    pub fn forward_write(&mut self) {
        self.send_to_leader(FollowerPacket::Write);
    }

    /// `Leader.lead` sends a ping every half tick.
    pub fn send_ping(&mut self) {
        self.send_to_follower(LeaderPacket::Ping);
    }

    /// Processes the follower's next packet in `LearnerHandler.run`, or returns `None` if no packet
    /// is in flight. A forwarded write does not touch the session. The write commits without the
    /// follower's acknowledgement, because the leader and the third server are a quorum.
    pub fn deliver_to_leader(&mut self, now: Duration) -> Option<()> {
        match self.connection.as_mut()?.packets_to_leader.pop_front()? {
            FollowerPacket::Touch => self.touched_at = now,
            FollowerPacket::Write => self.send_to_follower(LeaderPacket::Commit),
        }
        Some(())
    }

    /// Processes and returns the leader's next packet. `Learner.ping` responds to a ping with the
    /// touch table, and clears the table.
    pub fn deliver_to_follower(&mut self) -> Option<LeaderPacket> {
        let packet = self.connection.as_mut()?.packets_to_follower.pop_front()?;
        if packet == LeaderPacket::Ping && std::mem::take(&mut self.has_unreported_touch) {
            self.send_to_leader(FollowerPacket::Touch);
        }
        Some(packet)
    }

    fn send_to_leader(&mut self, packet: FollowerPacket) {
        if let Some(connection) = &mut self.connection {
            connection.packets_to_leader.push_back(packet);
        }
    }

    fn send_to_follower(&mut self, packet: LeaderPacket) {
        if let Some(connection) = &mut self.connection {
            connection.packets_to_follower.push_back(packet);
        }
    }
}
