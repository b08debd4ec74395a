#include "tp_worker/step/engine.h"

#include <inttypes.h>
#include <sched.h>

#include "common/arithmetic.h"
#include "common/clock.h"
#include "tp_worker/step/graphs.h"
#include "tp_worker/step/readout.h"

enum {
    WARM_UP_ROWS = 1024,
};

/* A step between its launch and its report. */
typedef struct {
    const Staging *staging;
    int32_t start_fence; /* placed only while tracing */
    int32_t end_fence;
    Arena arena;
    Readout *readout;
    TracedStep traced;
    bool is_traced;
} Flight;

struct Engine {
    EngineConfig config;
    Backend *backend;
    const Batch *batch;
    OpList forward;
    OpList head;
    SlotTable slots;
    Graphs graphs;
    Flight flights[STEPS_IN_FLIGHT_MAX];
    uint64_t launched_steps;
    uint64_t reported_steps;
};

static Flight *flight_of(Engine *engine, uint64_t step_number)
{
    return &engine->flights[step_number % STEPS_IN_FLIGHT_MAX];
}

static bool upload_input(Engine *engine, const Flight *flight, size_t start, size_t end, Error *error)
{
    return engine->backend->upload(engine->backend, engine->config.buffers->input + start,
                                   flight->staging->input + start, end - start, error);
}

static bool run(Engine *engine, OpList ops, Shape shape, const LogitPass *logits, Error *error)
{
    return engine->backend->run(engine->backend, ops, &(Launch){engine->batch, shape, logits}, error);
}

/* Reporting */

bool engine_is_busy(const Engine *engine)
{
    return engine->reported_steps < engine->launched_steps;
}

static bool report_oldest(Engine *engine, Error *error)
{
    int64_t start_ns = clock_now_ns();
    Flight *flight = flight_of(engine, engine->reported_steps);
    readout_gather(flight->readout);
    Pb__StepResult result = readout_result(flight->readout);
    result.number = engine->reported_steps++;
    if (!engine->config.report(engine->config.context, &result, error))
        return false;
    trace_span(engine->config.trace, "report", start_ns);
    if (flight->is_traced)
        trace_step(engine->config.trace, &flight->traced,
                   engine->backend->seconds_between(engine->backend, flight->start_fence, flight->end_fence));
    return true;
}

bool engine_poll(Engine *engine, Error *error)
{
    while (engine_is_busy(engine)) {
        const Flight *oldest = flight_of(engine, engine->reported_steps);
        FenceStatus status = engine->backend->poll_fence(engine->backend, oldest->end_fence, error);
        if (status == FENCE_PENDING)
            return true;
        if (status == FENCE_FAILED)
            return error_prefix(error, "Step %" PRIu64 " failed", engine->reported_steps);
        if (!report_oldest(engine, error))
            return false;
    }
    return true;
}

static bool wait_until_in_flight(Engine *engine, uint64_t most_steps, Error *error)
{
    while (engine_poll(engine, error)) {
        if (engine->launched_steps - engine->reported_steps <= most_steps)
            return true;
        sched_yield();
    }
    return false;
}

bool engine_drain(Engine *engine, Error *error)
{
    return wait_until_in_flight(engine, 0, error);
}

/* Waits for the step that is being launched, as far as it has been queued, so that its staging can be used again. */
static bool catch_up(Engine *engine, Error *error)
{
    return engine_drain(engine, error) && backend_finish(engine->backend, error);
}

/* Launching */

static bool send_excess_page_writes(Engine *engine, const Flight *flight, const StepPlan *plan, Error *error)
{
    const BatchLimits *limits = &engine->batch->limits;
    OpList begin_step = {engine->forward.items, 1};
    while (!step_plan_fits(plan, limits)) {
        size_t bytes = step_plan_pack_page_writes(plan, limits, (StepInput *)flight->staging->input);
        if (!upload_input(engine, flight, 0, bytes, error) ||
            !run(engine, begin_step, (Shape){1, .has_short = true}, NULL, error) || !catch_up(engine, error))
            return false;
    }
    return true;
}

