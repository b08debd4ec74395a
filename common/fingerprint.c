#include "common/fingerprint.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "common/arithmetic.h"
#include "common/file.h"
#include "common/memory.h"

enum {
    SAMPLE_BYTES = 16 << 10,
    CHECKPOINT_SAMPLES = 256,
    FILE_SAMPLES_MIN = 4,
    EVERY_BYTE = INT32_MAX,
};

/* The first sample begins the file and the last one ends it. */
static bool add_samples(int descriptor, off_t size, int32_t sample_count, uint64_t *fingerprint)
{
    char sample[SAMPLE_BYTES];
    off_t stride = MAX(size / sample_count, (off_t)SAMPLE_BYTES);
    *fingerprint = XXH3_64bits_withSeed(&size, sizeof size, *fingerprint);
    for (off_t offset = 0; offset < size + stride; offset += stride) {
        ssize_t bytes = pread(descriptor, sample, sizeof sample, MIN(offset, MAX(size - SAMPLE_BYTES, 0)));
        if (bytes < 0)
            return false;
        *fingerprint = XXH3_64bits_withSeed(sample, (size_t)bytes, *fingerprint);
    }
    return true;
}

static bool add_file(const char *path, int32_t sample_count, uint64_t *fingerprint, Error *error)
{
    struct stat status;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    bool ok = descriptor >= 0 && fstat(descriptor, &status) == 0 &&
              add_samples(descriptor, status.st_size, sample_count, fingerprint);
    if (!ok)
        error_write(error, ERROR_BAD_REQUEST, "Cannot read %s: %s.", path, strerror(errno));
    if (descriptor >= 0)
        close(descriptor);
    return ok;
}

static bool add_file_in(const char *folder, const char *name, int32_t sample_count, uint64_t *fingerprint, Error *error)
{
    char *path = string_format("%s/%s", folder, name);
    bool ok = add_file(path, sample_count, fingerprint, error);
    free(path);
    return ok;
}

static int32_t count_matches(const char *pattern, struct dirent *const *names, int count)
{
    int32_t matches = 0;
    for (int i = 0; i < count; i++)
        matches += fnmatch(pattern, names[i]->d_name, FNM_PERIOD) == 0;
    return matches;
}

/* A trainer's other files, such as its optimizer's, count only where none has the usual name. A file that cannot be
 * read may be one that nobody needs, so it is left for the checkpoint's reader to complain of. */
static void add_weight_files(const char *folder, struct dirent *const *names, int count, uint64_t *fingerprint)
{
    const char *pattern = count_matches("model*.safetensors", names, count) ? "model*.safetensors" : "*.safetensors";
    int32_t sample_count = MAX(CHECKPOINT_SAMPLES / MAX(count_matches(pattern, names, count), 1), FILE_SAMPLES_MIN);
    for (int i = 0; i < count; i++)
        if (count_matches(pattern, &names[i], 1))
            add_file_in(folder, names[i]->d_name, sample_count, fingerprint, &(Error){0});
}

bool fingerprint_checkpoint(const char *path, uint64_t *fingerprint, Error *error)
{
    *fingerprint = 0;
    struct dirent **names;
    int count = scandir(path, &names, NULL, alphasort);
    if (count < 0 && errno == ENOTDIR)
        return add_file(path, CHECKPOINT_SAMPLES, fingerprint, error);
    if (count < 0)
        return error_set(error, ERROR_BAD_REQUEST, "Cannot open the folder %s: %s.", path, strerror(errno));
    add_weight_files(path, names, count, fingerprint);
    for (int i = 0; i < count; i++)
        free(names[i]);
    free(names);
    return true;
}

static bool has_file(const char *folder, const char *name)
{
    char *path = string_format("%s/%s", folder, name);
    bool exists = file_exists(path);
    free(path);
    return exists;
}

bool fingerprint_adapter(const char *folder, uint64_t *fingerprint, Error *error)
{
    *fingerprint = 0;
    if (!has_file(folder, ADAPTER_CONFIG_FILE))
        return error_set(error, ERROR_BAD_REQUEST, "%s is not a local folder that holds an " ADAPTER_CONFIG_FILE ".",
                         folder);
    if (!has_file(folder, ADAPTER_WEIGHTS_FILE) && has_file(folder, "adapter_model.bin"))
        return error_set(error, ERROR_UNSUPPORTED,
                         "%s holds adapter_model.bin, which is a Python pickle. Save the adapter as safetensors.",
                         folder);
    return add_file_in(folder, ADAPTER_CONFIG_FILE, EVERY_BYTE, fingerprint, error) &&
           add_file_in(folder, ADAPTER_WEIGHTS_FILE, EVERY_BYTE, fingerprint, error);
}
