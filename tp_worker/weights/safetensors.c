#include "tp_worker/weights/safetensors.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/json.h"
#include "common/memory.h"

enum {
    HEADER_BYTES_MAX = 100 * 1000 * 1000, /* the format's own limit */
};

static bool read_exactly(int descriptor, uint64_t offset, size_t bytes, void *out, Error *error)
{
    for (size_t done = 0; done < bytes;) {
        ssize_t count = pread(descriptor, (char *)out + done, bytes - done, (off_t)(offset + done));
        if (count == 0)
            return error_set(error, ERROR_BAD_REQUEST, "The file ends too soon, at byte %" PRIu64 ".", offset + done);
        if (count < 0 && errno != EINTR)
            return error_set(error, ERROR_SYSTEM, "Cannot read it: %s.", strerror(errno));
        if (count > 0)
            done += (size_t)count;
    }
    return true;
}

static bool is_count(const Json *value)
{
    return json_kind(value) == JSON_INTEGER && json_integer(value) >= 0;
}

static bool read_format(StoredTensor *tensor, const Json *entry, Arena *arena, Error *error)
{
    static const char *const FORMATS[] = {[DTYPE_F32] = "F32", [DTYPE_F16] = "F16", [DTYPE_BF16] = "BF16"};
    Text format = json_text(json_get(entry, "dtype"));
    if (format.length == 0)
        return error_set(error, ERROR_BAD_REQUEST, "It has no dtype.");
    tensor->format = arena_text(arena, format).bytes;
    for (size_t dtype = 0; dtype < COUNT_OF(FORMATS); dtype++) {
        if (text_is(format, FORMATS[dtype])) {
            tensor->has_dtype = true;
            tensor->dtype = (DType)dtype;
        }
    }
    return true;
}

static bool read_extent(StoredTensor *tensor, const Json *entry, uint64_t data_start, uint64_t file_bytes, Error *error)
{
    const Json *offsets = json_get(entry, "data_offsets");
    uint64_t begin = json_unsigned(json_at(offsets, 0)), end = json_unsigned(json_at(offsets, 1));
    if (json_count(offsets) != 2 || !is_count(json_at(offsets, 0)) || !is_count(json_at(offsets, 1)) || begin > end)
        return error_set(error, ERROR_BAD_REQUEST, "Its data_offsets are not two ascending byte offsets.");
    if (end > file_bytes - data_start)
        return error_set(error, ERROR_BAD_REQUEST,
                         "It ends at byte %" PRIu64 " of the data, which has only %" PRIu64 ". The file is truncated.",
                         end, file_bytes - data_start);
    tensor->file_offset = data_start + begin;
    tensor->bytes = end - begin;
    return true;
}

static bool read_shape(StoredTensor *tensor, const Json *entry, Error *error)
{
    const Json *shape = json_get(entry, "shape");
    if (json_kind(shape) != JSON_ARRAY || json_count(shape) > STORED_DIMENSIONS_MAX)
        return error_set(error, ERROR_BAD_REQUEST, "Its shape is not a list of up to %d sizes.", STORED_DIMENSIONS_MAX);
    tensor->dimension_count = (int32_t)json_count(shape);
    uint64_t bytes = dtype_bytes(tensor->dtype);
    for (size_t i = 0; i < json_count(shape); i++) {
        tensor->shape[i] = json_integer(json_at(shape, i));
        if (!is_count(json_at(shape, i)) || __builtin_mul_overflow(bytes, tensor->shape[i], &bytes))
            return error_set(error, ERROR_BAD_REQUEST, "Its shape holds an impossible size.");
    }
    if (tensor->has_dtype && bytes != tensor->bytes)
        return error_set(error, ERROR_BAD_REQUEST, "Its shape needs %" PRIu64 " bytes, but it has %" PRIu64 ".", bytes,
                         tensor->bytes);
    return true;
}

