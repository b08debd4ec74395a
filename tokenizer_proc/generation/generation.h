/* A request on its way through the engine: the one layer under every route that generates.
 *
 * The Generator holds what open generations share: their names, the source of seeds and the statistics. While
 * the ledger is not open, a generation that starts is held, and submitted later. */
#pragma once

#include "tokenizer_proc/engine/engine.h"
#include "tokenizer_proc/generation/choice.h"
#include "tokenizer_proc/generation/statistics.h"
#include "tokenizer_proc/upkeep/ledger.h"

typedef struct Generator Generator;
typedef struct Generation Generation;

Generator *generator_create(struct event_base *loop, Engine *engine, const Ledger *ledger, const Options *options);
/* Every generation must have been stopped. */
void generator_destroy(Generator *generator);

/* Ends the choices whose names match, in requests received by `latest_ns`. They keep their output. Returns whether any
 * matched. */
bool generator_abort(Generator *generator, Text name, bool (*matches)(Text id, Text name), int64_t latest_ns);
const Statistics *generator_statistics(const Generator *generator);

void generator_submit_held(Generator *generator);
void generator_abort_submitted(Generator *generator);
void generator_abort_all(Generator *generator);
/* Sequences that have been submitted, and have not finished. */
size_t generator_submitted_count(const Generator *generator);
/* Activates `event` once, when the last of them finishes. */
void generator_await_idle(Generator *generator, struct event *event);
/* The paused generations will go on with the ledger's weights. Unless `may_mix`, those with output end instead. */
void generator_note_new_weights(Generator *generator, bool may_mix);

/* On any thread. `request` has been through request_finish; it and `arena` must outlast the generation. */
Generation *generation_create(const Request *request, const ServedModel *model, Arena *arena, Error *error);
/* On any thread, unless it has started and not yet stopped. */
void generation_destroy(Generation *generation);

/* `on_change` comes from the event loop: once the generation has ended or failed and, if it is streamed, whenever a
 * choice has news. It may stop and destroy the generation. */
bool generation_start(Generation *generation, Generator *generator, int64_t received_ns,
                      void (*on_change)(void *context), void *context, Error *error);
/* Cancels what still runs. From here on the choices do not change, and any thread may read them. May be repeated. */
void generation_stop(Generation *generation);

/* One choice's failure is that of all. NULL if there has been none. */
const Error *generation_failure(const Generation *generation);
bool generation_has_ended(const Generation *generation);
/* That of the weights that gave its last token. */
const char *generation_weight_version(const Generation *generation);

size_t generation_choice_count(const Generation *generation);
Choice *generation_choice(const Generation *generation, size_t index);
