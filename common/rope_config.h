/* A model's rotary position embedding, from either layout of config.json: `rope_theta` beside `rope_scaling`, or the
 * single `rope_parameters` of Transformers 5. */
#pragma once

#include <stdint.h>

#include "common/error.h"
#include "common/json.h"

typedef enum {
    ROPE_DEFAULT,
    ROPE_LINEAR,
    ROPE_DYNAMIC,
    ROPE_LLAMA3,
    ROPE_YARN,
    ROPE_LONGROPE,
} RopeKind;

enum {
    HEAD_WIDTH_MAX = 512,
};

typedef struct {
    RopeKind kind;
    double theta;
    double factor;
    int32_t original_tokens; /* the length that the model was trained at before scaling */
    int32_t default_tokens;  /* the context length to serve unless told otherwise */
    int32_t longest_tokens;  /* the furthest that the scaling reaches */
    double amplitude;        /* of the cosines and sines */

    double
        all_dimensions_amplitude; /* yarn's mscale_all_dim, which latent attention applies to whole queries and keys */

    double low_frequency_factor; /* llama3 */
    double high_frequency_factor;

    double beta_fast; /* yarn */
    double beta_slow;
    bool truncates;

    float short_factors[HEAD_WIDTH_MAX / 2]; /* longrope */
    float long_factors[HEAD_WIDTH_MAX / 2];
} RopeConfig;

/* Where config.json keeps one embedding's settings. The old layout's `scaling` goes before the new one's `parameters`.
 */
typedef struct {
    const Json *model; /* the whole file */
    const char *theta_key;
    const Json *scaling;
    const Json *parameters;
} RopeSource;

/* `trained_tokens` is max_position_embeddings. `rope->theta` holds the family's default, or 0 for the usual one. */
bool rope_config_read(RopeConfig *rope, RopeSource source, int32_t head_width, int32_t trained_tokens, Error *error);

/* Fills head_width / 2 frequencies, in radians a position. The dynamic and longrope kinds depend on the length of the
 * sequence. Cached keys cannot, so every sequence is treated as one of `context_tokens`. */
void rope_frequencies(const RopeConfig *rope, int32_t head_width, int32_t context_tokens, float *frequencies);
