#include "tests/unit/tp_worker/scratch.h"

#include <ftw.h>
#include <stdio.h>

#include "common/file.h"
#include "common/memory.h"

int scratch_setup(void **state)
{
    Scratch *scratch = NEW(Scratch);
    *state = scratch;
    const char *parent = getenv("TMPDIR");
    snprintf(scratch->folder, sizeof scratch->folder, "%s/sluice-test-XXXXXX", parent ? parent : "/tmp");
    return mkdtemp(scratch->folder) ? 0 : -1;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

int scratch_teardown(void **state)
{
    Scratch *scratch = *state;
    int result = nftw(scratch->folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    free(scratch);
    return result;
}

char *with_double_quotes(const char *json)
{
    char *copy = string_copy(json);
    for (char *quote = copy; (quote = strchr(quote, '\''));)
        *quote = '"';
    return copy;
}

void scratch_write(Scratch *scratch, const char *name, const void *bytes, size_t length)
{
    snprintf(scratch->path, sizeof scratch->path, "%s/%s", scratch->folder, name);
    Error error;
    assert_succeeds(file_replace(scratch->path, (Text){bytes, length}, &error), &error);
}

void scratch_write_json(Scratch *scratch, const char *name, const char *format, ...)
{
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    assert_in_range(vsnprintf(text, sizeof text, format, arguments), 0, sizeof text - 1);
    va_end(arguments);
    char *json = with_double_quotes(text);
    scratch_write(scratch, name, json, strlen(json));
    free(json);
}

void scratch_write_safetensors(Scratch *scratch, const char *name, const char *header, const void *data, size_t bytes)
{
    char *json = with_double_quotes(header);
    uint64_t length = strlen(json);
    char *file = memory_allocate(sizeof length + length + bytes, 1);
    char *header_end = mempcpy(mempcpy(file, &length, sizeof length), json, length);
    if (data)
        memcpy(header_end, data, bytes);
    scratch_write(scratch, name, file, sizeof length + length + bytes);
    free(file);
    free(json);
}

void assert_mentions(const Error *error, const char *part)
{
    if (!strstr(error->message, part))
        fail_msg("\"%s\" does not mention \"%s\"", error->message, part);
}
