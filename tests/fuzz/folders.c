/* What is read from several files of a folder. */
#include <sys/stat.h>

#include "common/model_config.h"
#include "tests/fuzz/fuzz.h"
#include "tokenizer_proc/media/speech_tokens.h"
#include "tokenizer_proc/template/chat_template.h"

/* A name that is not here is passed over, so no input writes anywhere else. */
static const char *const names[] = {
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "model.safetensors.index.json",
    "a.safetensors",
    "b.safetensors",
};

static Text find_contents(Text input, const char *name)
{
    while (input.length) {
        bool is_named = text_is(fuzz_take_part(&input), name);
        Text contents = fuzz_take_part(&input);
        if (is_named)
            return contents;
    }
    return TEXT("");
}

void fuzz_write_folder(Text input)
{
    mkdir(FUZZ_FOLDER, 0700);
    mkdir(FUZZ_FOLDER "/1_Pooling", 0700);
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        char *path = string_format(FUZZ_FOLDER "/%s", names[i]);
        Text contents = find_contents(input, names[i]);
        if (contents.length && text_ends_with(text_of(path), TEXT(".safetensors")))
            fuzz_write_safetensors(path, contents);
        else
            fuzz_write_file(path, contents);
        free(path);
    }
}

void fuzz_model_config(Text input)
{
    fuzz_write_folder(input);
    Options options;
    ModelConfig config;
    SpeechTokens speech = {0};
    options_set_defaults(&options);
    if (!model_config_load(&config, FUZZ_FOLDER, &options, &(Error){0}))
        return;
    CHECK(config.vocabulary_size > 0 && config.context_tokens > 0 && config.hidden_width > 0);
    for (int32_t i = 0; i < config.eos_token_count; i++)
        CHECK(config.eos_tokens[i] >= 0 && config.eos_tokens[i] < config.vocabulary_size);
    if (config.encoder.tower_kind == TOWER_WHISPER)
        speech_tokens_load(&speech, FUZZ_FOLDER, config.vocabulary_size, &(Error){0});
    speech_tokens_release(&speech);
}

/* Under the name "request" is a conversation to render. */
void fuzz_chat_files(Text input)
{
    fuzz_write_folder(input);
    ChatTemplate *chat_template = chat_template_load(&(ChatTemplateSource){.folder = FUZZ_FOLDER}, &(Error){0});
    Json *request = NULL;
    TextBuffer prompt = {0};
    if (chat_template && json_parse(find_contents(input, "request"), &request, &(Error){0})) {
        Conversation conversation = {.messages = json_get(request, "messages"),
                                     .tools = json_get(request, "tools"),
                                     .takes_images = true,
                                     .continue_final_message = json_has(request, "continues")};
        Error error;
        CHECK(chat_template_render(chat_template, &conversation, &prompt, &error) ||
              (error.kind == ERROR_BAD_REQUEST && prompt.length == 0));
    }
    text_buffer_release(&prompt);
    json_release(request);
    chat_template_destroy(chat_template);
}
