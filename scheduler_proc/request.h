/* One request, from its Submit until nothing names it any more.
 *
 * Its tokens are the prompt and then the confirmed output. The row at position p computes the KV of token p and
 * yields token p + 1, so a request is a gap between the rows issued and the rows needed, whatever its phase. */
#pragma once

#include <sys/queue.h>

#include "common/arena.h"
#include "common/peer_address.h"
#include "proto/front.pb-c.h"
#include "scheduler_proc/guess_policy.h"
#include "scheduler_proc/media.h"
#include "scheduler_proc/page_pool.h"
#include "scheduler_proc/rank_set.h"

typedef enum {
    REQUEST_WAITING,  /* in the waiting queue, with no slot and no pages */
    REQUEST_RUNNING,  /* in the running queue */
    REQUEST_DRAINING, /* gets no more rows, but keeps its slot and pages until every step that names it is reported */
    REQUEST_DONE,     /* finished, and holds nothing; it lingers only while ranks still prepare its grammar */
} RequestState;

typedef struct Adapter Adapter;
typedef struct Request Request;
typedef struct Shard Shard;
typedef struct Fetch Fetch;
typedef struct Shipment Shipment;

struct Request {
    uint64_t id;
    Shard *shard;
    RequestState state;
    bool is_finished; /* its last Output has been written */
    bool has_run;

    ARRAY(int32_t) tokens;
    int32_t prompt_tokens;
    int32_t max_new_tokens;
    Adapter *adapter; /* or NULL */
    RequestMedia media;
    Text salt;              /* the weights that compute its KV, and then the client's salt */
    Pb__Sampling *sampling; /* without the grammar */
    Pb__Scoring *scoring;   /* or NULL */
    bool has_grammar;
    RankSet prepared_ranks;

    /* Its place in the queues. */
    int64_t priority; /* higher goes first */
    uint64_t arrival_number;
    int64_t arrival_ns;
    int32_t estimated_hit_pages;
    int64_t estimate_expiry_ns;

    /* While it has a slot. */
    int32_t slot;
    PageTable table;
    int32_t admitted_tokens; /* known when it took the slot; the tokens of later rows are read on the device */
    int32_t issued_rows;     /* cache hits included, and open guesses */
    int32_t told_window_end; /* the workers know the window pages before this one */
    int32_t hit_tokens;      /* those hits */
    int32_t steps_in_flight;
    bool is_known_to_workers; /* its Admission goes with its first rows */
    int32_t open_guesses;     /* in steps that are not yet settled */
    uint32_t wrong_guesses;   /* taken back so far; it may wrap */
    GuessRecord guess_record;

    /* Under disaggregation (remote/). Like a step in flight, a Fetch or a Shipment keeps its slot and pages. */
    const PeerAddress *prefill_server; /* a router's choice, or NULL */
    Fetch *fetch;
    Shipment *shipment;
    bool is_for_peer; /* the tokenizer process knows nothing of it */

    /* What the tokenizer process is told, and how much of it has been told. */
    int32_t cached_tokens;
    float queued_seconds;
    int32_t preemptions;
    bool has_reported;
    int32_t reported_preemptions;
    int32_t scores_end; /* positions */
    int32_t hidden_states_end;

    TAILQ_ENTRY(Request) queue_entry;
    Request *next_in_bucket;
    Arena arena;
};

/* `submit` must have passed submit_check. Nothing of it is borrowed. */
Request *request_create(const Pb__Submit *submit, int32_t vocabulary_size);
void request_destroy(Request *request);

/* Keys its KV by this epoch of the base weights. It must hold no pages. */
void request_set_epoch(Request *request, uint64_t epoch);
/* The part of the salt that means the same on another server. */
Text request_client_salt(const Request *request);

/* The last token needs no row of its own, unless it is the prompt's. */
static inline int32_t request_row_limit(const Request *request)
{
    return request->prompt_tokens + (request->max_new_tokens ? request->max_new_tokens - 1 : 0);
}

static inline int32_t request_known_tokens(const Request *request)
{
    return (int32_t)request->tokens.count;
}

static inline bool request_is_decoding(const Request *request)
{
    return request->issued_rows >= request->admitted_tokens;
}

/* The order of the queues. */
static inline bool request_goes_before(const Request *a, const Request *b)
{
    return a->priority != b->priority ? a->priority > b->priority : a->arrival_number < b->arrival_number;
}

static inline Prefix request_prefix(const Request *request, int32_t token_count)
{
    return (Prefix){request->salt, request->tokens.items, token_count};
}

/* The part that may come from the cache: it ends before the first row that still has something to yield. */
Prefix request_reusable_prefix(const Request *request);
/* Its scoring, less what has been reported. NULL if it asked for none. */
Pb__Scoring *request_remaining_scoring(const Request *request, Arena *arena);
bool request_stops_at(const Request *request, int32_t token);
