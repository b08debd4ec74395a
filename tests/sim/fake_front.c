#include "tests/sim/fake_front.h"

#include "tests/sim/toy_model.h"
#include "tests/unit/expect.h"

Job *job_create(uint64_t id, const JobSpec *spec)
{
    Job *job = NEW(Job);
    *job = (Job){.id = id, .spec = *spec};
    job->spec.prompt = memory_copy(spec->prompt, (size_t)spec->prompt_tokens * sizeof *spec->prompt);
    return job;
}

void job_destroy(Job *job)
{
    yield_release(&job->received);
    free((void *)job->spec.prompt);
    free(job->message);
    free(job);
}

static Pb__Sampling *make_sampling(const Job *job, Arena *arena)
{
    Pb__Sampling *sampling = ARENA_NEW(arena, Pb__Sampling);
    pb__sampling__init(sampling);
    sampling->top_k = (int32_t)job->id;
    sampling->seed = job->spec.seed;
    sampling->min_new_tokens = job->spec.min_new_tokens;
    sampling->stop_tokens = (int32_t *)&job->spec.stop_token;
    sampling->n_stop_tokens = job->spec.has_stop_token;
    if (job->spec.grammar) {
        sampling->grammar = ARENA_NEW(arena, Pb__Grammar);
        pb__grammar__init(sampling->grammar);
        sampling->grammar->source = (ProtobufCBinaryData){job->spec.grammar == GRAMMAR_GOOD, (uint8_t *)"a"};
    }
    return sampling;
}

static Pb__Scoring *make_scoring(const JobSpec *spec, Arena *arena)
{
    if (!spec->scores_outputs && !spec->first_scored_position && !spec->hidden_states)
        return NULL;
    Pb__Scoring *scoring = ARENA_NEW(arena, Pb__Scoring);
    pb__scoring__init(scoring);
    scoring->outputs = spec->scores_outputs;
    scoring->has_prompt_start = spec->first_scored_position != 0;
    scoring->prompt_start = spec->first_scored_position;
    scoring->top_count = spec->top_count;
    scoring->hidden_states = spec->hidden_states;
    return scoring;
}

static Pb__Media **make_media(JobMedia media, Arena *arena)
{
    enum {
        DIGEST_WORDS = 4
    };
    uint64_t *digest = ARENA_ARRAY(arena, uint64_t, DIGEST_WORDS);
    for (int32_t i = 0; i < DIGEST_WORDS; i++)
        digest[i] = mix(mix((uint64_t)media.content, (uint64_t)media.token_count), (uint64_t)i);
    Pb__Media *item = ARENA_NEW(arena, Pb__Media);
    pb__media__init(item);
    item->position = media.position;
    item->token_count = media.token_count;
    item->is_attended = media.is_attended;
    item->has_data = item->has_digest = true;
    item->data = (ProtobufCBinaryData){1, arena_copy(arena, &(uint8_t){(uint8_t)media.content}, 1)};
    item->digest = (ProtobufCBinaryData){DIGEST_WORDS * sizeof *digest, (uint8_t *)digest};
    return arena_copy(arena, &item, sizeof(Pb__Media *));
}

/* Each position's values follow its number. */
static int32_t end_position(const float *values, size_t count, size_t width)
{
    return count ? (int32_t)values[count - width - 1] + 1 : 0;
}

static Pb__Resume *make_resume(const Job *job, Arena *arena)
{
    const Yield *received = &job->received;
    Pb__Resume *resume = ARENA_NEW(arena, Pb__Resume);
    pb__resume__init(resume);
    resume->output = received->tokens.items;
    resume->n_output = received->tokens.count;
    resume->scores_end = end_position(received->scores.items, received->scores.count, 1 + (size_t)job->spec.top_count);
    resume->hidden_states_end =
        end_position(received->hidden_states.items, received->hidden_states.count, HIDDEN_WIDTH);
    resume->preemptions = job->preemptions;
    return resume;
}

Pb__Submit *job_submit(const Job *job, Arena *arena)
{
    const JobSpec *spec = &job->spec;
    Pb__Submit *submit = ARENA_NEW(arena, Pb__Submit);
    pb__submit__init(submit);
    submit->id = job->id;
    submit->prompt = (int32_t *)spec->prompt;
    submit->n_prompt = (size_t)spec->prompt_tokens;
    submit->max_new_tokens = spec->max_new_tokens;
    submit->sampling = make_sampling(job, arena);
    submit->scoring = make_scoring(spec, arena);
    submit->n_media = spec->media.content != 0;
    submit->media = submit->n_media ? make_media(spec->media, arena) : NULL;
    submit->has_cache_salt = spec->salt != 0;
    submit->cache_salt = (ProtobufCBinaryData){sizeof spec->salt, (uint8_t *)&spec->salt};
    submit->priority = spec->priority;
    submit->has_adapter_id = spec->adapter != 0;
    submit->adapter_id = spec->adapter;
    submit->shard = spec->shard;
    submit->prefill_host = (char *)spec->prefill_host;
    submit->has_prefill_port = spec->prefill_host != NULL;
    submit->prefill_port = spec->prefill_port;
    submit->resume = job->is_resumed ? make_resume(job, arena) : NULL;
    return submit;
}

