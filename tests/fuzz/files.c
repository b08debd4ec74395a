/* The files of a model's folder, and --config. */
#include <endian.h>

#include "common/model_config.h"
#include "common/utf8.h"
#include "tests/fuzz/fuzz.h"
#include "tokenizer_proc/text/tokenizer.h"
#include "tp_worker/adapters/peft_config.h"
#include "tp_worker/weights/safetensors.h"

enum {
    DATA_BYTES = 256,
};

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

/* A header, which is given its length and some data if it starts as one does. Otherwise a whole file. */
void fuzz_safetensors(Text input)
{
    TextBuffer contents = {0};
    if (text_starts_with(input, TEXT("{")))
        text_buffer_append(&contents, (Text){(const char *)&(uint64_t){htole64(input.length)}, sizeof(uint64_t)});
    text_buffer_append(&contents, input);
    memset(text_buffer_extend(&contents, DATA_BYTES), 0, DATA_BYTES);
    fuzz_write_file("model.safetensors", text_buffer_view(&contents));

    SafetensorsFile *file = safetensors_open("model.safetensors", &(Error){0});
    for (size_t i = 0; file && i < file->tensor_count; i++) {
        const StoredTensor *tensor = &file->tensors[i];
        CHECK(tensor->bytes <= contents.length);
        CHECK(safetensors_read(tensor, 0, tensor->bytes, contents.bytes, &(Error){0}));
    }
    if (file)
        safetensors_close(file);
    text_buffer_release(&contents);
}

/* Parts: config.json and generation_config.json. */
void fuzz_model_config(Text input)
{
    fuzz_write_file("config.json", fuzz_take_part(&input));
    fuzz_write_file("generation_config.json", fuzz_take_part(&input));
    Options options;
    ModelConfig config;
    CHECK(options_parse(&options, 0, NULL, &(Error){0}));
    if (model_config_load(&config, ".", &options, &(Error){0})) {
        CHECK(config.vocabulary_size > 0 && config.context_tokens > 0 && config.hidden_width > 0);
        for (int32_t i = 0; i < config.eos_token_count; i++)
            CHECK(config.eos_tokens[i] >= 0 && config.eos_tokens[i] < config.vocabulary_size);
    }
    options_release(&options);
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
