/* A whole decoder over many steps. Its kernels depend on each other and reuse buffers, so one that starts too early
 * shows here. One text is run under several schedules, beside other sequences. */
#include <string.h>

#include "tests/ops/decoder.h"
#include "tests/ops/reference.h"
#include "tests/ops/step.h"

enum {
    LENGTH = 280,
    LOGITS = LENGTH * DECODER_VOCABULARY,
};

typedef struct {
    const char *name;
    int32_t chunks[12]; /* what is left after them is decoded a token at a time, from a graph */
    int32_t neighbours; /* sequences that decode beside the text */
    int32_t page_tokens;
    int32_t thread_count;
} Schedule;

static const Schedule schedules[] = {
    {"one chunk", {LENGTH}, 0, 16, 1},
    {"uneven chunks, in a batch", {7, 57, 1, 2, 129, 33, 17, 9}, 6, 1, 2},
    {"decoding alone", {250}, 0, 64, 3},
    {"decoding in a wide batch", {64, 64, 127}, 36, 4, 5},
};

static int32_t text_token(int32_t slot, int32_t position)
{
    return (int32_t)(sampling_mix((uint64_t)slot * LENGTH + position) % DECODER_VOCABULARY);
}

/* The text is in slot 0, and comes last in the step. */
static Shape send_step(Rig *rig, const Schedule *schedule, int32_t step_number, int32_t position, int32_t rows)
{
    Step step = {0};
    int32_t pages = rig->batch.limits.pages_per_slot, tokens[LENGTH];
    for (int32_t slot = 0; step_number == 0 && slot <= schedule->neighbours; slot++)
        step_assign_pages(&step, slot, 1 + slot * pages, pages);
    for (int32_t slot = 1; slot <= schedule->neighbours; slot++)
        step_add(&step, slot, step_number ? FROM_SLOT : 0, (int32_t[]){text_token(slot, step_number)}, 1);
    for (int32_t i = 0; i < rows; i++)
        tokens[i] = text_token(0, position + i);
    step_add(&step, 0, position, tokens, rows);
    return step_send(rig, &step);
}

static void fetch_logits(Decoder *decoder, const LogitRow *device_rows, int32_t first_row, int32_t count, float *out)
{
    Rig *rig = decoder->rig;
    LogitRow *rows = NEW_ARRAY(LogitRow, count);
    for (int32_t i = 0; i < count; i++)
        rows[i].row = first_row + i;
    rig_write(rig, device_rows, rows, count * sizeof *rows);
    free(rows);
    LogitPass pass = {.row_count = count, .rows = device_rows};
    rig_run(rig, (OpList){decoder->head, 2}, &(Launch){&rig->batch, {.rows = count}, .logits = &pass}, NULL);
    array_fetch(rig, decoder->logits, count);
    memcpy(out, decoder->logits->found, sizeof(float) * count * DECODER_VOCABULARY);
}

/* Returns the logits at each position of the text. */
static float *run_schedule(Decoder *decoder, const Schedule *schedule)
{
    Rig *rig = decoder->rig;
    rig_situation(rig, "%s", schedule->name);
    OpList forward = {decoder->forward.items, decoder->forward.count};
    const LogitRow *device_rows = rig_allocate(rig, LENGTH * sizeof(LogitRow));
    int32_t neighbours = schedule->neighbours;
    Launch decode = {&rig->batch, .shape = {.rows = neighbours ? ROUND_UP(neighbours + 1, 8) : 1, .has_short = true}};
    Graph *graph = rig_capture(rig, forward, &decode);

    float *logits = NEW_ARRAY(float, LOGITS);
    const int32_t *chunk = schedule->chunks;
    for (int32_t position = 0, step_number = 0; position < LENGTH; step_number++) {
        bool decodes = *chunk == 0;
        int32_t rows = decodes ? 1 : *chunk++;
        Launch launch = {&rig->batch, .shape = send_step(rig, schedule, step_number, position, rows)};
        rig_run(rig, forward, decodes ? &decode : &launch, decodes ? graph : NULL);
        fetch_logits(decoder, device_rows, neighbours, rows, logits + (size_t)position * DECODER_VOCABULARY);
        position += rows;
    }
    return logits;
}

static double *reference_logits(const Decoder *decoder)
{
    int32_t tokens[LENGTH];
    for (int32_t i = 0; i < LENGTH; i++)
        tokens[i] = text_token(0, i);
    return decoder_reference_logits(decoder, tokens, LENGTH);
}

/* The logits are about 1 in size. Some 25 roundings lie on the way to each, at 0.43 of the largest in the root mean
 * square, and softmax and SwiGLU may double them: a deviation of 4.3 roundings, of which this allows 6. With f32, long
 * sums and exponentials count for more than storing does. */
static void check_logits(Rig *rig, const float *found, const double *expected)
{
    double error = 26 * (rounding_of(rig->dtype) + 0x1p-21);
    for (size_t i = 0; i < LOGITS; i++)
        expect_close(rig, "the logit", i / DECODER_VOCABULARY, i % DECODER_VOCABULARY, found[i], expected[i], error);
}

static int compare_schedules(const Device *device, BackendConfig config, int32_t head_width)
{
    int failures = 0;
    double *expected = NULL;
    float *first = NULL;
    for (size_t i = 0; i < (device->quick ? 2 : COUNT_OF(schedules)); i++) {
        config.thread_count = schedules[i].thread_count;
        Rig *rig = rig_open(device, config, "heads of %d, %s backend%s", head_width,
                            config.attention_backend ? config.attention_backend : "default",
                            config.deterministic ? ", deterministic" : "");
        Decoder decoder;
        decoder_open(&decoder, rig, head_width, schedules[i].page_tokens);
        float *found = run_schedule(&decoder, &schedules[i]);
        if (i == 0) {
            expected = reference_logits(&decoder);
            first = memory_copy(found, LOGITS * sizeof *found);
        }
        check_logits(rig, found, expected);
        if (config.deterministic || !device->is_cuda)
            expect_same_bits(rig, "against one chunk, the logit", found, first, LOGITS);
        free(found);
        failures += decoder_close(&decoder);
    }
    free(expected);
    free(first);
    return failures;
}

static void test_logits_match_the_reference(void **state)
{
    const Device *device = *state;
    int failures = compare_schedules(device, (BackendConfig){.dtype = DTYPE_F16}, 64);
    if (!device->quick)
        failures += compare_schedules(device, (BackendConfig){.dtype = DTYPE_BF16}, 128) +
                    compare_schedules(device, (BackendConfig){.dtype = DTYPE_F32}, 32);
    assert_int_equal(failures, 0);
}

/* The CPU is deterministic unasked, so the test above has compared its bits. */
static void test_deterministic_logits_keep_their_bits(void **state)
{
    const Device *device = *state;
    if (!device->is_cuda)
        skip();
    BackendConfig config = {.dtype = DTYPE_BF16, .deterministic = true};
    int failures = compare_schedules(device, config, 128);
    config.attention_backend = "ampere";
    assert_int_equal(failures + compare_schedules(device, config, 64), 0);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_logits_match_the_reference),
        cmocka_unit_test(test_deterministic_logits_keep_their_bits),
    };
    return run_op_tests(argc, argv, tests, COUNT_OF(tests));
}
