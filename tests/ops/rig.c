#include "tests/ops/rig.h"

#include <omp.h>
#include <stdio.h>
#include <string.h>

enum {
    EXIT_SKIPPED = 77,
    STAGING_BYTES = 4 << 20,
    GUARD_BYTES = 4 * TENSOR_ALIGNMENT,
    GUARD_BYTE = 0xff, /* NaN in every dtype, so reading a guard shows too */
    FAILURES_SHOWN_A_LAUNCH = 3,
    FAILURES_SHOWN_A_CASE = 24,
    CONVERT_RUN = 16384,
};

static Backend *open_backend(const Device *device, const BackendConfig *config, Error *error)
{
    return device->is_cuda ? backend_open("cuda", config, error) : cpu_backend_create_at(device->level, config, error);
}

static int run_on_device(Device *device, const struct CMUnitTest *tests, size_t count)
{
    Error error;
    Backend *backend = open_backend(device, &(BackendConfig){.dtype = DTYPE_BF16, .device_shares = 1}, &error);
    if (!backend) {
        printf("Not run: %s\n", error.message);
        return error.kind == ERROR_UNAVAILABLE ? EXIT_SKIPPED : EXIT_FAILURE;
    }
    printf("On %s\n", backend->info.name);
    backend->destroy(backend);

    struct CMUnitTest *bound = memory_copy(tests, count * sizeof *tests);
    for (size_t i = 0; i < count; i++)
        bound[i].initial_state = device;
    int failed = _cmocka_run_group_tests("ops", bound, count, NULL, NULL);
    free(bound);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}

int run_op_tests(int argc, char **argv, const struct CMUnitTest *tests, size_t count)
{
    if (argc < 2 || (strcmp(argv[1], "cpu") != 0 && strcmp(argv[1], "cuda") != 0)) {
        fprintf(stderr, "Usage: %s cpu|cuda [--quick] [TEST_PATTERN]\n", argv[0]);
        return EXIT_FAILURE;
    }
    Device device = {.is_cuda = strcmp(argv[1], "cuda") == 0};
    for (int i = 2; i < argc; i++) {
        if (strcmp(argv[i], "--quick") == 0)
            device.quick = true;
        else
            cmocka_set_test_filter(argv[i]);
    }
    omp_set_num_threads(device.is_cuda ? MIN(omp_get_max_threads(), 16) : 1);
    if (device.is_cuda)
        return run_on_device(&device, tests, count);
    bool failed = false;
    for (; device.level < CPU_LEVEL_COUNT; device.level++)
        failed |= run_on_device(&device, tests, count) == EXIT_FAILURE;
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}

/* A backend that has failed is good for nothing more, so this ends the test. */
static void require(const Rig *rig, bool succeeded, const Error *error)
{
    if (!succeeded)
        fail_msg("%s; %s: %s", rig->name, rig->situation, error->message);
}

Rig *rig_open(const Device *device, BackendConfig config, const char *format, ...)
{
    Rig *rig = NEW(Rig);
    int length = snprintf(rig->name, sizeof rig->name, "%s, ", dtype_name(config.dtype));
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(rig->name + length, sizeof rig->name - length, format, arguments);
    va_end(arguments);

    config.device_shares = 1;
    config.thread_count = config.thread_count ? config.thread_count : 3;
    Error error;
    rig->device = device;
    rig->backend = open_backend(device, &config, &error);
    require(rig, rig->backend, &error);
    CHECK(rig->backend);
    rig->dtype = config.dtype;
    rig->activation_dtype = rig->backend->info.activation_dtype;
    rig->staging = rig->backend->allocate_staging(rig->backend, STAGING_BYTES, &error);
    require(rig, rig->staging, &error);
    return rig;
}

static void check_guard(Rig *rig, size_t allocation, const char *side, const char *guard)
{
    unsigned char bytes[GUARD_BYTES];
    rig_read(rig, bytes, guard, sizeof bytes);
    for (size_t i = 0; i < sizeof bytes; i++) {
        if (bytes[i] != GUARD_BYTE) {
            rig_fail(rig, "byte %zu of the guard %s allocation %zu was overwritten", i, side, allocation);
            return;
        }
    }
}

