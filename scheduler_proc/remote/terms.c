#include "scheduler_proc/remote/terms.h"

#include <inttypes.h>
#include <unistd.h>

#include "proto/link.h"
#include "proto/message.h"

void terms_start(Terms *terms, int32_t rank_count)
{
    *terms = (Terms){.facts.arena = &terms->arena, .build = link_build(), .rank_count = rank_count};
    terms->ports = ARENA_ARRAY(&terms->arena, Pb__PagePort *, rank_count);
    gethostname(terms->host, sizeof terms->host - 1);
}

void terms_release(Terms *terms)
{
    arena_release(&terms->arena);
}

void terms_take_hello(Terms *terms, int32_t rank, const Pb__MoverHello *hello)
{
    if (!rank_set_add(&terms->heard, rank))
        return;
    terms->ports[rank] = hello->port ? message_copy(&terms->arena, &hello->port->base) : NULL;
    for (size_t i = 0; rank == 0 && i < hello->n_facts; i++)
        fact_list_add(&terms->facts, hello->facts[i]->name, hello->facts[i]->value);
}

Pb__Greeting terms_greeting(Terms *terms, const Scheduler *scheduler)
{
    Pb__Greeting greeting = PB__GREETING__INIT;
    greeting.build = &terms->build;
    greeting.host = terms->host;
    greeting.facts = terms->facts.items;
    greeting.n_facts = terms->facts.count;
    greeting.weights_fingerprint = scheduler->weights_fingerprint;
    greeting.weight_version = scheduler->weights_epoch ? NULL : (char *)scheduler->options->weight_version;
    return greeting;
}

bool terms_check(const Terms *terms, const Scheduler *scheduler, const Pb__Greeting *theirs, Error *error)
{
    if (!link_check_build(theirs->build, "it", error))
        return false;
    FactDifference difference =
        fact_list_compare(&terms->facts, &(FactList){.items = theirs->facts, .count = theirs->n_facts});
    const char *version = scheduler->options->weight_version;
    if (!difference.name && !scheduler->weights_epoch && theirs->weight_version &&
        strcmp(version, theirs->weight_version) != 0)
        difference = (FactDifference){"--weight-version", version, theirs->weight_version};
    if (difference.name)
        return error_set(error, ERROR_BAD_REQUEST, "%.200s differs: %.300s here, but %.300s there.", difference.name,
                         difference.ours, difference.theirs);
    return theirs->weights_fingerprint == scheduler->weights_fingerprint ||
           error_set(error, ERROR_BAD_REQUEST,
                     "The weights differ: their fingerprint is %016" PRIx64 " here, but %016" PRIx64 " there.",
                     scheduler->weights_fingerprint, theirs->weights_fingerprint);
}
