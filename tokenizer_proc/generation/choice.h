/* One generated sequence: its tokens, text and scores so far, and why it ended.
 *
 * A choice only grows. Streams keep their own place in it, so a slow client costs no queue of events, and a reply that
 * is not streamed is the same data read once. */
#pragma once

#include "proto/front.pb-c.h"
#include "tokenizer_proc/generation/request.h"
#include "tokenizer_proc/text/detokenizer.h"
#include "tokenizer_proc/text/stops.h"

typedef enum {
    FINISH_NONE,
    FINISH_STOP_TOKEN, /* the last of `tokens` */
    FINISH_STOP_TEXT,  /* `matched_stop` */
    FINISH_GRAMMAR,
    FINISH_LENGTH,
    FINISH_ABORT,
} Finish;

typedef ARRAY(float) Floats;

typedef struct {
    const ServedModel *model;
    const Request *request;
    const Prompt *prompt;
    size_t index; /* in the request, prompt by prompt */
    Text id;

    TokenIds tokens;
    Finish finish;
    Text matched_stop;
    bool has_news; /* a stream is due to report on it; whoever does so clears this */
    int32_t replica;
    int32_t cached_tokens;
    int32_t preemptions;
    /* Under speculation. A round is a step of decoding, with or without guesses. */
    int32_t rounds;
    int32_t guessed_tokens;
    int32_t accepted_guesses;
    double seconds; /* from the start of the request, once finished */

    /* Private */
    Detokenizer detokenizer;
    Stops *stops;
    TextBuffer text;
    size_t settled_bytes;
    size_t first_scored_position;
    Floats logprobs, top_logprobs, chosen_logprobs;
    TokenIds top_tokens;
    size_t first_hidden_position;
    Floats hidden_values;
} Choice;

/* Expects the first five members to be set and the rest zeroed. Call choice_release whether or not it succeeds. */
bool choice_prepare(Choice *choice, Error *error);
void choice_release(Choice *choice);

/* May finish the choice at a stop string while the scheduler runs on. Fails if the scheduler gave the sequence up. */
bool choice_take_output(Choice *choice, const Pb__Output *output, Error *error);
void choice_abort(Choice *choice);
/* What it has been sent so far, for a scheduler that is to carry on from there. The tokens are borrowed. */
void choice_describe_progress(const Choice *choice, Pb__Resume *resume);

/* "stop", "length" or "abort"; NULL while it runs. */
const char *choice_finish_name(const Choice *choice);

/* The text that no stop string can take back. */
Text choice_text(const Choice *choice);

/* Positions count over the prompt and the output together. */
static inline int32_t choice_token_at(const Choice *choice, size_t position)
{
    TokenList prompt = choice->prompt->tokens;
    return position < prompt.count ? prompt.items[position] : choice->tokens.items[position - prompt.count];
}

static inline size_t choice_position_count(const Choice *choice)
{
    return choice->prompt->tokens.count + choice->tokens.count;
}

typedef struct {
    const int32_t *tokens;
    const float *logprobs;
    size_t count;
} ScoredTokens;

/* Logprobs are finite, as JSON needs: LOGPROB_FLOOR stands for anything lower. */
#define LOGPROB_FLOOR (-9999.0f)

typedef struct {
    float logprob;
    ScoredTokens top;
    ScoredTokens chosen;
} Score;

/* False for a position that was not scored. */
bool choice_score_at(const Choice *choice, size_t position, Score *score);

/* The model's hidden_width values, or NULL for a position that has none. */
const float *choice_hidden_state_at(const Choice *choice, size_t position);
/* That from which the last token was drawn, or NULL. */
const float *choice_last_hidden_state(const Choice *choice);
/* What a model that pools has made of the prompt, or NULL if that is less than `count` values. */
const float *choice_vector(const Choice *choice, size_t count);
