#include "tp_worker/weights/loader.h"

#include <pthread.h>
#include <stdatomic.h>

#include "common/arithmetic.h"
#include "tp_worker/weights/formats.h"
#include "tp_worker/weights/recode.h"
#include "tp_worker/weights/slice_reader.h"

enum {
    READERS_MAX = 12,
    PIECE_BYTES = 8 << 20,
    PIECES_PER_READER_MIN = 4, /* fewer would not repay pinning its buffer */
    NOISE_SHIFTS = 4093,       /* random pieces start at this many places in the noise, so that they differ */
    STAGING_BYTES = PIECE_BYTES + 4 * 4096,
};

/* Whole rows of one slice. */
typedef struct {
    size_t slice;
    Span rows; /* counted within the slice */
} Piece;

typedef struct {
    Loader *loader;
    pthread_t thread;
    char *staging;
    char *unconverted; /* made on first need */
    bool has_noise;    /* in `staging` */
    Error error;
} Reader;

struct Loader {
    Backend *backend;
    const Manifest *manifest;
    const Checkpoint *checkpoint;
    ARRAY(Piece) pieces;
    atomic_size_t next_piece;
    atomic_bool is_stopped;
    char *staging;
    Reader readers[READERS_MAX];
    int32_t reader_count;
};

static size_t target_row_bytes(const WeightSlice *slice)
{
    return (size_t)slice->target_columns * dtype_bytes(slice->target->dtype);
}

static bool needs_recoding(const Loader *loader, size_t slice)
{
    return loader->manifest->slices.items[slice].target->format.code ||
           (loader->checkpoint && checkpoint_packed_source(loader->checkpoint, slice));
}

static void cut_pieces(Loader *loader)
{
    for (size_t i = 0; i < loader->manifest->slices.count; i++) {
        const WeightSlice *slice = &loader->manifest->slices.items[i];
        if (slice->is_optional_scale && !(loader->checkpoint && checkpoint_source(loader->checkpoint, i)))
            continue;
        /* A scale may depend on all the rows. */
        int32_t piece_rows =
            needs_recoding(loader, i) ? slice->stored_rows : (int32_t)(PIECE_BYTES / target_row_bytes(slice));
        CHECK(piece_rows > 0);
        for (int32_t first = 0; slice->columns.count > 0 && first < slice->rows.count; first += piece_rows)
            array_push(&loader->pieces, (Piece){i, {first, MIN(piece_rows, slice->rows.count - first)}});
    }
}

static bool stage_piece(Reader *reader, const WeightSlice *slice, const Piece *piece)
{
    const StoredTensor *source = checkpoint_source(reader->loader->checkpoint, piece->slice);
    if (source->dtype == slice->target->dtype)
        return slice_read_rows(slice, source, piece->rows, reader->staging, &reader->error);
    if (!reader->unconverted)
        reader->unconverted = memory_allocate(2, PIECE_BYTES);
    if (!slice_read_rows(slice, source, piece->rows, reader->unconverted, &reader->error))
        return false;
    dtype_convert(reader->staging, slice->target->dtype, reader->unconverted, source->dtype,
                  (size_t)piece->rows.count * slice->target_columns);
    return true;
}

static void add_one(char *values, DType dtype, int32_t count)
{
    for (char *stored = values; stored < values + count * dtype_bytes(dtype); stored += dtype_bytes(dtype)) {
        float value;
        dtype_convert(&value, DTYPE_F32, stored, dtype, 1);
        value += 1;
        dtype_convert(stored, dtype, &value, DTYPE_F32, 1);
    }
}

static void stage_noise(Reader *reader, DType dtype)
{
    float values[1024];
    size_t batch_bytes = COUNT_OF(values) * dtype_bytes(dtype);
    for (size_t offset = 0; offset < STAGING_BYTES; offset += batch_bytes) {
        for (size_t i = 0; i < COUNT_OF(values); i++)
            values[i] = random_weight(offset + i);
        dtype_convert(reader->staging + offset, dtype, values, DTYPE_F32, COUNT_OF(values));
    }
    reader->has_noise = true;
}

static bool recode_piece(Reader *reader, size_t slice)
{
    const Loader *loader = reader->loader;
    Recoding recoding = {loader->backend, reader->staging, PIECE_BYTES, &loader->manifest->quantization,
                         .slice = &loader->manifest->slices.items[slice]};
    if (loader->checkpoint) {
        recoding.plain = checkpoint_source(loader->checkpoint, slice);
        recoding.packed = checkpoint_packed_source(loader->checkpoint, slice);
    }
    reader->has_noise = false;
    return recode_slice(&recoding, &reader->error);
}

