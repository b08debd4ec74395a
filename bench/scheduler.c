/* `sluice bench scheduler`: the processor time that a real scheduler process spends on one decode step. Its own
 * thread takes every rank's result, plans, packs and sends; ZeroMQ's thread makes the system calls that move bytes. */
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "bench/bench.h"
#include "bench/scheduler_peers.h"
#include "common/command_flags.h"
#include "common/memory.h"
#include "scheduler_proc/scheduler_proc.h"

#define IPC_SCHEME "ipc://"

enum {
    ROW_COUNT = 256,
    PROMPT_TOKENS = 1024,
    ROUND_COUNT = 7,
    STEPS_A_ROUND = 160,
};

typedef struct {
    double own_thread_us;
    double all_threads_us;
} Usage;

/* Only a thread of the same process may read a thread's clock, so the scheduler's process has one that answers. */
typedef struct {
    int socket;
    clockid_t own_thread;
} Meter;

typedef struct {
    double own_thread_us[ROUND_COUNT];
    double all_threads_us[ROUND_COUNT];
} Rounds;

static double read_clock_us(clockid_t clock)
{
    struct timespec used;
    CHECK(clock_gettime(clock, &used) == 0);
    return (double)used.tv_sec * 1e6 + (double)used.tv_nsec / 1e3;
}

static void *answer_readings(void *argument)
{
    const Meter *meter = argument;
    for (char question; recv(meter->socket, &question, 1, 0) == 1;) {
        Usage usage = {read_clock_us(meter->own_thread), read_clock_us(CLOCK_PROCESS_CPUTIME_ID)};
        send(meter->socket, &usage, sizeof usage, MSG_NOSIGNAL);
    }
    return NULL;
}

static void run_scheduler(const Topology *topology, int socket)
{
    Meter meter = {.socket = socket};
    pthread_t thread;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    CHECK(pthread_getcpuclockid(pthread_self(), &meter.own_thread) == 0 &&
          pthread_create(&thread, NULL, answer_readings, &meter) == 0);

    Options options;
    Error error;
    options_set_defaults(&options);
    if (!scheduler_proc_run(&options, topology, &error))
        log_error("%s", error.message);
    _exit(1);
}

static bool read_usage(int meter, Usage *usage, Error *error)
{
    if (send(meter, "?", 1, MSG_NOSIGNAL) != 1 || recv(meter, usage, sizeof *usage, MSG_WAITALL) != sizeof *usage)
        return error_set(error, ERROR_SYSTEM, "The scheduler has ended.");
    return true;
}

static bool time_rounds(SchedulerPeers *peers, int meter, Rounds *rounds, Error *error)
{
    for (int round = 0; round < ROUND_COUNT; round++) {
        Usage before;
        Usage after;
        if (!read_usage(meter, &before, error))
            return false;
        for (int step = 0; step < STEPS_A_ROUND; step++)
            if (!scheduler_peers_run_step(peers, error))
                return false;
        if (!read_usage(meter, &after, error))
            return false;
        rounds->own_thread_us[round] = (after.own_thread_us - before.own_thread_us) / STEPS_A_ROUND;
        rounds->all_threads_us[round] = (after.all_threads_us - before.all_threads_us) / STEPS_A_ROUND;
    }
    return true;
}

static bool drive_scheduler(const Topology *topology, pid_t scheduler, int meter, Rounds *rounds, Error *error)
{
    SchedulerWorkload workload = {ROW_COUNT, PROMPT_TOKENS, ROUND_COUNT * STEPS_A_ROUND};
    SchedulerPeers *peers = scheduler_peers_start(topology, workload, error);
    bool ok = peers && time_rounds(peers, meter, rounds, error);
    kill(scheduler, SIGKILL);
    waitpid(scheduler, NULL, 0);
    if (peers)
        scheduler_peers_destroy(peers);
    return ok;
}

static bool measure(const Topology *topology, Rounds *rounds, Error *error)
{
    int meter[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, meter) != 0)
        return error_set(error, ERROR_SYSTEM, "Cannot open a socket: %s.", strerror(errno));
    pid_t scheduler = fork();
    if (scheduler == 0)
        run_scheduler(topology, meter[1]);
    bool ok = scheduler > 0 || error_set(error, ERROR_SYSTEM, "Cannot start a scheduler: %s.", strerror(errno));
    close(meter[1]);
    ok = ok && drive_scheduler(topology, scheduler, meter[0], rounds, error);
    close(meter[0]);
    return ok;
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void print_spread(double *rounds_us)
{
    qsort(rounds_us, ROUND_COUNT, sizeof *rounds_us, compare_doubles);
    printf("  %6.0f (%4.0f to %4.0f)", rounds_us[ROUND_COUNT / 2], rounds_us[0], rounds_us[ROUND_COUNT - 1]);
}

static bool print_table(Topology topology, Error *error)
{
    static const int32_t rank_counts[] = {1, 8, 64};
    printf("Microseconds of processor time for a step of %d rows: the median and range of %d rounds of %d steps\n",
           ROW_COUNT, ROUND_COUNT, STEPS_A_ROUND);
    printf("%5s  %21s  %21s\n", "ranks", "scheduler's thread", "with ZeroMQ's");
    for (size_t i = 0; i < COUNT_OF(rank_counts); i++) {
        Rounds rounds;
        topology.rank_count = rank_counts[i];
        fflush(stdout);
        if (!measure(&topology, &rounds, error))
            return false;
        printf("%5d", rank_counts[i]);
        print_spread(rounds.own_thread_us);
        print_spread(rounds.all_threads_us);
        putchar('\n');
    }
    return true;
}

static bool run_in_private_folder(Error *error)
{
    char folder[] = P_tmpdir "/sluice-bench-XXXXXX";
    if (!mkdtemp(folder))
        return error_set(error, ERROR_SYSTEM, "Cannot make a folder in %s: %s.", P_tmpdir, strerror(errno));
    char *front = string_format(IPC_SCHEME "%s/front", folder);
    char *workers = string_format(IPC_SCHEME "%s/workers", folder);
    bool ok = print_table((Topology){.front = {front, -1, NULL}, .workers = {workers, -1, NULL}}, error);
    unlink(front + strlen(IPC_SCHEME));
    unlink(workers + strlen(IPC_SCHEME));
    rmdir(folder);
    free(front);
    free(workers);
    return ok;
}

int bench_scheduler_main(int count, char **arguments)
{
    const char *usage = "Usage: sluice bench scheduler\n\n"
                        "Measures the scheduler's processor time for one step, against ranks that compute nothing.\n"
                        "It takes no flags.";
    int status;
    if (!command_flags_parse(&(CommandFlags){0}, usage, count, arguments, NULL, &status))
        return status;
    Error error;
    if (run_in_private_folder(&error))
        return 0;
    log_error("%s", error.message);
    return 1;
}
