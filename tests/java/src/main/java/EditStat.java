import java.io.File;
import org.apache.zookeeper.data.StatPersisted;
import org.apache.zookeeper.server.ZKDatabase;
import org.apache.zookeeper.server.persistence.FileTxnSnapLog;

/**
 * Edits a node's stat in the snapshot of a stopped server.
 *
 * <p>A command is "DATA_DIRECTORY PATH FIELD VALUE". FIELD is "version" for the data version, or
 * "counter" for the child version, which numbers sequential nodes.
 */
public final class EditStat {
    public static void main(String[] arguments) throws Exception {
        CommandHandler.serveCommands(tokens -> {
            File dataDirectory = new File(tokens[0]);
            String path = tokens[1];
            String fieldName = tokens[2];
            int value = Integer.parseInt(tokens[3]);

            FileTxnSnapLog storage = new FileTxnSnapLog(dataDirectory, dataDirectory);
            ZKDatabase database = new ZKDatabase(storage);
            database.loadDataBase();
            StatPersisted stat = database.getNode(path).stat;
            if (fieldName.equals("version")) {
                stat.setVersion(value);
            } else {
                stat.setCversion(value);
            }
            storage.save(database.getDataTree(), database.getSessionWithTimeOuts(), true);
            return "ok";
        });
    }
}