static bool load_piece(Reader *reader, size_t index)
{
    Loader *loader = reader->loader;
    const Piece *piece = &loader->pieces.items[index];
    const WeightSlice *slice = &loader->manifest->slices.items[piece->slice];
    if (needs_recoding(loader, piece->slice))
        return recode_piece(reader, piece->slice);
    if (!loader->checkpoint && !reader->has_noise)
        stage_noise(reader, loader->manifest->slices.items[0].target->dtype);
    if (loader->checkpoint && !stage_piece(reader, slice, piece))
        return false;
    if (loader->checkpoint && slice->adds_one)
        add_one(reader->staging, slice->target->dtype, piece->rows.count * slice->target_columns);
    const char *values = reader->staging + (loader->checkpoint ? 0 : index % NOISE_SHIFTS * 4);
    size_t row_bytes = target_row_bytes(slice);
    char *target = (char *)slice->target->data + (size_t)(slice->target_row + piece->rows.first) * row_bytes;
    return loader->backend->store(loader->backend, target, values, piece->rows.count * row_bytes, &reader->error);
}

static void *read_pieces(void *argument)
{
    Reader *reader = argument;
    Loader *loader = reader->loader;
    while (!loader->is_stopped) {
        size_t index = loader->next_piece++;
        if (index >= loader->pieces.count)
            break;
        if (!load_piece(reader, index))
            loader->is_stopped = true;
    }
    return NULL;
}

static bool store_constants(Loader *loader, Error *error)
{
    for (size_t i = 0; i < loader->manifest->weights.count; i++) {
        const Weight *weight = &loader->manifest->weights.items[i];
        if (!weight->constant)
            continue;
        size_t bytes = tensor_bytes(weight->tensor);
        CHECK(bytes <= STAGING_BYTES);
        memcpy(loader->staging, weight->constant, bytes);
        if (!loader->backend->store(loader->backend, weight->tensor->data, loader->staging, bytes, error))
            return false;
    }
    return true;
}

static bool start_readers(Loader *loader, int32_t count, Error *error)
{
    for (; loader->reader_count < count; loader->reader_count++) {
        Reader *reader = &loader->readers[loader->reader_count];
        *reader = (Reader){.loader = loader, .staging = loader->staging + (size_t)loader->reader_count * STAGING_BYTES};
        int failure = pthread_create(&reader->thread, NULL, read_pieces, reader);
        if (failure)
            return error_set(error, ERROR_SYSTEM, "Cannot start a thread to load weights: %s.", strerror(failure));
    }
    return true;
}

Loader *loader_start(Backend *backend, const Manifest *manifest, const Checkpoint *checkpoint, int32_t core_count,
                     Error *error)
{
    if (!formats_check_split(manifest, error))
        return NULL;
    Loader *loader = NEW(Loader);
    loader->backend = backend;
    loader->manifest = manifest;
    loader->checkpoint = checkpoint;
    cut_pieces(loader);

    size_t useful_readers = DIVIDE_UP(manifest_bytes(manifest), (size_t)PIECES_PER_READER_MIN * PIECE_BYTES);
    int32_t count = (int32_t)MIN(useful_readers, READERS_MAX);
    count = MIN(count, MAX(core_count, 2));
    loader->staging = backend->allocate_staging(backend, (size_t)count * STAGING_BYTES, error);
    if (loader->staging && store_constants(loader, error) && start_readers(loader, count, error))
        return loader;
    loader_cancel(loader);
    return NULL;
}

bool loader_finish(Loader *loader, Error *error)
{
    bool ok = true;
    for (int32_t i = 0; i < loader->reader_count; i++) {
        Reader *reader = &loader->readers[i];
        pthread_join(reader->thread, NULL);
        free(reader->unconverted);
        if (ok && reader->error.kind != ERROR_NONE) {
            *error = reader->error;
            ok = false;
        }
    }
    if (loader->staging)
        loader->backend->release(loader->backend, loader->staging);
    free(loader->pieces.items);
    free(loader);
    return ok;
}

void loader_cancel(Loader *loader)
{
    if (!loader)
        return;
    loader->is_stopped = true;
    loader_finish(loader, &(Error){0});
}
