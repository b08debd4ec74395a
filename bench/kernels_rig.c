#include "bench/kernels_rig.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "common/arena.h"
#include "common/arithmetic.h"
#include "common/memory.h"
#include "common/weight_codes.h"

enum {
    STAGING_BYTES = 4 << 20,
    REPEATS_MIN = 4,
    REPEATS_MAX = 64,
    SAMPLES = 5,
};

static const float WEIGHT_MAGNITUDE = 0.03f;
static const double ROTATED_BYTES = 1e9;
static const double SAMPLE_SECONDS = 0.005;

typedef struct {
    const char *name;
    double bytes_per_second;
    double flops; /* dense, at 16 bits */
} Card;

static const Card DATA_SHEETS[] = {
    {"H100 80GB HBM3", 3.35e12, 989e12},
    {"H200", 4.8e12, 989e12},
    {"A100-SXM4-80GB", 2.039e12, 312e12},
};

struct KernelRig {
    const KernelSettings *settings;
    const char *name;
    Arena arena;
    Backend *backend;
    void *staging;
    uint64_t random_state;
    bool is_sound;
    Error failure;
};

KernelRig *kernel_rig_open(const KernelSettings *settings, const char *name)
{
    if (settings->only && !strstr(name, settings->only))
        return NULL;
    ++*settings->cases_run;
    KernelRig *rig = NEW(KernelRig);
    rig->settings = settings;
    rig->name = arena_format(&rig->arena, "%s", name);
    rig->backend = backend_open(settings->device, &settings->backend, &rig->failure);
    if (rig->backend)
        rig->staging = rig->backend->allocate_staging(rig->backend, STAGING_BYTES, &rig->failure);
    rig->is_sound = rig->staging != NULL;
    return rig;
}

bool kernel_rig_close(KernelRig *rig, Error *error)
{
    bool is_sound = rig->is_sound;
    if (!is_sound) {
        *error = rig->failure;
        error_write_prefix(error, "%s", rig->name);
    }
    if (rig->backend)
        rig->backend->destroy(rig->backend);
    arena_release(&rig->arena);
    free(rig);
    return is_sound;
}

bool kernel_rig_is_sound(const KernelRig *rig)
{
    return rig->is_sound;
}

const char *kernel_rig_device_name(const KernelRig *rig)
{
    return rig->backend ? rig->backend->info.name : "";
}

DType kernel_rig_activation_dtype(const KernelRig *rig)
{
    return rig->backend ? rig->backend->info.activation_dtype : DTYPE_F32;
}

int32_t kernel_rig_repeats(double bytes)
{
    return (int32_t)fmax(REPEATS_MIN, fmin(REPEATS_MAX, ceil(ROTATED_BYTES / bytes)));
}

static char *allocate(KernelRig *rig, size_t bytes)
{
    char *memory = rig->is_sound ? rig->backend->allocate(rig->backend, bytes, &rig->failure) : NULL;
    rig->is_sound = memory != NULL;
    return memory;
}

/* With no `content`, what the staging memory holds is repeated. */
static void store(KernelRig *rig, char *device, const char *content, size_t bytes)
{
    for (size_t offset = 0; rig->is_sound && offset < bytes; offset += STAGING_BYTES) {
        size_t part = MIN(bytes - offset, (size_t)STAGING_BYTES);
        if (content)
            memcpy(rig->staging, content + offset, part);
        rig->is_sound = rig->backend->store(rig->backend, device + offset, rig->staging, part, &rig->failure);
    }
}

void *kernel_rig_memory(KernelRig *rig, const void *content, size_t bytes)
{
    char *memory = allocate(rig, bytes);
    if (content)
        store(rig, memory, content, bytes);
    return memory;
}

/* Zeros would flatter the tensor cores, which draw less power and so clock higher on them. */
static void draw_values(KernelRig *rig, float *values, size_t count, float magnitude)
{
    for (size_t i = 0; i < count; i++) {
        rig->random_state = rig->random_state * 6364136223846793005U + 1442695040888963407U;
        values[i] = magnitude * ((float)(rig->random_state >> 40) * 0x1p-23F - 1);
    }
}

