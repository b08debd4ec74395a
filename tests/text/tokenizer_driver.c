/* tokenizer_driver FOLDER reads a JSON request from each line of its input and answers each on a line:
 *
 *     {"text", "special"}        the ids
 *     {"ids", "prompt", "skip"}  the text that each id adds as it is streamed, then what finishing adds
 *     {"ids", "skip"}            the whole text
 *     {}                         the size and the named tokens */
#include <stdio.h>

#include "common/json_writer.h"
#include "tokenizer_proc/text/detokenizer.h"

static TokenIds read_ids(const Json *list)
{
    TokenIds ids = {0};
    for (size_t i = 0; i < json_count(list); i++)
        array_push(&ids, (int32_t)json_integer(json_at(list, i)));
    return ids;
}

static void encode(const Tokenizer *tokenizer, const Json *request, JsonWriter *writer)
{
    TokenIds ids = {0};
    Error error;
    if (tokenizer_encode(tokenizer, json_text(json_get(request, "text")), json_is_true(json_get(request, "special")),
                         &ids, &error)) {
        json_begin_array(writer, NULL);
        for (size_t i = 0; i < ids.count; i++)
            json_write_integer(writer, NULL, ids.items[i]);
        json_end_array(writer);
    } else {
        json_write_string(writer, NULL, error.message);
    }
    free(ids.items);
}

static void stream(Detokenizer *detokenizer, const TokenIds *ids, TextBuffer *text, JsonWriter *writer)
{
    json_begin_array(writer, NULL);
    for (size_t i = 0; i <= ids->count; i++) {
        text_buffer_truncate(text, 0);
        if (i < ids->count)
            detokenizer_push(detokenizer, &ids->items[i], 1, text);
        else
            detokenizer_finish(detokenizer, text);
        json_write_text(writer, NULL, text_buffer_view(text));
    }
    json_end_array(writer);
}

static void decode(const Tokenizer *tokenizer, const Json *request, JsonWriter *writer)
{
    TokenIds ids = read_ids(json_get(request, "ids")), prompt = read_ids(json_get(request, "prompt"));
    bool skip = json_is_true(json_get(request, "skip"));
    TextBuffer text = {0};
    if (json_has(request, "prompt")) {
        Detokenizer detokenizer;
        detokenizer_start(&detokenizer, tokenizer, prompt.items, prompt.count, skip);
        stream(&detokenizer, &ids, &text, writer);
    } else {
        tokenizer_decode(tokenizer, ids.items, ids.count, skip, &text);
        json_write_text(writer, NULL, text_buffer_view(&text));
    }
    text_buffer_release(&text);
    free(ids.items);
    free(prompt.items);
}

static void describe(const Tokenizer *tokenizer, JsonWriter *writer)
{
    size_t count;
    const NamedToken *named = tokenizer_named_tokens(tokenizer, &count);
    json_begin_object(writer, NULL);
    json_write_integer(writer, "size", tokenizer_size(tokenizer));
    for (size_t i = 0; i < count; i++) {
        json_begin_array(writer, named[i].name);
        json_write_text(writer, NULL, named[i].text);
        json_write_integer(writer, NULL, named[i].id);
        json_end_array(writer);
    }
    json_end_object(writer);
}

static void answer(const Tokenizer *tokenizer, Text line)
{
    Json *request;
    Error error;
    CHECK(json_parse(line, &request, &error));
    TextBuffer reply = {0};
    JsonWriter writer = {.out = &reply};
    if (json_has(request, "text"))
        encode(tokenizer, request, &writer);
    else if (json_has(request, "ids"))
        decode(tokenizer, request, &writer);
    else
        describe(tokenizer, &writer);
    puts(text_buffer_view(&reply).bytes);
    text_buffer_release(&reply);
    json_release(request);
}

int main(int count, char **arguments)
{
    CHECK(count == 2);
    Error error;
    Tokenizer *tokenizer = tokenizer_load(arguments[1], &error);
    if (!tokenizer) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0;)
        answer(tokenizer, (Text){line, (size_t)length - 1});
    free(line);
    tokenizer_destroy(tokenizer);
    return 0;
}
