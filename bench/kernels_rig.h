/* What the cases of `sluice bench kernels` are built on. A rig is one opened backend with tensors of random values; it
 * times a list of ops in a graph and prints their rate beside the card's limit.
 *
 * A case repeats its op over enough copies of the data that no cache can hold them. The first failure sticks to the
 * rig and makes later calls do nothing, so a case checks once, when it closes the rig. */
#pragma once

#include "kernels/backend.h"

typedef struct {
    const char *device;
    BackendConfig backend;
    WeightFormat weight_format;
    const char *only;             /* run the cases whose names contain this; NULL for all */
    double peak_bytes_per_second; /* 0 takes the card's data sheet, where it is known */
    double peak_flops;
    int32_t *cases_run; /* each rig adds one */
} KernelSettings;

/* What one repeat of a case has to do at the least. */
typedef struct {
    double bytes;
    double flops;
} KernelWork;

typedef struct KernelRig KernelRig;

/* NULL when `settings` leave this case out. `name` is copied. */
KernelRig *kernel_rig_open(const KernelSettings *settings, const char *name);
/* Frees everything that the rig handed out, and reports its first failure. */
bool kernel_rig_close(KernelRig *rig, Error *error);

bool kernel_rig_is_sound(const KernelRig *rig);
const char *kernel_rig_device_name(const KernelRig *rig);
DType kernel_rig_activation_dtype(const KernelRig *rig);

/* How many repeats, each with `bytes` of its own data, defeat the caches and hide the cost of starting a graph. */
int32_t kernel_rig_repeats(double bytes);

/* Values are uniform between -magnitude and magnitude. */
const Tensor *kernel_rig_tensor(KernelRig *rig, DType dtype, int32_t rows, int32_t columns, float magnitude);
/* A product's weight, in the settings' format and dtype. */
const Tensor *kernel_rig_weight(KernelRig *rig, int32_t rows, int32_t columns);
/* What one of those takes for each value, without its scales. */
double kernel_rig_weight_bytes(const KernelRig *rig);
/* Device memory that holds a copy of `content`, or zeros if that is NULL. */
void *kernel_rig_memory(KernelRig *rig, const void *content, size_t bytes);

/* Runs `setup` once, then times `timed`, which holds `repeats` repeats, and prints the case's line. Call it once. */
void kernel_rig_measure(KernelRig *rig, OpList setup, OpList timed, int32_t repeats, const Launch *launch,
                        KernelWork work);

/* To time many lists on one rig: prepare once, with the largest ops. A time is the median of several samples. */
void kernel_rig_prepare(KernelRig *rig, OpList ops, const BatchLimits *limits);
double kernel_rig_time(KernelRig *rig, OpList ops, const Launch *launch);

/* The families of cases, one to a file. */
bool bench_attention_kernels(const KernelSettings *settings, Error *error);
bool bench_expert_kernels(const KernelSettings *settings, Error *error);
bool bench_linear_kernels(const KernelSettings *settings, Error *error);
