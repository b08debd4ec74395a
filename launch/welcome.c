#include "launch/welcome.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/file.h"
#include "launch/network.h"

typedef struct {
    const char *route;
    const char *body;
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

static bool has_chat_template(const Options *options, const char *folder, Arena *arena)
{
    if (options->chat_template || file_exists(arena_format(arena, "%s/chat_template.jinja", folder)))
        return true;
    Json *configuration;
    if (!json_parse_file(arena_format(arena, "%s/tokenizer_config.json", folder), &configuration, &(Error){0}))
        return false;
    bool found = json_get(configuration, "chat_template") != NULL;
    json_release(configuration);
    return found;
}

static Example choose_example(const Options *options, const char *tokenizer_folder, Arena *arena)
{
    if (options->skip_tokenizer_init)
        return (Example){"/generate", "{\"input_ids\": [1, 2, 3], \"sampling_params\": {\"max_new_tokens\": 16}}"};
    if (!has_chat_template(options, tokenizer_folder, arena))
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

void welcome_print(const Options *options, const char *tokenizer_folder, int32_t port, int ready_descriptor)
{
    Arena arena = {0};
    Text host = text_of(options->host);
    bool is_everywhere = !host.length || text_is(host, "0.0.0.0") || text_is(host, "::");
    const char *address = network_format_address(is_everywhere ? "127.0.0.1" : host.bytes, port, &arena);
    log_info("The server is fired up and ready to roll!");

    Example example = choose_example(options, tokenizer_folder, &arena);
    TextBuffer command = {0};
    append_shell_word(&command, arena_format(&arena, "http://%s%s", address, example.route));
    if (options->api_key)
        text_buffer_append_string(&command, " -H \"Authorization: Bearer $API_KEY\"");
    text_buffer_append_string(&command, " -H 'Content-Type: application/json' -d");
    append_shell_word(&command, example.body);
    printf("\nServing at http://%s. Try:\n\n  curl%s\n\n", address, command.bytes);
    fflush(stdout);
    if (ready_descriptor >= 0) {
        dprintf(ready_descriptor, "http://%s\n", address);
        close(ready_descriptor);
    }
    text_buffer_release(&command);
    arena_release(&arena);
}
