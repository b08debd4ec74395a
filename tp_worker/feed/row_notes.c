#include "tp_worker/feed/row_notes.h"

#include "common/arithmetic.h"

/* RoBERTa numbers its tokens from one past the padding token's id, and gives that token its id for a position. */
static void note_text(RowNote *notes, const PlannedSequence *sequence, const SlotMedia *media,
                      const EncoderConfig *config)
{
    bool is_roberta = config->structure == STRUCTURE_ROBERTA;
    int32_t next = is_roberta ? config->padding_token + 1 : 0;
    for (int32_t i = 0; i < sequence->row_count; i++) {
        notes[i].keys = (Range){sequence->first_row, sequence->first_row + sequence->row_count};
        notes[i].position = is_roberta && sequence->tokens[i] == config->padding_token ? config->padding_token : next++;
        notes[i].type = i >= media->second_type_start;
    }
}

static void note_speech(RowNote *notes, const PlannedSequence *sequence, AudioConfig heard, int32_t page_tokens)
{
    for (int32_t i = 0; i < sequence->row_count; i++) {
        int32_t position = sequence->first_position + i;
        notes[i] = (RowNote){.keys = {heard.span_tokens, position + 1},
                             .media_keys = {0, heard.rows},
                             .slot = sequence->slot->index,
                             .place = place_in_pool(sequence->slot, position, page_tokens),
                             .position = position - heard.span_tokens};
    }
}

/* Text advances on all axes at once. An image begins at one time, and the text after it goes on past its longer side.
 */
static void note_images(RowNote *notes, const PlannedSequence *sequence, const SlotMedia *media, int32_t token_side)
{
    size_t next = 0;
    int32_t saved = 0; /* positions, by the images before `next` */
    for (int32_t i = 0; i < sequence->row_count; i++) {
        int32_t position = sequence->first_position + i;
        for (; next < media->count && position >= media->items[next]->position + media->items[next]->token_count;
             next++)
            saved += media->items[next]->token_count -
                     MAX(media->items[next]->height, media->items[next]->width) / token_side;
        if (next == media->count || position < media->items[next]->position) {
            int32_t time = position - saved;
            notes[i] = (RowNote){.media_row = INDEX_NONE, .axes = {time, time, time}};
            continue;
        }
        const Pb__Media *image = media->items[next];
        int32_t time = image->position - saved, token = position - image->position, columns = image->width / token_side;
        notes[i] = (RowNote){.media_row = sequence->first_row + i,
                             .axes = {time, time + token / columns, time + token % columns}};
    }
}

bool row_notes_write(RowNote *notes, const PlannedSequence *sequence, const SlotMedia *media,
                     const EncoderConfig *config, int32_t page_tokens, Error *error)
{
    notes += sequence->first_row;
    if (encoder_reads_images(config))
        note_images(notes, sequence, media, vision_token_side(&config->vision));
    else if (config->structure == STRUCTURE_WHISPER)
        note_speech(notes, sequence, media->count ? config->audio : (AudioConfig){0}, page_tokens);
    else if (sequence->first_position == 0 && sequence->row_count == media->prompt_tokens && sequence->tokens)
        note_text(notes, sequence, media, config);
    else
        return error_set(error, ERROR_SYSTEM, "Slot %d has part of its prompt in a step, and the model needs it whole.",
                         sequence->slot->index);
    return true;
}
