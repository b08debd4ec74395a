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

static bool append_id(const Json *value, const char *name, TokenIds *side, Error *error)
{
    int64_t id = json_integer(value);
    array_push(side, (int32_t)id);
    return (json_kind(value) == JSON_INTEGER && id >= 0 && id <= INT32_MAX) ||
           error_set(error, ERROR_BAD_REQUEST, "The post-processor has no valid ids for \"%s\".", name);
}

static bool append_template_token(const Json *processor, const Json *token, TokenIds *side, Error *error)
{
    const char *name = json_text(json_get(token, "id")).bytes;
    const Json *ids = json_get(json_get(json_get(processor, "special_tokens"), name), "ids");
    if (json_kind(ids) != JSON_ARRAY)
        return append_id(NULL, name, side, error);
    for (size_t i = 0; i < json_count(ids); i++)
        if (!append_id(json_at(ids, i), name, side, error))
            return false;
    return true;
}

static bool read_template(const Json *processor, const Json *pieces, int text_count, TokenFrame *frame, Error *error)
{
    int texts = 0;
    for (size_t i = 0; i < json_count(pieces); i++) {
        const Json *text = json_get(json_at(pieces, i), "Sequence"),
                   *token = json_get(json_at(pieces, i), "SpecialToken");
        if (texts == 1 && !frame->has_second_type && json_integer(json_get(text ? text : token, "type_id")) == 1) {
            frame->has_second_type = text_count > 1;
            frame->first_of_second_type = frame->between.count;
        }
        TokenIds *side = texts == 0 ? &frame->before : texts < text_count ? &frame->between : &frame->after;
        if (text)
            texts++;
        else if (!append_template_token(processor, token, side, error))
            return false;
    }
    return texts == text_count ||
           error_set(error, ERROR_UNSUPPORTED, "The post-processor's template must hold the text exactly once.");
}

/* BERT's frames. RoBERTa's has two separators between texts, and one token type. */
static bool read_fixed_frames(SpecialTokens *tokens, const Json *part, bool is_roberta, Error *error)
{
    const Json *opener = json_at(json_get(part, "cls"), 1), *separator = json_at(json_get(part, "sep"), 1);
    TokenFrame *single = &tokens->single, *pair = &tokens->pair;
    pair->has_second_type = !is_roberta;
    pair->first_of_second_type = 1;
    return append_id(opener, "cls", &single->before, error) && append_id(separator, "sep", &single->after, error) &&
           append_id(opener, "cls", &pair->before, error) && append_id(separator, "sep", &pair->after, error) &&
           append_id(separator, "sep", &pair->between, error) &&
           (!is_roberta || append_id(separator, "sep", &pair->between, error));
}

static bool read_processor(void *target, const Json *part, Error *error)
{
    SpecialTokens *tokens = target;
    if (tokenizer_part_is(part, "ByteLevel")) /* changes offsets only */
        return true;
    if (tokens->single.before.count || tokens->single.after.count)
        return error_set(error, ERROR_UNSUPPORTED, "A second post-processor \"%s\" is not supported.",
                         json_text(json_get(part, "type")).bytes);
    bool is_roberta = tokenizer_part_is(part, "RobertaProcessing");
    if (is_roberta || tokenizer_part_is(part, "BertProcessing"))
        return read_fixed_frames(tokens, part, is_roberta, error);
    if (!tokenizer_part_is(part, "TemplateProcessing"))
        return tokenizer_part_refuse("post-processor", part, error);
    const Json *pair = json_get(part, "pair");
    return read_template(part, json_get(part, "single"), 1, &tokens->single, error) &&
           (json_count(pair) == 0 || read_template(part, pair, 2, &tokens->pair, error));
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
        override_side(tokens, &tokens->single.before, json_get(config, "add_bos_token"), "bos_token");
        override_side(tokens, &tokens->single.after, json_get(config, "add_eos_token"), "eos_token");
    }
    return true;
}

static void release_frame(TokenFrame *frame)
{
    free(frame->before.items);
    free(frame->between.items);
    free(frame->after.items);
}

void special_tokens_release(SpecialTokens *tokens)
{
    free(tokens->named.items);
    release_frame(&tokens->single);
    release_frame(&tokens->pair);
}
