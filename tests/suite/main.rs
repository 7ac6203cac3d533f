//! Runs the integration tests against a real ZooKeeper and a real Java Curator. The tests are
//! compiled into one binary in order to share a server.

mod framework {
    mod compression;
    mod connection;
    mod containers;
    mod deletes;
    mod lost_responses;
    mod nodes;
    mod retries;
    mod server_settings;
    mod watch_modes;
    mod watches;
}

mod locks {
    mod contenders;
    mod contract;
    mod multi;
    mod mutex;
    mod read_write;
    mod reentrant;
    mod round_trips;
    mod semaphore;
}

mod recipes {
    mod background_retries;
    mod barriers;
    mod cache;
    mod cache_acls;
    mod callback_isolation;
    mod latch;
    mod nodes;
    mod persistent_watcher;
    mod selector;
    mod values;
}

mod faults {
    mod bulk_reads;
    mod data_loss;
    mod ensemble;
    mod interruptions;
    mod late_writes;
    mod loss_margin;
    mod outages;
    mod reconnects;
    mod restored_watches;
    mod runtimes;
    mod session_limits;
    mod size_limits;
}

mod overload;

mod interop {
    mod locks;
    mod recipes;
}
