import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.api.transaction.CuratorOp;
import org.apache.curator.framework.recipes.atomic.DistributedAtomicLong;
import org.apache.curator.framework.recipes.barriers.DistributedDoubleBarrier;
import org.apache.curator.framework.recipes.leader.LeaderLatch;
import org.apache.curator.framework.recipes.locks.InterProcessLock;
import org.apache.curator.framework.recipes.locks.InterProcessMultiLock;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.framework.recipes.locks.InterProcessReadWriteLock;
import org.apache.curator.framework.recipes.locks.InterProcessSemaphoreV2;
import org.apache.curator.framework.recipes.locks.Lease;
import org.apache.curator.retry.BoundedExponentialBackoffRetry;

/**
 * Runs the workloads of benches/compare with Java Curator.
 *
 * <p>A command lists the components of {@link Workload}, in order. The program prints
 * "window-started" and "window-ended" around the measurement window. The program then prints the
 * iteration count, followed by the window length, p50 latency and p99 latency in nanoseconds.
 */
public final class CompareBench {
    // The following constants must equal their counterparts in benches/compare/iterations.rs.
    private static final int SEMAPHORE_LIMIT = 4;
    private static final int ACQUIRES_PER_WRITE = 10;
    private static final int NODE_DATA_SIZE = 100;
    private static final int SUCCESSOR_QUEUE_DELAY_MS = 30;
    private static final int TREE_NODE_COUNT = 200;
    private static final int NODES_PER_SUBTREE = 20;

    /** The maximum total weight of all holders. A greater total violates mutual exclusion. */
    private static final int EXCLUSIVE_WEIGHT = 1 << 16;
    private static final int PERMIT_WEIGHT = EXCLUSIVE_WEIGHT / SEMAPHORE_LIMIT;
    private static final int READER_WEIGHT = 1;
    private static final int UNSHARED_PATH_WEIGHT = 0;

    private record Workload(
            String kind,
            String connectString,
            String rootPath,
            int clientCount,
            int tasksPerClient,
            int holdTimeMs,
            int windowMs) {
        static Workload parseCommand(String[] tokens) {
            return new Workload(
                    tokens[0],
                    tokens[1],
                    tokens[2],
                    Integer.parseInt(tokens[3]),
                    Integer.parseInt(tokens[4]),
                    Integer.parseInt(tokens[5]),
                    Integer.parseInt(tokens[6]));
        }

        boolean usesAllClients() {
            return kind.equals("failover") || kind.equals("double-barrier");
        }
    }

    private final Workload workload;
    private final String rootPath;
    private final AtomicInteger heldWeight = new AtomicInteger();
    private final AtomicLong lastPathIndex = new AtomicLong();
    private final AtomicLong iterationCount = new AtomicLong();
    private final List<CuratorFramework> clients = new ArrayList<>();
    private final ExecutorService executor = Executors.newCachedThreadPool();
    private volatile boolean isMeasuring;
    private volatile boolean isStopping;

    private CompareBench(Workload workload) {
        this.workload = workload;
        this.rootPath = workload.rootPath();
    }

    public static void main(String[] arguments) throws Exception {
        CommandHandler.serveCommands(
                tokens -> new CompareBench(Workload.parseCommand(tokens)).runWorkload());
    }

    private String runWorkload() throws Exception {
        int clientCount = workload.clientCount();
        for (int index = 0; index < clientCount; index++) {
            clients.add(ClientFactory.connectClient(workload.connectString()));
        }
        List<Future<List<Long>>> workers = new ArrayList<>();
        int workerCount = workload.usesAllClients() ? 1 : clientCount * workload.tasksPerClient();
        for (int index = 0; index < workerCount; index++) {
            Callable<Long> iteration = createIteration(clients.get(index % clientCount));
            workers.add(executor.submit(() -> repeatIteration(iteration)));
        }
        do {
            Thread.sleep(workload.windowMs() / 4);
        } while (iterationCount.get() < 2L * workers.size()
                && workers.stream().noneMatch(Future::isDone));

        System.out.println("window-started");
        isMeasuring = true;
        long startNanos = System.nanoTime();
        Thread.sleep(workload.windowMs());
        isMeasuring = false;
        long elapsedNanos = System.nanoTime() - startNanos;
        System.out.println("window-ended");
        isStopping = true;

        List<Long> latencies = new ArrayList<>();
        for (Future<List<Long>> worker : workers) {
            latencies.addAll(worker.get());
        }
        // Close the clients in parallel, because each close waits for that client's threads to
        // exit.
        executor.invokeAll(
                clients.stream().map(client -> Executors.callable(client::close)).toList());
        executor.shutdown();
        Collections.sort(latencies);
        int sampleCount = latencies.size();
        long p50Nanos = latencies.get(sampleCount / 2);
        long p99Nanos = latencies.get(sampleCount * 99 / 100);
        return sampleCount + " " + elapsedNanos + " " + p50Nanos + " " + p99Nanos;
    }

    private List<Long> repeatIteration(Callable<Long> iteration) throws Exception {
        List<Long> latencies = new ArrayList<>();
        while (!isStopping) {
            long latencyNanos = iteration.call();
            iterationCount.incrementAndGet();
            if (isMeasuring) {
                latencies.add(latencyNanos);
            }
        }
        return latencies;
    }

