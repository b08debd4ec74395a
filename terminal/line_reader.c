#include "terminal/line_reader.h"

#include <errno.h>
#include <unistd.h>

#include "common/arithmetic.h"

static bool fail(const LineReader *reader, Error *error)
{
    return error_set(error, ERROR_SYSTEM, "Cannot read %s: %s.", reader->name, strerror(errno));
}

static bool fill_block(LineReader *reader, Error *error)
{
    ssize_t count;
    do
        count = read(reader->descriptor, reader->block, sizeof reader->block);
    while (count < 0 && errno == EINTR);
    reader->block_start = 0;
    reader->block_end = count < 0 ? 0 : (size_t)count;
    return count >= 0 || fail(reader, error);
}

static void take_from_block(LineReader *reader)
{
    Line *line = &reader->line;
    Text piece = {reader->block + reader->block_start, reader->block_end - reader->block_start};
    const char *newline = memchr(piece.bytes, '\n', piece.length);
    line->has_newline = newline != NULL;
    if (newline)
        piece.length = (size_t)(newline - piece.bytes);
    reader->block_start += piece.length + line->has_newline;
    line->end += (int64_t)piece.length + line->has_newline;

    size_t room = reader->line_bytes_max - reader->gathered.length;
    line->is_too_long |= piece.length > room;
    text_buffer_append(&reader->gathered, text_slice(piece, 0, MIN(piece.length, room)));
}

bool line_reader_next(LineReader *reader, const Line **line, Error *error)
{
    const Text mark = TEXT("\xef\xbb\xbf");
    int64_t start = reader->line.end;
    reader->line = (Line){.number = reader->line.number + 1, .end = start};
    text_buffer_truncate(&reader->gathered, 0);
    while (!reader->line.has_newline) {
        if (reader->block_start == reader->block_end && !fill_block(reader, error))
            return false;
        if (!reader->block_end)
            break;
        take_from_block(reader);
    }

    Text text = text_buffer_view(&reader->gathered);
    if (start == 0 && (text_starts_with(text, TEXT("\xff\xfe")) || text_starts_with(text, TEXT("\xfe\xff"))))
        return error_set(error, ERROR_BAD_REQUEST, "%s is in UTF-16. `iconv -f UTF-16 -t UTF-8` converts it.",
                         reader->name);
    text.length -= text_ends_with(text, TEXT("\r"));
    /* Files that were joined with cat have a mark in the middle. */
    reader->line.text = text_slice(text, text_starts_with(text, mark) ? mark.length : 0, text.length);
    *line = reader->line.end > start ? &reader->line : NULL;
    return true;
}

bool line_reader_rewind(LineReader *reader, Error *error)
{
    reader->line = (Line){0};
    reader->block_start = reader->block_end = 0;
    return lseek(reader->descriptor, 0, SEEK_SET) == 0 || fail(reader, error);
}

void line_reader_release(LineReader *reader)
{
    text_buffer_release(&reader->gathered);
}

static bool is_space(char byte)
{
    return byte == ' ' || byte == '\t';
}

Text line_trim(Text line)
{
    size_t start = 0, end = line.length;
    while (start < end && is_space(line.bytes[start]))
        start++;
    while (end > start && is_space(line.bytes[end - 1]))
        end--;
    return text_slice(line, start, end);
}
