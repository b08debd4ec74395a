#include "tokenizer_proc/text/character_map.h"

#include <utf8proc.h>

#include "common/memory.h"
#include "common/utf8.h"
#include "tokenizer_proc/text/base64.h"

enum {
    CLUSTER_BYTES_MAX = 5, /* Hugging Face looks a longer grapheme cluster up by its characters */
};

/* The table is the trie's size in bytes, its 32-bit units, and then the replacements, each ended by a NUL. */
struct CharacterMap {
    TextBuffer table;
    size_t unit_count;
    Text replacements;
};

static uint32_t word_at(const CharacterMap *map, size_t index)
{
    uint32_t word;
    memcpy(&word, map->table.bytes + index * sizeof word, sizeof word);
    return word;
}

static uint32_t unit_at(const CharacterMap *map, size_t index)
{
    return index < map->unit_count ? word_at(map, index + 1) : 0;
}

static bool read_table(CharacterMap *map, Text base64)
{
    if (!base64_decode(base64, &map->table))
        return false;
    Text table = text_buffer_view(&map->table);
    if (table.length < sizeof(uint32_t) || word_at(map, 0) > table.length - sizeof(uint32_t))
        return table.length == 0;
    map->unit_count = word_at(map, 0) / sizeof(uint32_t);
    map->replacements = text_slice(table, sizeof(uint32_t) + word_at(map, 0), table.length);
    return true;
}

CharacterMap *character_map_create(Text base64, Error *error)
{
    CharacterMap *map = NEW(CharacterMap);
    if (read_table(map, base64))
        return map;
    error_write(error, ERROR_BAD_REQUEST, "The normalizer's precompiled_charsmap is damaged.");
    character_map_destroy(map);
    return NULL;
}

void character_map_destroy(CharacterMap *map)
{
    if (map)
        text_buffer_release(&map->table);
    free(map);
}

static uint32_t children_offset(uint32_t unit)
{
    return unit >> 10 << (unit & 1U << 9 ? 8 : 0);
}

/* The entry for the shortest prefix of `key` that has one stands for all of `key`, as it does in Hugging Face. */
static bool append_replacement(const CharacterMap *map, Text key, TextBuffer *out)
{
    const uint32_t value_flag = 1U << 31, ends_key_flag = 1U << 8;
    size_t node = children_offset(unit_at(map, 0));
    for (size_t i = 0; i < key.length && key.bytes[i]; i++) {
        node ^= (uint8_t)key.bytes[i];
        uint32_t unit = unit_at(map, node);
        if ((unit & (value_flag | UINT8_MAX)) != (uint8_t)key.bytes[i])
            return false;
        node ^= children_offset(unit);
        if (unit & ends_key_flag) {
            size_t offset = unit_at(map, node) & ~value_flag;
            Text replacement = offset < map->replacements.length ? text_of(map->replacements.bytes + offset) : key;
            text_buffer_append(out, utf8_is_valid(replacement) ? replacement : key);
            return true;
        }
    }
    return false;
}

static void append_cluster(const CharacterMap *map, Text cluster, TextBuffer *out)
{
    if (cluster.length <= CLUSTER_BYTES_MAX && append_replacement(map, cluster, out))
        return;
    for (size_t at = 0, end; at < cluster.length; at = end) {
        int32_t character;
        end = at + utf8_decode(cluster.bytes + at, cluster.length - at, &character);
        if (!append_replacement(map, text_slice(cluster, at, end), out))
            text_buffer_append(out, text_slice(cluster, at, end));
    }
}

void character_map_append(const CharacterMap *map, Text text, TextBuffer *out)
{
    size_t start = 0;
    int32_t previous = 0, state = 0;
    for (size_t at = 0; at < text.length;) {
        int32_t character;
        size_t length = utf8_decode(text.bytes + at, text.length - at, &character);
        if (at > 0 && utf8proc_grapheme_break_stateful(previous, character, &state)) {
            append_cluster(map, text_slice(text, start, at), out);
            start = at;
        }
        previous = character;
        at += length;
    }
    append_cluster(map, text_slice(text, start, text.length), out);
}
