#include "terminal/batch/output.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "terminal/batch/result.h"

struct BatchOutput {
    const char *path;
    BatchInput *input;
    int descriptor;
    int64_t end;        /* of the last whole line */
    bool lacks_newline; /* that line does, and `end` counts it */
    bool has_failures;  /* of an earlier run */
};

static bool fail(const BatchOutput *output, const char *action, Error *error)
{
    return error_set(error, ERROR_SYSTEM, "Cannot %s %s: %s.", action, output->path, strerror(errno));
}

static bool is_same_file(const struct stat *a, const struct stat *b)
{
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

static bool open_file(BatchOutput *output, Error *error)
{
    struct stat source, named, opened;
    CHECK(fstat(output->input->reader.descriptor, &source) == 0);
    bool exists = stat(output->path, &named) == 0;
    if (exists && is_same_file(&named, &source))
        return error_set(error, ERROR_BAD_REQUEST, "%s is the input. Name another file for the output.", output->path);
    if (exists && !S_ISREG(named.st_mode))
        return error_set(error, ERROR_BAD_REQUEST, "%s is not a regular file, which a batch needs in order to resume.",
                         output->path);
    output->descriptor = open(output->path, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (output->descriptor < 0 || fstat(output->descriptor, &opened) != 0)
        return fail(output, "write", error);

    /* A file system without locks is let pass. Another run may have renamed its copy over the file just opened. */
    bool is_taken = flock(output->descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (is_taken || stat(output->path, &named) != 0 || !is_same_file(&named, &opened))
        return error_set(error, ERROR_UNAVAILABLE, "Another batch is writing %s.", output->path);
    return true;
}

static bool note_success(BatchOutput *output, const Line *line, Text id, Text custom_id, Error *error)
{
    const char *input_path = output->input->reader.name;
    BatchEntry *entry = batch_input_find(output->input, custom_id);
    if (!entry)
        return error_set(error, ERROR_BAD_REQUEST, "It answers \"%.200s\", and %s has no such request.",
                         custom_id.bytes, input_path);
    if (!text_is(id, entry->id))
        return error_set(error, ERROR_BAD_REQUEST,
                         "It answers another request than \"%.200s\" now is, on line %" PRId64 " of %s.",
                         custom_id.bytes, entry->line_number, input_path);
    if (entry->result_bytes)
        return error_set(error, ERROR_BAD_REQUEST, "It is a second answer to \"%.200s\".", custom_id.bytes);
    entry->result_start = output->end;
    entry->result_bytes = line->end + !line->has_newline - output->end;
    return true;
}

static bool note_line(BatchOutput *output, const Line *line, Error *error)
{
    Json *document;
    bool is_json = json_parse(line->text, &document, error), ok = true;
    if (!is_json && !line->has_newline && batch_result_is_fragment(line->text))
        return true;
    Text id, custom_id;
    ResultKind kind = batch_result_read(document, &id, &custom_id);
    if (kind == RESULT_SUCCESS)
        ok = note_success(output, line, id, custom_id, error);
    else if (kind == RESULT_FOREIGN && line_trim(line->text).length)
        ok = error_set(error, ERROR_BAD_REQUEST, "It is not a result of `sluice batch`.");
    json_release(document);
    output->has_failures |= kind == RESULT_FAILURE;
    output->lacks_newline = !line->has_newline;
    output->end = line->end + output->lacks_newline;
    return ok;
}

static bool read_results(BatchOutput *output, Error *error)
{
    LineReader reader = {.descriptor = output->descriptor, .name = output->path, .line_bytes_max = INT_MAX};
    bool ok;
    Error problem;
    for (const Line *line; (ok = line_reader_next(&reader, &line, error)) && line;) {
        if (!note_line(output, line, &problem)) {
            ok = error_set(error, ERROR_BAD_REQUEST,
                           "Cannot resume from line %" PRId64 " of %s. %s The file is untouched: name another "
                           "output, or remove that line.",
                           line->number, output->path, problem.message);
            break;
        }
    }
    line_reader_release(&reader);
    return ok;
}

BatchOutput *batch_output_open(const char *path, BatchInput *input, Error *error)
{
    BatchOutput *output = NEW(BatchOutput);
    *output = (BatchOutput){.path = path, .input = input, .descriptor = -1};
    if (open_file(output, error) && read_results(output, error))
        return output;
    batch_output_close(output);
    return NULL;
}

void batch_output_close(BatchOutput *output)
{
    if (output && output->descriptor >= 0)
        close(output->descriptor);
    free(output);
}

static bool write_whole(int descriptor, Text text)
{
    for (size_t done = 0; done < text.length;) {
        ssize_t count = write(descriptor, text.bytes + done, text.length - done);
        if (count < 0 && errno != EINTR)
            return false;
        done += count < 0 ? 0 : (size_t)count;
    }
    return true;
}

static bool copy_results(const BatchOutput *output, int copy)
{
    const Text mark = TEXT("\xef\xbb\xbf");
    TextBuffer line = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < output->input->entries.count; i++) {
        const BatchEntry *entry = &output->input->entries.items[i];
        if (!entry->result_bytes)
            continue;
        text_buffer_truncate(&line, 0);
        char *bytes = text_buffer_extend(&line, (size_t)entry->result_bytes);
        errno = ENODATA; /* if the file has shrunk */
        ok = pread(output->descriptor, bytes, line.length, entry->result_start) == entry->result_bytes;
        /* An editor's byte-order mark would be an error anywhere but on the first line. Spaces keep the length. */
        if (ok && text_starts_with(text_buffer_view(&line), mark))
            memset(bytes, ' ', mark.length);
        ok = ok && write_whole(copy, text_buffer_view(&line));
    }
    text_buffer_release(&line);
    return ok;
}

/* Replaces the file by the results that the entries name, in their order. A symbolic link is followed. */
static bool rewrite(BatchOutput *output, Error *error)
{
    char real_path[PATH_MAX];
    struct stat file;
    if (!realpath(output->path, real_path) || fstat(output->descriptor, &file) != 0)
        return fail(output, "find", error);
    char *copy_path = string_format("%s.XXXXXX", real_path);
    int copy = mkostemp(copy_path, O_APPEND | O_CLOEXEC);
    if (copy >= 0) {
        flock(copy, LOCK_EX);
        fchmod(copy, file.st_mode & ACCESSPERMS);
        if (fchown(copy, file.st_uid, file.st_gid) != 0)
            errno = 0; /* only root can give a file away */
    }
    bool ok = (copy >= 0 && copy_results(output, copy) && fdatasync(copy) == 0 && rename(copy_path, real_path) == 0) ||
              fail(output, "write a new copy of", error);
    if (!ok && copy >= 0) {
        unlink(copy_path);
        close(copy);
    }
    free(copy_path);
    if (!ok)
        return false;

    close(output->descriptor);
    output->descriptor = copy;
    output->end = 0;
    for (size_t i = 0; i < output->input->entries.count; i++) {
        output->input->entries.items[i].result_start = output->end;
        output->end += output->input->entries.items[i].result_bytes;
    }
    return true;
}

bool batch_output_prepare(BatchOutput *output, Error *error)
{
    if (output->lacks_newline ? !write_whole(output->descriptor, TEXT("\n"))
                              : ftruncate(output->descriptor, output->end) != 0)
        return fail(output, "write", error);
    return !output->has_failures || rewrite(output, error);
}

bool batch_output_append(BatchOutput *output, BatchEntry *entry, Text line, Error *error)
{
    if (!write_whole(output->descriptor, line))
        return fail(output, "write", error);
    entry->result_start = output->end;
    entry->result_bytes = (int64_t)line.length;
    output->end += entry->result_bytes;
    return true;
}

bool batch_output_flush(BatchOutput *output, Error *error)
{
    return fdatasync(output->descriptor) == 0 || fail(output, "write", error);
}

bool batch_output_sort(BatchOutput *output, Error *error)
{
    const BatchEntry *entries = output->input->entries.items;
    for (size_t i = 1; i < output->input->entries.count; i++)
        if (entries[i].result_start < entries[i - 1].result_start)
            return rewrite(output, error);
    return true;
}
