/* What a model has beyond a decoder of text: a bidirectional encoder, a way to pool rows into one vector, or a tower
 * that reads images or audio. All of it is zero for a plain decoder. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum {
    STRUCTURE_DECODER, /* with or without a tower for images */
    STRUCTURE_BERT,
    STRUCTURE_ROBERTA,
    STRUCTURE_WHISPER,
} Structure;

typedef enum {
    NONLINEARITY_GELU,
    NONLINEARITY_GELU_TANH, /* the approximation */
    NONLINEARITY_TANH,
} Nonlinearity;

typedef enum {
    POOLING_NONE, /* the model generates */
    POOLING_LAST,
    POOLING_FIRST,
    POOLING_MEAN,
    POOLING_MEAN_ROOT, /* the sum over the root of the count */
    POOLING_MAX,
} Pooling;

typedef enum {
    TOWER_NONE,
    TOWER_IDEFICS3,
    TOWER_QWEN,
    TOWER_WHISPER,
} TowerKind;

/* Pillow's numbers. */
typedef enum {
    FILTER_LANCZOS = 1,
    FILTER_BILINEAR = 2,
    FILTER_BICUBIC = 3,
} ResizeFilter;

enum {
    POSITION_AXES = 3, /* time, height and width */
    COLOUR_CHANNELS = 3,
    MERGE_SIDE_MAX = 5,
    RANGE_HEAD_WIDTH_MAX = 256,
    TOWER_LAYERS_MAX = 64,
    AUDIO_SPAN_MULTIPLE = 64,
};

/* A stack of transformer layers with layer norms. */
typedef struct {
    int32_t layer_count;
    int32_t width;
    int32_t mlp_width;
    int32_t heads;
    float norm_epsilon;
    Nonlinearity nonlinearity;
} StackConfig;

typedef struct {
    Pooling pooling;
    bool normalizes;
    bool lowercases;     /* texts, before the tokenizer has them */
    int32_t label_count; /* of a classifier; 0 for a model that embeds */
    bool applies_sigmoid;
} PoolingConfig;

typedef struct {
    int32_t token;      /* stands for an image's rows in a prompt */
    int32_t patch_side; /* in pixels */
    int32_t merge_side; /* a square of patches with this side makes one token */
    int32_t tokens_max; /* in one run of the tower */
    ResizeFilter filter;
    float means[COLOUR_CHANNELS]; /* a pixel becomes (value - mean) / deviation, with values up to 255 */
    float deviations[COLOUR_CHANNELS];

    /* Idefics3 cuts an image into square tiles. */
    int32_t tile_side;
    int32_t longest_side; /* that it is first scaled to */
    bool is_tiled;

    /* Qwen takes it whole. */
    int32_t pixels_min;
    int32_t pixels_max;
    int32_t frames;       /* a patch holds the image this many times */
    int32_t window_side;  /* in tokens */
    uint64_t full_layers; /* a bit for each layer that sees past its window */
    double rope_theta;
    int32_t text_sections[POSITION_AXES]; /* the decoder's frequencies for each axis */
} VisionConfig;

typedef struct {
    int32_t mel_bins;
    int32_t rows; /* that the tower makes of one window, from twice as many frames */
    /* The positions at the start of a prompt that hold their keys. They end on a page's edge, for the prefix cache. */
    int32_t span_tokens;
} AudioConfig;

typedef struct {
    Structure structure;
    StackConfig text;       /* BERT's layers, or those of Whisper's decoder */
    int32_t position_count; /* rows of their table of positions */
    int32_t type_count;
    int32_t padding_token; /* RoBERTa counts positions from one more than this */
    PoolingConfig pooling;

    bool has_unused_tower; /* as Gemma 3 does, which is served with text alone */
    TowerKind tower_kind;
    StackConfig tower;
    VisionConfig vision;
    AudioConfig audio;
} EncoderConfig;

/* Such a model reads each prompt in one step, and keeps no KV. */
static inline bool encoder_is_bidirectional(const EncoderConfig *config)
{
    return config->structure == STRUCTURE_BERT || config->structure == STRUCTURE_ROBERTA;
}

static inline bool encoder_reads_images(const EncoderConfig *config)
{
    return config->tower_kind == TOWER_IDEFICS3 || config->tower_kind == TOWER_QWEN;
}

static inline int32_t vision_token_side(const VisionConfig *vision)
{
    return vision->patch_side * vision->merge_side;
}
