#include "tp_worker/step/runner.h"

#include <inttypes.h>
#include <sched.h>

#include "common/arithmetic.h"
#include "common/clock.h"
#include "tp_worker/step/forward.h"
#include "tp_worker/step/readout.h"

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

struct Runner {
    RunnerConfig config;
    Backend *backend;
    const Batch *batch;
    Forward forward;
    OpList head;
    SlotTable slots;
    Flight flights[STEPS_IN_FLIGHT_MAX];
    uint64_t launched_steps;
    uint64_t reported_steps;
};

static Flight *flight_of(Runner *runner, uint64_t step_number)
{
    return &runner->flights[step_number % STEPS_IN_FLIGHT_MAX];
}

static bool upload_input(Runner *runner, const Flight *flight, size_t start, size_t end, Error *error)
{
    return runner->backend->upload(runner->backend, runner->config.buffers->input + start,
                                   flight->staging->input + start, end - start, error);
}

static bool run(Runner *runner, OpList ops, Shape shape, const LogitPass *logits, Error *error)
{
    return runner->backend->run(runner->backend, ops, &(Launch){runner->batch, shape, .logits = logits}, error);
}

/* Reporting */

bool runner_is_busy(const Runner *runner)
{
    return runner->reported_steps < runner->launched_steps;
}

static bool report_oldest(Runner *runner, Error *error)
{
    int64_t start_ns = clock_now_ns();
    Flight *flight = flight_of(runner, runner->reported_steps);
    readout_gather(flight->readout);
    Pb__StepResult result = readout_result(flight->readout);
    result.number = runner->reported_steps++;
    if (!runner->config.report(runner->config.context, &result, error))
        return false;
    trace_span(runner->config.trace, "report", start_ns);
    if (flight->is_traced)
        trace_step(runner->config.trace, &flight->traced,
                   runner->backend->seconds_between(runner->backend, flight->start_fence, flight->end_fence));
    return true;
}

bool runner_poll(Runner *runner, Error *error)
{
    while (runner_is_busy(runner)) {
        const Flight *oldest = flight_of(runner, runner->reported_steps);
        FenceStatus status = runner->backend->poll_fence(runner->backend, oldest->end_fence, error);
        if (status == FENCE_PENDING)
            return true;
        if (status == FENCE_FAILED)
            return error_prefix(error, "Step %" PRIu64 " failed", runner->reported_steps);
        if (!report_oldest(runner, error))
            return false;
    }
    return true;
}

static bool wait_until_in_flight(Runner *runner, uint64_t most_steps, Error *error)
{
    while (runner_poll(runner, error)) {
        if (runner->launched_steps - runner->reported_steps <= most_steps)
            return true;
        sched_yield();
    }
    return false;
}

bool runner_drain(Runner *runner, Error *error)
{
    return wait_until_in_flight(runner, 0, error);
}

/* Waits for the step that is being launched, as far as it has been queued, so that its staging can be used again. */
static bool catch_up(Runner *runner, Error *error)
{
    return runner_drain(runner, error) && backend_finish(runner->backend, error);
}

/* Launching */

static bool send_excess_page_writes(Runner *runner, const Flight *flight, const StepPlan *plan, Error *error)
{
    const BatchLimits *limits = &runner->batch->limits;
    OpList begin_step = {runner->forward.whole_ops.items, 1};
    while (!step_plan_fits(plan, limits)) {
        size_t bytes = step_plan_pack_page_writes(plan, limits, (StepInput *)flight->staging->input);
        if (!upload_input(runner, flight, 0, bytes, error) ||
            !run(runner, begin_step, (Shape){1, .has_short = true}, NULL, error) || !catch_up(runner, error))
            return false;
    }
    return true;
}

/* A mask follows from the previous step's token. The device is running this step's forward pass meanwhile. */
static bool upload_masks(Runner *runner, const HeadPass *pass, Error *error)
{
    if (pass->mask_count == 0)
        return true;
    if (!runner_drain(runner, error) ||
        (pass->tree_count > 0 && !speculator_await_guesses(runner->config.speculator, error)))
        return false;
    int64_t start_ns = clock_now_ns();
    const StepBuffers *buffers = runner->config.buffers;
    grammars_fill_masks(runner->config.sampling.grammars, pass->matchers, pass->masks, pass->matcher_count);
    grammars_fill_guess_masks(runner->config.sampling.grammars, pass->trees, pass->tree_count);
    trace_span(runner->config.trace, "masks", start_ns);
    size_t bytes = (size_t)pass->mask_count * buffers->mask_words * sizeof *buffers->masks;
    return runner->backend->upload(runner->backend, buffers->masks, buffers->staged_masks, bytes, error);
}

