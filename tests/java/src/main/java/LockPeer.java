import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.util.ArrayDeque;
import java.util.Deque;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.recipes.locks.InterProcessLock;
import org.apache.curator.framework.recipes.locks.InterProcessMultiLock;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.framework.recipes.locks.InterProcessReadWriteLock;
import org.apache.curator.framework.recipes.locks.InterProcessSemaphoreMutex;
import org.apache.curator.framework.recipes.locks.InterProcessSemaphoreV2;
import org.apache.curator.framework.recipes.locks.Lease;
import org.apache.curator.framework.recipes.locks.Revoker;

/**
 * Operates Java Curator's locks on one thread, for the interoperability tests. A command is "NAME
 * LOCK_TYPE PATH [ARGUMENT...]".
 */
public final class LockPeer {
    private final CuratorFramework client;
    private final Map<String, InterProcessLock> locks = new HashMap<>();
    private final Map<String, InterProcessReadWriteLock> readWriteLocks = new HashMap<>();
    private final CountDownLatch revocationLatch = new CountDownLatch(1);

    private LockPeer(CuratorFramework client) {
        this.client = client;
    }

    public static void main(String[] arguments) throws Exception {
        LockPeer peer = new LockPeer(ClientFactory.connectClient(arguments[0]));
        CommandHandler.serveCommands(peer::handleCommand);
    }

    private Object handleCommand(String[] tokens) throws Exception {
        String commandName = tokens[0];
        String lockType = tokens[1];
        String path = tokens[2];
        InterProcessLock lock =
                locks.computeIfAbsent(lockType + path, _ -> createLock(lockType, path));
        switch (commandName) {
            case "acquire" -> lock.acquire();
            case "release" -> lock.release();
            case "try-acquire" -> {
                return lock.acquire(0, TimeUnit.SECONDS);
            }
            case "list-participants" -> {
                return String.join(" ", lock instanceof SemaphoreLock semaphoreLock
                        ? semaphoreLock.semaphore.getParticipantNodes()
                        : ((InterProcessMutex) lock).getParticipantNodes());
            }
            case "make-revocable" ->
                    ((InterProcessMutex) lock).makeRevocable(_ -> revocationLatch.countDown());
            case "await-revocation" -> revocationLatch.await();
            case "request-revocation" -> Revoker.attemptRevoke(client, tokens[3]);
            case "contend" -> contendUntilStopped(lock, Path.of(tokens[3]), tokens[4]);
            default -> throw new IllegalArgumentException("unknown command: " + commandName);
        }
        return "ok";
    }

    private InterProcessLock createLock(String lockType, String path) {
        InterProcessReadWriteLock readWriteLock = readWriteLocks.computeIfAbsent(
                path, _ -> new InterProcessReadWriteLock(client, path));
        return switch (lockType) {
            case "Mutex", "Reentrant" -> new InterProcessMutex(client, path);
            case "Read" -> readWriteLock.readLock();
            case "Write" -> readWriteLock.writeLock();
            case "Semaphore" -> new SemaphoreLock(
                    new InterProcessSemaphoreV2(client, path, 2), new ArrayDeque<>());
            case "SemaphoreMutex" -> new InterProcessSemaphoreMutex(client, path);
            case "Multi" -> new InterProcessMultiLock(client, List.of(path + "/a", path + "/b"));
            default -> throw new IllegalArgumentException("unknown lock type: " + lockType);
        };
    }

    /**
     * Acquires and releases {@code lock} until a file named "stop" exists in the directory of
     * {@code historyFile}. Appends {@code weight} to {@code historyFile} after each acquire, and
     * the negated {@code weight} before each release.
     */
    private void contendUntilStopped(InterProcessLock lock, Path historyFile, String weight)
            throws Exception {
        while (!Files.exists(historyFile.resolveSibling("stop"))) {
            lock.acquire();
            appendLine(historyFile, "java " + weight);
            client.checkExists().forPath("/");
            appendLine(historyFile, "java -" + weight);
            lock.release();
        }
    }

    private static void appendLine(Path historyFile, String line) throws Exception {
        Files.writeString(historyFile, line + "\n", StandardOpenOption.APPEND);
    }

    /** Adapts a semaphore to {@code InterProcessLock}, with one permit per acquire. */
    private record SemaphoreLock(InterProcessSemaphoreV2 semaphore, Deque<Lease> heldPermits)
            implements InterProcessLock {
        @Override
        public void acquire() throws Exception {
            heldPermits.push(semaphore.acquire());
        }

        @Override
        public boolean acquire(long time, TimeUnit unit) throws Exception {
            Lease permit = semaphore.acquire(time, unit);
            return permit != null && heldPermits.add(permit);
        }

        @Override
        public void release() throws Exception {
            heldPermits.pop().close();
        }

        @Override
        public boolean isAcquiredInThisProcess() {
            return !heldPermits.isEmpty();
        }
    }
}
