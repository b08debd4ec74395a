/* libFuzzer's entry points. */
#include "tests/fuzz/fuzz.h"

#include <endian.h>
#include <stdio.h>
#include <unistd.h>

#include "common/json.h"
#include "common/log.h"
#include "common/memory.h"
#include "tests/fuzz/json_mutator.h"

int LLVMFuzzerInitialize(int *count, char ***arguments);
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length);
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t length, size_t length_max, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *bytes, size_t length, size_t length_max);

static const struct Target {
    const char *flag;
    void (*run)(Text input);
    bool reads_json;
} targets[] = {
    {"--target=request", fuzz_request, true},
    {"--target=encoder_request", fuzz_encoder_request, true},
    {"--target=image", fuzz_image, false},
    {"--target=audio", fuzz_audio, false},
    {"--target=template", fuzz_template, false},
    {"--target=reply", fuzz_reply, true},
    {"--target=tokenizer", fuzz_tokenizer, true},
    {"--target=safetensors", fuzz_safetensors, true},
    {"--target=model_config", fuzz_model_config, true},
    {"--target=adapter_config", fuzz_adapter_config, true},
    {"--target=flags", fuzz_flags, false},
    {"--target=chat_files", fuzz_chat_files, true},
    {"--target=draft", fuzz_draft, true},
    {"--target=token_map", fuzz_token_map, false},
    {"--target=expert_tuning", fuzz_expert_tuning, true},
    {"--target=structural_tag", fuzz_structural_tag, true},
    {"--target=dataset", fuzz_dataset, true},
    {"--target=batch", fuzz_batch, true},
    {"--target=hub", fuzz_hub, true},
    {"--target=events", fuzz_events, true},
    {"--target=outputs", fuzz_outputs, false},
    {"--target=scheduler", fuzz_scheduler, false},
    {"--target=step", fuzz_step, false},
    {"--target=supervisors", fuzz_supervisors, false},
    {"--target=peers", fuzz_peers, false},
    {"--target=pages", fuzz_pages, false},
};

/* libFuzzer passes no context. */
static const struct Target *chosen;

int LLVMFuzzerInitialize(int *count, char ***arguments)
{
    for (int i = 1; i < *count; i++)
        for (size_t j = 0; j < COUNT_OF(targets); j++)
            if (strcmp((*arguments)[i], targets[j].flag) == 0)
                chosen = &targets[j];
    if (!chosen) {
        fputs("Name one of the targets in tests/fuzz/fuzz.c, as --target=NAME.\n", stderr);
        exit(EXIT_FAILURE);
    }
    log_start("fuzz", LOG_LEVEL_ERROR);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length)
{
    chosen->run((Text){(const char *)bytes, length});
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t length, size_t length_max, unsigned seed)
{
    size_t mutated = chosen->reads_json && seed % 2 ? json_mutate((char *)bytes, length, length_max, seed / 2) : 0;
    return mutated ? mutated : LLVMFuzzerMutate(bytes, length, length_max);
}

Text fuzz_take_part(Text *input)
{
    Text part = text_slice(*input, 0, strnlen(input->bytes, input->length));
    *input = text_slice(*input, part.length + (part.length < input->length), input->length);
    return part;
}

void fuzz_write_file(const char *path, Text contents)
{
    unlink(path); /* overwriting a file makes some file systems flush it */
    if (!contents.length)
        return;
    FILE *file = fopen(path, "wbe");
    CHECK(file && fwrite(contents.bytes, 1, contents.length, file) == contents.length && fclose(file) == 0);
}

size_t fuzz_write_safetensors(const char *path, Text input)
{
    const size_t data_bytes = 256;
    TextBuffer contents = {0};
    if (text_starts_with(input, TEXT("{")))
        text_buffer_append(&contents, (Text){(const char *)&(uint64_t){htole64(input.length)}, sizeof(uint64_t)});
    text_buffer_append(&contents, input);
    memset(text_buffer_extend(&contents, data_bytes), 0, data_bytes);
    fuzz_write_file(path, text_buffer_view(&contents));
    size_t file_bytes = contents.length;
    text_buffer_release(&contents);
    return file_bytes;
}

void fuzz_check_json(Text text)
{
    Json *document;
    Error error;
    bool is_json = json_parse(text, &document, &error) || strstr(error.message, "deep");
    if (!is_json)
        log_error("%s In: %.*s", error.message, TEXT_ARGUMENTS(text));
    CHECK(is_json);
    json_release(document);
}