static void keep_scores(Job *job, const Pb__Scores *scores)
{
    size_t top_count = (size_t)job->spec.top_count;
    EXPECT(scores->n_top_logprobs == scores->n_logprobs * top_count && scores->n_top_tokens == scores->n_top_logprobs,
           "the top scores are uneven");
    for (size_t i = 0; i < scores->n_logprobs; i++) {
        array_push(&job->received.scores, (float)(scores->first_position + (int32_t)i));
        array_push(&job->received.scores, scores->logprobs[i]);
        for (size_t rank = 0; rank < top_count; rank++)
            array_push(&job->received.scores, scores->top_logprobs[i * top_count + rank]);
    }
}

static void keep_hidden_states(Job *job, const Pb__HiddenStates *states)
{
    int32_t position = states->first_position;
    for (size_t i = 0; i < states->n_values; i++) {
        if (i % HIDDEN_WIDTH == 0)
            array_push(&job->received.hidden_states, (float)position++);
        array_push(&job->received.hidden_states, states->values[i]);
    }
}

#define EXPECT_PART(job, expected, part, is_whole)                                                         \
    EXPECT(((is_whole) ? (job)->received.part.count == (expected)->part.count                              \
                       : (job)->received.part.count <= (expected)->part.count) &&                          \
               (!(job)->received.part.count || memcmp((job)->received.part.items, (expected)->part.items,  \
                                                      (job)->received.part.count * sizeof(int32_t)) == 0), \
           "request %d got the wrong " #part, (int)(job)->id)

static bool is_too_long(const JobSpec *spec, const FrontLimits *limits)
{
    return spec->prompt_tokens + spec->max_new_tokens > limits->request_tokens_max ||
           spec->prompt_tokens > limits->prompt_tokens_max;
}

static void check_reason(const Job *job, Pb__Finish__Reason expected, const FrontLimits *limits)
{
    Pb__Finish__Reason reason = job->received.reason;
    if (is_too_long(&job->spec, limits)) {
        assert_int_equal(reason, PB__FINISH__REASON__REFUSED);
    } else if (reason == PB__FINISH__REASON__CANCELLED) {
        assert_true(job->was_cancelled);
    } else if (reason == PB__FINISH__REASON__QUEUE_FULL) {
        assert_true(limits->bounds_queue && job->output_count == 1 && !job->is_resumed);
    } else if (job->spec.grammar == GRAMMAR_BAD) {
        assert_int_equal(reason, PB__FINISH__REASON__REFUSED);
        assert_string_equal(job->message, BAD_GRAMMAR_MESSAGE);
    } else {
        assert_int_equal(reason, expected);
        assert_string_equal(job->message, reason == PB__FINISH__REASON__FAILED ? FAILURE_MESSAGE : "");
    }
}

static void check_yield(const Job *job, const FrontLimits *limits)
{
    if (job->is_mixed)
        return;
    Yield expected = toy_run_alone(&job->spec, limits->vocabulary_size);
    bool is_whole = job->received.reason <= PB__FINISH__REASON__GRAMMAR_END;
    EXPECT_PART(job, &expected, tokens, is_whole || job->received.reason == PB__FINISH__REASON__FAILED);
    EXPECT_PART(job, &expected, scores, is_whole);
    EXPECT_PART(job, &expected, hidden_states, is_whole);
    check_reason(job, expected.reason, limits);
    yield_release(&expected);
}

void job_abandon(Job *job, const FrontLimits *limits)
{
    job->is_finished = true;
    job->received.reason =
        is_too_long(&job->spec, limits) ? PB__FINISH__REASON__REFUSED : PB__FINISH__REASON__CANCELLED;
    check_yield(job, limits);
}

void job_take_output(Job *job, const Pb__Output *output, uint64_t retired_steps, const FrontLimits *limits)
{
    EXPECT(!job->is_finished, "request %d got an output after its finish", (int)job->id);
    bool is_first = job->output_count++ == 0 && !job->is_resumed;
    EXPECT(job->has_started || !output->n_tokens, "request %d ran unannounced", (int)job->id);
    assert_int_equal(output->has_cached_tokens, is_first && !is_too_long(&job->spec, limits));
    if (output->has_cached_tokens)
        job->cached_tokens = output->cached_tokens;
    if (output->has_preemptions) {
        assert_true(output->preemptions > job->preemptions);
        job->preemptions = output->preemptions;
    }
    for (size_t i = 0; i < output->n_tokens; i++)
        array_push(&job->received.tokens, output->tokens[i]);
    if (output->scores)
        keep_scores(job, output->scores);
    if (output->hidden_states)
        keep_hidden_states(job, output->hidden_states);
    if (output->finish) {
        job->is_finished = true;
        job->finish_step = retired_steps;
        job->received.reason = output->finish->reason;
        job->message = string_copy(output->finish->message ? output->finish->message : "");
        check_yield(job, limits);
    }
}
