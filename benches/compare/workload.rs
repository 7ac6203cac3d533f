//! Defines the workloads and the networks that the benchmark measures.

const SHORT_QUEUE_LENGTH: usize = 8;
const LONG_QUEUE_LENGTH: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkloadKind {
    Mutex,
    AwaitedRelease,
    WithLock,
    TraitObject,
    Reentrant,
    NewPath,
    Semaphore,
    ReadWrite,
    MultiLock,
    NodeOperations,
    RecursiveDelete,
    Failover,
    DoubleBarrier,
    Counter,
}

impl WorkloadKind {
    /// Returns the name of this kind in `CompareBench.java`. Java Curator has one mutex API, so all
    /// mutex variants have the same name.
    pub fn java_name(self) -> &'static str {
        match self {
            Self::Mutex
            | Self::AwaitedRelease
            | Self::WithLock
            | Self::TraitObject
            | Self::Reentrant => "mutex",
            Self::NewPath => "new-path",
            Self::Semaphore => "semaphore",
            Self::ReadWrite => "read-write",
            Self::MultiLock => "multi-lock",
            Self::NodeOperations => "node-operations",
            Self::RecursiveDelete => "recursive-delete",
            Self::Failover => "failover",
            Self::DoubleBarrier => "double-barrier",
            Self::Counter => "counter",
        }
    }

    /// Returns whether each iteration includes setup work. The rate is then computed from the
    /// latency of the timed part, not from the iteration count.
    pub fn has_untimed_setup(self) -> bool {
        matches!(self, Self::RecursiveDelete | Self::Failover)
    }

    /// Returns whether one iteration uses all clients together.
    pub fn uses_all_clients(self) -> bool {
        matches!(self, Self::Failover | Self::DoubleBarrier)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    Loopback,
    /// A proxy adds `ADDED_ROUND_TRIP_TIME` (2 ms) to each round trip.
    Delayed,
}

impl Network {
    pub const ALL: [Self; 2] = [Self::Loopback, Self::Delayed];

    /// Returns the command-line argument that selects this network.
    pub fn name(self) -> &'static str {
        match self {
            Self::Loopback => "loopback",
            Self::Delayed => "2ms",
        }
    }

    /// Returns the text for this network in the chart and in the long-queue table.
    pub fn label(self) -> &'static str {
        match self {
            Self::Loopback => "loopback",
            Self::Delayed => "2 ms round trip",
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub name: &'static str,
    pub kind: WorkloadKind,
    pub client_count: usize,
    pub tasks_per_client: usize,
    pub hold_duration_ms: u64,
    pub uses_ensemble: bool,
    /// A headline workload appears in the chart, has `HEADLINE_RUN_COUNT` runs instead of
    /// `DEFAULT_RUN_COUNT`, and is selected for every warm-up.
    pub is_headline: bool,
}

impl Workload {
    /// Creates a workload with one client and one task, on a single server.
    const fn new(name: &'static str, kind: WorkloadKind) -> Self {
        Self {
            name,
            kind,
            client_count: 1,
            tasks_per_client: 1,
            hold_duration_ms: 0,
            uses_ensemble: false,
            is_headline: false,
        }
    }

    const fn with_client_count(self, client_count: usize) -> Self {
        Self {
            client_count,
            ..self
        }
    }

    const fn with_tasks_per_client(self, tasks_per_client: usize) -> Self {
        Self {
            tasks_per_client,
            ..self
        }
    }

    const fn with_hold_duration_ms(self, hold_duration_ms: u64) -> Self {
        Self {
            hold_duration_ms,
            ..self
        }
    }

    const fn with_ensemble(self) -> Self {
        Self {
            uses_ensemble: true,
            ..self
        }
    }

    const fn into_headline(self) -> Self {
        Self {
            is_headline: true,
            ..self
        }
    }

    pub fn total_task_count(self) -> usize {
        self.client_count * self.tasks_per_client
    }

    /// Returns the factor that lengthens the measurement window, for workloads in which one
    /// iteration can take a second.
    pub fn window_multiplier(self) -> u32 {
        match self.kind {
            WorkloadKind::RecursiveDelete => 5,
            _ if self.with_short_queue().is_some() => 2,
            _ => 1,
        }
    }

