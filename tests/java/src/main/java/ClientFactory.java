import java.util.List;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.api.ACLProvider;
import org.apache.curator.framework.imps.DefaultACLProvider;
import org.apache.curator.retry.ExponentialBackoffRetry;
import org.apache.zookeeper.ZooDefs;
import org.apache.zookeeper.data.ACL;

/** Creates clients with the settings that Curator's guide recommends. */
final class ClientFactory {
    static CuratorFramework connectClient(String connectString) throws InterruptedException {
        CuratorFramework client = CuratorFrameworkFactory.builder()
                .connectString(connectString)
                .sessionTimeoutMs(Integer.getInteger("sessionTimeoutMs", 60_000))
                .retryPolicy(new ExponentialBackoffRetry(1000, 3))
                // With ensemble tracking, the client would bypass a proxy in the connect string.
                .ensembleTracker(false)
                .namespace(System.getProperty("namespace"))
                .aclProvider(Boolean.getBoolean("usesCreatorAcl")
                        ? new CreatorAclProvider()
                        : new DefaultACLProvider())
                .build();
        client.start();
        client.blockUntilConnected();
        return client;
    }

    /** Restricts each node to the identity that created the node. */
    private static final class CreatorAclProvider implements ACLProvider {
        @Override
        public List<ACL> getDefaultAcl() {
            return ZooDefs.Ids.CREATOR_ALL_ACL;
        }

        @Override
        public List<ACL> getAclForPath(String path) {
            return getDefaultAcl();
        }
    }
}
