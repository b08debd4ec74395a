#include "bench/sharegpt.h"

#include "common/file.h"
#include "common/json.h"

#define BLANKS " \t\r\n"

static void add_exchange(const Json *entry, Exchanges *exchanges, Arena *arena)
{
    const Json *turns = json_get(entry, json_has(entry, "conversations") ? "conversations" : "conversation");
    Text question = json_text(json_get(json_at(turns, 0), "value"));
    Text answer = json_text(json_get(json_at(turns, 1), "value"));
    if (question.length && answer.length)
        array_push(exchanges, (Exchange){arena_text(arena, question), arena_text(arena, answer)});
}

static bool read_document(Text text, Exchanges *exchanges, Arena *arena, Error *error)
{
    Json *document;
    if (!json_parse(text, &document, error))
        return false;
    if (json_kind(document) == JSON_OBJECT)
        add_exchange(document, exchanges, arena);
    else
        for (size_t i = 0; i < json_count(document); i++)
            add_exchange(json_at(document, i), exchanges, arena);
    json_release(document);
    return true;
}

static bool read_lines(Text text, Exchanges *exchanges, Arena *arena, Error *error)
{
    for (size_t start = 0, end, number = 1; start < text.length; start = end + 1, number++) {
        end = start + strcspn(text.bytes + start, "\n");
        bool is_blank = start + strspn(text.bytes + start, " \t\r") >= end;
        if (!is_blank && !read_document(text_slice(text, start, end), exchanges, arena, error))
            return error_prefix(error, "line %zu", number);
    }
    return true;
}

bool sharegpt_read(const char *path, Exchanges *exchanges, Arena *arena, Error *error)
{
    TextBuffer contents = {0};
    bool ok = file_read_text(path, &contents, error);
    Text text = text_buffer_view(&contents);
    bool is_array = text.bytes[strspn(text.bytes, BLANKS)] == '[';
    ok = ok &&
         ((is_array ? read_document : read_lines)(text, exchanges, arena, error) || error_prefix(error, "%s", path));
    text_buffer_release(&contents);
    return ok &&
           (exchanges->count ||
            error_set(error, ERROR_BAD_REQUEST,
                      "%s has no entry whose \"conversations\" start with two turns that have a \"value\".", path));
}
