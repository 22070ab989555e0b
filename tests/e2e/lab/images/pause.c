// Holds a pod's namespaces open, reaps its orphans, and leaves when told to.
#include <signal.h>

int main(void) {
    sigset_t stop;
    int received;

    signal(SIGCHLD, SIG_IGN);
    sigemptyset(&stop);
    sigaddset(&stop, SIGINT);
    sigaddset(&stop, SIGTERM);
    sigprocmask(SIG_BLOCK, &stop, 0);
    return sigwait(&stop, &received);
}
