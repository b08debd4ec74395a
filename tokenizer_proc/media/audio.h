/* Recordings in memory, and reading them from any file that libsndfile knows. */
#pragma once

#include <stdint.h>

#include "common/error.h"
#include "common/memory.h"
#include "common/text.h"

enum {
    AUDIO_RATE = 16000,
    AUDIO_SAMPLES_MAX = 3600 * AUDIO_RATE,
};

/* One channel at AUDIO_RATE, from -1 to 1. */
typedef ARRAY(float) Samples;

/* Averages the channels. A recording that would give more than `samples_max` is ERROR_UNSUPPORTED. Release `samples`
 * whether or not it succeeds. */
bool audio_decode(Text file, size_t samples_max, Samples *samples, Error *error);

/* Where the window that begins at `start` should end, if it may hold `most` samples: at the end of the recording, or
 * else at the quietest moment of its last sixth, so that few words are cut. */
size_t audio_window_end(const Samples *samples, size_t start, size_t most);
