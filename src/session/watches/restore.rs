//! Restores one-time watches on a new connection.
//!
//! Each restore request is a read with a watch, so restoring has no size limit and a throttled
//! request can be repeated. A watch fires only if the read shows a change, so a reconnect wakes no
//! waiter.

use std::sync::Arc;

use futures::FutureExt;

use super::WatchTable;
use super::one_time::WatchInterest;
use super::table::WatchToRestore;
use super::watch::{read_children, read_stat};
use crate::error::ErrorKind;
use crate::session::requests::size::measure_request;
use crate::session::requests::{Request, RequestKind, RequestOutcome, measure_listing};

pub(crate) fn take_restore_request(table: &Arc<WatchTable>) -> Option<Request> {
    let WatchToRestore {
        key,
        interest,
        event_source,
    } = table.take_watch_to_restore()?;
    let size = measure_request(&key.server_path, 0);
    let kind = match interest {
        WatchInterest::OwnNode | WatchInterest::Data => RequestKind::SizedRead(0),
        WatchInterest::Children => RequestKind::UnsizedRead(1),
    };
    let table = table.clone();
    let restore_watch = async move |client| {
        let mut response_size = 0;
        let result = match interest {
            WatchInterest::OwnNode | WatchInterest::Data => {
                read_stat(&client, &key.server_path, event_source).await
            }
            WatchInterest::Children => {
                let result = read_children(&client, &key.server_path, event_source).await;
                result.map(|((child_names, stat), watcher)| {
                    response_size = measure_listing(&child_names);
                    (Some(stat), watcher)
                })
            }
        };
        table.finish_restore_request();
        match result {
            Ok((stat, watcher)) => table.complete_read(&key, stat.as_ref(), watcher),
            Err(error) if error.kind() == ErrorKind::NoNode => {
                table.complete_read(&key, None, None)
            }
            Err(error) if error.kind().is_transient() => table.retry_restore(key),
            Err(_) => table.fail_restore(&key),
        }
        RequestOutcome::Read { response_size }
    };
    Some(Request {
        kind,
        size,
        paths: Vec::new(),
        start_request: Box::new(|client| restore_watch(client).boxed()),
    })
}