static void stage_random_values(KernelRig *rig, DType dtype, float magnitude)
{
    float values[4096];
    draw_values(rig, values, COUNT_OF(values), magnitude);
    /* The period is an odd number of values, so that rows differ from each other. */
    size_t period_bytes = (COUNT_OF(values) - 3) * dtype_bytes(dtype);
    char *staging = rig->staging;
    dtype_convert(staging, dtype, values, DTYPE_F32, COUNT_OF(values));
    for (size_t offset = period_bytes; offset < STAGING_BYTES; offset += period_bytes)
        memcpy(staging + offset, staging, MIN(period_bytes, STAGING_BYTES - offset));
}

const Tensor *kernel_rig_tensor(KernelRig *rig, DType dtype, int32_t rows, int32_t columns, float magnitude)
{
    Tensor *tensor = ARENA_NEW(&rig->arena, Tensor);
    *tensor = (Tensor){.dtype = dtype, .rows = rows, .columns = columns};
    tensor->data = allocate(rig, tensor_bytes(tensor));
    if (tensor->data && magnitude > 0) {
        stage_random_values(rig, dtype, magnitude);
        store(rig, tensor->data, NULL, tensor_bytes(tensor));
    }
    return tensor;
}

/* Returns the bytes of the whole rows that the staging memory then holds. */
static size_t stage_coded_rows(KernelRig *rig, const Tensor *weight)
{
    enum {
        DISTINCT_ROWS = 7
    };
    const int32_t columns = weight->columns;
    const CodedRow layout = coded_row(weight->format, columns);
    const size_t row_bytes = (size_t)layout.bytes, rows = STAGING_BYTES / row_bytes;
    float *values = ARENA_ARRAY(&rig->arena, float, columns);
    LooseRow loose = {ARENA_ARRAY(&rig->arena, uint8_t, columns), ARENA_ARRAY(&rig->arena, float, layout.groups),
                      ARENA_ARRAY(&rig->arena, uint8_t, layout.groups)};
    char *row = rig->staging;
    for (size_t i = 0; i < rows; i++, row += row_bytes) {
        if (i >= DISTINCT_ROWS) {
            memcpy(row, row - DISTINCT_ROWS * row_bytes, row_bytes);
            continue;
        }
        draw_values(rig, values, (size_t)columns, WEIGHT_MAGNITUDE);
        loose_row_quantize(loose, weight->format, values, columns, 0);
        loose_row_pack(row, loose, weight->format, columns, columns);
    }
    return rows * row_bytes;
}

const Tensor *kernel_rig_weight(KernelRig *rig, int32_t rows, int32_t columns)
{
    const KernelSettings *settings = rig->settings;
    if (!settings->weight_format.code)
        return kernel_rig_tensor(rig, settings->backend.dtype, rows, columns, WEIGHT_MAGNITUDE);
    Tensor *weight = ARENA_NEW(&rig->arena, Tensor);
    *weight = (Tensor){NULL, settings->backend.dtype, rows, columns, settings->weight_format};
    const size_t bytes = tensor_bytes(weight);
    char *data = weight->data = allocate(rig, bytes);
    const size_t staged = data ? stage_coded_rows(rig, weight) : 0;
    for (size_t offset = 0; data && offset < bytes; offset += staged)
        store(rig, data + offset, NULL, MIN(staged, bytes - offset));
    return weight;
}

double kernel_rig_weight_bytes(const KernelRig *rig)
{
    const WeightCode code = rig->settings->weight_format.code;
    return code ? code_bits(code) / 8.0 : (double)dtype_bytes(rig->settings->backend.dtype);
}

void kernel_rig_prepare(KernelRig *rig, OpList ops, const BatchLimits *limits)
{
    rig->is_sound = rig->is_sound && rig->backend->prepare(rig->backend, ops, (OpList){0}, limits, &rig->failure);
}

