#include "tests/sim/traffic.h"

#include "common/arithmetic.h"
#include "common/window_pages.h"

enum {
    PROMPT_TOKENS_MAX = 64,
    NEW_TOKENS_MAX = 56,
    CROWD_JOBS = 3,
    CROWD_TOKENS_MAX = 64, /* of each */
};

static void choose_speculation(Random *random, Setup *setup)
{
    Options *options = &setup->options;
    options->speculative_algorithm = "EAGLE";
    options->speculative_num_steps = random_between(random, 1, 6);
    options->speculative_eagle_topk = random_between(random, 1, 3);
    options->speculative_num_draft_tokens = random_between(random, 2, 10);
    options->speculative_fixed_depth = random_one_in(random, 2);
    setup->guess_hit_percent = random_between(random, 0, 100);
}

/* Often no more than one request needs. */
static void choose_window(Random *random, Pb__Capacity *capacity)
{
    capacity->window_tokens = random_between(random, 2, 40);
    int32_t least = 1 + window_span_pages(capacity->window_tokens, capacity->page_tokens);
    int32_t spare = random_one_in(random, 6) ? 0 : random_between(random, 0, capacity->page_count);
    capacity->window_page_count = MIN(least + spare, capacity->page_count);
}

Setup traffic_random_setup(Random *random)
{
    static const int32_t page_sizes[] = {1, 2, 3, 4, 16};
    Setup setup = setup_plain();
    Pb__Capacity *capacity = &setup.capacity;
    int32_t pool_tokens = random_between(random, 40, random_one_in(random, 6) ? 1024 : 140);
    capacity->vocabulary_size = random_between(random, 2, 24);
    capacity->context_tokens = random_between(random, 80, 256);
    capacity->page_tokens = page_sizes[random_between(random, 0, COUNT_OF(page_sizes) - 1)];
    capacity->page_count = 1 + pool_tokens / capacity->page_tokens;
    capacity->slot_count = random_between(random, 1, 16);
    capacity->step_tokens = capacity->slot_count + random_between(random, 0, random_one_in(random, 2) ? 16 : 300);

    Options *options = &setup.options;
    options->chunked_prefill_size = random_one_in(random, 4) ? random_between(random, 1, 32) : 0;
    options->max_queued_requests = random_one_in(random, 8) ? random_between(random, 1, 6) : 0;
    options->schedule_policy = random_one_in(random, 3) ? "lpm" : "fcfs";
    options->enable_priority_scheduling = random_one_in(random, 3);
    options->schedule_low_priority_values_first = random_one_in(random, 2);
    options->disable_radix_cache = random_one_in(random, 6);
    options->disable_overlap_schedule = random_one_in(random, 4);

    setup.rank_count = random_one_in(random, 2) ? 1 : random_between(random, 2, SIMULATED_RANKS_MAX);
    options->enable_dp_attention = setup.rank_count > 1 && !random_one_in(random, 3);
    options->dp_size = setup.rank_count == 4 && random_one_in(random, 2) ? 2 : setup.rank_count;
    options->enable_two_batch_overlap = setup.rank_count > 1 && random_one_in(random, 2);
    options->two_batch_min_tokens = random_between(random, 2, 16);
    capacity->graph_tokens = random_between(random, 0, capacity->slot_count);
    setup.seed = random->state;
    setup.delay_ns_max = random_one_in(random, 2) ? 0 : random_between(random, 0, 3 * NS_PER_MS);
    setup.errand_ns_max = random_between(random, 0, 20 * NS_PER_MS);
    if (random_one_in(random, 3))
        choose_speculation(random, &setup);
    else if (random_one_in(random, 3))
        choose_window(random, capacity);
    options->enable_lora = random_one_in(random, 3);
    options->max_loras_per_batch = random_between(random, 1, STEWARD_ADAPTERS - 1);
    options->lora_eviction_policy = random_one_in(random, 3) ? "fifo" : "lru";
    return setup;
}

void traffic_choose_model(Random *random, Setup *setup)
{
    Options *options = &setup->options;
    if (options->speculative_algorithm || options->enable_two_batch_overlap)
        return;
    int32_t choice = random_between(random, 0, 5);
    if (choice < 2 && !options->enable_lora) {
        setup->media =
            choice == 0 || setup->capacity.window_tokens || setup->rank_count > 1 ? MEDIA_IMAGES : MEDIA_AUDIO;
    } else if (choice == 2 && !setup->capacity.window_tokens) {
        setup->capacity.keeps_prompts_whole = true;
    }
}

/* From few enough that jobs often have the same one, or another in the same place. */
static JobMedia choose_media(Random *random, MediaKind kind, int32_t *prompt, int32_t prompt_tokens)
{
    JobMedia media = {random_between(random, 1, 2), .token_count = random_one_in(random, 2) ? 4 : 18};
    media.is_attended = kind == MEDIA_AUDIO;
    media.position = kind == MEDIA_IMAGES && random_one_in(random, 2) ? 3 : 0;
    if (media.position + media.token_count + media.is_attended > prompt_tokens || random_one_in(random, 4))
        return (JobMedia){0};
    for (int32_t i = 0; i < media.token_count; i++)
        prompt[media.position + i] = MEDIA_TOKEN;
    return media;
}

