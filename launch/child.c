#include "launch/child.h"

#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/memory.h"
#include "launch/channel.h"

enum {
    REAP_INTERVAL_MICROSECONDS = 5000,
};

static char *title_of(const Pb__Assignment *assignment, int32_t rank_count)
{
    if (assignment->role == PB__ASSIGNMENT__ROLE__TOKENIZER)
        return string_copy(CHILD_TITLE_PREFIX "tokenizer");
    if (assignment->role == PB__ASSIGNMENT__ROLE__SCHEDULER)
        return string_format(CHILD_TITLE_PREFIX "scheduler-%d", assignment->instance);
    return string_format(CHILD_TITLE_PREFIX "worker-%d", assignment->instance * rank_count + assignment->rank);
}

static int listener_of(const Pb__Endpoint *endpoint)
{
    return endpoint ? endpoint->listener : -1;
}

/* Returns 0 or an errno. The child starts with every signal blocked, until it has chosen which ones to heed. */
static int spawn(pid_t *pid, char *title, int channel, const Pb__Assignment *assignment)
{
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, channel, STDIN_FILENO);
    int listeners[] = {assignment->http_listener, listener_of(assignment->front), listener_of(assignment->workers),
                       listener_of(assignment->peers)};
    for (size_t i = 0; i < COUNT_OF(listeners); i++)
        if (listeners[i] >= 0)
            posix_spawn_file_actions_adddup2(&actions, listeners[i], listeners[i]); /* clears close-on-exec */

    sigset_t all;
    sigfillset(&all);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &all);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);

    /* This path leads to the running build even when the file has been replaced. */
    int status = posix_spawn(pid, "/proc/self/exe", &actions, &attributes, (char *[]){title, NULL}, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return status;
}

bool child_start(Child *child, const Pb__Assignment *assignment, int32_t rank_count, Error *error)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return error_set(error, ERROR_SYSTEM, "Cannot make a socket pair: %s.", strerror(errno));
    *child = (Child){.instance = assignment->role == PB__ASSIGNMENT__ROLE__TOKENIZER ? -1 : assignment->instance};
    char *title = title_of(assignment, rank_count);
    int status = spawn(&child->pid, title, ends[1], assignment);
    close(ends[1]);
    if (status == 0) {
        child->channel = ends[0];
        snprintf(child->description, sizeof child->description, "%s (pid %d)", title, child->pid);
    } else {
        child->pid = 0;
        close(ends[0]);
        error_write(error, ERROR_SYSTEM, "Cannot start %s: %s.", title, strerror(status));
    }
    free(title);
    return status == 0;
}

bool child_assign(Child *child, Pb__Assignment *assignment, Error *error)
{
    Pb__Order order = PB__ORDER__INIT;
    order.assignment = assignment;
    return channel_send(child->channel, &order.base, error);
}

static bool reap(Child *child, int flags)
{
    if (!child->pid || waitpid(child->pid, &child->status, flags) != child->pid)
        return false;
    child->pid = 0;
    close(child->channel);
    return true;
}

bool child_reap(Child *child)
{
    return reap(child, WNOHANG);
}

bool child_check_status(const Child *child, Error *error)
{
    if (WIFSIGNALED(child->status))
        return error_set(error, ERROR_SYSTEM, "%s died of signal %d (%s).", child->description, WTERMSIG(child->status),
                         strsignal(WTERMSIG(child->status)));
    if (WEXITSTATUS(child->status) != 0)
        return error_set(error, ERROR_SYSTEM, "%s failed with exit status %d.", child->description,
                         WEXITSTATUS(child->status));
    return true;
}

void child_signal(const Child *child, int signal)
{
    if (child->pid)
        kill(child->pid, signal);
}

void child_dismiss(Child *child)
{
    child->is_dismissed = true;
    child_signal(child, SIGKILL);
}

void child_finish(Child *child, int64_t deadline_ns)
{
    while (child->pid && !child_reap(child) && clock_now_ns() < deadline_ns)
        usleep(REAP_INTERVAL_MICROSECONDS);
    child_signal(child, SIGKILL);
    reap(child, 0);
}