static void prepare(KernelRig *rig, OpList setup, OpList timed, const BatchLimits *limits)
{
    Op *ops = ARENA_ARRAY(&rig->arena, Op, setup.count + timed.count);
    for (size_t i = 0; i < setup.count + timed.count; i++)
        ops[i] = i < setup.count ? setup.items[i] : timed.items[i - setup.count];
    kernel_rig_prepare(rig, (OpList){ops, setup.count + timed.count}, limits);
}

/* The seconds that one pass over `ops` takes, out of `passes` in a row. */
static double time_passes(KernelRig *rig, OpList ops, Graph *graph, const Launch *launch, int32_t passes)
{
    Backend *backend = rig->backend;
    Error *error = &rig->failure;
    bool is_sound = rig->is_sound && backend->place_fence(backend, 0, error);
    for (int32_t i = 0; is_sound && i < passes; i++)
        is_sound = graph ? backend->replay(backend, graph, error) : backend->run(backend, ops, launch, error);
    rig->is_sound = is_sound && backend->place_fence(backend, 1, error) && backend_finish(backend, error);
    return rig->is_sound ? backend->seconds_between(backend, 0, 1) / passes : INFINITY;
}

static int compare_seconds(const void *first, const void *second)
{
    double a = *(const double *)first, b = *(const double *)second;
    return (a > b) - (a < b);
}

double kernel_rig_time(KernelRig *rig, OpList ops, const Launch *launch)
{
    Graph *graph = NULL;
    if (rig->is_sound && rig->backend->capture) {
        graph = backend_capture_ops(rig->backend, ops, launch, &rig->failure);
        rig->is_sound = graph != NULL;
    }
    time_passes(rig, ops, graph, launch, 1);
    int32_t passes = 1 + (int32_t)fmin(1000, SAMPLE_SECONDS / time_passes(rig, ops, graph, launch, 1));
    double samples[SAMPLES];
    for (size_t i = 0; i < SAMPLES; i++)
        samples[i] = time_passes(rig, ops, graph, launch, passes);
    qsort(samples, SAMPLES, sizeof samples[0], compare_seconds);
    return samples[SAMPLES / 2];
}

static Card card_limits(const KernelRig *rig)
{
    Card card = {0};
    for (size_t i = 0; i < COUNT_OF(DATA_SHEETS); i++)
        if (strstr(rig->backend->info.name, DATA_SHEETS[i].name))
            card = DATA_SHEETS[i];
    if (rig->settings->peak_bytes_per_second > 0)
        card.bytes_per_second = rig->settings->peak_bytes_per_second;
    if (rig->settings->peak_flops > 0)
        card.flops = rig->settings->peak_flops;
    return card;
}

static void print_line(const KernelRig *rig, KernelWork work, double seconds)
{
    Card card = card_limits(rig);
    double bytes_per_second = work.bytes / seconds, flops = work.flops / seconds;
    double memory_share = card.bytes_per_second > 0 ? bytes_per_second / card.bytes_per_second : 0;
    double compute_share = card.flops > 0 ? flops / card.flops : 0;
    if (*rig->settings->cases_run == 1)
        printf("%s\n%-48s %10s %8s %8s  %s\n", rig->backend->info.name, "case", "us", "GB/s", "TFLOP/s",
               "share of the limit");
    printf("%-48s %10.2f %8.0f %8.1f", rig->name, seconds * 1e6, bytes_per_second / 1e9, flops / 1e12);
    if (compute_share > memory_share)
        printf("  %3.0f%% of %.0f TFLOP/s", compute_share * 100, card.flops / 1e12);
    else if (memory_share > 0)
        printf("  %3.0f%% of %.0f GB/s", memory_share * 100, card.bytes_per_second / 1e9);
    printf("\n");
    fflush(stdout);
}

void kernel_rig_measure(KernelRig *rig, OpList setup, OpList timed, int32_t repeats, const Launch *launch,
                        KernelWork work)
{
    prepare(rig, setup, timed, &launch->batch->limits);
    rig->is_sound = rig->is_sound && rig->backend->run(rig->backend, setup, launch, &rig->failure);
    double seconds = kernel_rig_time(rig, timed, launch) / repeats;
    if (rig->is_sound)
        print_line(rig, work, seconds);
}
