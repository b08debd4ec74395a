/* Whisper's log-mel spectrogram. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    SPECTROGRAM_HOP = 160, /* samples from one frame to the next */
};

/* Fills out[frames][bins]. Silence follows the `count` samples, up to frames * SPECTROGRAM_HOP. */
void spectrogram_make(const float *samples, size_t count, int32_t frames, int32_t bins, float *out);