static void choose_extras(Random *random, JobSpec *spec)
{
    static const int64_t priorities[] = {INT64_MIN, 0, 0, 0, 1, INT64_MAX};
    spec->priority = priorities[random_between(random, 0, COUNT_OF(priorities) - 1)];
    spec->salt = random_one_in(random, 5) ? random_between(random, 1, 2) : 0;
    spec->has_stop_token = random_one_in(random, 4);
    spec->stop_token = random_between(random, -1, 2);
    if (random_one_in(random, 5))
        spec->grammar = random_one_in(random, 5) ? GRAMMAR_BAD : GRAMMAR_GOOD;
    if (random_one_in(random, 20))
        spec->failing_position = spec->prompt_tokens + random_between(random, 0, 4);
    spec->scores_outputs = random_one_in(random, 4);
    if (random_one_in(random, 4))
        spec->first_scored_position = random_between(random, 1, spec->prompt_tokens + 1);
    spec->top_count = random_between(random, 0, 2);
    if (random_one_in(random, 6))
        spec->hidden_states = random_between(random, PB__SCORING__HIDDEN_STATES__LAST, PB__SCORING__HIDDEN_STATES__ALL);
    if (random_one_in(random, 6))
        spec->min_new_tokens = random_between(random, 0, spec->max_new_tokens);
    if (spec->media.is_attended)
        spec->hidden_states = PB__SCORING__HIDDEN_STATES__NONE;
}

/* Copies the start of an earlier job's prompt and output, as the next turn of a conversation would. */
static int32_t continue_earlier_job(Random *random, const JobList *jobs, int32_t *prompt)
{
    const Job *job = jobs->items[random_between(random, 0, (int32_t)jobs->count - 1)];
    int32_t prompt_tokens = job->spec.prompt_tokens;
    int32_t known = MIN(prompt_tokens + (int32_t)job->received.tokens.count, PROMPT_TOKENS_MAX);
    int32_t count = random_one_in(random, 2) ? known : random_between(random, 1, known);
    for (int32_t i = 0; i < count; i++)
        prompt[i] = i < prompt_tokens ? job->spec.prompt[i] : job->received.tokens.items[i - prompt_tokens];
    return count;
}

static void submit_random_jobs(Random *random, Simulation *simulation, const Setup *setup, JobSpec common)
{
    int32_t vocabulary_size = setup->capacity.vocabulary_size;
    const JobList *jobs = &simulation_observations(simulation)->jobs;
    int32_t prompt[PROMPT_TOKENS_MAX];
    int32_t count = jobs->count && !random_one_in(random, 3) ? continue_earlier_job(random, jobs, prompt) : 0;
    int32_t length = count + random_between(random, count ? 0 : 1, random_one_in(random, 4) ? 48 : 8);
    for (; count < MIN(length, PROMPT_TOKENS_MAX); count++)
        prompt[count] = random_between(random, 0, vocabulary_size - 1);
    if (setup->media)
        common.media = choose_media(random, setup->media, prompt, count);

    for (int32_t choices = random_one_in(random, 5) ? random_between(random, 2, 4) : 1; choices > 0; choices--) {
        JobSpec spec = common;
        spec.prompt = prompt;
        spec.prompt_tokens = count;
        spec.max_new_tokens = random_between(random, 0, random_one_in(random, 4) ? 2 : NEW_TOKENS_MAX);
        spec.shard = random_between(random, 0, options_shard_count(&setup->options) - 1);
        spec.seed = (uint64_t)random_between(random, 0, 2);
        choose_extras(random, &spec);
        simulation_submit(simulation, &spec);
    }
}

/* Jobs that each grow to half of a small pool. Admission sets aside only half of that, so with enough slots all three
 * start, and they cannot all end without a preemption. */
static void submit_crowd(Random *random, Simulation *simulation, const Setup *setup, JobSpec spec)
{
    const Pb__Capacity *capacity = &setup->capacity;
    spec.prompt_tokens = 1;
    spec.max_new_tokens = MIN((capacity->page_count - 1) * capacity->page_tokens / 2, CROWD_TOKENS_MAX);
    spec.shard = random_between(random, 0, options_shard_count(&setup->options) - 1);
    for (spec.salt = 1; spec.salt <= CROWD_JOBS; spec.salt++) {
        spec.prompt = &(int32_t){random_between(random, 0, capacity->vocabulary_size - 1)};
        simulation_submit(simulation, &spec);
    }
}

static void begin_change(Random *random, FakeSteward *steward, const Options *options)
{
    int32_t choice = random_between(random, 0, 5);
    if (choice == 0)
        fake_steward_update(steward, 1 - steward->weights);
    else if (choice == 5)
        fake_steward_update_in_place(steward, 1 - steward->weights);
    else if (choice < 3)
        fake_steward_replace_adapter(steward, random_between(random, 0, STEWARD_ADAPTERS - 1));
    else
        fake_steward_pause(steward, choice == 3 ? PB__CONTROL__KIND__PAUSE : PB__CONTROL__KIND__RETRACT,
                           !options_is_disaggregated(options) && random_one_in(random, 3));
}

bool traffic_act(Random *random, FakeSteward *steward, const Setup *setup, JobSpec routing)
{
    if (random_one_in(random, 2))
        fake_steward_continue(steward);
    if (!fake_steward_advance(steward))
        return false;
    Simulation *simulation = steward->simulation;
    JobSpec common = routing;
    common.weights = steward->weights;
    if (!random_one_in(random, 4))
        common.adapter = steward->adapters[random_between(random, 0, STEWARD_ADAPTERS - 1)];
    int32_t job_count = (int32_t)simulation_observations(simulation)->jobs.count;
    int32_t choice = random_between(random, 0, 30);
    if (choice < 6)
        simulation_cancel(simulation, (uint64_t)random_between(random, MAX(job_count - 6, 0), job_count));
    else if (choice < 8)
        simulation_control(simulation, random_between(random, 0, PB__CONTROL__KIND__PROFILE));
    else if (choice < 10)
        begin_change(random, steward, &setup->options);
    else if (choice == 10)
        submit_crowd(random, simulation, setup, common);
    else
        submit_random_jobs(random, simulation, setup, common);
    return true;
}
