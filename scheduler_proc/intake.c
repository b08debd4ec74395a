#include "scheduler_proc/intake.h"

#include <inttypes.h>

#include "scheduler_proc/submit_check.h"

static int64_t priority_of(const Options *options, const Pb__Submit *submit)
{
    if (!options->enable_priority_scheduling)
        return 0;
    /* The complement reverses the order, and unlike negation cannot overflow. */
    return options->schedule_low_priority_values_first ? ~submit->priority : submit->priority;
}

/* A grammar goes by the id of its request. */
static void send_prepare(const Request *request, Pb__Grammar *grammar)
{
    Pb__Prepare prepare = PB__PREPARE__INIT;
    prepare.grammar_id = request->id;
    prepare.grammar = grammar;
    prepare.stop_tokens = request->sampling->stop_tokens;
    prepare.n_stop_tokens = request->sampling->n_stop_tokens;
    Pb__ToWorker message = PB__TO_WORKER__INIT;
    message.prepares = (Pb__Prepare *[]){&prepare};
    message.n_prepares = 1;
    state_tell_shard(request->shard, &message);
    array_push(&request->shard->scheduler->outbox.started, request->id);
}

bool intake_submit(Scheduler *scheduler, const Pb__Submit *submit, Error *error)
{
    if (request_table_find(&scheduler->requests, submit->id))
        return error_set(error, ERROR_SYSTEM, "The tokenizer process used request id %" PRIu64 " twice.", submit->id);
    if (submit->shard < 0 || submit->shard >= scheduler->layout.shard_count)
        return error_set(error, ERROR_SYSTEM, "The tokenizer process asked for shard %d of %d.", submit->shard,
                         scheduler->layout.shard_count);
    if (submit->is_router_copy) {
        outbox_add_empty_answer(&scheduler->outbox, submit->id);
        return true;
    }
    Error fault;
    if (!submit_check(submit, scheduler->vocabulary_size, scheduler->request_tokens_max, &fault) ||
        (scheduler->keeps_prompts_whole && !submit_check_whole_prompt(submit, scheduler->step_rows_max, &fault))) {
        outbox_add_refusal(&scheduler->outbox, submit->id, fault.message);
        return true;
    }
    Adapter *adapter = adapters_find(&scheduler->adapters, submit->adapter_id);
    if (submit->adapter_id && !adapter) {
        outbox_add_refusal(&scheduler->outbox, submit->id, "The request's adapter has been unloaded.");
        return true;
    }
    Request *request = request_create(submit, scheduler->vocabulary_size);
    request->adapter = adapter;
    request->priority = priority_of(scheduler->options, submit);
    state_accept(&scheduler->shards[submit->shard], request);
    if (request->has_grammar)
        send_prepare(request, submit->sampling->grammar);
    return true;
}

bool intake_take_prepared(Scheduler *scheduler, int32_t rank, const Pb__Done *done, Error *error)
{
    Request *request = request_table_find(&scheduler->requests, done->grammar_id);
    if (!request || !request->has_grammar ||
        request->shard != &scheduler->shards[layout_shard_of(&scheduler->layout, rank)] ||
        !rank_set_add(&request->prepared_ranks, rank))
        return error_set(error, ERROR_SYSTEM,
                         "Rank %d answered for grammar %" PRIu64 ", which was not awaited from it.", rank,
                         done->grammar_id);
    if (!done->ok && !request->is_finished)
        state_finish(request->shard, request, NULL, PB__FINISH__REASON__REFUSED,
                     done->message ? done->message : "The grammar could not be compiled.");
    else
        state_settle(request->shard, request);
    return true;
}
