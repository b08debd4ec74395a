#include "tokenizer_proc/template/template_files.h"

#include <ctype.h>

#include "common/arena.h"
#include "common/file.h"
#include "common/json_writer.h"
#include "common/memory.h"

static bool parse_if_present(const char *folder, const char *name, Json **document, Error *error)
{
    char *path = string_format("%s/%s", folder, name);
    bool ok = !file_exists(path) || json_parse_file(path, document, error);
    free(path);
    return ok;
}

bool template_files_open(TemplateFiles *files, const char *folder, Error *error)
{
    *files = (TemplateFiles){.folder = folder};
    return parse_if_present(folder, "tokenizer_config.json", &files->config, error) &&
           parse_if_present(folder, "special_tokens_map.json", &files->token_map, error);
}

void template_files_close(TemplateFiles *files)
{
    json_release(files->config);
    json_release(files->token_map);
}

static void write_tokens(JsonWriter *writer, const Json *object)
{
    for (JsonMember member = {0}; json_next_member(object, &member);) {
        const Json *token = json_kind(member.value) == JSON_OBJECT ? json_get(member.value, "content") : member.value;
        if (text_ends_with(text_of(member.key), TEXT("_token")) && json_kind(token) == JSON_STRING)
            json_write_value(writer, member.key, token);
    }
}

Json *template_files_special_tokens(const TemplateFiles *files)
{
    TextBuffer text = {0};
    JsonWriter writer = {.out = &text};
    json_begin_object(&writer, NULL);
    write_tokens(&writer, files->config);
    write_tokens(&writer, json_get(files->config, "extra_special_tokens"));
    /* As in Transformers, the older file wins unless the configuration is of the newer kind. */
    if (!json_has(files->config, "added_tokens_decoder"))
        write_tokens(&writer, files->token_map);
    json_end_object(&writer);

    Json *tokens;
    Error error;
    CHECK(json_parse(text_buffer_view(&text), &tokens, &error));
    text_buffer_release(&text);
    return tokens;
}

static bool append_listed(const Json *document, const char *name, TextBuffer *source)
{
    const Json *templates = json_get(document, "chat_template");
    const Json *found =
        json_kind(templates) == JSON_STRING && strcmp(name, "default") == 0 ? templates : json_get(templates, name);
    for (size_t i = 0; json_kind(templates) == JSON_ARRAY && i < json_count(templates); i++)
        if (text_is(json_text(json_get(json_at(templates, i), "name")), name))
            found = json_get(json_at(templates, i), "template");
    text_buffer_append(source, json_text(found));
    return json_kind(found) == JSON_STRING;
}

/* Blank lines that an editor left at the end would become part of every prompt. A model's own template keeps them,
 * since it was trained with whatever Transformers renders. */
static bool read_users_template(const char *path, TextBuffer *source, Error *error)
{
    if (!file_read_text(path, source, error))
        return false;
    Text text = text_buffer_view(source);
    for (size_t at = text.length; at > 0 && isspace((unsigned char)text.bytes[at - 1]); at--)
        if (text.bytes[at - 1] == '\r' || text.bytes[at - 1] == '\n')
            text.length = at - 1;
    text_buffer_truncate(source, text.length);
    return true;
}

bool template_file_read(const char *path, const char *name, TextBuffer *source, Error *error)
{
    if (!text_ends_with(text_of(path), TEXT(".json")))
        return read_users_template(path, source, error);
    Json *document;
    bool ok = json_parse_file(path, &document, error) &&
              (append_listed(document, name, source) ||
               error_set(error, ERROR_NOT_FOUND, "%s has no chat_template named \"%s\".", path, name));
    json_release(document);
    return ok;
}

static bool read_in_order(const TemplateFiles *files, const char *name, Arena *paths, TextBuffer *source, Error *error)
{
    const char *main_file = arena_format(paths, "%s/chat_template.jinja", files->folder);
    const char *own_file = strcmp(name, "default") == 0
                               ? main_file
                               : arena_format(paths, "%s/additional_chat_templates/%s.jinja", files->folder, name);
    const char *json_file = arena_format(paths, "%s/chat_template.json", files->folder);
    if (file_exists(own_file))
        return file_read_text(own_file, source, error);
    if (!file_exists(main_file) && append_listed(files->config, name, source))
        return true;
    if (!file_exists(main_file) && file_exists(json_file))
        return template_file_read(json_file, name, source, error);
    return error_set(error, ERROR_NOT_FOUND, "The model has no chat template named \"%s\".", name);
}

bool template_files_read(const TemplateFiles *files, const char *name, TextBuffer *source, Error *error)
{
    Arena paths = {0};
    bool ok = read_in_order(files, name, &paths, source, error);
    arena_release(&paths);
    return ok;
}
