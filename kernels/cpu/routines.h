/* The inner loops, which simd/ defines once and each level_*.c compiles for its instruction set. They run on the
 * calling thread, and their pointers need no alignment unless they say so. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/dtype.h"
#include "common/encoder_config.h"
#include "common/weight_format.h"
#include "kernels/pointwise.h"

enum {
    PACKED_ROWS_MULTIPLE = 12,    /* of every level's tile of rows */
    PACKED_COLUMNS_MULTIPLE = 32, /* of every level's step along a row */
    PANEL_OUTPUTS = 48,           /* the most that one call of `multiply` takes */
    ATTEND_QUERIES = 192,         /* the most that one call of `attend` takes */
    ATTEND_BLOCK_TOKENS = 64,
    ATTEND_WIDTH_MAX = 576, /* DeepSeek's latent, and its rotated key */
};

/* Some rows of packed inputs times some rows of a weight. */
typedef struct {
    const void *packed;
    int32_t rows;
    int32_t inputs;
    const void *weight;
    DType dtype;
    int32_t outputs;
    WeightFormat format;
} Panel;

typedef struct {
    const void *values;
    DType dtype;
    int32_t rows; /* a multiple of 4 */
    int32_t columns;
} Matrix;

/* One KV head of one sequence. */
typedef struct {
    const char *keys; /* in page 0 */
    const char *values;
    size_t page_bytes;
    const int32_t *pages;
    int32_t page_shift; /* log2(page_tokens) */
    int32_t width;
    DType dtype;
    float soft_cap; /* of its scores, or 0 */
    uint64_t path;  /* see guess_path.h; with one, all queries are at the position `path_end` */
    int32_t path_end;
} KvHead;

/* Bit i says whether a query sees the token at first_token + i, which is a multiple of ATTEND_BLOCK_TOKENS. */
typedef uint64_t Sieve(const void *context, int32_t first_token);

typedef struct {
    const float *query; /* already scaled */
    float *out;
    int32_t first_token; /* it sees these two and those between */
    int32_t last_token;
    const float *sink; /* a score with no value, or NULL */
    Sieve *sieve;      /* thins out those tokens, or is NULL */
    const void *sieve_context;
    uint64_t path; /* its row's, for cpu_attend_paths */
} Query;

/* A thread's working memory for `attend`, aligned to a cache line. The first four have rows as long as the head. */
typedef struct {
    float keys[ATTEND_WIDTH_MAX * ATTEND_BLOCK_TOKENS]; /* transposed */
    float values[ATTEND_BLOCK_TOKENS * ATTEND_WIDTH_MAX];
    float queries[ATTEND_QUERIES * ATTEND_WIDTH_MAX];
    float sums[ATTEND_QUERIES * ATTEND_WIDTH_MAX];
    float weight_sums[ATTEND_QUERIES][16]; /* lane by lane */
    float maxima[ATTEND_QUERIES];
    uint64_t seen[ATTEND_QUERIES]; /* a bit for each token of the block */
} AttendScratch;

typedef struct {
    int32_t count;
    double mass; /* the sum of exp(value) */
} Tail;

typedef struct {
    const char *name;

    /* to[i] += from[i] */
    void (*add)(float *to, const void *from, DType dtype, int32_t count);
    /* `out` may be `in`. */
    void (*rms_norm)(float *out, const float *in, const void *weight, DType dtype, float epsilon, int32_t count);
    /* out[i] = silu(gate[i]) * up[i] */
    void (*swiglu)(float *out, const float *gate, const float *up, int32_t count);
    void (*activate)(float *values, int32_t count, Nonlinearity function);
    /* Only a gated function heeds `up`. `out` may be `in`. */
    void (*pointwise)(float *out, const float *in, const float *up, Pointwise function, int32_t count);
    /* Rotates one head in place, and scales it. */
    void (*rotate)(float *head, const float *angles, float scale, int32_t width);

    /* Lays rows out for `multiply` by a weight of `dtype`, in the room of f32 rows padded to both multiples. */
    void (*pack)(void *packed, const float *in, int32_t rows, int32_t inputs, DType dtype);
    void (*multiply)(float (*out)[PANEL_OUTPUTS], const Panel *panel);
    /* A quantized weight takes inputs packed as for DTYPE_F32, and gives the bits that widen_row's values would in
     * that type. */
    void (*multiply_coded)(float (*out)[PANEL_OUTPUTS], const Panel *panel);
    void (*pack_in_order)(void *packed, const float *in, int32_t rows, int32_t inputs, const int32_t *order);
    /* The values of one row of a quantized weight. */
    void (*widen_row)(float *out, const void *row, WeightFormat format, int32_t columns);

    /* out = factors * matrix */
    void (*combine_rows)(float *out, const float *factors, const Matrix *matrix);
    /* out = matrix * in */
    void (*dot_rows)(float *out, const float *in, const Matrix *matrix);

    /* Reads no token before the queries' first or after their last. One that sees nothing gets zeros. `out` may be
     * `query`. */
    void (*attend)(const KvHead *head, const Query *queries, int32_t count, AttendScratch *scratch);

    /* Makes each logit (logit - largest) / temperature, or -infinity from NaN. False if that leaves none finite. */
    bool (*temper)(float *logits, int32_t count, float temperature);
    /* These three take tempered logits, and look only at those strictly above `floor`. */
    Tail (*measure_above)(const float *logits, int32_t count, float floor);
    int32_t (*next_above)(const float *logits, int32_t from, int32_t count, float floor); /* or `count` */
    int32_t (*draw_above)(const float *logits, int32_t count, float floor, uint64_t stream);
} Routines;

extern const Routines portable_routines;
extern const Routines avx2_routines;
extern const Routines avx512_routines;
