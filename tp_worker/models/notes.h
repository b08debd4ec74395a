/* What the host tells the ops of kernels/encoder_ops.h about each row, and the inputs that a model has beside tokens.
 * A model records ops that read them, and tp_worker/feed/ fills them in. */
#pragma once

#include <stddef.h>

#include "kernels/program.h"

/* For a row of a step. Zeros suit a padding row. */
typedef struct {
    Range keys;       /* of its own sequence: rows without a pool, and positions with one */
    Range media_keys; /* the positions that hold the tower's keys */
    int32_t slot;
    int32_t place;    /* of its own keys in the pool */
    int32_t position; /* in the model's table */
    int32_t type;
    int32_t media_row; /* that stands in for its token, or INDEX_NONE */
    int32_t axes[POSITION_AXES];
} RowNote;

enum {
    CONVOLUTION_TAPS = 3,
};

/* For a row of a tower, in both of its stages. */
typedef struct {
    Range whole;
    Range window;
    int32_t position;
    int32_t axes[POSITION_AXES];
    int32_t place;
    int32_t input_taps[CONVOLUTION_TAPS];          /* the rows of the input that it is made of */
    int32_t taps[MERGE_SIDE_MAX * MERGE_SIDE_MAX]; /* in the second stage, those of the first */
} TowerNote;

/* Empty when zeroed. The tensors and tables have no memory until a Feeder gives them some. */
typedef struct {
    IndexTable *notes;  /* RowNotes; NULL for a model that needs none */
    Tensor *media_rows; /* for a model with images: those that the step's rows take */

    /* It runs by itself, on one image or one window of audio, and whole on every rank. Its forward pass has a row for
     * each patch or frame, and its head one for each token. */
    Program *tower;
    IndexTable *tower_notes;
    Tensor *tower_input;
    const Tensor *tower_output; /* NULL where it writes keys and values to the pool instead */
} ModelInputs;

#define NOTES_COLUMN(table, Note, field) ((Indices){table, (int32_t)(offsetof(Note, field) / sizeof(int32_t))})
#define ROW_NOTE(b, field) NOTES_COLUMN((b)->model->inputs.notes, RowNote, field)
#define TOWER_NOTE(b, field) NOTES_COLUMN((b)->model->inputs.tower_notes, TowerNote, field)
