#include "tp_worker/speculate/token_map.h"

#include "common/file.h"

enum {
    DIRECTORY_END_BYTES = 22,
    DIRECTORY_ENTRY_BYTES = 46,
    FILE_HEADER_BYTES = 30,
};

typedef ARRAY(int64_t) Numbers;

/* Little-endian. What lies outside `bytes` counts as zero. */
static uint64_t number_at(Text bytes, size_t offset, size_t width)
{
    uint64_t value = 0;
    for (size_t i = 0; i < width && offset + i < bytes.length; i++)
        value |= (uint64_t)(uint8_t)bytes.bytes[offset + i] << 8 * i;
    return value;
}

static Text part_at(Text bytes, size_t offset, size_t length)
{
    return offset <= bytes.length && length <= bytes.length - offset ? (Text){bytes.bytes + offset, length} : (Text){0};
}

/* torch.save writes a ZIP archive with no compression and no comment. Empty if no member's name ends so. */
static Text find_member(Text archive, Text ending)
{
    if (archive.length < DIRECTORY_END_BYTES)
        return (Text){0};
    size_t entry = number_at(archive, archive.length - DIRECTORY_END_BYTES + 16, 4);
    while (text_equal(part_at(archive, entry, 4), TEXT("PK\1\2"))) {
        size_t name_bytes = number_at(archive, entry + 28, 2), header = number_at(archive, entry + 42, 4);
        if (text_ends_with(part_at(archive, entry + DIRECTORY_ENTRY_BYTES, name_bytes), ending)) {
            size_t skipped = number_at(archive, header + 26, 2) + number_at(archive, header + 28, 2);
            return part_at(archive, header + FILE_HEADER_BYTES + skipped, number_at(archive, entry + 24, 4));
        }
        entry +=
            DIRECTORY_ENTRY_BYTES + name_bytes + number_at(archive, entry + 30, 2) + number_at(archive, entry + 32, 2);
    }
    return (Text){0};
}

static size_t line_bytes(Text pickle, size_t offset)
{
    size_t end = offset;
    while (end < pickle.length && pickle.bytes[end] != '\n')
        end++;
    return end + 1 - offset;
}

/* The length of an instruction's argument, for those in a pickled list of integers or tensor. Otherwise -1. */
static int64_t argument_bytes(Text pickle, size_t offset)
{
    char code = pickle.bytes[offset++];
    if (code == 'X')
        return 4 + (int64_t)number_at(pickle, offset, 4);
    if (code == 'c')
        return (int64_t)(line_bytes(pickle, offset) + line_bytes(pickle, offset + line_bytes(pickle, offset)));
    static const char *const BY_LENGTH[] = {"](eatQR)\x85\x88\x89", "Kqh\x80", "M", "", "Jr"};
    for (size_t length = 0; code && length < COUNT_OF(BY_LENGTH); length++)
        if (strchr(BY_LENGTH[length], code))
            return (int64_t)length;
    return -1;
}

static bool read_pickled_integers(Text pickle, Numbers *numbers)
{
    for (size_t offset = 0; offset < pickle.length;) {
        char code = pickle.bytes[offset];
        int64_t bytes = argument_bytes(pickle, offset);
        if (bytes < 0)
            return code == '.';
        if (code == 'K' || code == 'M' || code == 'J')
            array_push(numbers, (int32_t)number_at(pickle, offset + 1, (size_t)bytes));
        offset += 1 + (size_t)bytes;
    }
    return false;
}

/* A vector's pickle holds the length of its storage, and then its own offset, length and stride. */
static bool read_vector(Text storage, Numbers *numbers)
{
    if (numbers->count != 4 || numbers->items[0] <= 0 || numbers->items[1] < 0 || numbers->items[3] != 1)
        return false;
    size_t width = storage.length / (size_t)numbers->items[0];
    int64_t first = numbers->items[1], end = first + numbers->items[2];
    if ((width != 4 && width != 8) || end > numbers->items[0])
        return false;
    numbers->count = 0;
    for (int64_t i = first; i < end; i++)
        array_push(numbers, (int64_t)number_at(storage, (size_t)i * width, width));
    return true;
}

static bool read_ids(Text archive, Numbers *ids)
{
    Text storage = find_member(archive, TEXT("/data/0"));
    return read_pickled_integers(find_member(archive, TEXT("/data.pkl")), ids) &&
           (storage.length == 0 || read_vector(storage, ids)) && ids->count > 0;
}

static bool list_once_each(TokenList *tokens, const Numbers *ids, int32_t vocabulary_size, Error *error)
{
    for (size_t i = 0; i < ids->count; i++)
        if (ids->items[i] < 0 || ids->items[i] >= vocabulary_size)
            return error_set(error, ERROR_BAD_REQUEST, "It names the token %lld, outside the vocabulary of %d.",
                             (long long)ids->items[i], vocabulary_size);
    bool *is_listed = NEW_ARRAY(bool, vocabulary_size);
    for (size_t i = 0; i < ids->count; i++)
        is_listed[ids->items[i]] = true;
    for (int32_t token = 0; token < vocabulary_size; token++)
        if (is_listed[token])
            array_push(tokens, token);
    free(is_listed);
    return true;
}

bool token_map_load(TokenList *tokens, const char *path, int32_t vocabulary_size, Error *error)
{
    TextBuffer archive = {0};
    Numbers ids = {0};
    bool ok =
        file_read_text(path, &archive, error) &&
        (read_ids(text_buffer_view(&archive), &ids) ||
         error_set(error, ERROR_BAD_REQUEST, "%s is not a list or vector of token ids written by torch.save.", path)) &&
        list_once_each(tokens, &ids, vocabulary_size, error);
    text_buffer_release(&archive);
    free(ids.items);
    return ok || error_prefix(error, "--speculative-token-map");
}
