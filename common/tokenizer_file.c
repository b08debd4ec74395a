#include "common/tokenizer_file.h"

#include "common/file.h"
#include "common/memory.h"

bool tokenizer_file_parse(const char *folder, const char *name, bool is_required, Json **document, Error *error)
{
    *document = NULL;
    char *path = string_format("%s/%s", folder, name);
    bool ok = (!is_required && !file_exists(path)) || json_parse_file(path, document, error);
    free(path);
    return ok;
}

bool tokenizer_part_walk(const Json *part, const char *members_key, PartReader *read, void *target, Error *error)
{
    if (!part)
        return true;
    if (!tokenizer_part_is(part, "Sequence"))
        return read(target, part, error);

    const Json *members = json_get(part, members_key);
    if (json_kind(members) != JSON_ARRAY)
        return error_set(error, ERROR_BAD_REQUEST, "A Sequence has no list of %s.", members_key);
    for (size_t i = 0; i < json_count(members); i++)
        if (!tokenizer_part_walk(json_at(members, i), members_key, read, target, error))
            return false;
    return true;
}

bool tokenizer_part_is(const Json *part, const char *type)
{
    return text_is(json_text(json_get(part, "type")), type);
}

bool tokenizer_part_refuse(const char *role, const Json *part, Error *error)
{
    Text type = json_text(json_get(part, "type"));
    if (!type.length)
        return error_set(error, ERROR_BAD_REQUEST, "The %s has no type.", role);
    return error_set(error, ERROR_UNSUPPORTED, "The %s \"%.*s\" is not supported.", role, TEXT_ARGUMENTS(type));
}

/* The oldest files give no type, but each model has a member that the others lack. */
ModelType tokenizer_model_type(const Json *model)
{
    static const char *const names[][2] = {[MODEL_BPE] = {"BPE", "merges"},
                                           [MODEL_WORD_PIECE] = {"WordPiece", "max_input_chars_per_word"},
                                           [MODEL_UNIGRAM] = {"Unigram", "unk_id"}};
    for (ModelType type = MODEL_BPE; type <= MODEL_UNIGRAM; type++)
        if (json_get(model, "type") ? tokenizer_part_is(model, names[type][0]) : json_has(model, names[type][1]))
            return type;
    return MODEL_UNKNOWN;
}

/* The bytes that are not printable are 0x00 to 0x20, 0x7f to 0xa0, and 0xad, in that order. */
enum {
    FIRST_STAND_IN = 0x100,
    SECOND_STAND_IN = FIRST_STAND_IN + 0x21,
    LAST_STAND_IN = BYTE_ALPHABET_END - 1,
};

int32_t byte_alphabet_character(uint8_t byte)
{
    if (byte <= 0x20)
        return FIRST_STAND_IN + byte;
    if (byte >= 0x7f && byte <= 0xa0)
        return SECOND_STAND_IN + byte - 0x7f;
    return byte == 0xad ? LAST_STAND_IN : byte;
}

int byte_alphabet_byte(int32_t character)
{
    if (character < 0 || character > LAST_STAND_IN)
        return -1;
    if (character < FIRST_STAND_IN)
        return byte_alphabet_character((uint8_t)character) == character ? character : -1;
    if (character < SECOND_STAND_IN)
        return character - FIRST_STAND_IN;
    return character == LAST_STAND_IN ? 0xad : character - SECOND_STAND_IN + 0x7f;
}
