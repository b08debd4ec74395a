#include "tests/ops/step.h"

void step_add(Step *step, int32_t slot, int32_t first_position, const int32_t *tokens, int32_t row_count)
{
    array_push(&step->sequences, (SequenceInput){slot, (int32_t)step->tokens.count, row_count, first_position});
    for (int32_t i = 0; i < row_count; i++)
        array_push(&step->tokens, tokens ? tokens[i] : 0);
}

void step_assign_pages(Step *step, int32_t slot, int32_t first_page, int32_t page_count)
{
    for (int32_t i = 0; i < page_count; i++)
        array_push(&step->writes, (PageWrite){slot, i, first_page + i});
}

static void move_items(TextBuffer *input, void *items, size_t bytes)
{
    if (bytes > 0)
        text_buffer_append(input, (Text){items, bytes});
    free(items);
}

Shape step_send(Rig *rig, Step *step)
{
    BatchCounts counts = {
        .sequences = (int32_t)step->sequences.count,
        .rows = (int32_t)step->tokens.count,
        .prefix_groups = (int32_t)step->groups.count,
    };
    for (int32_t i = 0; i < counts.sequences; i++)
        counts.short_sequences += step->sequences.items[i].row_count == 1;

    TextBuffer input = {0};
    StepInput header = {counts, (int32_t)step->writes.count};
    text_buffer_append(&input, (Text){(const char *)&header, sizeof header});
    move_items(&input, step->sequences.items, step->sequences.count * sizeof(SequenceInput));
    move_items(&input, step->groups.items, step->groups.count * sizeof(PrefixGroup));
    move_items(&input, step->tokens.items, step->tokens.count * sizeof(int32_t));
    move_items(&input, step->writes.items, step->writes.count * sizeof(PageWrite));
    rig_write(rig, rig->batch.input, input.bytes, input.length);
    text_buffer_release(&input);
    *step = (Step){0};
    return (Shape){counts.rows, counts.short_sequences > 0, counts.sequences > counts.short_sequences,
                   .has_prefix_groups = counts.prefix_groups > 0};
}