int rig_close(Rig *rig)
{
    rig_situation(rig, "at the end");
    for (size_t i = 0; i < rig->guarded.count; i++) {
        check_guard(rig, i, "before", rig->guarded.items[i].bytes - GUARD_BYTES);
        check_guard(rig, i, "after", rig->guarded.items[i].bytes + rig->guarded.items[i].length);
    }
    for (size_t i = 0; i < rig->arrays.count; i++) {
        free(rig->arrays.items[i]->given);
        free(rig->arrays.items[i]->found);
        free(rig->arrays.items[i]);
    }
    int failures = rig->failures;
    rig->backend->destroy(rig->backend);
    free(rig->arrays.items);
    free(rig->guarded.items);
    free(rig);
    return failures;
}

static void send_staging(Rig *rig, const void *device, size_t bytes)
{
    Error error;
    require(rig, rig->backend->store(rig->backend, (void *)device, rig->staging, bytes, &error), &error);
}

static void fetch_staging(Rig *rig, const void *device, size_t bytes)
{
    Error error;
    Backend *backend = rig->backend;
    bool queued = backend->download(backend, rig->staging, device, ROUND_UP(bytes, 4), &error);
    require(rig, queued && backend_finish(backend, &error), &error);
}

static void poison(Rig *rig, const char *device, size_t bytes)
{
    memset(rig->staging, GUARD_BYTE, MIN(bytes, STAGING_BYTES));
    for (size_t done = 0; done < bytes; done += STAGING_BYTES)
        send_staging(rig, device + done, MIN(bytes - done, STAGING_BYTES));
}

void rig_write(Rig *rig, const void *device, const void *host, size_t bytes)
{
    for (size_t done = 0; done < bytes; done += STAGING_BYTES) {
        size_t count = MIN(bytes - done, STAGING_BYTES);
        memcpy(rig->staging, (const char *)host + done, count);
        send_staging(rig, (const char *)device + done, count);
    }
}

void rig_read(Rig *rig, void *host, const void *device, size_t bytes)
{
    CHECK(bytes <= STAGING_BYTES);
    if (bytes == 0)
        return;
    fetch_staging(rig, device, bytes);
    memcpy(host, rig->staging, bytes);
}

void *rig_allocate(Rig *rig, size_t bytes)
{
    Error error;
    bytes = ROUND_UP(bytes, 4);
    char *start = rig->backend->allocate(rig->backend, GUARD_BYTES + bytes + GUARD_BYTES, &error);
    require(rig, start, &error);
    poison(rig, start, GUARD_BYTES);
    poison(rig, start + GUARD_BYTES + bytes, GUARD_BYTES);
    array_push(&rig->guarded, (Text){start + GUARD_BYTES, bytes});
    return start + GUARD_BYTES;
}

Array *rig_array(Rig *rig, DType dtype, int32_t rows, int32_t columns)
{
    Array *array = NEW(Array);
    array->tensor = (Tensor){.dtype = dtype, .rows = rows, .columns = columns};
    array_push(&rig->arrays, array);
    return array;
}

Normed rig_normed(Rig *rig, int32_t rows, int32_t width)
{
    Array *values = rig_array(rig, rig->activation_dtype, rows, width);
    /* The epsilon is large enough that leaving it out shows. */
    return (Normed){tensor_of(values), tensor_of(rig_array(rig, DTYPE_F32, rows, NORM_PARTS)), 0.25f};
}

int32_t rig_page_tokens(const Rig *rig, int32_t wanted)
{
    return rig->backend->info.page_tokens ? rig->backend->info.page_tokens : wanted;
}

