#include "launch/mpi/module.h"

#include <limits.h>
#include <mpi.h>
#include <sched.h>
#include <string.h>

#include "common/clock.h"
#include "common/memory.h"

#define YIELD_NS (2 * NS_PER_MS)
#define NAP_NS (NS_PER_MS / 5)

typedef struct {
    Peers base;
    MPI_Comm communicator;
    ARRAY(float) addends;
} MpiPeers;

static bool succeeded(int status, const char *call, Error *error)
{
    if (status == MPI_SUCCESS)
        return true;
    char cause[MPI_MAX_ERROR_STRING] = "";
    MPI_Error_string(status, cause, &(int){0});
    return error_set(error, ERROR_SYSTEM, "%s failed: %s.", call, cause);
}

/* MPI's own waits spin, on a core that the awaited rank may need. */
static bool await(MPI_Request *request, Error *error)
{
    for (int64_t start_ns = clock_now_ns();;) {
        int done = 0;
        if (!succeeded(MPI_Test(request, &done, MPI_STATUS_IGNORE), "MPI_Test", error))
            return false;
        if (done)
            return true;
        if (clock_now_ns() - start_ns < YIELD_NS)
            sched_yield();
        else
            nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL);
    }
}

static bool all_gather(Peers *base, const void *mine, size_t bytes, void *all, Error *error)
{
    if (bytes > INT_MAX)
        return error_set(error, ERROR_UNSUPPORTED, "MPI cannot gather %zu bytes from a rank at once.", bytes);
    bool in_place = mine == (char *)all + (size_t)base->rank * bytes;
    MPI_Request request;
    int status = MPI_Iallgather(in_place ? MPI_IN_PLACE : mine, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE,
                                ((MpiPeers *)base)->communicator, &request);
    /* NOLINTNEXTLINE(clang-analyzer-optin.mpi.MPI-Checker): it does not know that MPI_Test completes a request */
    return succeeded(status, "MPI_Iallgather", error) && await(&request, error);
}

/* MPI_Allreduce would choose its order of addition by the size of the message. */
static bool all_reduce(Peers *base, float *values, size_t value_count, Error *error)
{
    MpiPeers *peers = (MpiPeers *)base;
    array_reserve(&peers->addends, value_count * (size_t)base->count);
    if (!all_gather(base, values, value_count * sizeof *values, peers->addends.items, error))
        return false;
    memcpy(values, peers->addends.items, value_count * sizeof *values);
    for (int32_t rank = 1; rank < base->count; rank++) {
        const float *addends = peers->addends.items + (size_t)rank * value_count;
        for (size_t i = 0; i < value_count; i++)
            values[i] += addends[i];
    }
    return true;
}

static void destroy(Peers *base)
{
    MpiPeers *peers = (MpiPeers *)base;
    if (peers->communicator == MPI_COMM_WORLD)
        MPI_Finalize();
    else
        MPI_Comm_free(&peers->communicator);
    free(peers->addends.items);
    free(peers);
}

static Peers *wrap(MPI_Comm communicator)
{
    MpiPeers *peers = NEW(MpiPeers);
    peers->base = (Peers){.all_gather = all_gather, .all_reduce = all_reduce, .destroy = destroy};
    peers->communicator = communicator;
    MPI_Comm_set_errhandler(communicator, MPI_ERRORS_RETURN);
    MPI_Comm_rank(communicator, &peers->base.rank);
    MPI_Comm_size(communicator, &peers->base.count);
    return &peers->base;
}

static Peers *join(Error *error)
{
    int granted = MPI_THREAD_SINGLE;
    if (!succeeded(MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &granted), "MPI_Init_thread", error))
        return NULL;
    if (granted >= MPI_THREAD_FUNNELED)
        return wrap(MPI_COMM_WORLD);
    error_write(error, ERROR_UNSUPPORTED, "This MPI library does not allow a rank to have threads.");
    return NULL;
}

static Peers *split(Peers *world, int32_t group, Error *error)
{
    MPI_Comm communicator;
    int status = MPI_Comm_split(((MpiPeers *)world)->communicator, group, world->rank, &communicator);
    return succeeded(status, "MPI_Comm_split", error) ? wrap(communicator) : NULL;
}

const MpiModule mpi_module = {.join = join, .split = split};