static bool run_pass(Runner *runner, const Flight *flight, const HeadPass *pass, Error *error)
{
    Backend *backend = runner->backend;
    int32_t rows = pass->logits.row_count;
    if (rows == 0)
        return true;
    if (!upload_masks(runner, pass, error))
        return false;
    int64_t start_ns = clock_now_ns();
    const Tensor *hidden = runner->config.model->hidden_states;
    bool ok = run(runner, runner->head, (Shape){.rows = rows}, &pass->logits, error) &&
              backend->download(backend, flight->staging->output, pass->logits.results, pass->output_bytes, error) &&
              (!pass->wants_hidden_states || backend->download(backend, flight->staging->hidden_states, hidden->data,
                                                               rows * tensor_row_bytes(hidden), error));
    trace_span(runner->config.trace, "head", start_ns);
    return ok;
}

static bool run_later_passes(Runner *runner, const Flight *flight, size_t offset, Error *error)
{
    while (readout_has_rows(flight->readout)) {
        if (!catch_up(runner, error))
            return false;
        readout_gather(flight->readout);
        HeadPass pass = readout_pack(flight->readout, offset);
        if (!upload_input(runner, flight, offset, pass.input_end, error) || !run_pass(runner, flight, &pass, error))
            return false;
    }
    return true;
}

static bool upload_second_half(Runner *runner, const Flight *flight, const StepPlan *plan, Error *error)
{
    char *staged = flight->staging->second_input;
    size_t bytes = step_plan_pack(plan, &runner->batch->limits, (StepInput *)staged);
    return runner->backend->upload(runner->backend, runner->config.buffers->second_input, staged, bytes, error);
}

/* `plans` has the step's one batch, or its halves. */
static bool queue_step(Runner *runner, Flight *flight, const Pb__StepHeader *header, const StepPlan *plans,
                       int64_t start_ns, Error *error)
{
    const Forward *forward = &runner->forward;
    bool is_split = forward_is_split(forward, header);
    Shape shapes[HALF_COUNT];
    for (int32_t half = 0; half < (is_split ? HALF_COUNT : 1); half++) {
        shapes[half] = step_plan_shape(&plans[half], &runner->batch->limits);
        if (!send_excess_page_writes(runner, flight, &plans[half], error))
            return false;
    }
    size_t step_bytes = step_plan_pack(plans, &runner->batch->limits, (StepInput *)flight->staging->input);
    HeadPass first_pass = readout_pack(flight->readout, step_bytes);
    trace_span(runner->config.trace, "plan", start_ns);

    start_ns = clock_now_ns();
    if (!upload_input(runner, flight, 0, first_pass.input_end, error) ||
        (is_split && !upload_second_half(runner, flight, &plans[1], error)) ||
        !(header ? forward_run_with_header(forward, header, shapes, error) : forward_run(forward, shapes[0], error)))
        return false;
    trace_span(runner->config.trace, "forward", start_ns);
    return run_pass(runner, flight, &first_pass, error) && run_later_passes(runner, flight, step_bytes, error);
}

static bool launch(Runner *runner, const Pb__Step *step, Error *error)
{
    int64_t start_ns = clock_now_ns();
    Backend *backend = runner->backend;
    Flight *flight = flight_of(runner, step->number);
    arena_reset(&flight->arena);
    StepPlan plan, halves[HALF_COUNT];
    if (!forward_check_header(&runner->forward, step->header, error) ||
        !step_plan_make(&plan, &runner->slots, step, runner->config.groups_prefixes && !step->header, &flight->arena,
                        error))
        return error_prefix(error, "The scheduler's plan is wrong");
    bool is_split = forward_is_split(&runner->forward, step->header);
    if (is_split)
        step_plan_split(&plan, runner->config.buffers->second_half_row, halves, &flight->arena);
    Speculator *speculator = runner->config.speculator;
    speculator_plan(speculator, &plan, step->number);
    bool has_work = plan.counts.rows > 0 || step->header;
    flight->readout = readout_create(&plan, runner->config.buffers, flight->staging,
                                     runner->config.model->hidden_states, &flight->arena);
    flight->traced = (TracedStep){step->number, plan.counts, start_ns};
    flight->is_traced = trace_is_on(runner->config.trace);
    return (!flight->is_traced || backend->place_fence(backend, flight->start_fence, error)) &&
           (!runner->config.feeder || feeder_feed(runner->config.feeder, step, &plan, error)) &&
           speculator_guess(speculator, &plan, error) &&
           (!has_work || queue_step(runner, flight, step->header, is_split ? halves : &plan, start_ns, error)) &&
           speculator_finish(speculator, &plan, error) && backend->place_fence(backend, flight->end_fence, error);
}

