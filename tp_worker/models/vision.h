/* The towers that turn an image into rows of the decoder's width: SigLIP's for Idefics3, and Qwen2.5-VL's own. */
#pragma once

#include "tp_worker/models/builder.h"

/* Comes before the decoder, whose embedding then takes the rows. */
void vision_record(Builder *b, const ModelConfig *config);

/* Qwen's decoder rotates by time, height and width. This replaces the `angles` that begin_step has made. */
void vision_rotate_by_axes(Builder *b, const ModelConfig *config, const float *frequencies, const Tensor *angles);
