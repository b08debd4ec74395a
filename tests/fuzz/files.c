/* What is read from one file, or from a tokenizer's two. */
#include "bench/sharegpt.h"
#include "common/expert_tuning.h"
#include "common/options.h"
#include "common/utf8.h"
#include "tests/fuzz/fuzz.h"
#include "tokenizer_proc/text/tokenizer.h"
#include "tp_worker/adapters/peft_config.h"
#include "tp_worker/weights/safetensors.h"

static void use_tokenizer(const Tokenizer *tokenizer, Text text)
{
    TokenIds ids = {0};
    TextBuffer decoded = {0};
    tokenizer_encode(tokenizer, text, true, &ids, &(Error){0});
    for (size_t i = 0; i < text.length; i++)
        array_push(&ids, (unsigned char)text.bytes[i] % 32);
    tokenizer_decode(tokenizer, ids.items, ids.count, text.length % 2, &decoded);
    CHECK(utf8_is_valid(text_buffer_view(&decoded)));
    text_buffer_release(&decoded);
    free(ids.items);
}

/* Parts: tokenizer.json, tokenizer_config.json and a text. */
void fuzz_tokenizer(Text input)
{
    fuzz_write_file("tokenizer.json", fuzz_take_part(&input));
    fuzz_write_file("tokenizer_config.json", fuzz_take_part(&input));
    Tokenizer *tokenizer = tokenizer_load(".", &(Error){0});
    if (!tokenizer)
        return;
    use_tokenizer(tokenizer, input);
    tokenizer_destroy(tokenizer);
}

void fuzz_safetensors(Text input)
{
    size_t file_bytes = fuzz_write_safetensors("model.safetensors", input);
    char *data = NEW_ARRAY(char, file_bytes);
    SafetensorsFile *file = safetensors_open("model.safetensors", &(Error){0});
    for (size_t i = 0; file && i < file->tensor_count; i++) {
        const StoredTensor *tensor = &file->tensors[i];
        CHECK(tensor->bytes <= file_bytes);
        CHECK(safetensors_read(tensor, 0, tensor->bytes, data, &(Error){0}));
    }
    if (file)
        safetensors_close(file);
    free(data);
}

void fuzz_adapter_config(Text input)
{
    fuzz_write_file("adapter_config.json", input);
    PeftConfig config = {0};
    Error error;
    int32_t rank;
    float scale;
    if (peft_config_read(&config, ".", &error) &&
        peft_config_describe(&config, "model.layers.0.self_attn.q_proj", &rank, &scale, &error))
        CHECK(rank >= 1 && rank <= config.largest_rank && config.largest_rank <= LORA_RANK_MAX);
    peft_config_release(&config);
}

void fuzz_flags(Text input)
{
    fuzz_write_file("flags.yaml", input);
    Options options;
    if (options_parse(&options, 2, (char *[]){"--config", "flags.yaml"}, &(Error){0})) {
        TextBuffer report = {0};
        JsonWriter writer = {.out = &report};
        json_begin_object(&writer, NULL);
        options_write_json(&options, &writer);
        json_end_object(&writer);
        fuzz_check_json(text_buffer_view(&report));
        text_buffer_release(&report);
    }
    options_release(&options);
}

void fuzz_expert_tuning(Text input)
{
    fuzz_write_file("experts-1_width-1_d_bfloat16.json", input);
    CHECK(setenv("SLUICE_MOE_CONFIG_DIR", ".", true) == 0);
    ExpertTuning tuning;
    bool ok = expert_tuning_load(&tuning, &(ExpertShape){1, 1, "d", .dtype = DTYPE_BF16}, &(Error){0});
    for (int32_t i = 0; ok && i < tuning.count; i++)
        CHECK(tuning.items[i].rows > 0 && tuning.items[i].tiles.tokens > 0);
}

void fuzz_dataset(Text input)
{
    fuzz_write_file("conversations", input);
    Exchanges exchanges = {0};
    Arena arena = {0};
    CHECK(!sharegpt_read("conversations", &exchanges, &arena, &(Error){0}) || exchanges.count > 0);
    free(exchanges.items);
    arena_release(&arena);
}
