/* A change is a chain of stages. Each ends by naming the next, which runs once the schedulers have answered, the
 * running requests have ended or a folder has been read. */
#include "tokenizer_proc/upkeep/steward.h"

#include <sys/queue.h>

#include "common/clock.h"
#include "common/fingerprint.h"

typedef struct Task {
    Change change;
    Arena arena;
    ControlReceiver *receiver;
    void *context;
    int64_t start_ns;
    uint64_t fingerprint;
    Error refusal; /* the first one */
    STAILQ_ENTRY(Task) links;
} Task;

typedef void Stage(Steward *steward, Task *task);

struct Steward {
    StewardConfig config;
    Ledger *ledger;
    STAILQ_HEAD(, Task) tasks; /* the first is under way */
    Stage *next_stage;
    struct event *on_ready;
    Job job;
    uint64_t last_adapter_id;
    bool is_winding_down;
    bool has_stopped;
};

static Stage begin_task;

/* Chaining */

static void go_on(evutil_socket_t descriptor, short events, void *context)
{
    (void)descriptor, (void)events;
    Steward *steward = context;
    if (!steward->has_stopped)
        steward->next_stage(steward, STAILQ_FIRST(&steward->tasks));
}

static void go_on_soon(void *context)
{
    const Steward *steward = context;
    event_active(steward->on_ready, 0, 0);
}

static void drop_first_task(Steward *steward)
{
    Task *task = STAILQ_FIRST(&steward->tasks);
    STAILQ_REMOVE_HEAD(&steward->tasks, links);
    arena_release(&task->arena);
    free(task);
}

static void settle_held_requests(const Steward *steward)
{
    if (ledger_is_open(steward->ledger))
        generator_submit_held(steward->config.generator);
    else if (steward->is_winding_down && !steward->ledger->is_changing)
        generator_abort_all(steward->config.generator);
}

static void end_task(Steward *steward, Task *task)
{
    steward->ledger->is_changing = false;
    settle_held_requests(steward);
    task->receiver(task->context, task->refusal.kind ? task->refusal.message : NULL);
    drop_first_task(steward);
    steward->next_stage = begin_task;
    if (!STAILQ_EMPTY(&steward->tasks))
        go_on_soon(steward);
}

static void on_answered(void *context, const char *refusal)
{
    Steward *steward = context;
    Task *task = STAILQ_FIRST(&steward->tasks);
    if (refusal && !task->refusal.kind)
        error_write(&task->refusal, ERROR_BAD_REQUEST, "%s", refusal);
    go_on_soon(steward);
}

static void send_control(Steward *steward, Pb__Control__Kind kind, Pb__Upkeep *order, Stage *next)
{
    Pb__Control control = PB__CONTROL__INIT;
    control.kind = kind;
    control.upkeep = order;
    steward->next_stage = next;
    engine_control(steward->config.engine, control, on_answered, steward);
}

static void send_order(Steward *steward, Pb__Upkeep order, Stage *next)
{
    send_control(steward, PB__CONTROL__KIND__UPKEEP, &order, next);
}

static void take_fingerprint(void *context)
{
    Task *task = STAILQ_FIRST(&((Steward *)context)->tasks);
    (task->change.kind == CHANGE_LOAD_ADAPTER ? fingerprint_adapter : fingerprint_checkpoint)(
        task->change.folder, &task->fingerprint, &task->refusal);
}

static void read_folder(Steward *steward, Stage *next)
{
    steward->next_stage = next;
    steward->job = (Job){.run = take_fingerprint, .done = go_on_soon, .context = steward};
    work_pool_give(steward->config.pool, &steward->job);
}

/* Holds new requests, and waits for the others unless they are paused. */
static void quiesce(Steward *steward, const Task *task, Stage *next)
{
    steward->ledger->is_changing = true;
    steward->next_stage = next;
    if (task->change.aborts_requests)
        generator_abort_submitted(steward->config.generator);
    size_t running = steward->ledger->pause ? 0 : generator_submitted_count(steward->config.generator);
    if (running == 0) {
        go_on_soon(steward);
        return;
    }
    log_info("Holding new requests while the server waits for %zu running ones.", running);
    generator_await_idle(steward->config.generator, steward->on_ready);
}

/* Pausing */

static void pause_generation(Steward *steward, Task *task)
{
    PauseMode mode = steward->ledger->pause = task->change.pause;
    if (mode == PAUSE_ABORT)
        generator_abort_submitted(steward->config.generator);
    engine_set_paused(steward->config.engine, true);
    send_control(steward, mode == PAUSE_RETRACT ? PB__CONTROL__KIND__RETRACT : PB__CONTROL__KIND__PAUSE, NULL,
                 end_task);
}

static void continue_generation(Steward *steward, Task *task)
{
    if (!ledger_check_memory(steward->ledger, &task->refusal)) {
        end_task(steward, task);
        return;
    }
    steward->ledger->pause = PAUSE_NONE;
    steward->ledger->is_changing = true;
    engine_set_paused(steward->config.engine, false);
    send_control(steward, PB__CONTROL__KIND__CONTINUE, NULL, end_task);
}

