import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.HashMap;
import java.util.Map;
import java.util.TreeMap;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import java.util.stream.Collectors;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.recipes.atomic.DistributedAtomicInteger;
import org.apache.curator.framework.recipes.atomic.DistributedAtomicLong;
import org.apache.curator.framework.recipes.atomic.PromotedToLock;
import org.apache.curator.framework.recipes.barriers.DistributedBarrier;
import org.apache.curator.framework.recipes.barriers.DistributedDoubleBarrier;
import org.apache.curator.framework.recipes.cache.CuratorCache;
import org.apache.curator.framework.recipes.leader.LeaderLatch;
import org.apache.curator.framework.recipes.leader.LeaderSelector;
import org.apache.curator.framework.recipes.leader.LeaderSelectorListenerAdapter;
import org.apache.curator.framework.recipes.leader.Participant;
import org.apache.curator.framework.recipes.locks.InterProcessSemaphoreV2;
import org.apache.curator.framework.recipes.nodes.GroupMember;
import org.apache.curator.framework.recipes.nodes.PersistentNode;
import org.apache.curator.framework.recipes.nodes.PersistentTtlNode;
import org.apache.curator.framework.recipes.shared.SharedCount;
import org.apache.curator.framework.recipes.shared.SharedValue;
import org.apache.curator.retry.RetryNTimes;
import org.apache.zookeeper.CreateMode;

/**
 * Operates Java Curator's recipes other than locks, for the interoperability tests. A peer stores
 * one instance of each recipe. A command has the form "NAME [PATH [ARGUMENT]]".
 */
public final class RecipePeer {
    private static final int TTL_MS = 1000;

    private final CuratorFramework client;
    private final Semaphore leadershipReleases = new Semaphore(0);
    private LeaderLatch latch;
    private LeaderSelector selector;
    private DistributedDoubleBarrier doubleBarrier;
    private CuratorCache cache;
    private GroupMember groupMember;
    private SharedCount sharedCount;
    private SharedValue sharedValue;

    private RecipePeer(CuratorFramework client) {
        this.client = client;
    }

    public static void main(String[] arguments) throws Exception {
        RecipePeer peer = new RecipePeer(ClientFactory.connectClient(arguments[0]));
        CommandHandler.serveCommands(tokens -> peer.handleCommand(
                tokens[0], getTokenOrEmpty(tokens, 1), getTokenOrEmpty(tokens, 2)));
    }

    private static String getTokenOrEmpty(String[] tokens, int index) {
        return index < tokens.length ? tokens[index] : "";
    }

    private Object handleCommand(String commandName, String path, String argument)
            throws Exception {
        byte[] data = argument.getBytes(UTF_8);
        switch (commandName) {
            case "start-latch" -> {
                latch = new LeaderLatch(client, path, argument);
                latch.start();
            }
            case "start-selector" -> startSelector(path, argument);
            case "release-leadership" -> leadershipReleases.release();
            case "set-barrier" -> new DistributedBarrier(client, path).setBarrier();
            case "remove-barrier" -> new DistributedBarrier(client, path).removeBarrier();
            case "wait-on-barrier" -> new DistributedBarrier(client, path).waitOnBarrier();
            case "enter-barrier" -> {
                int memberCount = Integer.parseInt(argument);
                doubleBarrier = new DistributedDoubleBarrier(client, path, memberCount);
                doubleBarrier.enter();
            }
            case "leave-barrier" -> doubleBarrier.leave();
            case "start-cache" -> {
                cache = CuratorCache.build(client, path, CuratorCache.Options.COMPRESSED_DATA);
                cache.start();
            }
            case "write-compressed" -> client.create().orSetData().compressed().forPath(path, data);
            case "start-persistent-node" ->
                    new PersistentNode(client, CreateMode.EPHEMERAL, false, path, data).start();
            case "start-ttl-node" -> new PersistentTtlNode(client, path, TTL_MS, data).start();
            case "join-group" -> {
                groupMember = new GroupMember(client, path, argument, "from java".getBytes(UTF_8));
                groupMember.start();
            }
            case "start-shared-count" -> {
                sharedCount = new SharedCount(client, path, 0);
                sharedCount.start();
            }
            case "set-count" -> sharedCount.setCount(Integer.parseInt(argument));
            case "start-shared-value" -> {
                sharedValue = new SharedValue(client, path, data);
                sharedValue.start();
            }
            case "increment-counter" -> incrementCounter(path, Integer.parseInt(argument));
            default -> {
                return handleQuery(commandName, path);
            }
        }
        return "ok";
    }

    private Object handleQuery(String commandName, String path) throws Exception {
        return switch (commandName) {
            case "is-latch-leader" -> latch.hasLeadership();
            case "list-latch-ids" -> latch.getParticipants().stream()
                    .map(Participant::getId)
                    .collect(Collectors.joining(" "));
            case "is-selector-leader" -> selector.hasLeadership();
            case "get-selector-leader" -> selector.getLeader().getId();
            case "get-cached-data" ->
                    cache.get(path).map(node -> new String(node.getData(), UTF_8)).orElse("none");
            case "list-members" -> decodeMembers(groupMember.getCurrentMembers());
            case "get-count" -> sharedCount.getCount();
            case "get-value" -> new String(sharedValue.getValue(), UTF_8);
            case "try-acquire-permit" -> new InterProcessSemaphoreV2(client, path, sharedCount)
                    .acquire(0, TimeUnit.SECONDS) != null;
            case "decrement-counter" ->
                    new DistributedAtomicInteger(client, path, new RetryNTimes(0, 0))
                            .decrement()
                            .postValue();
            default -> throw new IllegalArgumentException("unknown command: " + commandName);
        };
    }

    private void startSelector(String path, String participantId) {
        selector = new LeaderSelector(client, path, new LeaderSelectorListenerAdapter() {
            @Override
            public void takeLeadership(CuratorFramework client) throws InterruptedException {
                leadershipReleases.acquire();
            }
        });
        selector.setId(participantId);
        selector.autoRequeue();
        selector.start();
    }

    private void incrementCounter(String path, int incrementCount) throws Exception {
        PromotedToLock fallbackLock = PromotedToLock.builder().lockPath(path + "-lock").build();
        DistributedAtomicLong counter =
                new DistributedAtomicLong(client, path, new RetryNTimes(1, 1), fallbackLock);
        int successCount = 0;
        while (successCount < incrementCount) {
            if (counter.increment().succeeded()) {
                successCount++;
            }
        }
    }

    private static Map<String, String> decodeMembers(Map<String, byte[]> members) {
        Map<String, String> decodedMembers = new TreeMap<>();
        new HashMap<>(members)
                .forEach((memberId, data) -> decodedMembers.put(memberId, new String(data, UTF_8)));
        return decodedMembers;
    }
}
