/* Sends a workload to a server and times it. */
#pragma once

#include "bench/protocol.h"
#include "client/client.h"

typedef struct {
    const char *label;          /* of the progress bar */
    double requests_per_second; /* Poisson arrivals; INFINITY sends them all at once */
    int32_t concurrency_max;    /* 0 means as many as the client can hold */
    uint64_t seed;
    Client *profiler; /* asks the server to trace the run, unless NULL */
} LoadPlan;

typedef ARRAY(double) Samples;

/* Empty when zeroed. The counts and the samples are of the requests that succeeded. */
typedef struct {
    double seconds;
    int64_t completed;
    int64_t failed;
    char *first_failure;
    int64_t input_tokens;
    int64_t output_tokens;
    int64_t cached_tokens;
    int64_t uncounted; /* replies without the server's token counts */
    Samples end_to_end_ms;
    Samples first_token_ms;
    Samples per_token_ms; /* a request's mean, after its first token */
    Samples between_tokens_ms;
} LoadResult;

/* Failed requests are counted. It fails itself only if the profiler does. */
bool load_run(Client *client, const RequestShape *shape, const Workload *workload, const LoadPlan *plan,
              LoadResult *result, Error *error);

/* Fails, with the first cause, if any request did. */
bool load_result_check(const LoadResult *result, Error *error);
void load_result_release(LoadResult *result);

/* Sends up to `count` short prompts at once. Fails if any of them does. */
bool load_warm_up(Client *client, const RequestShape *shape, Dataset *dataset, const Workload *measured, int32_t count,
                  Error *error);
