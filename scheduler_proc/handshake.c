#include "scheduler_proc/handshake.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/arithmetic.h"
#include "proto/link.h"
#include "proto/message.h"

typedef struct {
    const Pb__Hello *first;
    const Pb__Hello *second;
    Error *error;
} Comparison;

Handshake handshake_begin(int32_t rank_count, double timeout_seconds, int64_t now_ns)
{
    return (Handshake){
        .stage = HANDSHAKE_GREETING,
        .deadline_ns = deadline_after(now_ns, timeout_seconds),
        .rank_count = rank_count,
        .timeout_seconds = timeout_seconds,
    };
}

void handshake_release(Handshake *handshake)
{
    arena_release(&handshake->arena);
}

static bool same_text(Comparison hellos, const char *field, const char *first, const char *second)
{
    if (strcmp(first, second) == 0)
        return true;
    return error_set(hellos.error, ERROR_BAD_REQUEST,
                     "The ranks differ in %s: rank %d has %.64s, and rank %d has %.64s.", field, hellos.first->rank,
                     first, hellos.second->rank, second);
}

static bool same_number(Comparison hellos, const char *field, uint64_t first, uint64_t second)
{
    char texts[2][24];
    snprintf(texts[0], sizeof texts[0], "%" PRIu64, first);
    snprintf(texts[1], sizeof texts[1], "%" PRIu64, second);
    return same_text(hellos, field, texts[0], texts[1]);
}

static bool check_agreement(Comparison hellos)
{
    const Pb__Capacity *a = hellos.first->capacity;
    const Pb__Capacity *b = hellos.second->capacity;
    return same_text(hellos, "device", a->device, b->device) && same_text(hellos, "dtype", a->dtype, b->dtype) &&
           same_text(hellos, "attention_backend", a->attention_backend, b->attention_backend) &&
           same_number(hellos, "vocabulary_size", a->vocabulary_size, b->vocabulary_size) &&
           same_number(hellos, "context_length", a->context_tokens, b->context_tokens) &&
           same_number(hellos, "page_size", a->page_tokens, b->page_tokens) &&
           same_number(hellos, "sliding_window", a->window_tokens, b->window_tokens) &&
           same_number(hellos, "max_running_requests", a->slot_count, b->slot_count) &&
           same_number(hellos, "chunked_prefill_size", a->step_tokens, b->step_tokens) &&
           same_number(hellos, "cuda_graph_max_bs", a->graph_tokens, b->graph_tokens) &&
           same_number(hellos, "the settings in config.json (a digest)", a->settings_digest, b->settings_digest) &&
           same_number(hellos, "the model (a digest of its configuration and weight shapes)",
                       hellos.first->model_digest, hellos.second->model_digest);
}

static bool check_hello(const Handshake *handshake, int32_t rank, const Pb__Hello *hello, Error *error)
{
    char name[24];
    snprintf(name, sizeof name, "rank %d", rank);
    if (!link_check_build(hello->build, name, error))
        return false;
    if (hello->rank != rank || hello->rank_count != handshake->rank_count)
        return error_set(error, ERROR_BAD_REQUEST, "Rank %d of %d takes itself for rank %d of %d (--tp-size).", rank,
                         handshake->rank_count, hello->rank, hello->rank_count);
    const Pb__Capacity *capacity = hello->capacity;
    if (capacity->vocabulary_size < 1 || capacity->context_tokens < 1 || capacity->page_tokens < 1 ||
        capacity->page_count < 2 || capacity->slot_count < 1 || capacity->step_tokens < capacity->slot_count)
        return error_set(error, ERROR_BAD_REQUEST,
                         "Rank %d cannot hold a request: it has %d pages of %d tokens, %d slots, %d rows a step, a "
                         "context of %d and a vocabulary of %d.",
                         rank, capacity->page_count, capacity->page_tokens, capacity->slot_count, capacity->step_tokens,
                         capacity->context_tokens, capacity->vocabulary_size);
    return !handshake->agreed || check_agreement((Comparison){handshake->agreed, hello, error});
}

static bool take_hello(Handshake *handshake, int32_t rank, const Pb__Hello *hello, Error *error)
{
    if (!check_hello(handshake, rank, hello, error))
        return false;
    if (!handshake->agreed) {
        handshake->agreed = message_copy(&handshake->arena, &hello->base);
        handshake->places = ARENA_ARRAY(&handshake->arena, Pb__Place *, handshake->rank_count);
    }
    const Pb__Place unknown = PB__PLACE__INIT;
    handshake->places[rank] = message_copy(&handshake->arena, hello->place ? &hello->place->base : &unknown.base);
    Pb__Capacity *capacity = handshake->agreed->capacity;
    capacity->page_count = MIN(capacity->page_count, hello->capacity->page_count);
    capacity->window_page_count = MIN(capacity->window_page_count, hello->capacity->window_page_count);
    return true;
}

bool handshake_take(Handshake *handshake, int32_t rank, const Pb__FromWorker *message, int64_t now_ns, Error *error)
{
    bool is_greeting = handshake->stage == HANDSHAKE_GREETING;
    if (!(is_greeting ? message->hello != NULL : message->started) || !rank_set_add(&handshake->heard, rank))
        return error_set(error, ERROR_SYSTEM, "Rank %d spoke out of turn during start-up.", rank);
    if (is_greeting && !take_hello(handshake, rank, message->hello, error))
        return false;
    if (!is_greeting && handshake->heard.count == 1)
        handshake->deadline_ns = deadline_after(now_ns, handshake->timeout_seconds);
    if (handshake->heard.count == handshake->rank_count) {
        handshake->stage = is_greeting ? HANDSHAKE_LOADING : HANDSHAKE_COMPLETE;
        handshake->heard = (RankSet){0};
        handshake->deadline_ns = NO_DEADLINE;
    }
    return true;
}

bool handshake_check_deadline(const Handshake *handshake, int64_t now_ns, Error *error)
{
    if (now_ns < handshake->deadline_ns)
        return true;
    RankNames missing = rank_set_name_missing(&handshake->heard, handshake->rank_count);
    return error_set(error, ERROR_UNAVAILABLE, "Gave up after %g s (--dist-timeout): %s did not %s.",
                     handshake->timeout_seconds, missing.text,
                     handshake->stage == HANDSHAKE_GREETING ? "connect" : "finish loading when the others had");
}
