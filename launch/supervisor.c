#include "launch/supervisor.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/arithmetic.h"
#include "common/clock.h"
#include "common/memory.h"
#include "launch/restarts.h"
#include "tokenizer_proc/tokenizer_proc.h"

#define NEVER INT64_MAX
#define FAREWELL_NS (3 * NS_PER_SECOND) /* for the tokenizer process to fail its open requests */
#define MPIRUN_FAREWELL_SECONDS 0.6     /* the part of mpirun's delay that is kept for that */

enum {
    EXIT_SECONDS = 30, /* for all processes to end once the first has */
};

static const int stop_signals[] = {SIGTERM, SIGINT, SIGUSR1, SIGHUP};

typedef struct {
    Supervised given;
    int signals;
    int events; /* signals and the tokenizer's notices, as one descriptor */
    Restarts *restarts;
    bool has_served;
    bool was_interrupted;
    int64_t cut_off_ns; /* stop then, whatever is still running */
    int64_t exit_deadline_ns;
} Supervisor;

static void exit_cleanly(int signal)
{
    (void)signal;
    _exit(EXIT_SUCCESS);
}

/* nohup has SIGHUP ignored, and then it stays so. */
static bool is_heeded(int signal)
{
    struct sigaction action;
    return signal != SIGHUP || sigaction(signal, NULL, &action) != 0 || action.sa_handler != SIG_IGN;
}

void supervisor_exit_on_signals(void)
{
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN); /* a write beyond `ulimit -f` then fails as one to a full disk does */
    signal(SIGCHLD, SIG_DFL); /* if it were inherited as ignored, children would leave no status */
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++)
        if (is_heeded(stop_signals[i]))
            signal(stop_signals[i], exit_cleanly);
}

static sigset_t watched_signals(void)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGCHLD);
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++)
        if (is_heeded(stop_signals[i]))
            sigaddset(&set, stop_signals[i]);
    return set;
}

void supervisor_hold_signals(void)
{
    sigset_t set = watched_signals();
    pthread_sigmask(SIG_BLOCK, &set, NULL);
}

static bool watch_descriptor(const Supervisor *supervisor, int descriptor, uint32_t flags)
{
    return epoll_ctl(supervisor->events, EPOLL_CTL_ADD, descriptor, &(struct epoll_event){EPOLLIN | flags, {0}}) == 0;
}

static bool open_events(Supervisor *supervisor, Error *error)
{
    sigset_t set = watched_signals();
    supervisor->signals = signalfd(-1, &set, SFD_NONBLOCK | SFD_CLOEXEC);
    supervisor->events = epoll_create1(EPOLL_CLOEXEC);
    const Child *tokenizer = supervisor->given.tokenizer;
    if (watch_descriptor(supervisor, supervisor->signals, 0) &&
        (!tokenizer || watch_descriptor(supervisor, tokenizer->channel, EPOLLET)))
        return true;
    return error_set(error, ERROR_SYSTEM, "Cannot watch the node's processes: %s.", strerror(errno));
}

static NodeState state_of(const Supervisor *supervisor)
{
    return cluster_own_state(supervisor->given.cluster);
}

static void advance(Supervisor *supervisor, NodeState state)
{
    cluster_advance(supervisor->given.cluster, state);
    probe_server_set_healthy(supervisor->given.probes, state_of(supervisor) == NODE_STATE(SERVING));
}

static void start_serving(Supervisor *supervisor)
{
    supervisor->has_served = true;
    restarts_allow(supervisor->restarts);
    advance(supervisor, NODE_STATE(SERVING));
    supervisor->given.on_ready(supervisor->given.context);
}

static void expect_exits_within(Supervisor *supervisor, int64_t seconds)
{
    int64_t deadline_ns = clock_now_ns() + seconds * NS_PER_SECOND;
    supervisor->exit_deadline_ns = MIN(supervisor->exit_deadline_ns, deadline_ns);
}

