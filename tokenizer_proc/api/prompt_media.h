/* Putting a client's images and recordings into a prompt. All of it is for a pool. */
#pragma once

#include "tokenizer_proc/api/call.h"
#include "tokenizer_proc/media/audio.h"

/* Whether reading this body may mean downloading or decoding. */
bool prompt_media_may_be_in(const ServedModel *model, const Json *body);

/* image_data and audio_data, for every prompt of the request. */
bool prompt_media_read_fields(Call *call, const Json *body, Error *error);
/* The image_url parts of a conversation that has been rendered into `prompt`. */
bool prompt_media_read_messages(Call *call, const Json *messages, Prompt *prompt, Error *error);

size_t prompt_media_window_samples(const ServedModel *model);
/* A window of at most that many samples. */
Pb__Media *prompt_media_hear(Call *call, const float *samples, size_t count);
/* Gives the prompt a window, and puts the positions that it takes before the prompt's tokens. */
void prompt_media_begin_with(Call *call, Prompt *prompt, Pb__Media *window);
