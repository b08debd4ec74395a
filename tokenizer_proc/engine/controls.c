/* Commands that every instance has to answer. One that is down is asked when it is back, so all end up alike. */
#include "proto/message.h"
#include "tokenizer_proc/engine/state.h"

typedef struct {
    bool has_answered;
    int32_t crashes;
} Addressee;

struct PendingControl {
    Arena arena;
    Pb__Control *control;
    Addressee *addressees; /* for each instance */
    int32_t missing_answers;
    const char *refusal;
    ControlReceiver *receiver;
    void *context;
    TAILQ_ENTRY(PendingControl) links;
};

void controls_send(Engine *engine, int32_t instance, Pb__Control *control)
{
    Pb__ToScheduler message = PB__TO_SCHEDULER__INIT;
    message.n_controls = 1;
    message.controls = &control;
    instances_post(engine, instance, &message);
    instances_send(engine, instance);
}

void engine_control(Engine *engine, Pb__Control control, ControlReceiver *receiver, void *context)
{
    control.id = ++engine->serial;
    PendingControl *pending = NEW(PendingControl);
    *pending = (PendingControl){.missing_answers = engine->instance_count, .receiver = receiver, .context = context};
    pending->control = message_copy(&pending->arena, &control.base);
    pending->addressees = ARENA_ARRAY(&pending->arena, Addressee, engine->instance_count);
    TAILQ_INSERT_TAIL(&engine->controls, pending, links);
    for (int32_t instance = 0; instance < engine->instance_count; instance++)
        if (engine->instances[instance].state == INSTANCE_LIVE)
            controls_send(engine, instance, pending->control);
}

void engine_shut_down(Engine *engine)
{
    Pb__Control control = PB__CONTROL__INIT;
    control.id = ++engine->serial;
    control.kind = PB__CONTROL__KIND__SHUT_DOWN;
    for (int32_t instance = 0; instance < engine->instance_count; instance++)
        if (engine->instances[instance].state != INSTANCE_LOADING)
            controls_send(engine, instance, &control);
}

static void end_control(Engine *engine, PendingControl *pending, const char *refusal)
{
    TAILQ_REMOVE(&engine->controls, pending, links);
    pending->receiver(pending->context, refusal);
    arena_release(&pending->arena);
    free(pending);
}

/* `refusal` is NULL if the instance agreed. */
static bool empties_cache(const Pb__Control *control)
{
    const Pb__Upkeep *order = control->upkeep;
    return control->kind == PB__CONTROL__KIND__FLUSH_CACHE ||
           (order && (order->kind == PB__UPKEEP__KIND__COMMIT_WEIGHTS || order->kv_cache));
}

static void take_answer(Engine *engine, PendingControl *pending, int32_t instance, const char *refusal)
{
    pending->addressees[instance].has_answered = true;
    if (refusal && !pending->refusal)
        pending->refusal = arena_format(&pending->arena, "%s", refusal);
    if (--pending->missing_answers > 0)
        return;
    if (empties_cache(pending->control) && !pending->refusal)
        for (int32_t replica = 0; replica < engine->replica_count; replica++)
            router_forget_prefixes(engine->router, replica);
    end_control(engine, pending, pending->refusal);
}

void controls_take_result(Engine *engine, int32_t instance, const Pb__ControlResult *result)
{
    PendingControl *pending = TAILQ_FIRST(&engine->controls);
    while (pending && pending->control->id != result->id)
        pending = TAILQ_NEXT(pending, links);
    const char *refusal = result->message ? result->message : "The scheduler refused.";
    if (pending && !pending->addressees[instance].has_answered)
        take_answer(engine, pending, instance, result->ok ? NULL : refusal);
}

/* An answer given in the life that has ended counts no more: what the command did has gone with it. */
void controls_take_back(Engine *engine, int32_t instance)
{
    uint64_t last_id = engine->serial; /* a receiver may give further commands */
    for (PendingControl *pending = TAILQ_FIRST(&engine->controls), *next; pending && pending->control->id <= last_id;
         pending = next) {
        next = TAILQ_NEXT(pending, links);
        Addressee *addressee = &pending->addressees[instance];
        if (addressee->crashes == CRASHES_MAX)
            continue;
        pending->missing_answers += addressee->has_answered;
        addressee->has_answered = false;
        if (++addressee->crashes == CRASHES_MAX)
            take_answer(engine, pending, instance, "An instance crashed twice while it carried out this command.");
    }
}

void controls_repeat(Engine *engine, int32_t instance)
{
    for (PendingControl *pending = TAILQ_FIRST(&engine->controls); pending; pending = TAILQ_NEXT(pending, links))
        if (!pending->addressees[instance].has_answered)
            controls_send(engine, instance, pending->control);
}

void controls_refuse_all(Engine *engine, const char *refusal)
{
    for (PendingControl *pending = TAILQ_FIRST(&engine->controls), *next; pending; pending = next) {
        next = TAILQ_NEXT(pending, links);
        end_control(engine, pending, refusal);
    }
}
