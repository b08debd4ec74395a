#include "tokenizer_proc/media/spectrogram.h"

#include <kiss_fftr.h>
#include <math.h>

#include "common/arithmetic.h"
#include "tokenizer_proc/media/audio.h"

#define POWER_FLOOR 1e-10
#define DECADES_KEPT 8 /* below the loudest value */

/* Slaney's scale is linear up to 1 kHz, and logarithmic from there. */
#define KNEE_HERTZ 1000.0
#define KNEE_MELS 15.0
#define MELS_PER_LOG (27 / log(6.4))

enum {
    FRAME_SAMPLES = 400,
    FREQUENCIES = FRAME_SAMPLES / 2 + 1,
};

/* A triangle of unit area. */
typedef struct {
    int32_t first;
    int32_t end;
    double weights[FREQUENCIES];
} Filter;

static double hertz_of(double mels)
{
    return mels < KNEE_MELS ? mels * KNEE_HERTZ / KNEE_MELS : KNEE_HERTZ * exp((mels - KNEE_MELS) / MELS_PER_LOG);
}

static Filter *make_filters(int32_t bins)
{
    double step = (KNEE_MELS + log(AUDIO_RATE / 2.0 / KNEE_HERTZ) * MELS_PER_LOG) / (bins + 1);
    Filter *filters = NEW_ARRAY(Filter, bins);
    for (int32_t bin = 0; bin < bins; bin++) {
        double low = hertz_of(bin * step), peak = hertz_of((bin + 1) * step), high = hertz_of((bin + 2) * step);
        double spacing = (double)AUDIO_RATE / FRAME_SAMPLES;
        Filter *filter = &filters[bin];
        filter->first = (int32_t)ceil(low / spacing);
        filter->end = MIN((int32_t)ceil(high / spacing), FREQUENCIES);
        for (int32_t i = filter->first; i < filter->end; i++)
            filter->weights[i] =
                fmin((i * spacing - low) / (peak - low), (high - i * spacing) / (high - peak)) * 2 / (high - low);
    }
    return filters;
}

/* Frames are centred, so the first and last ones reach past the ends, where the sound is mirrored. */
static float sample_at(const float *samples, int64_t count, int64_t padded_count, int64_t index)
{
    index = index < 0 ? -index : index >= padded_count ? 2 * (padded_count - 1) - index : index;
    return index < count ? samples[index] : 0;
}

static float filter_level(const Filter *filter, const kiss_fft_cpx *spectrum)
{
    double power = 0;
    for (int32_t i = filter->first; i < filter->end; i++)
        power += filter->weights[i] * ((double)spectrum[i].r * spectrum[i].r + (double)spectrum[i].i * spectrum[i].i);
    return (float)log10(fmax(power, POWER_FLOOR));
}

void spectrogram_make(const float *samples, size_t count, int32_t frames, int32_t bins, float *out)
{
    Filter *filters = make_filters(bins);
    kiss_fftr_cfg transform = kiss_fftr_alloc(FRAME_SAMPLES, 0, NULL, NULL);
    CHECK(transform);
    float hann[FRAME_SAMPLES], loudest = -INFINITY, *level = out;
    for (int i = 0; i < FRAME_SAMPLES; i++)
        hann[i] = (float)(0.5 - 0.5 * cos(2 * M_PI * i / FRAME_SAMPLES));
    for (int64_t frame = 0; frame < frames; frame++) {
        float piece[FRAME_SAMPLES];
        kiss_fft_cpx spectrum[FREQUENCIES];
        for (int i = 0; i < FRAME_SAMPLES; i++)
            piece[i] = hann[i] * sample_at(samples, (int64_t)count, (int64_t)frames * SPECTROGRAM_HOP,
                                           frame * SPECTROGRAM_HOP + i - FRAME_SAMPLES / 2);
        kiss_fftr(transform, piece, spectrum);
        for (int32_t bin = 0; bin < bins; bin++, level++) {
            *level = filter_level(&filters[bin], spectrum);
            loudest = fmaxf(loudest, *level);
        }
    }
    for (size_t i = 0; i < (size_t)frames * bins; i++)
        out[i] = (fmaxf(out[i], loudest - DECADES_KEPT) + 4) / 4;
    kiss_fftr_free(transform);
    free(filters);
}
