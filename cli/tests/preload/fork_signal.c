// Sends the signal number GROUP_SIGNAL to the process group at the step of zklock's startup that
// GROUP_SIGNAL_STEP names, as in "watchdog before_fork".
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *const PROCESS_NAMES[] = {"zklock", "reaper", "watchdog", "command"};
static int process_index;

// The sender is a new process, because zklock does not forward signals from the reaper or the
// watchdog. `_Fork` does not run the fork handlers.
static void send_group_signal(void) {
    pid_t sender_pid = _Fork();
    if (sender_pid == 0) {
        int signal_number = atoi(getenv("GROUP_SIGNAL"));
        signal(signal_number, SIG_IGN);
        _exit(kill(0, signal_number));
    }
    while (waitpid(sender_pid, NULL, 0) == -1 && errno == EINTR) {
    }
}

static void send_group_signal_at_step(const char *event_name) {
    char step[64];
    snprintf(step, sizeof step, "%s %s", PROCESS_NAMES[process_index], event_name);
    if (strcmp(step, getenv("GROUP_SIGNAL_STEP")) == 0) {
        send_group_signal();
    }
}

static void handle_before_fork(void) { send_group_signal_at_step("before_fork"); }

static void handle_after_fork(void) { send_group_signal_at_step("after_fork"); }

static void handle_child_start(void) {
    process_index++;
    send_group_signal_at_step("start");
}

__attribute__((constructor)) static void register_fork_handlers(void) {
    if (strcmp(program_invocation_short_name, "lock") == 0) {
        process_index = 1;
        send_group_signal_at_step("after_exec");
    } else if (strcmp(program_invocation_short_name, "zklock") != 0) {
        return;
    }
    pthread_atfork(handle_before_fork, handle_after_fork, handle_child_start);
}
