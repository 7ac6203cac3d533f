import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.SECONDS;

import java.io.BufferedReader;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.Random;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.recipes.atomic.DistributedAtomicLong;
import org.apache.curator.framework.recipes.barriers.DistributedDoubleBarrier;
import org.apache.curator.framework.recipes.leader.LeaderLatch;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.framework.recipes.locks.InterProcessReadWriteLock;
import org.apache.curator.framework.recipes.locks.InterProcessSemaphoreV2;
import org.apache.curator.framework.recipes.locks.Lease;
import org.apache.curator.framework.recipes.nodes.GroupMember;
import org.apache.curator.framework.recipes.shared.SharedCount;
import org.apache.curator.framework.recipes.shared.VersionedValue;
import org.apache.curator.retry.RetryNTimes;
import org.apache.zookeeper.data.Stat;

/**
 * The Java worker of the chaos test. The paths, the weights and the record format are those of
 * tests/chaos. The arguments are "CONNECT_STRING HISTORY_DIRECTORY SEED". The command "resume"
 * starts the workload, and "idle" stops the workload and closes the client.
 */
public final class ChaosWorker {
    private static final int EXCLUSIVE_WEIGHT = 3000;
    private static final int READER_WEIGHT = 1;
    private static final int SEMAPHORE_LIMIT = 3;
    private static final int MEMBER_COUNT = 3;
    private static final int TREE_WIDTH = 4;
    private static final long BARRIER_PERIOD_NANOS = SECONDS.toNanos(2);
    private static final int WAIT_TIMEOUT_SECONDS = 1;
    private static final Duration INTERRUPT_INTERVAL = Duration.ofSeconds(15);
    private static final int MAX_ITERATION_DELAY_MS = 50;
    private static final int MAX_CRITICAL_SECTION_SLEEP_MS = 50;

    private final String connectString;
    private final FileOutputStream historyFile;
    private final Random random;
    private volatile boolean shouldStop;
    private CuratorFramework client;

    private ChaosWorker(String[] arguments) throws IOException {
        Path filePrefix = Path.of(arguments[1], "java-" + ProcessHandle.current().pid());
        System.setErr(new PrintStream(filePrefix + ".log"));
        connectString = arguments[0];
        historyFile = new FileOutputStream(filePrefix + ".history", true);
        random = new Random(Long.parseLong(arguments[2]));
    }

    public static void main(String[] arguments) throws Exception {
        CommandHandler.haltOnParentExit();
        ChaosWorker worker = new ChaosWorker(arguments);
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
        ClientFactory.connectClient(worker.connectString).close();
        System.out.println("ready");
        // The commands "resume" and "idle" alternate.
        while (input.readLine() != null) {
            worker.shouldStop = false;
            Thread thread = Thread.ofPlatform().start(worker::runClients);
            input.readLine();
            worker.shouldStop = true;
            // Java Curator's `DistributedDoubleBarrier.enter` ignores its timeout if a disconnect
            // precedes its wait, and then ends only by an interrupt.
            while (!thread.join(INTERRUPT_INTERVAL)) {
                thread.interrupt();
            }
            System.out.println("ok");
        }
        System.exit(0);
    }

    /**
     * Runs until an iteration succeeds after {@code shouldStop} was set. Replaces the client after
     * each failure, because a failed call of Java Curator can leave a lock node, which would block
     * the other workers until the end of the session.
     */
    private void runClients() {
        while (true) {
            try (CuratorFramework newClient = ClientFactory.connectClient(connectString);
                    GroupMember member = new GroupMember(
                            newClient, "/replicated/group", "java-" + random.nextInt())) {
                client = newClient;
                member.start();
                do {
                    Thread.sleep(random.nextInt(MAX_ITERATION_DELAY_MS));
                    runIteration(member);
                } while (!shouldStop);
                return;
            } catch (Exception exception) {
                System.err.println("the Java worker replaces its client after " + exception);
            }
        }
    }

    private void runIteration(GroupMember member) throws Exception {
        byte[] data = Long.toString(random.nextLong()).getBytes(UTF_8);
        switch (random.nextInt(12)) {
            case 0, 1, 2 -> useMutex(List.of("/a", "/b", "/selector").get(random.nextInt(3)));
            case 3 -> useReadLock();
            case 4 -> useWriteLock();
            case 5 -> useSemaphore();
            case 6 -> useLatch();
            case 7 -> incrementCounter();
            case 8 -> incrementSharedCount();
            case 9 -> useDoubleBarrier();
            case 10 -> member.setThisData(data);
            default -> client.create()
                    .orSetData()
                    .creatingParentsIfNeeded()
                    .forPath("/replicated/tree/" + random.nextInt(TREE_WIDTH), data);
        }
    }

