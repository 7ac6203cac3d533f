//! Records wait durations, grant durations and losses for the `metrics` feature. No label contains
//! a path.
#![cfg_attr(not(feature = "metrics"), allow(unused_variables))]

use std::time::Instant;

use zk_curator::LockKind;

use super::Loss;

pub(super) fn record_grant(kind: LockKind, requested_at: Instant) {
    #[cfg(feature = "metrics")]
    metrics::histogram!("zk_curator_wait_seconds", "kind" => format!("{kind:?}"))
        .record(requested_at.elapsed());
}

pub(super) fn record_release(kind: LockKind, granted_at: Instant, loss: Option<Loss>) {
    #[cfg(feature = "metrics")]
    {
        metrics::histogram!("zk_curator_hold_seconds", "kind" => format!("{kind:?}"))
            .record(granted_at.elapsed());
        if let Some(loss) = loss {
            let labels = [
                ("kind", format!("{kind:?}")),
                ("reason", format!("{loss:?}")),
            ];
            metrics::counter!("zk_curator_losses_total", &labels).increment(1);
        }
    }
}
