#include "tests/unit/text/small_tokenizer.h"

#include <stdio.h>
#include <unistd.h>

#include "common/file.h"
#include "tokenizer_proc/text/tokenizer.h"

static void describe(TextBuffer *json)
{
    text_buffer_append_string(json, "{'model': {'type': 'BPE', 'byte_fallback': true, 'vocab': {");
    for (int byte = 0; byte < 256; byte++)
        text_buffer_format(json, "'<0x%02X>': %d,", byte, byte);
    text_buffer_append_string(
        json, "'▁': 256, 'a': 257, 'b': 258, '▁a': 259, 'ab': 260, '▁ab': 261}, 'merges': ['▁ a', 'a b']},"
              "'added_tokens': [{'id': 262, 'content': '<s>', 'special': true}],"
              "'pre_tokenizer': {'type': 'Metaspace', 'replacement': '▁', 'prepend_scheme': 'first', 'split': false},"
              "'decoder': {'type': 'Sequence', 'decoders': ["
              "{'type': 'Replace', 'pattern': {'String': '▁'}, 'content': ' '}, {'type': 'ByteFallback'},"
              "{'type': 'Fuse'}, {'type': 'Strip', 'content': ' ', 'start': 1, 'stop': 0}]}}");
    for (char *quote = json->bytes; (quote = strchr(quote, '\''));)
        *quote = '"';
}

int small_tokenizer_set_up(void **state)
{
    char folder[] = "/tmp/sluice-tokenizer-XXXXXX";
    assert_non_null(mkdtemp(folder));
    char *path = string_format("%s/tokenizer.json", folder);
    TextBuffer json = {0};
    describe(&json);
    Error error;
    *state = file_replace(path, text_buffer_view(&json), &error) ? tokenizer_load(folder, &error) : NULL;
    if (!*state)
        fprintf(stderr, "%s\n", error.message);
    unlink(path);
    rmdir(folder);
    free(path);
    text_buffer_release(&json);
    return *state == NULL;
}

int small_tokenizer_tear_down(void **state)
{
    tokenizer_destroy(*state);
    return 0;
}
