#include "tests/sim/fake_steward.h"

static void order(FakeSteward *steward, Pb__Upkeep__Kind kind, uint64_t number)
{
    Pb__Upkeep upkeep = PB__UPKEEP__INIT;
    upkeep.kind = kind;
    upkeep.has_adapter_id = upkeep.has_fingerprint = upkeep.has_kv_cache = upkeep.kv_cache = true;
    upkeep.adapter_id = upkeep.fingerprint = number;
    upkeep.has_is_pinned = upkeep.is_pinned = steward->pins_first && number == steward->adapters[0];
    simulation_order(steward->simulation, &upkeep);
    steward->awaits_answers = true;
}

static void load_adapters(FakeSteward *steward)
{
    for (int32_t i = 0; i < STEWARD_ADAPTERS && steward->adapters[i]; i++)
        order(steward, PB__UPKEEP__KIND__LOAD_ADAPTER, steward->adapters[i]);
}

FakeSteward fake_steward_make(Simulation *simulation, const Options *options)
{
    FakeSteward steward = {.simulation = simulation, .pins_first = options->max_loras_per_batch > 2};
    for (int32_t i = 0; i < STEWARD_ADAPTERS && options->enable_lora; i++)
        steward.adapters[i] = ++steward.last_adapter;
    load_adapters(&steward);
    return steward;
}

static bool is_loaded(const FakeSteward *steward, uint64_t adapter)
{
    for (int32_t i = 0; i < STEWARD_ADAPTERS; i++)
        if (steward->adapters[i] == adapter)
            return true;
    return false;
}

/* One whose adapter has been unloaded cannot go on. */
static void resubmit(FakeSteward *steward)
{
    const JobList *jobs = &simulation_observations(steward->simulation)->jobs;
    for (size_t id = 0; id < jobs->count; id++) {
        Job *job = jobs->items[id];
        job->was_cancelled |= job->spec.adapter && !is_loaded(steward, job->spec.adapter);
    }
    simulation_resubmit(steward->simulation);
    steward->owes_jobs = false;
}

static void commit(FakeSteward *steward)
{
    steward->weights = steward->wanted_weights;
    steward->update_count++;
    order(steward, PB__UPKEEP__KIND__COMMIT_WEIGHTS, (uint64_t)steward->weights);
}

bool fake_steward_advance(FakeSteward *steward)
{
    const Observations *seen = simulation_observations(steward->simulation);
    if (steward->awaits_answers && seen->controls_granted + seen->controls_refused < seen->controls_sent)
        return false;
    steward->awaits_answers = false;
    if (steward->owes_jobs)
        resubmit(steward);
    if (steward->weights == steward->wanted_weights)
        return true;
    if (!job_list_has_open(&seen->jobs))
        commit(steward);
    return false;
}

void fake_steward_replace_adapter(FakeSteward *steward, int32_t place)
{
    if (!steward->adapters[place] || (steward->pins_first && place == 0))
        return;
    order(steward, PB__UPKEEP__KIND__UNLOAD_ADAPTER, steward->adapters[place]);
    steward->adapters[place] = ++steward->last_adapter;
    order(steward, PB__UPKEEP__KIND__LOAD_ADAPTER, steward->adapters[place]);
}

void fake_steward_update(FakeSteward *steward, int32_t weights)
{
    steward->wanted_weights = weights;
    order(steward, PB__UPKEEP__KIND__STAGE_WEIGHTS, (uint64_t)weights);
    fake_steward_continue(steward);
}

void fake_steward_update_in_place(FakeSteward *steward, int32_t weights)
{
    const JobList *jobs = &simulation_observations(steward->simulation)->jobs;
    for (size_t id = 0; id < jobs->count; id++)
        jobs->items[id]->is_mixed |= !jobs->items[id]->is_finished;
    fake_steward_pause(steward, PB__CONTROL__KIND__PAUSE, false);
    steward->wanted_weights = weights;
    commit(steward);
}

void fake_steward_unload_all(FakeSteward *steward)
{
    for (int32_t i = 0; i < STEWARD_ADAPTERS && steward->adapters[i]; i++)
        order(steward, PB__UPKEEP__KIND__UNLOAD_ADAPTER, steward->adapters[i]);
    memset(steward->adapters, 0, sizeof steward->adapters);
}

void fake_steward_pause(FakeSteward *steward, Pb__Control__Kind kind, bool releases_kv_cache)
{
    simulation_control(steward->simulation, kind);
    steward->is_paused = true;
    steward->is_released |= releases_kv_cache;
    if (releases_kv_cache)
        order(steward, PB__UPKEEP__KIND__RELEASE_MEMORY, 0);
}

void fake_steward_continue(FakeSteward *steward)
{
    if (steward->is_released)
        order(steward, PB__UPKEEP__KIND__RESUME_MEMORY, 0);
    if (steward->is_paused)
        simulation_control(steward->simulation, PB__CONTROL__KIND__CONTINUE);
    steward->is_paused = steward->is_released = false;
}

void fake_steward_restore(FakeSteward *steward)
{
    order(steward, steward->weights ? PB__UPKEEP__KIND__COMMIT_WEIGHTS : PB__UPKEEP__KIND__CHECK_WEIGHTS,
          (uint64_t)steward->weights);
    load_adapters(steward);
    if (steward->is_paused)
        fake_steward_pause(steward, PB__CONTROL__KIND__PAUSE, steward->is_released);
    steward->owes_jobs = true;
}
