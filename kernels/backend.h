/* A device that runs ops: its memory, and one queue of work that is carried out in order.
 *
 * Calls come from one thread, except `store`. A function that queues work may return before it is done; a fence says
 * when it is. After any failure other than a refusal by `prepare`, the backend is good only for `destroy`. */
#pragma once

#include "common/error.h"
#include "common/peers.h"
#include "kernels/copier.h"
#include "kernels/launch.h"

typedef struct {
    DType dtype; /* of weights and KV */
    int32_t device_index;
    int32_t device_shares;
    int32_t thread_count;
    const char *attention_backend;         /* NULL picks the fastest that supports the model */
    const char *prefill_attention_backend; /* for sequences of several rows; NULL takes attention_backend */
    const char *decode_attention_backend;  /* for those of one */
    bool deterministic;                    /* a row's bits must not depend on the rest of the batch */
    bool quantizes_activations; /* the input of an E4M3 weight may be rounded to E4M3, where that is faster */
    Peers *peers;               /* borrowed; NULL for a lone rank */
    int32_t shard_count;        /* consecutive ranks form a shard; 0 or 1 without DP attention */
    bool splits_steps;          /* launches may have a second half */
    double join_timeout_seconds;
} BackendConfig;

typedef struct {
    const char *kind; /* "cuda" or "cpu" */
    char name[128];
    DType activation_dtype;
    bool tunes_experts;            /* it heeds ExpertsOp.tuning */
    int32_t page_tokens;           /* the only page size that it takes, or 0 for any */
    const char *attention_backend; /* set by `prepare` */
    size_t workspace_bytes;        /* taken by `prepare` */
} DeviceInfo;

typedef enum {
    FENCE_PENDING,
    FENCE_PASSED,
    FENCE_FAILED,
} FenceStatus;

enum {
    FENCE_COUNT = 8,
};

typedef struct Backend Backend;
typedef struct Graph Graph;
typedef bool (*Script)(const void *context, Error *error);

struct Backend {
    DeviceInfo info;

    /* Also frees all memory and graphs. */
    void (*destroy)(Backend *backend);

    void (*memory)(Backend *backend, size_t *free_bytes, size_t *total_bytes);
    /* Both are aligned to TENSOR_ALIGNMENT and zeroed. Staging memory is on the host, where copies can reach it. */
    void *(*allocate)(Backend *backend, size_t bytes, Error *error);
    void *(*allocate_staging)(Backend *backend, size_t bytes, Error *error);
    /* For the activations that collectives read and write, so that they can be registered with the network. After
     * `prepare`, every rank makes the same call at the same point. It lasts until `destroy`. */
    void *(*allocate_exchanged)(Backend *backend, size_t bytes, Error *error);
    void (*release)(Backend *backend, void *device_or_staging);

    /* A block whose memory can be given back, and taken again zeroed, at the same address. It lasts until `destroy`.
     * No queued work may use it while it is vacant. A failure of `occupy` leaves it vacant, and does no other harm. */
    void *(*allocate_vacatable)(Backend *backend, size_t bytes, Error *error);
    bool (*vacate)(Backend *backend, void *block, Error *error);
    bool (*occupy)(Backend *backend, void *block, Error *error);

    /* Copies at once, outside the queue. Any thread may call it, but not during `capture`. */
    bool (*store)(Backend *backend, void *device, const void *staging, size_t bytes, Error *error);

    /* For memory of this backend's. */
    Copier *(*open_copier)(Backend *backend, Error *error);

    /* Called once, with every op that will be run, before their tensors have memory. Refuses by name what the device
     * cannot do, joins the other ranks, and takes all the working memory that the backend will need. */
    bool (*prepare)(Backend *backend, OpList forward, OpList head, const BatchLimits *limits, Error *error);

    /* Queued. Addresses and sizes are multiples of 4, and the staging memory is in use until a later fence passes. */
    bool (*upload)(Backend *backend, void *device, const void *staging, size_t bytes, Error *error);
    bool (*download)(Backend *backend, void *staging, const void *device, size_t bytes, Error *error);
    bool (*run)(Backend *backend, OpList ops, const Launch *launch, Error *error);

    /* Records, for cheap replay, what `script` would queue by calling `run`. Both are NULL on a backend with nothing to
     * gain from it. */
    Graph *(*capture)(Backend *backend, Script script, const void *context, Error *error);
    bool (*replay)(Backend *backend, Graph *graph, Error *error);

    /* Fences are numbered below FENCE_COUNT, and can be placed again once they have passed. Polling never blocks. */
    bool (*place_fence)(Backend *backend, int32_t fence, Error *error);
    FenceStatus (*poll_fence)(Backend *backend, int32_t fence, Error *error);
    /* The device's time between two fences that have passed. */
    double (*seconds_between)(Backend *backend, int32_t earlier_fence, int32_t later_fence);
};

/* `device` is "cuda", "cpu", or "auto" for CUDA where there is a GPU and the CPU elsewhere. The CUDA backend is a
 * module loaded here, so the program starts on a host with no driver. No usable GPU is ERROR_UNAVAILABLE. */
Backend *backend_open(const char *device, const BackendConfig *config, Error *error);

Graph *backend_capture_ops(Backend *backend, OpList ops, const Launch *launch, Error *error);

/* Waits until everything queued is done, using the last fence. For start-up, tests and benchmarks. */
bool backend_finish(Backend *backend, Error *error);
