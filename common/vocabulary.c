#include "common/vocabulary.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "common/memory.h"
#include "common/token_decoder.h"
#include "common/tokenizer_file.h"

enum {
    ID_MAX = (1 << 22) - 1, /* a stray id must not size the tables */
    SLOTS_MIN = 1 << 10,
};

/* The spelling is at `offset` in the vocabulary's text, and the bytes follow it. */
typedef struct {
    uint32_t offset;
    uint32_t spelling_length;
    uint32_t bytes_length;
    bool is_in_model;
    bool is_added;
    bool is_special;
} Token;

typedef struct {
    uint32_t hash; /* 0 in an empty slot */
    int32_t id;
} Slot;

struct Vocabulary {
    ARRAY(Token) tokens;
    ARRAY(AddedToken) added;
    TextBuffer text;
    Slot *slots; /* by spelling, with linear probing, at most half full */
    size_t slot_count;
    size_t used_slots;
    TokenDecoder decoder;
    Arena arena;
};

static const Token *token_at(const Vocabulary *vocabulary, int32_t id)
{
    static const Token absent;
    return id >= 0 && id < vocabulary_size(vocabulary) ? &vocabulary->tokens.items[id] : &absent;
}

int32_t vocabulary_size(const Vocabulary *vocabulary)
{
    return (int32_t)vocabulary->tokens.count;
}

Text vocabulary_spelling(const Vocabulary *vocabulary, int32_t id)
{
    const Token *token = token_at(vocabulary, id);
    return (Text){text_buffer_view(&vocabulary->text).bytes + token->offset, token->spelling_length};
}

Text vocabulary_bytes(const Vocabulary *vocabulary, int32_t id)
{
    Text spelling = vocabulary_spelling(vocabulary, id);
    return (Text){spelling.bytes + spelling.length, token_at(vocabulary, id)->bytes_length};
}

Text vocabulary_opening_bytes(const Vocabulary *vocabulary, int32_t id)
{
    Text bytes = vocabulary_bytes(vocabulary, id);
    LeadingSpace rule = vocabulary->decoder.leading_space;
    size_t start = 0;
    while (start < bytes.length && bytes.bytes[start] == ' ' &&
           (rule == LEADING_SPACE_DROP_ALL || (rule == LEADING_SPACE_DROP_ONE && start == 0)))
        start++;
    return text_slice(bytes, start, bytes.length);
}

bool vocabulary_is_special(const Vocabulary *vocabulary, int32_t id)
{
    return token_at(vocabulary, id)->is_special;
}

const AddedToken *vocabulary_added_tokens(const Vocabulary *vocabulary, size_t *count)
{
    *count = vocabulary->added.count;
    return vocabulary->added.items;
}

static uint32_t hash_spelling(Text spelling)
{
    uint32_t hash = (uint32_t)XXH3_64bits(spelling.bytes, spelling.length);
    return hash ? hash : 1;
}

int32_t vocabulary_find(const Vocabulary *vocabulary, Text spelling)
{
    uint32_t hash = hash_spelling(spelling);
    size_t mask = vocabulary->slot_count - 1;
    for (size_t at = hash & mask; vocabulary->slots[at].hash; at = (at + 1) & mask) {
        Slot slot = vocabulary->slots[at];
        if (slot.hash == hash && text_equal(vocabulary_spelling(vocabulary, slot.id), spelling))
            return slot.id;
    }
    return TOKEN_NONE;
}

int32_t vocabulary_find_in_model(const Vocabulary *vocabulary, Text spelling)
{
    int32_t id = vocabulary_find(vocabulary, spelling);
    return token_at(vocabulary, id)->is_in_model ? id : TOKEN_NONE;
}

static void place_slot(Vocabulary *vocabulary, Slot slot)
{
    size_t mask = vocabulary->slot_count - 1;
    size_t at = slot.hash & mask;
    while (vocabulary->slots[at].hash)
        at = (at + 1) & mask;
    vocabulary->slots[at] = slot;
}

static void resize_slots(Vocabulary *vocabulary, size_t count)
{
    Slot *old = vocabulary->slots;
    size_t old_count = vocabulary->slot_count;
    vocabulary->slots = NEW_ARRAY(Slot, count);
    vocabulary->slot_count = count;
    for (size_t i = 0; i < old_count; i++)
        if (old[i].hash)
            place_slot(vocabulary, old[i]);
    free(old);
}