/* A mask follows from the previous step's token. The device is running this step's forward pass meanwhile. */
static bool upload_masks(Engine *engine, const HeadPass *pass, Error *error)
{
    if (pass->mask_count == 0)
        return true;
    if (!engine_drain(engine, error))
        return false;
    int64_t start_ns = clock_now_ns();
    const StepBuffers *buffers = engine->config.buffers;
    grammars_fill_masks(engine->config.sampling.grammars, pass->matchers, pass->masks, pass->mask_count);
    trace_span(engine->config.trace, "masks", start_ns);
    size_t bytes = (size_t)pass->mask_count * buffers->mask_words * sizeof *buffers->masks;
    return engine->backend->upload(engine->backend, buffers->masks, buffers->staged_masks, bytes, error);
}

static bool run_pass(Engine *engine, const Flight *flight, const HeadPass *pass, Error *error)
{
    Backend *backend = engine->backend;
    int32_t rows = pass->logits.row_count;
    if (rows == 0)
        return true;
    if (!upload_masks(engine, pass, error))
        return false;
    int64_t start_ns = clock_now_ns();
    const Tensor *hidden = engine->config.model->hidden_states;
    bool ok = run(engine, engine->head, (Shape){.rows = rows}, &pass->logits, error) &&
              backend->download(backend, flight->staging->output, pass->logits.results, pass->output_bytes, error) &&
              (!pass->wants_hidden_states || backend->download(backend, flight->staging->hidden_states, hidden->data,
                                                               rows * tensor_row_bytes(hidden), error));
    trace_span(engine->config.trace, "head", start_ns);
    return ok;
}

static bool run_later_passes(Engine *engine, const Flight *flight, size_t offset, Error *error)
{
    while (readout_has_rows(flight->readout)) {
        if (!catch_up(engine, error))
            return false;
        readout_gather(flight->readout);
        HeadPass pass = readout_pack(flight->readout, offset);
        if (!upload_input(engine, flight, offset, pass.input_end, error) || !run_pass(engine, flight, &pass, error))
            return false;
    }
    return true;
}

static bool queue_step(Engine *engine, Flight *flight, const StepPlan *plan, int64_t start_ns, Error *error)
{
    if (!send_excess_page_writes(engine, flight, plan, error))
        return false;
    size_t step_bytes = step_plan_pack(plan, &engine->batch->limits, (StepInput *)flight->staging->input);
    HeadPass first_pass = readout_pack(flight->readout, step_bytes);
    trace_span(engine->config.trace, "plan", start_ns);

    start_ns = clock_now_ns();
    if (!upload_input(engine, flight, 0, first_pass.input_end, error) ||
        !graphs_run(&engine->graphs, engine->backend, engine->forward, engine->batch, step_plan_shape(plan), error))
        return false;
    trace_span(engine->config.trace, "forward", start_ns);
    return run_pass(engine, flight, &first_pass, error) && run_later_passes(engine, flight, step_bytes, error);
}

static bool launch(Engine *engine, const Pb__Step *step, Error *error)
{
    int64_t start_ns = clock_now_ns();
    Backend *backend = engine->backend;
    Flight *flight = flight_of(engine, step->number);
    arena_reset(&flight->arena);
    StepPlan plan;
    if (!step_plan_make(&plan, &engine->slots, step, engine->config.groups_prefixes, &flight->arena, error))
        return error_prefix(error, "The scheduler's plan is wrong");
    flight->readout = readout_create(&plan, engine->config.buffers, flight->staging,
                                     engine->config.model->hidden_states, &flight->arena);
    flight->traced = (TracedStep){step->number, plan.counts, start_ns};
    flight->is_traced = trace_is_on(engine->config.trace);
    return (!flight->is_traced || backend->place_fence(backend, flight->start_fence, error)) &&
           (plan.counts.rows == 0 || queue_step(engine, flight, &plan, start_ns, error)) &&
           backend->place_fence(backend, flight->end_fence, error);
}