/* Weights */

static void replace_string(char **string, const char *value)
{
    free(*string);
    *string = string_copy(value);
}

static void set_version(Steward *steward, Task *task)
{
    if (task->change.aborts_requests)
        generator_abort_submitted(steward->config.generator);
    replace_string(&steward->ledger->weight_version, task->change.version);
    end_task(steward, task);
}

static void finish_update(Steward *steward, Task *task)
{
    Ledger *ledger = steward->ledger;
    ledger->are_weights_blank = ledger->are_weights_released;
    if (task->refusal.kind)
        error_write_prefix(&task->refusal, "The new weights were committed, but an instance failed");
    else
        log_info("Updated the weights from %s in %.2f s", task->change.folder, clock_seconds_since(task->start_ns));
    if (task->change.pause && !ledger->pause)
        pause_generation(steward, task);
    else
        end_task(steward, task);
}

/* From here there is no way back, so the ledger changes first: an instance that dies now returns with the new weights.
 */
static void commit_weights(Steward *steward, Task *task)
{
    Ledger *ledger = steward->ledger;
    replace_string(&ledger->weights_folder, task->change.folder);
    ledger->weights_fingerprint = task->fingerprint;
    if (task->change.version)
        replace_string(&ledger->weight_version, task->change.version);
    generator_note_new_weights(steward->config.generator, ledger->pause == PAUSE_IN_PLACE);
    send_order(steward, ledger_order(PB__UPKEEP__KIND__COMMIT_WEIGHTS, task->change.folder, task->fingerprint),
               finish_update);
}

static void give_up_update(Steward *steward, Task *task)
{
    error_write_prefix(&task->refusal, "The update was rolled back, and every rank keeps the old weights");
    log_warning("%s", task->refusal.message);
    end_task(steward, task);
}

static void decide_update(Steward *steward, Task *task)
{
    if (task->refusal.kind)
        send_order(steward, ledger_order(PB__UPKEEP__KIND__DISCARD_WEIGHTS, NULL, 0), give_up_update);
    else
        quiesce(steward, task, commit_weights);
}

static void stage_weights(Steward *steward, Task *task)
{
    if (task->refusal.kind)
        give_up_update(steward, task);
    else
        send_order(steward, ledger_order(PB__UPKEEP__KIND__STAGE_WEIGHTS, task->change.folder, task->fingerprint),
                   decide_update);
}

/* Memory */

static void finish_release(Steward *steward, Task *task)
{
    if (task->refusal.kind)
        error_write_prefix(&task->refusal, "Not all of the memory was released, and it must be resumed all the same");
    end_task(steward, task);
}

static void release_memory(Steward *steward, Task *task)
{
    const Change *change = &task->change;
    steward->ledger->are_weights_released |= change->weights;
    steward->ledger->are_weights_blank |= change->weights;
    steward->ledger->is_kv_cache_released |= change->kv_cache;
    send_order(steward, ledger_memory_order(PB__UPKEEP__KIND__RELEASE_MEMORY, change->weights, change->kv_cache),
               finish_release);
}

/* A trainer often writes over the files before it resumes, and updates next. That is no failure of the resume. */
static void finish_refill(Steward *steward, Task *task)
{
    steward->ledger->are_weights_blank = task->refusal.kind != ERROR_NONE;
    if (task->refusal.kind)
        log_warning("Nothing is served until the weights are updated: %s", task->refusal.message);
    task->refusal.kind = ERROR_NONE;
    end_task(steward, task);
}

static void finish_resume(Steward *steward, Task *task)
{
    Ledger *ledger = steward->ledger;
    if (!task->refusal.kind) {
        ledger->are_weights_released &= !task->change.weights;
        ledger->is_kv_cache_released &= !task->change.kv_cache;
    }
    if (!task->refusal.kind && task->change.weights && ledger->are_weights_blank)
        send_order(steward, ledger_order(PB__UPKEEP__KIND__REFILL_WEIGHTS, NULL, 0), finish_refill);
    else
        end_task(steward, task);
}

/* Adapters */

static LoadedAdapter adapter_of(const Steward *steward, const Task *task)
{
    const Change *change = &task->change;
    return (LoadedAdapter){(char *)change->adapter_name, (char *)change->folder, steward->last_adapter_id,
                           task->fingerprint, change->is_pinned};
}

static void finish_loading(Steward *steward, Task *task)
{
    LoadedAdapter adapter = adapter_of(steward, task);
    if (task->refusal.kind) {
        send_order(steward, ledger_adapter_order(PB__UPKEEP__KIND__UNLOAD_ADAPTER, &adapter), end_task);
        return;
    }
    ledger_add_adapter(steward->ledger, adapter);
    log_info("Loaded the adapter \"%s\" from %s in %.2f s", adapter.name, adapter.folder,
             clock_seconds_since(task->start_ns));
    end_task(steward, task);
}

static void load_adapter(Steward *steward, Task *task)
{
    if (task->refusal.kind) {
        end_task(steward, task);
        return;
    }
    steward->last_adapter_id++;
    LoadedAdapter adapter = adapter_of(steward, task);
    send_order(steward, ledger_adapter_order(PB__UPKEEP__KIND__LOAD_ADAPTER, &adapter), finish_loading);
}