/* The tokenizer process times the drain, but it may itself be stopped or stuck. */
static void order_drain(Supervisor *supervisor)
{
    child_signal(supervisor->given.tokenizer, SIGTERM);
    child_signal(supervisor->given.tokenizer, SIGCONT);
    expect_exits_within(supervisor, TOKENIZER_DRAIN_SECONDS + EXIT_SECONDS);
}

/* Another node only asks for it: draining starts at the tokenizer process. */
static void drain(Supervisor *supervisor)
{
    const Child *tokenizer = supervisor->given.tokenizer;
    if (tokenizer && state_of(supervisor) == NODE_STATE(STARTING))
        supervisor->cut_off_ns = 0;
    else if (tokenizer && state_of(supervisor) == NODE_STATE(SERVING))
        order_drain(supervisor);
    advance(supervisor, NODE_STATE(DRAINING));
}

static void stop_before_mpirun_kills(Supervisor *supervisor)
{
    const Node *node = supervisor->given.node;
    if (supervisor->cut_off_ns != NEVER)
        return;
    double seconds = node->kill_delay_seconds - MPIRUN_FAREWELL_SECONDS;
    supervisor->cut_off_ns = clock_now_ns() + (int64_t)(seconds * NS_PER_SECOND);
    if (node->rank == 0)
        log_warning("mpirun leaves requests %.1f s to finish. Send it SIGUSR1 to stop without cutting any off.",
                    seconds);
}

static void obey_signal(Supervisor *supervisor, int signal)
{
    if (state_of(supervisor) < NODE_STATE(DRAINING))
        log_info("Received SIG%s: stopping.%s", sigabbrev_np(signal),
                 signal == SIGINT ? " Press Ctrl-C again not to wait for open requests." : "");
    if (signal == SIGINT && supervisor->was_interrupted)
        supervisor->cut_off_ns = 0;
    else if (signal == SIGTERM && supervisor->given.node->kill_delay_seconds > 0)
        stop_before_mpirun_kills(supervisor);
    supervisor->was_interrupted |= signal == SIGINT;
    drain(supervisor);
}

static bool read_notices(Supervisor *supervisor, Error *error)
{
    const Child *tokenizer = supervisor->given.tokenizer;
    for (Notice notice; tokenizer && tokenizer->pid && notice_receive(tokenizer->channel, &notice);) {
        if (notice.kind != NOTICE_SERVING && !restarts_take_notice(supervisor->restarts, &notice, error))
            return false;
        if (notice.kind == NOTICE_SERVING && state_of(supervisor) == NODE_STATE(STARTING))
            start_serving(supervisor);
    }
    return true;
}

static void read_signals(Supervisor *supervisor)
{
    for (struct signalfd_siginfo signal; read(supervisor->signals, &signal, sizeof signal) == sizeof signal;)
        if (signal.ssi_signo != SIGCHLD)
            obey_signal(supervisor, (int)signal.ssi_signo);
}

/* A process exits with status 0 only once the tokenizer process has drained. */
static bool reap_children(Supervisor *supervisor, Error *error)
{
    for (size_t i = 0; i < supervisor->given.child_count; i++) {
        Child *child = &supervisor->given.children[i];
        if (!child_reap(child) || child->is_dismissed)
            continue;
        if (child_check_status(child, error)) {
            drain(supervisor);
            expect_exits_within(supervisor, EXIT_SECONDS);
        } else if (child == supervisor->given.tokenizer || !restarts_take_death(supervisor->restarts, child, error)) {
            return false;
        }
    }
    return true;
}

static void follow_other_nodes(Supervisor *supervisor)
{
    for (size_t i = 0; i < cluster_contact_count(supervisor->given.cluster); i++) {
        const Contact *contact = cluster_contact(supervisor->given.cluster, i);
        if (contact->state >= NODE_STATE(DRAINING))
            drain(supervisor);
        if (contact->rank == 0 && contact->state == NODE_STATE(STOPPED))
            supervisor->cut_off_ns = 0;
        if (contact->rank == 0 && contact->state == NODE_STATE(SERVING) && state_of(supervisor) < contact->state)
            start_serving(supervisor);
    }
}

