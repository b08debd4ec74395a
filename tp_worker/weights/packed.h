/* A quantized matrix as a checkpoint stores it: the tensors that stand in for NAME.weight, for N outputs, K inputs and
 * G groups in a row. Packed words are int32, filled from the low bits up. */
#pragma once

#include "tp_worker/weights/manifest.h"
#include "tp_worker/weights/safetensors.h"

typedef enum {
    PACKING_NONE,
    PACKING_ROWS, /* codes [N][K], two to a byte if of 4 bits; scales [blocks of rows][G] */
    /* compressed-tensors: the same in words, with half the range added to each code; zeros [N / 8][G] */
    PACKING_OFFSET_ROWS,
    PACKING_AWQ,  /* codes [K][N / 8] and zeros [G][N / 8], as outputs 0 2 4 6 1 3 5 7; scales [G][N] */
    PACKING_GPTQ, /* codes [K / word][N], zeros [G][N / word] and scales [G][N] */
} Packing;

typedef struct {
    Packing packing;
    WeightFormat format; /* with no order */
    int32_t rows;
    int32_t columns;
    int32_t scale_rows;  /* so many share a scale */
    uint8_t zero_addend; /* the first GPTQ format stores each zero one too low */
    const StoredTensor *codes;
    const StoredTensor *scales;
    const StoredTensor *zeros;  /* or NULL */
    const StoredTensor *groups; /* the group of each column; NULL where they simply follow each other */
    uint64_t order_digest;      /* of `groups`; 0 without them, or if sorting them leaves groups of unequal size */
} PackedMatrix;

/* Finds a stored tensor by name, and marks it as wanted. */
typedef struct {
    const StoredTensor *(*claim)(void *context, const char *name);
    void *context;
} TensorFinder;

/* Leaves PACKING_NONE if the slice's matrix is not stored quantized. Otherwise checks all its shapes. */
bool packed_find(PackedMatrix *matrix, const WeightSlice *slice, const QuantizationConfig *config, TensorFinder finder,
                 Error *error);

static inline int32_t packed_group_count(const PackedMatrix *matrix)
{
    return coded_row(matrix->format, matrix->columns).groups;
}

/* The group of each column, checked; to be freed. */
int32_t *packed_read_groups(const PackedMatrix *matrix, Error *error);
