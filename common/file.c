#include "common/file.h"

#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#include "common/memory.h"

enum {
    READ_BYTES = 1 << 16,
};

static bool fail(Error *error, const char *action, const char *path)
{
    return error_set(error, errno == ENOENT ? ERROR_NOT_FOUND : ERROR_SYSTEM, "Cannot %s %s: %s.", action, path,
                     strerror(errno));
}

bool file_exists(const char *path)
{
    return access(path, F_OK) == 0;
}

char *file_module_path(const char *name)
{
    char program[PATH_MAX] = "";
    ssize_t length = readlink("/proc/self/exe", program, sizeof program - 1);
    return string_format("%s/lib/sluice/%s", length < 0 ? "." : dirname(dirname(program)), name);
}

bool file_read_text(const char *path, TextBuffer *contents, Error *error)
{
    FILE *file = fopen(path, "rbe");
    if (!file)
        return fail(error, "read", path);

    const Text mark = TEXT("\xef\xbb\xbf");
    char block[READ_BYTES];
    size_t count = READ_BYTES;
    for (bool first = true; count == READ_BYTES; first = false) {
        count = fread(block, 1, READ_BYTES, file);
        Text text = {block, count};
        text_buffer_append(contents, text_slice(text, first && text_starts_with(text, mark) ? mark.length : 0, count));
    }
    bool ok = !ferror(file) || fail(error, "read", path);
    fclose(file);
    return ok;
}

bool file_replace(const char *path, Text contents, Error *error)
{
    char *draft = string_format("%s.%d.partial", path, getpid());
    FILE *file = fopen(draft, "wbe");
    bool ok = file && fwrite(contents.bytes, 1, contents.length, file) == contents.length;
    ok = file && fclose(file) == 0 && ok && rename(draft, path) == 0;
    if (!ok) {
        fail(error, "write", path);
        unlink(draft);
    }
    free(draft);
    return ok;
}