static int compare_extents(const void *left, const void *right)
{
    const StoredTensor *a = left, *b = right;
    if (a->file_offset != b->file_offset)
        return a->file_offset < b->file_offset ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

static bool refuse_overlaps(SafetensorsFile *file, Error *error)
{
    qsort(file->tensors, file->tensor_count, sizeof *file->tensors, compare_extents);
    for (size_t i = 1; i < file->tensor_count; i++) {
        const StoredTensor *before = &file->tensors[i - 1], *after = &file->tensors[i];
        if (before->file_offset + before->bytes > after->file_offset)
            return error_set(error, ERROR_BAD_REQUEST, "The tensors %s and %s overlap.", before->name, after->name);
    }
    return true;
}

static bool read_entries(SafetensorsFile *file, const Json *header, uint64_t data_start, uint64_t file_bytes,
                         Error *error)
{
    if (json_kind(header) != JSON_OBJECT)
        return error_set(error, ERROR_BAD_REQUEST, "Its header is %s, not an object.", json_kind_name(header));
    file->tensors = ARENA_ARRAY(&file->arena, StoredTensor, json_count(header));
    for (JsonMember member = {0}; json_next_member(header, &member);) {
        if (strcmp(member.key, "__metadata__") == 0)
            continue;
        StoredTensor *tensor = &file->tensors[file->tensor_count++];
        tensor->file = file;
        tensor->name = arena_text(&file->arena, text_of(member.key)).bytes;
        if (!read_format(tensor, member.value, &file->arena, error) ||
            !read_extent(tensor, member.value, data_start, file_bytes, error) ||
            !read_shape(tensor, member.value, error))
            return error_prefix(error, "tensor %s", tensor->name);
    }
    return refuse_overlaps(file, error);
}

static bool read_header_length(int descriptor, uint64_t file_bytes, uint64_t *length, Error *error)
{
    if (!read_exactly(descriptor, 0, sizeof *length, length, error))
        return false;
    if (memcmp(length, "version ", sizeof *length) == 0)
        return error_set(error, ERROR_BAD_REQUEST, "It is a Git LFS pointer, not the weights. Run `git lfs pull`.");
    *length = le64toh(*length);
    if (*length > HEADER_BYTES_MAX || *length > file_bytes - sizeof *length)
        return error_set(error, ERROR_BAD_REQUEST,
                         "It claims a header of %" PRIu64 " bytes and has %" PRIu64
                         " in all. It is truncated, or not a safetensors file.",
                         *length, file_bytes);
    return true;
}

static bool read_header(SafetensorsFile *file, Error *error)
{
    struct stat status;
    if (file->descriptor < 0 || fstat(file->descriptor, &status) != 0)
        return error_set(error, errno == ENOENT ? ERROR_NOT_FOUND : ERROR_SYSTEM, "Cannot open it: %s.",
                         strerror(errno));
    uint64_t file_bytes = (uint64_t)status.st_size, length;
    if (!read_header_length(file->descriptor, file_bytes, &length, error))
        return false;
    char *text = memory_allocate(length + 1, 1);
    Json *header = NULL;
    bool ok = read_exactly(file->descriptor, sizeof length, length, text, error) &&
              (json_parse((Text){text, length}, &header, error) || error_prefix(error, "header")) &&
              read_entries(file, header, sizeof length + length, file_bytes, error);
    json_release(header);
    free(text);
    return ok;
}

SafetensorsFile *safetensors_open(const char *path, Error *error)
{
    SafetensorsFile *file = NEW(SafetensorsFile);
    file->path = arena_text(&file->arena, text_of(path)).bytes;
    file->descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (read_header(file, error))
        return file;
    error_write_prefix(error, "%s", path);
    safetensors_close(file);
    return NULL;
}

void safetensors_close(SafetensorsFile *file)
{
    if (file->descriptor >= 0)
        close(file->descriptor);
    arena_release(&file->arena);
    free(file);
}

bool safetensors_read(const StoredTensor *tensor, uint64_t offset, size_t bytes, void *out, Error *error)
{
    CHECK(offset <= tensor->bytes && bytes <= tensor->bytes - offset);
    return read_exactly(tensor->file->descriptor, tensor->file_offset + offset, bytes, out, error) ||
           error_prefix(error, "%s: tensor %s", tensor->file->path, tensor->name);
}