/* Returns false while this node, or for node 0 any node, has a process left, and says which. */
static bool all_have_ended(const Supervisor *supervisor, Error *straggler)
{
    for (size_t i = 0; i < supervisor->given.child_count; i++)
        if (supervisor->given.children[i].pid)
            return error_set(straggler, ERROR_SYSTEM, "%s was still running %d s after the drain.",
                             supervisor->given.children[i].description, EXIT_SECONDS);
    for (size_t i = 0; i < cluster_contact_count(supervisor->given.cluster); i++) {
        const Contact *contact = cluster_contact(supervisor->given.cluster, i);
        if (contact->rank != 0 && contact->state != NODE_STATE(STOPPED))
            return error_set(straggler, ERROR_SYSTEM, "Node %d was still running %d s after the drain.", contact->rank,
                             EXIT_SECONDS);
    }
    return true;
}

/* An instance that was restarting has missed the order to shut down, and nobody is left for it to serve. */
static bool is_restarting_in_vain(const Supervisor *supervisor)
{
    const Child *tokenizer = supervisor->given.tokenizer;
    return tokenizer && !tokenizer->pid && !restarts_are_over(supervisor->restarts, &(Error){0});
}

static bool watch(Supervisor *supervisor, Error *error)
{
    for (;;) {
        struct epoll_event events[2];
        epoll_wait(supervisor->events, events, COUNT_OF(events), 0);
        bool is_well = read_notices(supervisor, error);
        read_signals(supervisor);
        is_well = is_well && cluster_exchange(supervisor->given.cluster, error);
        if (is_well)
            follow_other_nodes(supervisor);
        if (clock_now_ns() >= supervisor->cut_off_ns)
            return true;
        if (!is_well || !reap_children(supervisor, error))
            return false;
        if (is_restarting_in_vain(supervisor))
            return true;
        if (!restarts_advance(supervisor->restarts, error))
            return false;
        if (all_have_ended(supervisor, error) && restarts_are_over(supervisor->restarts, error))
            return true;
        if (clock_now_ns() >= supervisor->exit_deadline_ns)
            return false;
        int64_t deadline_ns = MIN(supervisor->cut_off_ns, supervisor->exit_deadline_ns);
        int64_t restarts_due_ns = restarts_deadline_ns(supervisor->restarts);
        cluster_wait(supervisor->given.cluster, supervisor->events, MIN(deadline_ns, restarts_due_ns));
    }
}

static void find_first_cause(Supervisor *supervisor, Error *error)
{
    usleep(CHILD_SETTLE_MICROSECONDS);
    for (size_t i = 0; i < supervisor->given.child_count; i++) {
        Child *child = &supervisor->given.children[i];
        child_reap(child);
        if (!child->is_dismissed && WIFSIGNALED(child->status)) {
            child_check_status(child, error);
            return;
        }
    }
}

static void end_children(const Supervised *given, bool has_clients)
{
    for (size_t i = 0; i < given->child_count; i++)
        child_signal(&given->children[i], has_clients && &given->children[i] == given->tokenizer ? SIGQUIT : SIGKILL);
    int64_t deadline_ns = clock_now_ns() + FAREWELL_NS;
    for (size_t i = 0; i < given->child_count; i++)
        child_finish(&given->children[i], deadline_ns);
}

bool supervisor_run(const Supervised *supervised, Error *error)
{
    Supervisor supervisor = {
        .given = *supervised, .restarts = restarts_create(supervised), .cut_off_ns = NEVER, .exit_deadline_ns = NEVER};
    bool ok = open_events(&supervisor, error) && watch(&supervisor, error);
    if (!ok) {
        find_first_cause(&supervisor, error);
        cluster_fail(supervised->cluster, error->message);
    }
    advance(&supervisor, NODE_STATE(STOPPED));
    end_children(supervised, supervisor.has_served);
    /* mpirun kills all ranks as soon as one exits, and node 0 may still be telling its clients. */
    if (supervised->node->uses_mpi && supervised->node->rank != 0)
        cluster_outlast_node_0(supervised->cluster, clock_now_ns() + FAREWELL_NS);
    restarts_destroy(supervisor.restarts);
    close(supervisor.events);
    close(supervisor.signals);
    return ok;
}
