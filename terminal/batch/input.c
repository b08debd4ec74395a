#include "terminal/batch/input.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/json_writer.h"

enum {
    LINE_MIB_MAX = 64, /* as much as a server takes */
};

static bool parse_line(const Line *line, BatchRequest *request, Error *problem)
{
    *request = (BatchRequest){0};
    if (line->is_too_long)
        return error_set(problem, ERROR_BAD_REQUEST, "The line is longer than %d MiB.", LINE_MIB_MAX);
    return batch_request_parse(request, line->text, problem);
}

static XXH128_hash_t hash_text(Text text)
{
    return XXH3_128bits(text.bytes, text.length);
}

static void set_id(BatchEntry *entry, XXH128_hash_t hash)
{
    snprintf(entry->id, sizeof entry->id, "%016" PRIx64 "%016" PRIx64, hash.high64, hash.low64);
}

static void mark_bad(BatchEntry *entry)
{
    entry->is_bad = true;
    set_id(entry, XXH3_128bits_withSeed(&entry->line_number, sizeof entry->line_number, entry->line_hash));
}

/* Outputs store this hash, so a change to it keeps every earlier output from resuming. */
static XXH128_hash_t hash_request(const BatchRequest *request)
{
    TextBuffer asked = {0};
    json_write_value(&(JsonWriter){.out = &asked}, NULL, request->custom_id);
    text_buffer_append_string(&asked, request->route);
    batch_request_write_body(request, NULL, &asked);
    XXH128_hash_t hash = hash_text(text_buffer_view(&asked));
    text_buffer_release(&asked);
    return hash;
}

static void add_entry(BatchInput *input, const Line *line)
{
    BatchEntry entry = {.line_number = line->number, .line_hash = hash_text(line->text).low64};
    BatchRequest request;
    if (parse_line(line, &request, &(Error){0})) {
        entry.key = hash_text(json_text(request.custom_id));
        set_id(&entry, hash_request(&request));
    } else {
        mark_bad(&entry);
    }
    batch_request_release(&request);
    array_push(&input->entries, entry);
}

static int compare_keys(const void *a, const void *b)
{
    return XXH128_cmp(&(*(const BatchEntry *const *)a)->key, &(*(const BatchEntry *const *)b)->key);
}

static int compare_keys_then_lines(const void *a, const void *b)
{
    int order = compare_keys(a, b);
    int64_t gap = (*(const BatchEntry *const *)a)->line_number - (*(const BatchEntry *const *)b)->line_number;
    return order ? order : (gap > 0) - (gap < 0);
}

/* Of the requests that share a custom_id, the first is kept and the others are bad. */
static void index_by_key(BatchInput *input)
{
    array_reserve(&input->by_key, input->entries.count + 1);
    BatchEntry **sorted = input->by_key.items;
    size_t count = 0;
    for (size_t i = 0; i < input->entries.count; i++)
        if (!input->entries.items[i].is_bad)
            sorted[count++] = &input->entries.items[i];
    qsort(sorted, count, sizeof *sorted, compare_keys_then_lines);
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (kept && compare_keys(&sorted[kept - 1], &sorted[i]) == 0) {
            sorted[i]->earlier_line_number = sorted[kept - 1]->line_number;
            mark_bad(sorted[i]);
        } else {
            sorted[kept++] = sorted[i];
        }
    }
    input->by_key.count = kept;
}

static bool read_entries(BatchInput *input, Error *error)
{
    struct stat file;
    const char *path = input->reader.name;
    if (input->reader.descriptor < 0 || fstat(input->reader.descriptor, &file) != 0)
        return error_set(error, ERROR_BAD_REQUEST, "Cannot read %s: %s.", path, strerror(errno));
    if (!S_ISREG(file.st_mode))
        return error_set(error, ERROR_BAD_REQUEST, "%s is not a regular file, and the input is read twice.", path);
    for (const Line *line; line_reader_next(&input->reader, &line, error);) {
        if (!line)
            return input->entries.count || error_set(error, ERROR_BAD_REQUEST, "%s has no requests.", path);
        if (line->is_too_long || line_trim(line->text).length)
            add_entry(input, line);
    }
    return false;
}

BatchInput *batch_input_open(const char *path, Error *error)
{
    BatchInput *input = NEW(BatchInput);
    input->reader.descriptor = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC); /* a named pipe would block */
    input->reader.name = path;
    input->reader.line_bytes_max = LINE_MIB_MAX << 20;
    if (!read_entries(input, error) || !line_reader_rewind(&input->reader, error)) {
        batch_input_close(input);
        return NULL;
    }
    index_by_key(input);
    return input;
}

void batch_input_close(BatchInput *input)
{
    if (!input)
        return;
    if (input->reader.descriptor >= 0)
        close(input->reader.descriptor);
    line_reader_release(&input->reader);
    free(input->entries.items);
    free(input->by_key.items);
    free(input);
}

BatchEntry *batch_input_find(const BatchInput *input, Text custom_id)
{
    const BatchEntry *wanted = &(BatchEntry){.key = hash_text(custom_id)};
    BatchEntry **found = bsearch(&wanted, input->by_key.items, input->by_key.count, sizeof wanted, compare_keys);
    return found ? *found : NULL;
}

bool batch_input_read(BatchInput *input, const BatchEntry *entry, BatchRequest *request, Error *problem, Error *error)
{
    *request = (BatchRequest){0};
    const Line *line;
    do
        if (!line_reader_next(&input->reader, &line, error))
            return false;
    while (line && line->number < entry->line_number);
    if (!line || hash_text(line->text).low64 != entry->line_hash)
        return error_set(error, ERROR_BAD_REQUEST, "Line %" PRId64 " of %s changed while the batch ran.",
                         entry->line_number, input->reader.name);
    if (parse_line(line, request, problem) && entry->earlier_line_number)
        error_write(problem, ERROR_BAD_REQUEST, "Line %" PRId64 " already has this custom_id.",
                    entry->earlier_line_number);
    return true;
}
