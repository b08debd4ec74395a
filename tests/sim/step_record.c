#include "tests/sim/step_record.h"

#include "common/speculation.h"
#include "tests/unit/expect.h"

static void check_header(const Options *options, int32_t shard, const Pb__Step *step, const Pb__StepHeader *first,
                         int32_t rows)
{
    const Pb__StepHeader *header = step->header;
    size_t shard_count = (size_t)options_shard_count(options);
    bool is_split = header && header->n_shard_rows == 2 * shard_count;
    EXPECT(is_split || !options->enable_two_batch_overlap || rows < options->two_batch_min_tokens,
           "a large step is whole");
    if (!header) {
        assert_int_equal(shard_count, 1);
        return;
    }
    assert_int_equal(header->n_shard_rows, first->n_shard_rows);
    assert_memory_equal(header->shard_rows, first->shard_rows, header->n_shard_rows * sizeof(int32_t));
    assert_true(header->has_long == first->has_long && header->is_captured == first->is_captured);

    assert_true(is_split ? options->enable_two_batch_overlap : header->n_shard_rows == shard_count);
    int32_t leading = header->shard_rows[shard], trailing = is_split ? header->shard_rows[shard_count + shard] : 0;
    if (header->is_captured)
        EXPECT(leading + trailing >= rows && leading == header->shard_rows[0] && (!is_split || trailing == leading),
               "a graph does not fit a shard");
    else
        EXPECT(leading + trailing == rows && (!is_split || leading == (rows + 1) / 2),
               "an eager step is padded, or split unevenly");
    for (size_t i = 0; i < step->n_token_counts; i++)
        EXPECT(step->token_counts[i] <= 1 || header->has_long, "the header hides a prompt");
    EXPECT(step->n_guess_depths == 0 || header->has_long, "the header hides guesses");
}

void step_record_add(StepRecord *record, const Options *options, int32_t shard, const Pb__Step *step,
                     const Pb__StepHeader *first)
{
    int32_t shard_count = options_shard_count(options), decode_count = 0;
    for (size_t i = 0; i < step->n_token_counts; i++)
        decode_count += step->token_counts[i] == 0;
    Speculation speculation = speculation_of(options);
    int32_t guessed_rows = 0;
    for (size_t i = 0; i < step->n_guess_depths; i++)
        guessed_rows += speculation_rows(&speculation, step->guess_depths[i]) - 1;
    check_header(options, shard, step, first, decode_count + guessed_rows + (int32_t)step->n_tokens);

    record->decode_count += decode_count;
    record->guessed_rows += guessed_rows;
    record->row_count += decode_count + guessed_rows + (int32_t)step->n_tokens;
    record->idle_shards += step->n_slots == 0;
    record->prefilling_shards += step->n_tokens > 0;
    record->is_split = step->header && step->header->n_shard_rows > (size_t)shard_count;
    record->is_captured = step->header && step->header->is_captured;
    EXPECT(record->idle_shards < shard_count, "a step is empty");
}