static Token *define_token(Vocabulary *vocabulary, int32_t id, Text spelling)
{
    while (vocabulary_size(vocabulary) <= id)
        array_push(&vocabulary->tokens, (Token){0});
    Token *token = &vocabulary->tokens.items[id];
    *token = (Token){.offset = (uint32_t)vocabulary->text.length, .spelling_length = (uint32_t)spelling.length};
    text_buffer_append(&vocabulary->text, spelling);
    token_decoder_append(&vocabulary->decoder, spelling, &vocabulary->text);
    token->bytes_length = (uint32_t)vocabulary->text.length - token->offset - token->spelling_length;

    if (++vocabulary->used_slots * 2 > vocabulary->slot_count)
        resize_slots(vocabulary, vocabulary->slot_count * 2);
    place_slot(vocabulary, (Slot){hash_spelling(spelling), id});
    return token;
}

static bool check_free_id(const Vocabulary *vocabulary, int64_t id, Text spelling, Error *error)
{
    if (id < 0 || id > ID_MAX)
        return error_set(error, ERROR_BAD_REQUEST, "The id of the token \"%.*s\" must be an integer from 0 to %d.",
                         TEXT_ARGUMENTS(spelling), ID_MAX);
    Text holder = vocabulary_spelling(vocabulary, (int32_t)id);
    if (holder.length)
        return error_set(error, ERROR_BAD_REQUEST, "The tokens \"%.*s\" and \"%.*s\" both have the id %d.",
                         TEXT_ARGUMENTS(holder), TEXT_ARGUMENTS(spelling), (int32_t)id);
    return true;
}

static int64_t id_of(const Json *value)
{
    return json_kind(value) == JSON_INTEGER ? json_integer(value) : TOKEN_NONE;
}

/* Pairs of a spelling and a score, in the order of their ids. */
static bool read_scored_pieces(Vocabulary *vocabulary, const Json *entries, Error *error)
{
    if (json_kind(entries) != JSON_ARRAY)
        return error_set(error, ERROR_BAD_REQUEST, "model.vocab must be an array, not %s.", json_kind_name(entries));
    for (size_t id = 0; id < json_count(entries); id++) {
        const Json *entry = json_at(entries, id);
        Text spelling = json_text(json_at(entry, 0));
        if (!spelling.length || !json_is_number(json_at(entry, 1)))
            return error_set(error, ERROR_BAD_REQUEST, "model.vocab[%zu] must be a piece and its score.", id);
        if (!check_free_id(vocabulary, (int64_t)id, spelling, error))
            return false;
        define_token(vocabulary, (int32_t)id, spelling)->is_in_model = true;
    }
    return true;
}

static bool read_model(Vocabulary *vocabulary, const Json *model, Error *error)
{
    ModelType type = tokenizer_model_type(model);
    if (type == MODEL_UNKNOWN)
        return tokenizer_part_refuse("tokenizer model", model, error);
    const Json *entries = json_get(model, "vocab");
    if (type == MODEL_UNIGRAM)
        return read_scored_pieces(vocabulary, entries, error);
    if (json_kind(entries) != JSON_OBJECT)
        return error_set(error, ERROR_BAD_REQUEST, "model.vocab must be an object, not %s.", json_kind_name(entries));

    for (JsonMember entry = {0}; json_next_member(entries, &entry);) {
        /* The parser cuts a key at NUL, and no token is empty, so an empty key was that character. */
        Text spelling = entry.key[0] ? text_of(entry.key) : TEXT("\0");
        if (!check_free_id(vocabulary, id_of(entry.value), spelling, error))
            return false;
        define_token(vocabulary, (int32_t)id_of(entry.value), spelling)->is_in_model = true;
    }
    return true;
}