bool engine_launch(Engine *engine, const Pb__Step *step, Error *error)
{
    if (step->number != engine->launched_steps)
        return error_set(error, ERROR_SYSTEM, "The scheduler sent step %" PRIu64 " in place of step %" PRIu64 ".",
                         step->number, engine->launched_steps);
    if (!wait_until_in_flight(engine, STEPS_IN_FLIGHT_MAX - 1, error))
        return false;
    if (!launch(engine, step, error))
        return error_prefix(error, "Step %" PRIu64, step->number);
    engine->launched_steps++;
    return true;
}

/* Starting */

/* Runs every stage of the head once, on a padding row. */
static bool warm_up_head(Engine *engine, const Flight *flight, Error *error)
{
    const StepBuffers *buffers = engine->config.buffers;
    size_t offset = ROUND_UP(sizeof(StepInput), sizeof(LogitRow));
    *(LogitRow *)(flight->staging->input + offset) = (LogitRow){
        .token = TOKEN_DRAW, .temperature = 1, .top_p = 0.5f, .repetition_penalty = 1, .mask = -1, .scored = true};
    LogitPass pass = {.row_count = 1,
                      .adjusts = true,
                      .truncates = true,
                      .scores_rows = true,
                      .rows = (const LogitRow *)(buffers->input + offset),
                      .results = (LogitResult *)buffers->output};
    return upload_input(engine, flight, offset, offset + sizeof(LogitRow), error) &&
           run(engine, engine->head, (Shape){.rows = 1}, &pass, error);
}

/* A backend that captures is one that loads kernels and connects ranks on first use. No request should wait for that.
 */
static bool warm_up(Engine *engine, Error *error)
{
    const EngineConfig *config = &engine->config;
    const Flight *flight = &engine->flights[0];
    const BatchLimits *limits = &engine->batch->limits;
    Shape large = {MIN(WARM_UP_ROWS, limits->rows), true, true, config->groups_prefixes};
    size_t bytes = step_plan_pack(&(StepPlan){0}, limits, (StepInput *)flight->staging->input);
    return upload_input(engine, flight, 0, bytes, error) && run(engine, engine->forward, large, NULL, error) &&
           warm_up_head(engine, flight, error) &&
           (config->graph_rows == 0 || graphs_capture(&engine->graphs, engine->backend, engine->forward, engine->batch,
                                                      config->graph_rows, config->groups_prefixes, error)) &&
           backend_finish(engine->backend, error);
}

Engine *engine_create(const EngineConfig *config, Error *error)
{
    Engine *engine = NEW(Engine);
    engine->config = *config;
    engine->backend = config->backend;
    engine->batch = &config->buffers->batch;
    engine->forward = program_forward(config->model->program);
    engine->head = program_head(config->model->program);
    engine->slots =
        (SlotTable){engine->batch->limits, config->page_count, config->context_tokens, .sampling = config->sampling};
    slot_table_start(&engine->slots);
    for (int32_t i = 0; i < STEPS_IN_FLIGHT_MAX; i++)
        engine->flights[i] = (Flight){&config->buffers->staging[i], .start_fence = 2 * i, .end_fence = 2 * i + 1};

    if (!engine->backend->capture || warm_up(engine, error))
        return engine;
    engine_destroy(engine);
    return NULL;
}

void engine_destroy(Engine *engine)
{
    if (!engine)
        return;
    for (int32_t i = 0; i < STEPS_IN_FLIGHT_MAX; i++)
        arena_release(&engine->flights[i].arena);
    slot_table_release(&engine->slots);
    free(engine->graphs.shapes.items);
    free(engine);
}
