/* What the readers of tokenizer.json's parts share. */
#pragma once

#include <stdint.h>

#include "common/error.h"
#include "common/json.h"

/* Reads `name` in `folder`. A file that is absent and not required gives a NULL document. */
bool tokenizer_file_parse(const char *folder, const char *name, bool is_required, Json **document, Error *error);

/* Calls `read` for `part`, or for each part within it if it is a Sequence, which lists them under `members_key`.
 * A null part is an empty sequence. */
typedef bool PartReader(void *target, const Json *part, Error *error);
bool tokenizer_part_walk(const Json *part, const char *members_key, PartReader *read, void *target, Error *error);

bool tokenizer_part_is(const Json *part, const char *type);
/* Always fails, with a message that names the part's role and type. */
bool tokenizer_part_refuse(const char *role, const Json *part, Error *error);

typedef enum {
    MODEL_UNKNOWN,
    MODEL_BPE,
    MODEL_WORD_PIECE,
    MODEL_UNIGRAM,
} ModelType;

ModelType tokenizer_model_type(const Json *model);

/* Byte-level vocabularies spell each byte as a printable character: itself if it is one, else one from U+0100 up. */
enum {
    BYTE_ALPHABET_END = 0x144,
};

int32_t byte_alphabet_character(uint8_t byte);
int byte_alphabet_byte(int32_t character); /* -1 if the character is not in the alphabet */
