#include "launch/lifeline.h"

#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "common/log.h"
#include "launch/socket_folder.h"

enum {
    FAREWELL_SECONDS = 3,
};

/* The thread runs until the process has gone, so its state can belong to no caller. */
static struct {
    pthread_mutex_t lock;
    int channel;
    char socket_folder[PATH_MAX];
    bool has_clients;
} lifeline = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void *watch(void *unused)
{
    (void)unused;
    while (poll(&(struct pollfd){.fd = lifeline.channel, .events = POLLRDHUP}, 1, -1) <= 0)
        continue;
    pthread_mutex_lock(&lifeline.lock);
    socket_folder_remove(lifeline.socket_folder);
    if (lifeline.has_clients)
        kill(getpid(), SIGQUIT);
    log_error("The supervisor has died, so this process ends too.");
    sleep(lifeline.has_clients ? FAREWELL_SECONDS : 0);
    _exit(EXIT_FAILURE);
}

bool lifeline_start(int channel, Error *error)
{
    prctl(PR_SET_PDEATHSIG, SIGCONT); /* a stopped process has to run to notice */
    lifeline.channel = channel;
    pthread_t thread;
    int status = pthread_create(&thread, NULL, watch, NULL);
    if (status != 0)
        return error_set(error, ERROR_SYSTEM, "Cannot start a thread: %s.", strerror(status));
    pthread_detach(thread);
    return true;
}

void lifeline_set_duties(const char *socket_folder, bool has_clients)
{
    pthread_mutex_lock(&lifeline.lock);
    snprintf(lifeline.socket_folder, sizeof lifeline.socket_folder, "%s", socket_folder ? socket_folder : "");
    lifeline.has_clients = has_clients;
    pthread_mutex_unlock(&lifeline.lock);
}