static void allocate_batch(Rig *rig, BatchLimits limits, size_t page_count)
{
    size_t slots = limits.slots, entries = slots * limits.pages_per_slot, row_bytes = limits.rows * sizeof(int32_t);
    size_t group_bytes = PREFIX_GROUPS_MAX * sizeof(PrefixGroup);
    Batch *batch = &rig->batch;
    batch->limits = limits;
    batch->input = rig_allocate(rig, sizeof(StepInput) + slots * sizeof(SequenceInput) + group_bytes + row_bytes +
                                         entries * sizeof(PageWrite));
    batch->page_table = rig_allocate(rig, entries * (limits.window_tokens ? 2 : 1) * sizeof(int32_t));
    batch->slot_length = rig_allocate(rig, slots * sizeof(int32_t));
    batch->slot_token = rig_allocate(rig, slots * sizeof(int32_t));
    batch->kv_tokens = rig_allocate(rig, page_count * limits.page_tokens * sizeof(int32_t));
    batch->counts = rig_allocate(rig, sizeof(BatchCounts));
    batch->sequences = rig_allocate(rig, slots * sizeof(Sequence));
    batch->prefix_groups = rig_allocate(rig, group_bytes);
    batch->row_token = rig_allocate(rig, row_bytes);
    batch->row_position = rig_allocate(rig, row_bytes);
    batch->row_kv_index = rig_allocate(rig, row_bytes);
}

static int32_t copied_rows(const Array *array)
{
    return array->tensor.rows - array->first_row;
}

void rig_prepare(Rig *rig, OpList forward, OpList head, BatchLimits limits, int32_t page_count)
{
    Error error;
    rig_situation(rig, "preparing");
    require(rig, rig->backend->prepare(rig->backend, forward, head, &limits, &error), &error);
    for (size_t i = 0; i < rig->arrays.count; i++) {
        Array *array = rig->arrays.items[i];
        array->tensor.data = rig_allocate(rig, tensor_bytes(&array->tensor));
        array->given = NEW_ARRAY(float, (size_t)copied_rows(array) * array->tensor.columns);
        array->found = NEW_ARRAY(float, (size_t)copied_rows(array) * array->tensor.columns);
        array_send(rig, array, 0, copied_rows(array));
    }
    allocate_batch(rig, limits, page_count);
}

Graph *rig_capture(Rig *rig, OpList ops, const Launch *launch)
{
    if (!rig->backend->capture)
        return NULL;
    Error error;
    Graph *graph = backend_capture_ops(rig->backend, ops, launch, &error);
    require(rig, graph, &error);
    return graph;
}

void rig_run(Rig *rig, OpList ops, const Launch *launch, Graph *graph)
{
    Error error;
    Backend *backend = rig->backend;
    bool queued = graph ? backend->replay(backend, graph, &error) : backend->run(backend, ops, launch, &error);
    require(rig, queued && backend_finish(backend, &error), &error);
}

static void convert(char *to, DType to_dtype, const char *from, DType from_dtype, size_t count)
{
#pragma omp parallel for if (count > CONVERT_RUN)
    for (size_t i = 0; i < count; i += CONVERT_RUN)
        dtype_convert(to + i * dtype_bytes(to_dtype), to_dtype, from + i * dtype_bytes(from_dtype), from_dtype,
                      MIN(CONVERT_RUN, count - i));
}

static char *first_copied_byte(const Array *array)
{
    return (char *)array->tensor.data + array->first_row * tensor_row_bytes(&array->tensor);
}

void array_send(Rig *rig, const Array *array, int32_t real_rows, int32_t rows)
{
    const Tensor *tensor = &array->tensor;
    size_t size = dtype_bytes(tensor->dtype), count = (size_t)real_rows * tensor->columns;
    for (size_t done = 0, run; done < count; done += run) {
        run = MIN(count - done, STAGING_BYTES / size);
        convert(rig->staging, tensor->dtype, (const char *)(array->given + done), DTYPE_F32, run);
        send_staging(rig, first_copied_byte(array) + done * size, run * size);
    }
    poison(rig, first_copied_byte(array) + count * size, (rows - real_rows) * tensor_row_bytes(tensor));
}

