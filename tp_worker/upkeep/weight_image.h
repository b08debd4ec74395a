/* A copy of a rank's block of weights in host memory, byte for byte as the device has it. */
#pragma once

#include "tp_worker/rank.h"

/* Empty when zeroed. */
typedef struct {
    char *bytes;
    size_t size;
} WeightImage;

/* Zeroed. It is refused if the host lacks the memory for one on each of its ranks. */
bool weight_image_allocate(WeightImage *image, const Rank *rank, Error *error);
void weight_image_release(WeightImage *image);

/* Loads a checkpoint into the image exactly as start-up would load it onto the device. Any thread may call it. */
bool weight_image_load(const WeightImage *image, const Rank *rank, const Checkpoint *checkpoint, Error *error);

/* No step may be in flight. A failure is the device's, and ends the worker. */
bool weight_image_upload(const WeightImage *image, const Rank *rank, Error *error);
bool weight_image_download(const WeightImage *image, const Rank *rank, Error *error);
