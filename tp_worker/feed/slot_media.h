/* What an Admission says of a prompt beside its tokens, checked against the model and kept for the slot. A failure
 * here means that another process is broken. */
#pragma once

#include "common/arena.h"
#include "common/encoder_config.h"
#include "common/error.h"
#include "proto/worker.pb-c.h"

/* Empty when zeroed. */
typedef struct {
    Pb__Media **items; /* ascending; those that the prefix cache holds whole have no data */
    size_t count;
    int32_t cached_tokens;
    int32_t prompt_tokens;
    int32_t second_type_start;
    Arena arena;
} SlotMedia;

/* Forgets what the slot held. */
bool slot_media_admit(SlotMedia *media, const Pb__Admission *admission, const EncoderConfig *config, Error *error);
void slot_media_release(SlotMedia *media);
