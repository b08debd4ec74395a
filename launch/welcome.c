#include "launch/welcome.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/model_config.h"
#include "launch/network.h"
#include "tokenizer_proc/template/chat_template.h"

typedef struct {
    const char *route;
    const char *body; /* JSON; NULL for a route that takes a recording */
} Example;

int welcome_take_ready_descriptor(void)
{
    const char *value = getenv("SLUICE_READY_FD");
    if (!value)
        return -1;
    char *end;
    long descriptor = strtol(value, &end, 10);
    if (*end || descriptor <= STDERR_FILENO || descriptor > INT32_MAX || fcntl((int)descriptor, F_SETFD, FD_CLOEXEC)) {
        log_warning("SLUICE_READY_FD is '%s', which is not an open descriptor above 2.", value);
        descriptor = -1;
    }
    unsetenv("SLUICE_READY_FD");
    return (int)descriptor;
}

static bool has_chat_template(const Options *options, const char *folder)
{
    ChatTemplateSource source = {folder, options->chat_template, .name = options->hf_chat_template_name};
    ChatTemplate *chat_template = chat_template_load(&source, &(Error){0});
    bool is_usable = chat_template && chat_template_check(chat_template, &(Error){0});
    chat_template_destroy(chat_template);
    return is_usable;
}

static Example choose_example(const Options *options, const Pb__Assignment *assignment)
{
    ModelConfig config = {0};
    if (!model_config_load(&config, assignment->model_folder, options, &(Error){0}))
        config.encoder = (EncoderConfig){0};
    const PoolingConfig *pooling = &config.encoder.pooling;
    if (config.encoder.structure == STRUCTURE_WHISPER)
        return (Example){"/v1/audio/transcriptions", NULL};
    if (pooling->pooling && options->skip_tokenizer_init)
        return (Example){"/encode", "{\"input_ids\": [1, 2, 3]}"};
    if (pooling->label_count == 1)
        return (Example){"/v1/rerank",
                         "{\"query\": \"Where is Paris?\", \"documents\": [\"It rains.\", \"Paris is in France.\"]}"};
    if (pooling->pooling)
        return (Example){"/encode", "{\"text\": \"Paris is in France.\"}"};
    if (options->skip_tokenizer_init)
        return (Example){"/generate", "{\"input_ids\": [1, 2, 3], \"sampling_params\": {\"max_new_tokens\": 16}}"};
    if (!has_chat_template(options, assignment->tokenizer_folder))
        return (Example){"/v1/completions", "{\"prompt\": \"The capital of France is\", \"max_tokens\": 16}"};
    return (Example){"/v1/chat/completions", "{\"messages\": [{\"role\": \"user\", \"content\": \"What is the capital "
                                             "of France?\"}], \"max_tokens\": 64}"};
}

static void append_shell_word(TextBuffer *command, const char *word)
{
    text_buffer_append_string(command, " '");
    for (; *word; word++)
        text_buffer_append(command, *word == '\'' ? TEXT("'\\''") : (Text){word, 1});
    text_buffer_append_byte(command, '\'');
}

void welcome_print(const Options *options, const Pb__Assignment *assignment, int ready_descriptor)
{
    Arena arena = {0};
    Text host = text_of(options->host);
    bool is_everywhere = !host.length || text_is(host, "0.0.0.0") || text_is(host, "::");
    const char *address =
        network_format_address(is_everywhere ? "127.0.0.1" : host.bytes, assignment->http_port, &arena);
    log_info("The server is fired up and ready to roll!");

    Example example = choose_example(options, assignment);
    TextBuffer command = {0};
    append_shell_word(&command, arena_format(&arena, "http://%s%s", address, example.route));
    if (options->api_key)
        text_buffer_append_string(&command, " -H \"Authorization: Bearer $API_KEY\"");
    text_buffer_append_string(&command, example.body ? " -H 'Content-Type: application/json' -d" : " -F");
    append_shell_word(&command, example.body ? example.body : "file=@speech.wav");
    printf("\nServing at http://%s. Try:\n\n  curl%s\n\n", address, command.bytes);
    fflush(stdout);
    if (ready_descriptor >= 0) {
        dprintf(ready_descriptor, "http://%s\n", address);
        close(ready_descriptor);
    }
    text_buffer_release(&command);
    arena_release(&arena);
}
