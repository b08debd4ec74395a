/* --config FILE.yaml: a map from flag names to values. */
#include <yaml.h>

#include "common/file.h"
#include "common/options/flags.h"

enum {
    /* YAML's aliases can make a small file stand for an endless value. */
    VALUE_DEPTH_MAX = 32,
    VALUE_BYTES_MAX = 1 << 20,
};

static Text scalar_text(const yaml_node_t *node)
{
    if (node->type != YAML_SCALAR_NODE)
        return TEXT("");
    return (Text){(const char *)node->data.scalar.value, node->data.scalar.length};
}

static bool is_unquoted(const yaml_node_t *node)
{
    return node->type == YAML_SCALAR_NODE && node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE;
}

static bool is_null(const yaml_node_t *node)
{
    return is_unquoted(node) && (!scalar_text(node).length || words_find("null ~", scalar_text(node).bytes).length);
}

static bool is_number(Text text)
{
    Json *value;
    Error error;
    bool number = json_parse(text, &value, &error) && json_is_number(value);
    json_release(value);
    return number;
}

static void write_scalar(JsonWriter *writer, const yaml_node_t *node)
{
    Text text = scalar_text(node);
    bool on;
    if (is_null(node))
        json_write_null(writer, NULL);
    else if (is_unquoted(node) && flag_read_switch(text.bytes, &on))
        json_write_bool(writer, NULL, on);
    else if (is_unquoted(node) && is_number(text))
        json_write_verbatim(writer, NULL, text);
    else
        json_write_text(writer, NULL, text);
}

static bool write_node(JsonWriter *writer, yaml_document_t *document, int index, int depth)
{
    const yaml_node_t *node = yaml_document_get_node(document, index);
    bool ok = depth < VALUE_DEPTH_MAX && writer->out->length < VALUE_BYTES_MAX;
    if (node->type == YAML_MAPPING_NODE) {
        json_begin_object(writer, NULL);
        for (yaml_node_pair_t *pair = node->data.mapping.pairs.start; ok && pair < node->data.mapping.pairs.top;
             pair++) {
            json_write_key(writer, scalar_text(yaml_document_get_node(document, pair->key)));
            ok = write_node(writer, document, pair->value, depth + 1);
        }
        json_end_object(writer);
    } else if (node->type == YAML_SEQUENCE_NODE) {
        json_begin_array(writer, NULL);
        for (int *item = node->data.sequence.items.start; ok && item < node->data.sequence.items.top; item++)
            ok = write_node(writer, document, *item, depth + 1);
        json_end_array(writer);
    } else {
        write_scalar(writer, node);
    }
    return ok;
}

/* A map or a list becomes JSON. */
static bool read_value(yaml_document_t *document, int index, Arena *arena, Setting *setting, Error *error)
{
    const yaml_node_t *node = yaml_document_get_node(document, index);
    const Flag *flag = setting->entry.flag;
    if (node->type == YAML_SCALAR_NODE) {
        const char *word = arena_text(arena, scalar_text(node)).bytes;
        setting->value = flag->type == FLAG_LIST ? flag_join_list(&word, 1, arena) : word;
        return true;
    }
    bool is_stored = setting->entry.group->treatment == FLAG_STORED;
    if (is_stored && flag->type == FLAG_LIST && node->type != YAML_SEQUENCE_NODE)
        return error_set(error, ERROR_BAD_REQUEST, "--%.*s takes a list, not a map.", TEXT_ARGUMENTS(flag_name(flag)));
    if (is_stored && flag->type != FLAG_JSON && flag->type != FLAG_LIST)
        return error_set(error, ERROR_BAD_REQUEST, "--%.*s takes one value, not a list or a map.",
                         TEXT_ARGUMENTS(flag_name(flag)));
    TextBuffer json = {0};
    bool ok = write_node(&(JsonWriter){.out = &json}, document, index, 0) ||
              error_set(error, ERROR_BAD_REQUEST, "The value of --%.*s is too large or too deeply nested.",
                        TEXT_ARGUMENTS(flag_name(flag)));
    setting->value = arena_text(arena, text_buffer_view(&json)).bytes;
    text_buffer_release(&json);
    return ok;
}

static bool read_document(const char *path, yaml_document_t *document, Arena *arena, Settings *settings, Error *error)
{
    const yaml_node_t *root = yaml_document_get_root_node(document);
    if (!root || is_null(root))
        return true;
    if (root->type != YAML_MAPPING_NODE)
        return error_set(error, ERROR_BAD_REQUEST, "%s must hold lines of the form \"flag: value\".", path);
    for (yaml_node_pair_t *pair = root->data.mapping.pairs.start; pair < root->data.mapping.pairs.top; pair++) {
        const yaml_node_t *key = yaml_document_get_node(document, pair->key);
        Setting setting = {.place = arena_format(arena, "%s, line %zu", path, key->start_mark.line + 1)};
        Text name = scalar_text(key);
        name = text_slice(name, strspn(name.bytes, "-"), name.length);
        if (!flags_find(name, &setting.entry, error) || !read_value(document, pair->value, arena, &setting, error))
            return error_prefix(error, "%s", setting.place);
        /* A key left blank by mistake must not open the server. */
        if (!is_null(yaml_document_get_node(document, pair->value)) || (setting.entry.flag->secret && !*setting.value))
            array_push(settings, setting);
    }
    return true;
}

static bool read_documents(const char *path, yaml_parser_t *parser, Arena *arena, Settings *settings, Error *error)
{
    for (bool more = true; more;) {
        yaml_document_t document;
        if (!yaml_parser_load(parser, &document))
            return error_set(error, ERROR_BAD_REQUEST, "%s, line %zu: Invalid YAML: %s.", path,
                             parser->problem_mark.line + 1, parser->problem);
        more = yaml_document_get_root_node(&document) != NULL;
        bool ok = read_document(path, &document, arena, settings, error);
        yaml_document_delete(&document);
        if (!ok)
            return false;
    }
    return true;
}

static bool keep_text(const char *path, Options *options, Error *error)
{
    TextBuffer contents = {0};
    bool ok = file_read_text(path, &contents, error) || error_prefix(error, "--config");
    if (ok)
        options->config_text = arena_text(&options->arena, text_buffer_view(&contents));
    text_buffer_release(&contents);
    return ok;
}

bool config_file_read(const char *path, Options *options, Settings *settings, Error *error)
{
    if (!options->config_text.bytes && !keep_text(path, options, error))
        return false;
    yaml_parser_t parser;
    CHECK(yaml_parser_initialize(&parser));
    yaml_parser_set_input_string(&parser, (const unsigned char *)options->config_text.bytes,
                                 options->config_text.length);
    bool ok = read_documents(path, &parser, &options->arena, settings, error);
    yaml_parser_delete(&parser);
    return ok;
}
