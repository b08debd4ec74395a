/* One HTTP request to the API, from its body to its reply, and the Endpoint that gives it meaning.
 *
 * Whatever grows with the size of a request or a reply (parsing, templates, tokenizing, writing a whole reply) runs on
 * a work pool. The event loop only submits, and writes the events of streams. */
#pragma once

#include "tokenizer_proc/api/failure.h"
#include "tokenizer_proc/api/service.h"
#include "tokenizer_proc/http/form.h"
#include "tokenizer_proc/media/fetch.h"

typedef struct Call Call;

typedef void CallFollower(Call *call, bool is_last);

/* Any member may be NULL. An endpoint without `act` generates whatever `read` has put in Call.request, and then
 * replies by write_reply or, for a stream, by write_news and write_stream_end. */
typedef struct {
    Dialect dialect;
    size_t state_bytes;

    /* On a pool. `body` is an object, empty if the request had none, and lasts only for this call. A `read` that adds
     * no prompt has the JSON that it wrote to Call.out sent as the reply. */
    bool (*read)(Call *call, const Json *body, Error *error);
    bool (*read_form)(Call *call, const Form *form, Error *error); /* in its place, for a multipart body */
    /* On the loop, after `read`. It ends the call or hands it on, by one of the functions below. */
    void (*act)(Call *call);

    /* On the loop, once a generation that is not streamed has ended. True if it has put another in Call.request. */
    bool (*begin_next_round)(Call *call);
    void (*write_reply)(Call *call, JsonWriter *writer); /* on a pool */
    /* On the loop. Both append events to Call.out. */
    void (*write_news)(Call *call, const Choice *choice);
    void (*write_stream_end)(Call *call);

    void (*release)(Call *call); /* what `state` owns outside the arena */
} Endpoint;

struct Call {
    Service *service;
    const ServedModel *model;
    const Endpoint *endpoint;
    HttpExchange *exchange;      /* for the loop only; NULL once the client has left or been answered */
    atomic_bool has_lost_client; /* the same news, for a pool */
    Downloads downloads;
    Arena arena;
    Text path;
    int32_t pinned_replica; /* by a header, or -1 */
    int64_t received_unix_seconds;
    int64_t received_ns;

    void *state; /* state_bytes, zeroed */
    Request request;
    Generation *generation;
    TextBuffer out;
    const char *reply_type; /* of what write_reply writes; NULL for JSON */

    /* Private */
    struct evbuffer *raw_body;
    Text body_type;
    Json *body;           /* between its parsing and its reading */
    size_t counted_bytes; /* its part of --max-open-bodies-mib; what was made of the body stays until the end */
    Job job;
    bool is_held;
    Error error;
    LIST_ENTRY(Call) links;
    bool is_coming; /* a pool is reading it, and it may then generate */
    size_t awaited_calls;
    CallFollower *follower;
    LIST_ENTRY(Call) follower_links;
};

void call_start(Service *service, const Endpoint *endpoint, HttpExchange *exchange);

/* These end the call, and free it. */
void call_reply(Call *call, const char *content_type); /* with Call.out */
void call_reply_with_status(Call *call, int status, const char *content_type);
void call_reply_json(Call *call);
void call_fail(Call *call, const Error *error);

/* Generates Call.request, as an endpoint without `act` does. */
void call_generate(Call *call);

/* A held call outlives its client, so that a callback may count on it. call_resume returns false, having freed the
 * call, if the client left meanwhile. */
void call_hold(Call *call);
bool call_resume(Call *call);

/* Calls that arrived before this one may still be with a pool. Holds the call, and runs `follower` now and after each
 * of them has started or failed. It may end the call at any of those times, and must at the last. */
void call_follow_earlier(Call *call, CallFollower *follower);

/* One server-sent event in Call.out, which holds a JSON object. `name` may be NULL. */
JsonWriter call_begin_event(Call *call, const char *name);
void call_end_event(JsonWriter *writer);
/* The end of a stream in SGLang's own API and in OpenAI's completions. */
void call_write_done(Call *call);