    /// Returns the same workload with `SHORT_QUEUE_LENGTH` waiters, or `None` if `self` has fewer
    /// than `LONG_QUEUE_LENGTH` waiters.
    pub fn with_short_queue(self) -> Option<Self> {
        let short_queue_workload = Self {
            client_count: self.client_count.min(SHORT_QUEUE_LENGTH),
            tasks_per_client: self.tasks_per_client.min(SHORT_QUEUE_LENGTH),
            ..self
        };
        (self.total_task_count() >= LONG_QUEUE_LENGTH).then_some(short_queue_workload)
    }
}

pub const WORKLOADS: &[Workload] = &[
    Workload::new("one mutex, no contention", WorkloadKind::Mutex).into_headline(),
    Workload::new("the same, awaiting release()", WorkloadKind::AwaitedRelease).into_headline(),
    Workload::new("a new path each time", WorkloadKind::NewPath).into_headline(),
    Workload::new("a new path each time, 64 tasks", WorkloadKind::NewPath)
        .with_tasks_per_client(64)
        .into_headline(),
    Workload::new("semaphore, no contention", WorkloadKind::Semaphore).into_headline(),
    Workload::new("one mutex, 8 clients", WorkloadKind::Mutex)
        .with_client_count(8)
        .into_headline(),
    Workload::new("one mutex, 128 clients", WorkloadKind::Mutex)
        .with_client_count(128)
        .into_headline(),
    Workload::new("one mutex, 64 tasks", WorkloadKind::Mutex)
        .with_tasks_per_client(64)
        .into_headline(),
    Workload::new("semaphore of 4, 16 clients", WorkloadKind::Semaphore)
        .with_client_count(16)
        .into_headline(),
    Workload::new(
        "read-write lock, 8 clients, 90% reads",
        WorkloadKind::ReadWrite,
    )
    .with_client_count(8)
    .into_headline(),
    Workload::new("one mutex, 1,000 clients", WorkloadKind::Mutex).with_client_count(1000),
    Workload::new("one mutex, 1,000 tasks", WorkloadKind::Mutex).with_tasks_per_client(1000),
    Workload::new(
        "one mutex, 1,000 clients, awaiting release()",
        WorkloadKind::AwaitedRelease,
    )
    .with_client_count(1000),
    Workload::new(
        "read-write lock, 1,000 clients, 90% reads",
        WorkloadKind::ReadWrite,
    )
    .with_client_count(1000),
    Workload::new("with_lock", WorkloadKind::WithLock),
    Workload::new("dyn InterProcessLock", WorkloadKind::TraitObject),
    Workload::new("ReentrantMutex::with_lock", WorkloadKind::Reentrant),
    Workload::new("multi-lock of 3 paths", WorkloadKind::MultiLock),
    Workload::new("one mutex, 8 clients, held 3 ms", WorkloadKind::Mutex)
        .with_client_count(8)
        .with_hold_duration_ms(3),
    Workload::new(
        "semaphore of 4, 16 clients, held 20 ms",
        WorkloadKind::Semaphore,
    )
    .with_client_count(16)
    .with_hold_duration_ms(20),
    Workload::new("create, get, set, delete", WorkloadKind::NodeOperations),
    Workload::new(
        "create, get, set, delete, 64 tasks",
        WorkloadKind::NodeOperations,
    )
    .with_tasks_per_client(64),
    Workload::new(
        "recursive delete of 200 nodes",
        WorkloadKind::RecursiveDelete,
    ),
    Workload::new("failover after a resignation", WorkloadKind::Failover).with_client_count(2),
    Workload::new(
        "double barrier rounds, 8 clients",
        WorkloadKind::DoubleBarrier,
    )
    .with_client_count(8),
    Workload::new("one counter, 8 clients", WorkloadKind::Counter).with_client_count(8),
    Workload::new("ensemble: one mutex, no contention", WorkloadKind::Mutex).with_ensemble(),
    Workload::new("ensemble: one mutex, 8 clients", WorkloadKind::Mutex)
        .with_client_count(8)
        .with_ensemble(),
];
