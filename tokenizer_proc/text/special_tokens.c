#include "tokenizer_proc/text/special_tokens.h"

#include "common/tokenizer_file.h"

int32_t special_tokens_find(const SpecialTokens *tokens, const char *name)
{
    for (size_t i = 0; i < tokens->named.count; i++)
        if (strcmp(tokens->named.items[i].name, name) == 0)
            return tokens->named.items[i].id;
    return TOKEN_NONE;
}

static void add_role(SpecialTokens *tokens, Vocabulary *vocabulary, const char *name, const Json *token)
{
    if (special_tokens_find(tokens, name) != TOKEN_NONE)
        return;
    int32_t id = vocabulary_add_special(vocabulary, token);
    if (id != TOKEN_NONE)
        array_push(&tokens->named, (NamedToken){.name = name, .id = id});
}

static void add_other_roles(SpecialTokens *tokens, Vocabulary *vocabulary, const Json *file)
{
    static const char *const lists[] = {"extra_special_tokens", "additional_special_tokens"};
    for (JsonMember member = {0}; json_next_member(file, &member);)
        if (text_ends_with(text_of(member.key), TEXT("_token")))
            add_role(tokens, vocabulary, member.key, member.value);
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        const Json *list = json_get(file, lists[i]);
        for (JsonMember member = {0}; json_next_member(list, &member);)
            add_role(tokens, vocabulary, member.key, member.value);
        for (size_t j = 0; j < json_count(list); j++)
            vocabulary_add_special(vocabulary, json_at(list, j));
    }
}

void special_tokens_read_roles(SpecialTokens *tokens, Vocabulary *vocabulary, const Json *config, const Json *map)
{
    /* Tokens that the vocabulary lacks get their ids in this order. */
    static const char *const roles[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                        "pad_token", "cls_token", "mask_token"};
    /* The map is the older form. It overrides the configuration, unless that is of the newer form. */
    if (json_has(config, "added_tokens_decoder"))
        map = NULL;
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        add_role(tokens, vocabulary, roles[i], json_get(json_has(map, roles[i]) ? map : config, roles[i]));
    add_other_roles(tokens, vocabulary, map);
    add_other_roles(tokens, vocabulary, config);
    for (size_t i = 0; i < tokens->named.count; i++)
        tokens->named.items[i].text = vocabulary_spelling(vocabulary, tokens->named.items[i].id);
}

static bool append_template_token(const Json *processor, const Json *piece, TokenIds *side, Error *error)
{
    const char *name = json_text(json_get(json_get(piece, "SpecialToken"), "id")).bytes;
    const Json *ids = json_get(json_get(json_get(processor, "special_tokens"), name), "ids");
    bool ok = json_kind(ids) == JSON_ARRAY;
    for (size_t i = 0; ok && i < json_count(ids); i++) {
        int64_t id = json_integer(json_at(ids, i));
        ok = json_kind(json_at(ids, i)) == JSON_INTEGER && id >= 0 && id <= INT32_MAX;
        array_push(side, (int32_t)id);
    }
    return ok || error_set(error, ERROR_BAD_REQUEST, "The post-processor has no valid ids for \"%s\".", name);
}

static bool read_processor(void *target, const Json *part, Error *error)
{
    SpecialTokens *tokens = target;
    if (tokenizer_part_is(part, "ByteLevel")) /* changes offsets only */
        return true;
    if (!tokenizer_part_is(part, "TemplateProcessing"))
        return tokenizer_part_refuse("post-processor", part, error);
    if (tokens->before.count || tokens->after.count)
        return error_set(error, ERROR_UNSUPPORTED, "A second post-processor \"TemplateProcessing\" is not supported.");

    const Json *pieces = json_get(part, "single");
    int sequences = 0;
    for (size_t i = 0; i < json_count(pieces); i++) {
        const Json *piece = json_at(pieces, i);
        if (json_get(piece, "Sequence"))
            sequences++;
        else if (!append_template_token(part, piece, sequences ? &tokens->after : &tokens->before, error))
            return false;
    }
    return sequences == 1 ||
           error_set(error, ERROR_UNSUPPORTED, "The post-processor's template must hold the text exactly once.");
}

static void override_side(const SpecialTokens *tokens, TokenIds *side, const Json *flag, const char *role)
{
    if (json_kind(flag) != JSON_BOOL)
        return;
    side->count = 0;
    int32_t id = special_tokens_find(tokens, role);
    if (json_is_true(flag) && id != TOKEN_NONE)
        array_push(side, id);
}

/* Models of these classes were trained as add_bos_token and add_eos_token say, whatever their post-processor does. */
static bool obeys_flags(const Json *config)
{
    static const char *const classes[] = {"LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizer"};
    for (size_t i = 0; i < COUNT_OF(classes); i++)
        if (text_starts_with(json_text(json_get(config, "tokenizer_class")), text_of(classes[i])))
            return true;
    return false;
}

bool special_tokens_read_frame(SpecialTokens *tokens, const Json *post_processor, const Json *config, Error *error)
{
    if (!tokenizer_part_walk(post_processor, "processors", read_processor, tokens, error))
        return false;
    if (obeys_flags(config)) {
        override_side(tokens, &tokens->before, json_get(config, "add_bos_token"), "bos_token");
        override_side(tokens, &tokens->after, json_get(config, "add_eos_token"), "eos_token");
    }
    return true;
}

void special_tokens_release(SpecialTokens *tokens)
{
    free(tokens->named.items);
    free(tokens->before.items);
    free(tokens->after.items);
}
