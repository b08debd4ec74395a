#include "tokenizer_proc/media/audio.h"

#include <math.h>
#include <sndfile.h>
#include <soxr.h>
#include <stdio.h>

#include "common/arithmetic.h"

enum {
    BLOCK_FRAMES = 4096,
    RATE_MIN = 1000,
    RATE_MAX = 768000,
    CHANNELS_MAX = 64,
    VALUES_MAX = 1 << 30, /* over all channels: an hour of six at 48 kHz */
    PAUSE_SAMPLES = AUDIO_RATE / 10,
};

typedef struct {
    Text file;
    sf_count_t at;
} Cursor;

static sf_count_t cursor_length(void *context)
{
    return (sf_count_t)((Cursor *)context)->file.length;
}

static sf_count_t cursor_tell(void *context)
{
    return ((Cursor *)context)->at;
}

static sf_count_t cursor_seek(sf_count_t offset, int whence, void *context)
{
    Cursor *cursor = context;
    sf_count_t length = cursor_length(cursor), origin = whence == SEEK_SET   ? 0
                                                        : whence == SEEK_CUR ? cursor->at
                                                                             : length;
    cursor->at = origin + MAX(MIN(offset, length - origin), -origin);
    return cursor->at;
}

static sf_count_t cursor_read(void *out, sf_count_t count, void *context)
{
    Cursor *cursor = context;
    count = MAX(MIN(count, cursor_length(cursor) - cursor->at), 0);
    memcpy(out, cursor->file.bytes + cursor->at, (size_t)count);
    cursor->at += count;
    return count;
}

static bool mix_channels(float *block, size_t frames, int channels)
{
    for (size_t frame = 0; frame < frames; frame++) {
        float sum = 0;
        for (int channel = 0; channel < channels; channel++)
            sum += block[frame * channels + channel];
        block[frame] = sum / (float)channels;
        if (!(fabsf(block[frame]) <= 1e6f))
            return false;
    }
    return true;
}

/* With no `block`, takes what the resampler still holds. */
static void append_resampled(soxr_t resampler, const float *block, size_t frames, Samples *samples)
{
    for (size_t used = 0, made = 1; made > 0 || frames > 0; frames -= used) {
        array_reserve(samples, samples->count + BLOCK_FRAMES);
        CHECK(!soxr_process(resampler, block, frames, &used, samples->items + samples->count, BLOCK_FRAMES, &made));
        samples->count += made;
        block = block ? block + used : NULL;
    }
}

/* Silence compresses to almost nothing, so a file's size does not bound the work of decoding it. */
static bool check_length(const SF_INFO *info, sf_count_t frames, size_t samples_max, Error *error)
{
    if (frames > (sf_count_t)samples_max * info->samplerate / AUDIO_RATE)
        return error_set(error, ERROR_UNSUPPORTED, "It is longer than the limit of %g seconds.",
                         (double)samples_max / AUDIO_RATE);
    return frames * info->channels <= VALUES_MAX ||
           error_set(error, ERROR_BAD_REQUEST,
                     "Its %d channels at %d Hz hold more than %d samples. Mix it down, or lower its rate.",
                     info->channels, info->samplerate, VALUES_MAX);
}

/* An MP3 file's is only estimated. */
static bool states_length(const SF_INFO *info)
{
    int kind = info->format & SF_FORMAT_TYPEMASK;
    return info->frames != SF_COUNT_MAX && (kind == SF_FORMAT_WAV || kind == SF_FORMAT_FLAC || kind == SF_FORMAT_OGG);
}

static bool check_header(const SF_INFO *info, size_t samples_max, Error *error)
{
    if (info->samplerate < RATE_MIN || info->samplerate > RATE_MAX || info->channels > CHANNELS_MAX)
        return error_set(error, ERROR_BAD_REQUEST,
                         "It has %d channels at %d Hz; up to %d at %d to %d Hz are supported.", info->channels,
                         info->samplerate, CHANNELS_MAX, RATE_MIN, RATE_MAX);
    return !states_length(info) || check_length(info, info->frames, samples_max, error);
}

static bool read_samples(SNDFILE *sound, const SF_INFO *info, size_t samples_max, Samples *samples, Error *error)
{
    soxr_t resampler = soxr_create(info->samplerate, AUDIO_RATE, 1, NULL, NULL, NULL, NULL);
    CHECK(resampler);
    float *block = NEW_ARRAY(float, (size_t)BLOCK_FRAMES * info->channels);
    bool ok = true;
    for (sf_count_t frames, total = 0; ok && (frames = sf_readf_float(sound, block, BLOCK_FRAMES)) > 0;) {
        total += frames;
        if (!check_length(info, total, samples_max, error))
            ok = false;
        else if (!mix_channels(block, (size_t)frames, info->channels))
            ok = error_set(error, ERROR_BAD_REQUEST, "It has samples that are far out of range, or not numbers.");
        else
            append_resampled(resampler, block, (size_t)frames, samples);
    }
    append_resampled(resampler, NULL, 0, samples);
    free(block);
    soxr_delete(resampler);
    if (ok && sf_error(sound))
        return error_set(error, ERROR_BAD_REQUEST, "It is damaged: %s", sf_strerror(sound));
    return ok && (samples->count > 0 || error_set(error, ERROR_BAD_REQUEST, "It holds no sound."));
}

bool audio_decode(Text file, size_t samples_max, Samples *samples, Error *error)
{
    SF_VIRTUAL_IO io = {.get_filelen = cursor_length, .seek = cursor_seek, .read = cursor_read, .tell = cursor_tell};
    Cursor cursor = {file, 0};
    SF_INFO info = {0};
    SNDFILE *sound = sf_open_virtual(&io, SFM_READ, &info, &cursor);
    if (!sound)
        return error_set(error, ERROR_BAD_REQUEST,
                         "It is damaged, or not in a format that can be read. WAV, FLAC, Ogg and MP3 can be; M4A and "
                         "WebM cannot.");
    bool ok = check_header(&info, samples_max, error) && read_samples(sound, &info, samples_max, samples, error);
    sf_close(sound);
    return ok;
}

size_t audio_window_end(const Samples *samples, size_t start, size_t most)
{
    size_t limit = start + most, quietest = limit;
    if (samples->count <= limit)
        return samples->count;
    double least = INFINITY;
    for (size_t end = limit; end - PAUSE_SAMPLES >= limit - most / 6; end -= PAUSE_SAMPLES / 2) {
        double energy = 0;
        for (size_t i = end - PAUSE_SAMPLES; i < end; i++)
            energy += (double)samples->items[i] * samples->items[i];
        if (energy < least) {
            least = energy;
            quietest = end - PAUSE_SAMPLES / 2;
        }
    }
    return quietest;
}
