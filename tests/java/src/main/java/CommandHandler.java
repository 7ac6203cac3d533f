import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;

/** Handles the commands of a line protocol on standard input and output. */
@FunctionalInterface
interface CommandHandler {
    Object handleCommand(String[] tokens) throws Exception;

    /**
     * Prints one response line for each input line, and exits at the end of the input. If
     * {@code handler} throws, the response starts with "error ".
     */
    static void serveCommands(CommandHandler handler) throws Exception {
        haltOnParentExit();
        BufferedReader input =
                new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        String line;
        while ((line = input.readLine()) != null) {
            try {
                System.out.println(handler.handleCommand(line.split(" ")));
            } catch (Exception exception) {
                System.out.println("error " + exception);
            }
        }
        System.exit(0);
    }

    /**
     * Halts the JVM when the parent process exits. A command can block indefinitely, so a loop over
     * the input may never reach the end of the input.
     */
    static void haltOnParentExit() {
        ProcessHandle.current()
                .parent()
                .ifPresent(parent -> parent.onExit().thenRun(() -> Runtime.getRuntime().halt(1)));
    }
}
