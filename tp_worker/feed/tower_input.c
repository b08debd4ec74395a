#include "tp_worker/feed/tower_input.h"

#include "common/arithmetic.h"
#include "common/memory.h"

/* Patches are laid out window by window, so that each window is a range of rows. */
typedef struct {
    const TowerStaging *staging;
    const VisionConfig *vision;
    const Pb__Media *image;
    int32_t token_rows;
    int32_t token_columns;
    int32_t next_row;
    float *patch;
} Cutter;

/* As the convolution's weight has it: by channel, frame, line and pixel. */
static void write_pixels(const Cutter *cutter, int32_t patch_y, int32_t patch_x, int32_t row)
{
    const VisionConfig *vision = cutter->vision;
    const Tensor *input = &cutter->staging->input;
    size_t side = vision->patch_side, line_bytes = (size_t)cutter->image->width * COLOUR_CHANNELS;
    const uint8_t *corner = cutter->image->data.data + patch_y * side * line_bytes + patch_x * side * COLOUR_CHANNELS;
    float *out = cutter->patch;
    for (int channel = 0; channel < COLOUR_CHANNELS; channel++)
        for (size_t line = 0; line < vision->frames * side; line++)
            for (size_t x = 0; x < side; x++)
                *out++ =
                    ((float)corner[line % side * line_bytes + x * COLOUR_CHANNELS + channel] - vision->means[channel]) /
                    vision->deviations[channel];
    dtype_convert((char *)input->data + row * tensor_row_bytes(input), input->dtype, cutter->patch, DTYPE_F32,
                  (size_t)(out - cutter->patch));
}

static void cut_token(Cutter *cutter, int32_t token_y, int32_t token_x, Range window)
{
    TowerNote *notes = cutter->staging->notes;
    int32_t merge = cutter->vision->merge_side;
    for (int32_t i = 0; i < merge * merge; i++) {
        int32_t y = token_y * merge + i / merge, x = token_x * merge + i % merge, row = cutter->next_row++;
        write_pixels(cutter, y, x, row);
        notes[row].whole = (Range){0, cutter->image->token_count * merge * merge};
        notes[row].window = window;
        notes[row].position = y * cutter->token_columns * merge + x;
        notes[row].axes[1] = y;
        notes[row].axes[2] = x;
        notes[token_y * cutter->token_columns + token_x].taps[i] = row;
    }
}

static void cut_window(Cutter *cutter, int32_t top, int32_t left)
{
    int32_t side = cutter->vision->window_side, merge = cutter->vision->merge_side;
    int32_t height = MIN(side, cutter->token_rows - top), width = MIN(side, cutter->token_columns - left);
    Range window = {cutter->next_row, cutter->next_row + height * width * merge * merge};
    for (int32_t i = 0; i < height * width; i++)
        cut_token(cutter, top + i / width, left + i % width, window);
}

TowerRows tower_input_of_image(const TowerStaging *staging, const VisionConfig *vision, const Pb__Media *image)
{
    int32_t side = vision_token_side(vision);
    Cutter cutter = {staging,
                     vision,
                     image,
                     image->height / side,
                     image->width / side,
                     .patch = NEW_ARRAY(float, staging->input.columns)};
    for (int32_t top = 0; top < cutter.token_rows; top += vision->window_side)
        for (int32_t left = 0; left < cutter.token_columns; left += vision->window_side)
            cut_window(&cutter, top, left);
    free(cutter.patch);
    return (TowerRows){cutter.next_row, image->token_count};
}

/* Both convolutions see a frame and its neighbours, and the second skips every other. Past the edges lie zeros. */
TowerRows tower_input_of_audio(const TowerStaging *staging, const AudioConfig *audio, const Pb__Media *window)
{
    dtype_convert(staging->input.data, staging->input.dtype, window->data.data, DTYPE_F32,
                  window->data.len / sizeof(float));
    for (int32_t row = 0; row < window->height; row++)
        staging->notes[row] = (TowerNote){.whole = {0, audio->rows},
                                          .input_taps = {row - 1, row, row + 1},
                                          .taps = {2 * row - 1, 2 * row, 2 * row + 1}};
    return (TowerRows){window->height, audio->rows};
}