    private void useMutex(String path) throws Exception {
        var mutex = new InterProcessMutex(client, path) {
            String getNodePath() {
                return getLockPath();
            }
        };
        if (mutex.acquire(WAIT_TIMEOUT_SECONDS, SECONDS)) {
            runCriticalSection(path, EXCLUSIVE_WEIGHT, mutex.getNodePath());
            mutex.release();
        }
    }

    private void useReadLock() throws Exception {
        var lock = new InterProcessReadWriteLock(client, "/rw").readLock();
        if (lock.acquire(WAIT_TIMEOUT_SECONDS, SECONDS)) {
            runCriticalSection("/rw", READER_WEIGHT, lock.getLockPath());
            lock.release();
        }
    }

    private void useWriteLock() throws Exception {
        var lock = new InterProcessReadWriteLock(client, "/rw").writeLock();
        if (lock.acquire(WAIT_TIMEOUT_SECONDS, SECONDS)) {
            runCriticalSection("/rw", EXCLUSIVE_WEIGHT, lock.getLockPath());
            lock.release();
        }
    }

    private void useSemaphore() throws Exception {
        var semaphore = new InterProcessSemaphoreV2(client, "/s", SEMAPHORE_LIMIT);
        try (Lease permit = semaphore.acquire(WAIT_TIMEOUT_SECONDS, SECONDS)) {
            if (permit != null) {
                String nodePath = "/s/leases/" + permit.getNodeName();
                runCriticalSection("/s", EXCLUSIVE_WEIGHT / SEMAPHORE_LIMIT, nodePath);
            }
        }
    }

    private void useLatch() throws Exception {
        try (LeaderLatch latch = new LeaderLatch(client, "/latch")) {
            latch.start();
            if (latch.await(WAIT_TIMEOUT_SECONDS, SECONDS)
                    && latch.getLastPathIsLeader() instanceof String nodePath) {
                runCriticalSection("/latch", EXCLUSIVE_WEIGHT, nodePath);
            }
        }
    }

    /**
     * Records a grant. Java Curator does not report the loss of a lock, so the record requires a
     * committed transaction which proves that {@code nodePath} existed at {@code lastHeldAt}.
     */
    private void runCriticalSection(String resource, int weight, String nodePath) throws Exception {
        long grantedAt = System.nanoTime();
        Stat stat = new Stat();
        client.getData().storingStatIn(stat).forPath(nodePath);
        Thread.sleep(random.nextInt(MAX_CRITICAL_SECTION_SLEEP_MS));
        long lastHeldAt = System.nanoTime();
        client.transaction().forOperations(client.transactionOp().check().forPath(nodePath));
        writeRecord(grantedAt, """
                {"Grant":{"resource":"%s","weight":%d,"token":%d,"granted_at":%d,\
                "last_held_at":%d}}"""
                .formatted(resource, weight, stat.getCzxid(), grantedAt, lastHeldAt));
    }

    /**
     * Increments the counter with a compare-and-set. Java Curator resends an unacknowledged write,
     * so a failed compare-and-set may have been applied, and its outcome is recorded as unknown.
     */
    private void incrementCounter() throws Exception {
        var counter = new DistributedAtomicLong(client, "/counter", new RetryNTimes(0, 0));
        long newValue = counter.get().postValue() + 1;
        long calledAt = System.nanoTime();
        String recordFormat = """
                {"Counter":{"effect":"Increment","value":%d,"called_at":%d,"returned_at":%d}}""";
        writeRecord(calledAt, recordFormat.formatted(newValue, calledAt, null));
        if (counter.compareAndSet(newValue - 1, newValue).succeeded()) {
            writeRecord(calledAt, recordFormat.formatted(newValue, calledAt, System.nanoTime()));
        }
    }

    private void incrementSharedCount() throws Exception {
        try (SharedCount sharedCount = new SharedCount(client, "/replicated/count", 0)) {
            sharedCount.start();
            VersionedValue<Integer> previousCount = sharedCount.getVersionedValue();
            sharedCount.trySetCount(previousCount, previousCount.getValue() + 1);
        }
    }

    private void useDoubleBarrier() throws Exception {
        long calledAt = System.nanoTime();
        String path = "/double-barrier/" + calledAt / BARRIER_PERIOD_NANOS;
        writeRecord(calledAt, """
                {"Member":{"path":"%s","enter_called_at":%d}}""".formatted(path, calledAt));
        var barrier = new DistributedDoubleBarrier(client, path, MEMBER_COUNT);
        if (barrier.enter(WAIT_TIMEOUT_SECONDS, SECONDS)) {
            barrier.leave(WAIT_TIMEOUT_SECONDS, SECONDS);
        }
    }

    private void writeRecord(long id, String record) throws IOException {
        historyFile.write("[%d,%s]\n".formatted(id, record).getBytes(UTF_8));
    }
}