bool runner_launch(Runner *runner, const Pb__Step *step, Error *error)
{
    if (step->number != runner->launched_steps)
        return error_set(error, ERROR_SYSTEM, "The scheduler sent step %" PRIu64 " in place of step %" PRIu64 ".",
                         step->number, runner->launched_steps);
    if (!wait_until_in_flight(runner, STEPS_IN_FLIGHT_MAX - 1, error))
        return false;
    if (!launch(runner, step, error))
        return error_prefix(error, "Step %" PRIu64, step->number);
    runner->launched_steps++;
    return true;
}

/* Starting */

/* Runs every stage of the head once, on a padding row. */
static bool warm_up_head(Runner *runner, const Flight *flight, Error *error)
{
    const StepBuffers *buffers = runner->config.buffers;
    size_t offset = ROUND_UP(sizeof(StepInput), sizeof(LogitRow));
    *(LogitRow *)(flight->staging->input + offset) = (LogitRow){
        .token = TOKEN_DRAW, .temperature = 1, .top_p = 0.5f, .repetition_penalty = 1, .mask = -1, .scored = true};
    LogitPass pass = {.row_count = 1,
                      .adjusts = true,
                      .truncates = true,
                      .scores_rows = true,
                      .rows = (const LogitRow *)(buffers->input + offset),
                      .results = (LogitResult *)buffers->output};
    LogitPass greedy = {.row_count = 1, .is_greedy = true, .rows = pass.rows, .results = pass.results};
    return upload_input(runner, flight, offset, offset + sizeof(LogitRow), error) &&
           run(runner, runner->head, (Shape){.rows = 1}, &pass, error) &&
           run(runner, runner->head, (Shape){.rows = 1}, &greedy, error);
}

/* A backend that captures is one that loads kernels and connects ranks on first use. No request should wait for that.
 */
static bool warm_up(Runner *runner, Error *error)
{
    const Flight *flight = &runner->flights[0];
    const StepPlan empty = {0};
    size_t bytes = step_plan_pack(&empty, &runner->batch->limits, (StepInput *)flight->staging->input);
    return upload_input(runner, flight, 0, bytes, error) &&
           (runner->forward.split_ops.count == 0 || upload_second_half(runner, flight, &empty, error)) &&
           forward_warm_up(&runner->forward, runner->config.groups_prefixes, error) &&
           warm_up_head(runner, flight, error) &&
           speculator_capture(runner->config.speculator, &runner->config.layout, error) &&
           backend_finish(runner->backend, error);
}

Runner *runner_create(const RunnerConfig *config, Error *error)
{
    Runner *runner = NEW(Runner);
    runner->config = *config;
    runner->backend = config->backend;
    runner->batch = &config->buffers->batch;
    runner->forward = (Forward){.backend = config->backend,
                                .layout = config->layout,
                                .shard = config->shard,
                                .whole_ops = program_forward(config->model->program),
                                .split_ops = config->model->split_ops,
                                .batches = {runner->batch, &config->buffers->second_batch}};
    runner->head = program_head(config->model->program);
    runner->slots = (SlotTable){runner->batch->limits, config->page_count, config->context_tokens,
                                .sampling = config->sampling, .window_page_count = config->window_page_count};
    if (config->speculator)
        runner->slots.speculation = config->speculator->speculation;
    slot_table_start(&runner->slots);
    for (int32_t i = 0; i < STEPS_IN_FLIGHT_MAX; i++)
        runner->flights[i] = (Flight){&config->buffers->staging[i], .start_fence = 2 * i, .end_fence = 2 * i + 1};

    if (!runner->backend->capture || warm_up(runner, error))
        return runner;
    runner_destroy(runner);
    return NULL;
}

void runner_destroy(Runner *runner)
{
    if (!runner)
        return;
    for (int32_t i = 0; i < STEPS_IN_FLIGHT_MAX; i++)
        arena_release(&runner->flights[i].arena);
    slot_table_release(&runner->slots);
    forward_release(&runner->forward);
    free(runner);
}
