/* Lays one image or one window of audio out as a tower's input and notes, on the host. */
#pragma once

#include "proto/request.pb-c.h"
#include "tp_worker/models/notes.h"

/* Zeroed at first, so that the input's padding is. */
typedef struct {
    Tensor input;
    TowerNote *notes;
} TowerStaging;

/* The rows of the tower's two stages. */
typedef struct {
    int32_t inputs;
    int32_t tokens;
} TowerRows;

/* The media must have been checked against the model. */
TowerRows tower_input_of_image(const TowerStaging *staging, const VisionConfig *vision, const Pb__Media *image);
/* It leaves TowerNote.place to the caller. */
TowerRows tower_input_of_audio(const TowerStaging *staging, const AudioConfig *audio, const Pb__Media *window);
