/* What is to be generated, in no protocol's terms. Every route that generates builds one of these. All that it points
 * to lives in the arena of whoever built it. */
#pragma once

#include "common/peer_address.h"
#include "proto/request.pb-c.h"
#include "tokenizer_proc/served_model.h"

typedef struct {
    int32_t *items;
    size_t count;
} TokenList;

typedef struct {
    Text *items;
    size_t count;
} TextList;

typedef struct {
    Pb__Media **items;
    size_t count;
} MediaList;

typedef struct {
    Pb__Sampling sampling; /* less the seed and the stop tokens, which are made from what follows */
    bool has_seed;
    uint64_t seed;
    int32_t choice_count;
    int32_t max_new_tokens;
    const char *limit_field; /* the field that set max_new_tokens; NULL for a default, which shrinks to fit */

    TokenList stop_tokens;
    TextList stop_strings;
    TextList stop_regexes;
    bool ignore_eos;
    bool no_stop_trim;
    bool skip_special_tokens;
    int32_t stream_interval;
} Parameters;

typedef struct {
    TokenList tokens;
    MediaList media;
    Parameters parameters;
    Pb__Scoring scoring;
    Text id; /* the client's name for this prompt; if empty, it is named after the request */
    Text cache_salt;
    Text adapter;             /* its name; empty for the base model */
    bool is_adapter_optional; /* the base model serves if there is none of that name */
    int64_t priority;
    int32_t replica;                   /* -1 leaves it to the router */
    const PeerAddress *prefill_server; /* or NULL; see api/bootstrap.h for both */
    bool is_router_copy;
} Prompt;

typedef struct {
    Prompt *prompts;
    size_t prompt_count;
    Text id;
    bool is_named_by_client; /* then no other open request may have used the same names */
    bool is_streamed;
    bool is_probe; /* the server's own: left out of logs and metrics */
    /* The special tokens that these parsers read stay in the text. */
    const ReasoningFormat *reasoning_format;
    const ToolFormat *tool_format;
} Request;

/* Plain sampling of one choice, to the end of the context. */
Prompt prompt_default(void);
/* Makes it a prompt of a model that pools, which generates nothing. */
void prompt_ask_for_vector(Prompt *prompt);

/* `prefix` and as many random hexadecimal digits, at most 32. */
Text request_random_id(Arena *arena, const char *prefix, int digits);

/* One token from each replica. */
Request request_probe(const ServedModel *model, Arena *arena);

/* The one check of request_finish that can be made as soon as a prompt has its tokens. */
bool request_check_length(const Prompt *prompt, const ServedModel *model, Error *error);

/* Checks the request against the model and the limits, fits each prompt's lengths to the context and completes its
 * stop tokens. */
bool request_finish(Request *request, const ServedModel *model, Arena *arena, Error *error);
