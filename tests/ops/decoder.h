/* A small decoder with random weights, as one chain of ops whose layers share their buffers, and the same decoder in
 * double precision. */
#pragma once

#include "tests/ops/rig.h"

enum {
    DECODER_LAYERS = 2,
    DECODER_ROWS = 320,
    DECODER_SLOTS = 40,
    DECODER_LENGTH = 320,
    DECODER_VOCABULARY = 264,
};

typedef struct {
    Array *qkv, *qkv_bias, *query_norm, *key_norm, *kv, *output;
    Array *attention_norm, *mlp_norm, *gate_up, *down;
} DecoderLayer;

typedef struct {
    Rig *rig;
    ARRAY(Op) forward;
    Op head[2]; /* gives the logits, and draws nothing */
    Array *logits;

    AttentionSpec spec;
    Array *frequencies, *table, *final_norm, *unembedding;
    DecoderLayer layers[DECODER_LAYERS];
} Decoder;

/* Prepares the rig. Decoders of one head width and dtype have the same weights. */
void decoder_open(Decoder *decoder, Rig *rig, int32_t head_width, int32_t page_tokens);
int decoder_close(Decoder *decoder);

/* [length][DECODER_VOCABULARY], for the caller to free. */
double *decoder_reference_logits(const Decoder *decoder, const int32_t *tokens, int32_t length);
