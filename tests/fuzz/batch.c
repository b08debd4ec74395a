/* The two files of `sluice batch`. */
#include "terminal/batch/output.h"
#include "terminal/batch/result.h"
#include "tests/fuzz/fuzz.h"

#define INPUT "in.jsonl"
#define OUTPUT "out.jsonl"

static void answer(BatchInput *input, BatchOutput *output, BatchEntry *entry)
{
    BatchRequest request = {0};
    Error problem = {0};
    TextBuffer text = {0};
    CHECK(batch_input_read(input, entry, &request, &problem, &(Error){0}));
    if (!entry->is_bad) {
        batch_request_write_body(&request, "m", &text);
        fuzz_check_json(text_buffer_view(&text));
        text_buffer_truncate(&text, 0);
    }
    batch_result_write(&(BatchResult){entry->id, request.custom_id, entry->line_number,
                                      .status = entry->is_bad ? 0 : 200, .error_code = entry->is_bad ? "bad" : NULL,
                                      .error_message = text_of(problem.message)},
                       &text);
    CHECK(batch_output_append(output, entry, text_buffer_view(&text), &(Error){0}));
    text_buffer_release(&text);
    batch_request_release(&request);
}

/* A run that follows another must find every sound request answered. */
static bool run(bool is_second)
{
    BatchInput *input = batch_input_open(INPUT, &(Error){0});
    BatchOutput *output = input ? batch_output_open(OUTPUT, input, &(Error){0}) : NULL;
    bool ok = output != NULL;
    CHECK(!ok || is_second || batch_output_prepare(output, &(Error){0}));
    for (size_t i = 0; ok && i < input->entries.count; i++) {
        BatchEntry *entry = &input->entries.items[i];
        if (is_second)
            CHECK(entry->is_bad || entry->result_bytes);
        else if (!entry->result_bytes)
            answer(input, output, entry);
    }
    batch_output_close(output);
    if (input)
        batch_input_close(input);
    return ok;
}

/* Parts: what an earlier run left, and then the lines of the input. */
void fuzz_batch(Text input)
{
    TextBuffer lines = {0};
    fuzz_write_file(OUTPUT, fuzz_take_part(&input));
    while (input.length) {
        text_buffer_append(&lines, fuzz_take_part(&input));
        text_buffer_append(&lines, input.length ? TEXT("\n") : TEXT(""));
    }
    fuzz_write_file(INPUT, text_buffer_view(&lines));
    CHECK(!run(false) || run(true));
    text_buffer_release(&lines);
}
