# Supervises a process. "$1" is the process's directory, and the remaining arguments are its command
# line. The script reads commands (start, stop, status) from standard input, and responds to each
# command with the pid, or with an empty line if the process is not running. At the end of the
# input, which occurs regardless of how the test process exits, the script kills the process and
# deletes "$directory".
trap '' HUP INT PIPE TERM
directory=$1
shift
pid=

kill_process() {
    [ -z "$pid" ] || { kill -KILL "$pid" && wait "$pid"; }
    pid=
}

while read -r command; do
    [ -z "$pid" ] || kill -0 "$pid" || { wait "$pid" && : >"$directory/succeeded"; pid=; }
    case $command in
        start) [ -n "$pid" ] || { (trap - HUP PIPE TERM; exec "$@") </dev/null >>"$directory/server.log" 2>&1 & pid=$!; } ;;
        stop) kill_process ;;
    esac
    echo "$pid"
done
kill_process
rm -rf "$directory"