    /**
     * Creates a callable that runs one iteration of {@code workload} with {@code client}, and
     * returns the duration of the measured operation in nanoseconds.
     */
    private Callable<Long> createIteration(CuratorFramework client) {
        return switch (workload.kind()) {
            case "mutex" -> {
                InterProcessLock mutex = new InterProcessMutex(client, rootPath + "/m");
                yield () -> acquireAndHoldLock(mutex, EXCLUSIVE_WEIGHT);
            }
            case "multi-lock" -> {
                List<String> paths = List.of(rootPath + "/a", rootPath + "/b", rootPath + "/c");
                InterProcessLock multiLock = new InterProcessMultiLock(client, paths);
                yield () -> acquireAndHoldLock(multiLock, EXCLUSIVE_WEIGHT);
            }
            case "new-path" -> () -> acquireAndHoldLock(
                    new InterProcessMutex(client, allocatePath()), UNSHARED_PATH_WEIGHT);
            case "read-write" -> {
                InterProcessReadWriteLock readWriteLock =
                        new InterProcessReadWriteLock(client, rootPath + "/rw");
                yield () -> ThreadLocalRandom.current().nextInt(ACQUIRES_PER_WRITE) == 0
                        ? acquireAndHoldLock(readWriteLock.writeLock(), EXCLUSIVE_WEIGHT)
                        : acquireAndHoldLock(readWriteLock.readLock(), READER_WEIGHT);
            }
            case "semaphore" -> {
                InterProcessSemaphoreV2 semaphore =
                        new InterProcessSemaphoreV2(client, rootPath + "/s", SEMAPHORE_LIMIT);
                yield () -> {
                    long startNanos = System.nanoTime();
                    try (Lease _ = semaphore.acquire()) {
                        return holdLock(startNanos, PERMIT_WEIGHT);
                    }
                };
            }
            case "node-operations" -> () -> {
                long startNanos = System.nanoTime();
                String path = client.create().forPath(allocatePath(), new byte[NODE_DATA_SIZE]);
                client.setData().forPath(path, client.getData().forPath(path));
                client.delete().forPath(path);
                return System.nanoTime() - startNanos;
            };
            case "recursive-delete" -> () -> measureRecursiveDelete(client);
            case "failover" -> this::measureFailover;
            case "double-barrier" -> this::measureDoubleBarrier;
            case "counter" -> {
                // The retry delays match the default policy of zk-curator's counter.
                DistributedAtomicLong counter = new DistributedAtomicLong(
                        client, rootPath + "/n", new BoundedExponentialBackoffRetry(1, 50, 29));
                yield () -> {
                    long startNanos = System.nanoTime();
                    while (!counter.increment().succeeded()) {}
                    return System.nanoTime() - startNanos;
                };
            }
            default -> throw new IllegalArgumentException("unknown workload: " + workload.kind());
        };
    }

    private String allocatePath() {
        return rootPath + "/" + lastPathIndex.incrementAndGet();
    }

    private long acquireAndHoldLock(InterProcessLock lock, int weight) throws Exception {
        long startNanos = System.nanoTime();
        lock.acquire();
        try {
            return holdLock(startNanos, weight);
        } finally {
            lock.release();
        }
    }

    /**
     * Adds {@code weight} to {@code heldWeight} for {@code workload.holdTimeMs()}, and throws if
     * {@code heldWeight} exceeds {@code EXCLUSIVE_WEIGHT}. Returns the acquire latency in
     * nanoseconds, measured from {@code startNanos}.
     */
    private long holdLock(long startNanos, int weight) throws InterruptedException {
        long acquireLatencyNanos = System.nanoTime() - startNanos;
        int totalWeight = heldWeight.addAndGet(weight);
        if (totalWeight > EXCLUSIVE_WEIGHT) {
            throw new IllegalStateException(
                    "holders overlap: their total weight %d exceeds EXCLUSIVE_WEIGHT (%d)"
                            .formatted(totalWeight, EXCLUSIVE_WEIGHT));
        }
        if (workload.holdTimeMs() > 0) {
            Thread.sleep(workload.holdTimeMs());
        }
        heldWeight.addAndGet(-weight);
        return acquireLatencyNanos;
    }

    private long measureFailover() throws Exception {
        LeaderLatch leader = new LeaderLatch(clients.get(0), rootPath + "/e");
        leader.start();
        leader.await();
        try (LeaderLatch successor = new LeaderLatch(clients.get(1), rootPath + "/e")) {
            successor.start();
            Thread.sleep(SUCCESSOR_QUEUE_DELAY_MS);
            long startNanos = System.nanoTime();
            leader.close();
            successor.await();
            return System.nanoTime() - startNanos;
        }
    }

    private long measureDoubleBarrier() throws Exception {
        long startNanos = System.nanoTime();
        String path = allocatePath();
        List<Callable<Object>> members = new ArrayList<>();
        for (CuratorFramework client : clients) {
            DistributedDoubleBarrier barrier =
                    new DistributedDoubleBarrier(client, path, clients.size());
            members.add(() -> {
                barrier.enter();
                barrier.leave();
                return null;
            });
        }
        for (Future<Object> member : executor.invokeAll(members)) {
            member.get();
        }
        return System.nanoTime() - startNanos;
    }

    private long measureRecursiveDelete(CuratorFramework client) throws Exception {
        List<CuratorOp> createOperations = new ArrayList<>();
        createOperations.add(client.transactionOp().create().forPath(rootPath + "/t"));
        for (int index = 0; index < TREE_NODE_COUNT; index++) {
            String path = rootPath + "/t/" + index / NODES_PER_SUBTREE
                    + (index % NODES_PER_SUBTREE == 0 ? "" : "/" + index);
            createOperations.add(client.transactionOp().create().forPath(path));
        }
        client.transaction().forOperations(createOperations);
        long startNanos = System.nanoTime();
        client.delete().deletingChildrenIfNeeded().forPath(rootPath + "/t");
        return System.nanoTime() - startNanos;
    }
}
