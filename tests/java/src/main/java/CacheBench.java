import java.lang.management.ManagementFactory;
import java.util.concurrent.CountDownLatch;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.recipes.cache.CuratorCache;
import org.apache.curator.framework.recipes.cache.CuratorCacheListener;

/**
 * Loads a Java {@code CuratorCache} for benches/cache.rs. The commands are "load-cache PATH",
 * "close-cache" and "get-heap-size".
 */
public final class CacheBench {
    private static CuratorCache cache;

    public static void main(String[] arguments) throws Exception {
        CuratorFramework client = ClientFactory.connectClient(arguments[0]);
        CommandHandler.serveCommands(tokens -> switch (tokens[0]) {
            case "load-cache" -> {
                CountDownLatch initializationLatch = new CountDownLatch(1);
                cache = CuratorCache.build(client, tokens[1]);
                CuratorCacheListener listener = CuratorCacheListener.builder()
                        .forInitialized(initializationLatch::countDown)
                        .build();
                cache.listenable().addListener(listener);
                cache.start();
                initializationLatch.await();
                yield cache.size();
            }
            case "close-cache" -> {
                cache.close();
                cache = null;
                yield "ok";
            }
            case "get-heap-size" -> {
                System.gc();
                yield ManagementFactory.getMemoryMXBean().getHeapMemoryUsage().getUsed();
            }
            default -> throw new IllegalArgumentException("unknown command: " + tokens[0]);
        });
    }
}
