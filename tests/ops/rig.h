/* Runs short op lists on a backend, with a host copy of every tensor to check them against.
 *
 * Each program is run as `PROGRAM cpu|cuda [--quick] [TEST_PATTERN]`. "cpu" repeats the tests at every level that the
 * host has. A wrong value is printed and counted, and the test goes on to its other cases. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "common/arithmetic.h"
#include "common/memory.h"
#include "common/text.h"
#include "kernels/cpu/cpu_backend.h"

/* The state of every test. */
typedef struct {
    bool is_cuda;
    CpuLevel level;
    bool quick; /* a subset, for runs under a sanitizer */
} Device;

int run_op_tests(int argc, char **argv, const struct CMUnitTest *tests, size_t count);

typedef struct {
    Tensor tensor;
    int32_t first_row; /* the host copies leave out the rows before it, which are never touched */
    float *given;      /* what is sent; exact in the dtype */
    float *found;      /* what was fetched */
} Array;

typedef struct {
    const Device *device;
    Backend *backend;
    DType dtype;
    DType activation_dtype;
    Batch batch;
    char name[256];      /* of the case */
    char situation[128]; /* of the launch */
    int failures;
    int failures_here; /* in this situation */

    uint64_t random_state;
    void *staging;
    ARRAY(Array *) arrays;
    ARRAY(Text) guarded; /* device memory with guard bytes on both sides */
} Rig;

/* The same calls on another rig give the same random values. */
Rig *rig_open(const Device *device, BackendConfig config, const char *format, ...) PRINTF_LIKE(3);
/* Checks the guard bytes, and returns the number of failures. */
int rig_close(Rig *rig);

/* Arrays are declared first. Preparing gives them memory full of NaN, and makes the Batch. */
Array *rig_array(Rig *rig, DType dtype, int32_t rows, int32_t columns);
Normed rig_normed(Rig *rig, int32_t rows, int32_t width);
void rig_prepare(Rig *rig, OpList forward, OpList head, BatchLimits limits, int32_t page_count);

/* The size that the backend insists on, or else `wanted`. */
int32_t rig_page_tokens(const Rig *rig, int32_t wanted);

void *rig_allocate(Rig *rig, size_t bytes);
void rig_write(Rig *rig, const void *device, const void *host, size_t bytes);
void rig_read(Rig *rig, void *host, const void *device, size_t bytes);

/* NULL on a backend without graphs. */
Graph *rig_capture(Rig *rig, OpList ops, const Launch *launch);
/* Replays `graph`, or without one runs the ops, and waits. */
void rig_run(Rig *rig, OpList ops, const Launch *launch, Graph *graph);

uint32_t rig_random(Rig *rig, uint32_t limit);

/* Gives `given` bell-shaped values, and sends nothing. */
void array_randomize(Rig *rig, Array *array, float mean, float deviation);
/* Randomizes and sends all of it. */
void array_fill(Rig *rig, Array *array, float mean, float deviation);
/* Sends `real_rows` of `given`, then NaN up to `rows`. */
void array_send(Rig *rig, const Array *array, int32_t real_rows, int32_t rows);
void array_fetch(Rig *rig, Array *array, int32_t rows);

static inline const Tensor *tensor_of(const Array *array)
{
    return array ? &array->tensor : NULL;
}

/* All but the first may be called from any thread. NaN is close to nothing. */
void rig_situation(Rig *rig, const char *format, ...) PRINTF_LIKE(2);
void rig_fail(Rig *rig, const char *format, ...) PRINTF_LIKE(2);
void expect_close(Rig *rig, const char *what, size_t row, size_t column, double found, double expected, double error);
void expect_finite(Rig *rig, const char *what, const Array *array, int32_t rows);
void expect_same_bits(Rig *rig, const char *what, const float *found, const float *expected, size_t count);

/* Checking every `stride`-th of `count` results, each of which costs `cost` products, keeps a reference quick. The
 * stride shares no factor with `count`, so it visits rows and columns evenly. */
size_t rig_sample_stride(const Rig *rig, size_t count, size_t cost);
