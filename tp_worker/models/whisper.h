/* Whisper. Its tower leaves each decoder layer's keys and values for the audio in that layer's pool, at the positions
 * that the prompt begins with. So they are paged, cached and freed like any others. */
#pragma once

#include "tp_worker/models/builder.h"

void whisper_record(Builder *b, const ModelConfig *config);
