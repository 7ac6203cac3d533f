// Makes zklock consume one SIGCONT just before it stops itself with SIGTSTP, as if that SIGCONT had
// arrived before the stop.
#include <pthread.h>
#include <signal.h>

int raise(int signal_number) {
    if (signal_number == SIGTSTP) {
        pthread_kill(pthread_self(), SIGSTOP);
    }
    return pthread_kill(pthread_self(), signal_number);
}