void array_fetch(Rig *rig, Array *array, int32_t rows)
{
    const Tensor *tensor = &array->tensor;
    size_t size = dtype_bytes(tensor->dtype), count = (size_t)rows * tensor->columns;
    for (size_t done = 0, run; done < count; done += run) {
        run = MIN(count - done, STAGING_BYTES / size);
        fetch_staging(rig, first_copied_byte(array) + done * size, run * size);
        convert((char *)(array->found + done), DTYPE_F32, rig->staging, tensor->dtype, run);
    }
}

uint32_t rig_random(Rig *rig, uint32_t limit)
{
    return (uint32_t)(sampling_mix(++rig->random_state) % limit);
}

void array_randomize(Rig *rig, Array *array, float mean, float deviation)
{
    /* Drawing from a pool spares the rounding of every value. */
    enum {
        POOL = 4096
    };
    float pool[POOL], narrow[POOL];
    for (int i = 0; i < POOL; i++) {
        float sum = -1.5f;
        for (int term = 0; term < 3; term++)
            sum += rig_random(rig, 1 << 24) * 0x1p-24f;
        pool[i] = mean + 2 * sum * deviation;
    }
    dtype_convert(narrow, array->tensor.dtype, pool, DTYPE_F32, POOL);
    dtype_convert(pool, DTYPE_F32, narrow, array->tensor.dtype, POOL);

    uint64_t stream = sampling_mix(++rig->random_state);
    size_t count = (size_t)copied_rows(array) * array->tensor.columns;
#pragma omp parallel for if (count > CONVERT_RUN)
    for (size_t i = 0; i < count; i++)
        array->given[i] = pool[sampling_mix(stream + i) % POOL];
}

void array_fill(Rig *rig, Array *array, float mean, float deviation)
{
    if (!array)
        return;
    array_randomize(rig, array, mean, deviation);
    array_send(rig, array, copied_rows(array), copied_rows(array));
}

void rig_situation(Rig *rig, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(rig->situation, sizeof rig->situation, format, arguments);
    va_end(arguments);
    rig->failures_here = 0;
}

void rig_fail(Rig *rig, const char *format, ...)
{
    if (__atomic_fetch_add(&rig->failures_here, 1, __ATOMIC_RELAXED) >= FAILURES_SHOWN_A_LAUNCH)
        return;
    if (__atomic_fetch_add(&rig->failures, 1, __ATOMIC_RELAXED) >= FAILURES_SHOWN_A_CASE)
        return;
    char message[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "WRONG %s; %s: %s\n", rig->name, rig->situation, message);
}

void expect_close(Rig *rig, const char *what, size_t row, size_t column, double found, double expected, double error)
{
    if (found != expected && !(isfinite(expected) && fabs(found - expected) <= error))
        rig_fail(rig, "%s[%zu][%zu] is %.9g, not %.9g within %.3g", what, row, column, found, expected, error);
}

void expect_finite(Rig *rig, const char *what, const Array *array, int32_t rows)
{
    size_t columns = array->tensor.columns, count = rows * columns;
#pragma omp parallel for if (count > CONVERT_RUN)
    for (size_t i = 0; i < count; i++)
        if (!isfinite(array->found[i]))
            rig_fail(rig, "%s[%zu][%zu] is %g", what, i / columns, i % columns, array->found[i]);
}

void expect_same_bits(Rig *rig, const char *what, const float *found, const float *expected, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (found[i] != expected[i] || signbit(found[i]) != signbit(expected[i]))
            rig_fail(rig, "%s[%zu] is %a, and was %a", what, i, found[i], expected[i]);
}

static size_t common_divisor(size_t a, size_t b)
{
    return b ? common_divisor(b, a % b) : a;
}

size_t rig_sample_stride(const Rig *rig, size_t count, size_t cost)
{
    size_t products = rig->device->is_cuda && !rig->device->quick ? 30000000 : 1500000;
    size_t stride = MAX(count * cost / products, 1);
    while (common_divisor(stride, count) > 1 && count > 0)
        stride++;
    return stride;
}