/* A later description of a token replaces an earlier one, but a special token stays special. */
static void mark_added(Vocabulary *vocabulary, int32_t id, const Json *description, bool is_special)
{
    Token *token = &vocabulary->tokens.items[id];
    token->is_special |= is_special;
    const Json *normalized = json_get(description, "normalized");
    AddedToken added = {
        .id = id,
        .is_normalized = normalized ? json_is_true(normalized) : !is_special,
        .is_whole_word = json_is_true(json_get(description, "single_word")),
        .strips_left = json_is_true(json_get(description, "lstrip")),
        .strips_right = json_is_true(json_get(description, "rstrip")),
    };
    if (token->is_added) {
        for (size_t i = 0; i < vocabulary->added.count; i++)
            if (vocabulary->added.items[i].id == id)
                vocabulary->added.items[i] = added;
    } else {
        token->is_added = true;
        array_push(&vocabulary->added, added);
    }
}

static bool read_added_token(Vocabulary *vocabulary, int64_t given_id, const Json *description, Error *error)
{
    const Json *content = json_get(description, "content");
    if (json_kind(content) != JSON_STRING)
        return error_set(error, ERROR_BAD_REQUEST, "An added token's content must be a string, not %s.",
                         json_kind_name(content));
    Text spelling = json_text(content);
    if (!spelling.length)
        return true;
    int32_t id = vocabulary_find(vocabulary, spelling);
    if (id == TOKEN_NONE) {
        if (!check_free_id(vocabulary, given_id, spelling, error))
            return false;
        id = (int32_t)given_id;
        define_token(vocabulary, id, spelling);
    }
    mark_added(vocabulary, id, description, json_is_true(json_get(description, "special")));
    return true;
}

static bool read_added_tokens(Vocabulary *vocabulary, const Json *listed, const Json *configured, Error *error)
{
    for (size_t i = 0; i < json_count(listed); i++)
        if (!read_added_token(vocabulary, id_of(json_get(json_at(listed, i), "id")), json_at(listed, i), error))
            return false;
    for (JsonMember entry = {0}; json_next_member(configured, &entry);) {
        /* Hugging Face gives a token whose id is taken the next free one. */
        int64_t id = strtoll(entry.key, NULL, 10);
        if (id <= ID_MAX && vocabulary_spelling(vocabulary, (int32_t)id).length)
            id = vocabulary_size(vocabulary);
        if (!read_added_token(vocabulary, id, entry.value, error))
            return error_prefix(error, "added_tokens_decoder");
    }
    return true;
}

int32_t vocabulary_add_special(Vocabulary *vocabulary, const Json *token)
{
    Text spelling = json_text(json_kind(token) == JSON_OBJECT ? json_get(token, "content") : token);
    if (!spelling.length)
        return TOKEN_NONE;
    int32_t id = vocabulary_find(vocabulary, spelling);
    if (id == TOKEN_NONE) {
        id = vocabulary_size(vocabulary);
        define_token(vocabulary, id, spelling);
    }
    if (!token_at(vocabulary, id)->is_added)
        mark_added(vocabulary, id, token, true);
    return id;
}

Vocabulary *vocabulary_create(const Json *tokenizer, const Json *config, Error *error)
{
    Vocabulary *vocabulary = NEW(Vocabulary);
    resize_slots(vocabulary, SLOTS_MIN);
    if (token_decoder_read(&vocabulary->decoder, json_get(tokenizer, "decoder"), &vocabulary->arena, error) &&
        read_model(vocabulary, json_get(tokenizer, "model"), error) &&
        read_added_tokens(vocabulary, json_get(tokenizer, "added_tokens"), json_get(config, "added_tokens_decoder"),
                          error))
        return vocabulary;
    vocabulary_destroy(vocabulary);
    return NULL;
}

Vocabulary *vocabulary_load(const char *folder, Error *error)
{
    Json *tokenizer = NULL, *config = NULL;
    Vocabulary *vocabulary = NULL;
    if (tokenizer_file_parse(folder, "tokenizer.json", true, &tokenizer, error) &&
        tokenizer_file_parse(folder, "tokenizer_config.json", false, &config, error)) {
        vocabulary = vocabulary_create(tokenizer, config, error);
        if (!vocabulary)
            error_write_prefix(error, "%s/tokenizer.json", folder);
    }
    json_release(tokenizer);
    json_release(config);
    return vocabulary;
}

void vocabulary_destroy(Vocabulary *vocabulary)
{
    if (!vocabulary)
        return;
    free(vocabulary->tokens.items);
    free(vocabulary->added.items);
    free(vocabulary->slots);
    text_buffer_release(&vocabulary->text);
    arena_release(&vocabulary->arena);
    free(vocabulary);
}