static bool check_room_for_adapter(const Steward *steward, const Change *change, Error *error)
{
    const Options *options = steward->config.options;
    const Ledger *ledger = steward->ledger;
    int32_t pinned_count = change->is_pinned;
    for (size_t i = 0; i < ledger->adapters.count; i++)
        pinned_count += ledger->adapters.items[i].is_pinned;
    if (ledger_find_adapter(ledger, text_of(change->adapter_name)))
        return error_set(error, ERROR_BAD_REQUEST, "An adapter named \"%s\" is already loaded. Unload it first.",
                         change->adapter_name);
    if (strcmp(change->adapter_name, options->served_model_name) == 0)
        return error_set(error, ERROR_BAD_REQUEST, "\"%s\" is the name of the served model.", change->adapter_name);
    if (options->max_loaded_loras && ledger->adapters.count >= (size_t)options->max_loaded_loras)
        return error_set(error, ERROR_BAD_REQUEST,
                         "%d adapters are loaded, which is all that --max-loaded-loras allows.",
                         options->max_loaded_loras);
    if (pinned_count >= options->max_loras_per_batch)
        return error_set(error, ERROR_BAD_REQUEST,
                         "Pinning \"%s\" would leave none of the %d slots (--max-loras-per-batch) to other adapters.",
                         change->adapter_name, options->max_loras_per_batch);
    return true;
}

static void unload_adapter(Steward *steward, Task *task)
{
    const LoadedAdapter *adapter = ledger_find_adapter(steward->ledger, text_of(task->change.adapter_name));
    if (!adapter) {
        error_write(&task->refusal, ERROR_BAD_REQUEST, "No adapter named \"%s\" is loaded.", task->change.adapter_name);
        end_task(steward, task);
        return;
    }
    send_order(steward, ledger_adapter_order(PB__UPKEEP__KIND__UNLOAD_ADAPTER, adapter), end_task);
    ledger_remove_adapter(steward->ledger, adapter);
}

/* The queue */

static void begin_task(Steward *steward, Task *task)
{
    const Change *change = &task->change;
    task->start_ns = clock_now_ns();
    switch (change->kind) {
    case CHANGE_PAUSE:
        pause_generation(steward, task);
        break;
    case CHANGE_CONTINUE:
        continue_generation(steward, task);
        break;
    case CHANGE_UPDATE_WEIGHTS:
        read_folder(steward, stage_weights);
        break;
    case CHANGE_SET_VERSION:
        set_version(steward, task);
        break;
    case CHANGE_RELEASE_MEMORY:
        quiesce(steward, task, release_memory);
        break;
    case CHANGE_RESUME_MEMORY:
        send_order(steward, ledger_memory_order(PB__UPKEEP__KIND__RESUME_MEMORY, change->weights, change->kv_cache),
                   finish_resume);
        break;
    case CHANGE_LOAD_ADAPTER:
        if (check_room_for_adapter(steward, change, &task->refusal))
            read_folder(steward, load_adapter);
        else
            end_task(steward, task);
        break;
    case CHANGE_UNLOAD_ADAPTER:
        unload_adapter(steward, task);
        break;
    }
}

void steward_request(Steward *steward, const Change *change, ControlReceiver *receiver, void *context)
{
    if (steward->has_stopped) {
        receiver(context, "The server is shutting down.");
        return;
    }
    Task *task = NEW(Task);
    *task = (Task){.change = *change, .receiver = receiver, .context = context};
    const char **strings[] = {&task->change.folder, &task->change.version, &task->change.adapter_name};
    for (size_t i = 0; i < COUNT_OF(strings); i++)
        *strings[i] = *strings[i] ? arena_text(&task->arena, text_of(*strings[i])).bytes : NULL;
    if (STAILQ_EMPTY(&steward->tasks))
        go_on_soon(steward);
    STAILQ_INSERT_TAIL(&steward->tasks, task, links);
}

void steward_wind_down(Steward *steward)
{
    steward->is_winding_down = true;
    settle_held_requests(steward);
}

Steward *steward_create(const StewardConfig *config)
{
    Steward *steward = NEW(Steward);
    *steward = (Steward){*config, config->ledger, .next_stage = begin_task,
                         .on_ready = event_new(config->loop, -1, 0, go_on, steward)};
    CHECK(steward->on_ready);
    STAILQ_INIT(&steward->tasks);
    engine_keep_standing_orders(config->engine, ledger_list_orders, config->ledger);
    return steward;
}

void steward_stop(Steward *steward)
{
    steward->has_stopped = true;
    for (const Task *task = STAILQ_FIRST(&steward->tasks); task; task = STAILQ_NEXT(task, links))
        task->receiver(task->context, "The server is shutting down.");
}

void steward_destroy(Steward *steward)
{
    while (!STAILQ_EMPTY(&steward->tasks))
        drop_first_task(steward);
    event_free(steward->on_ready);
    free(steward);
}
