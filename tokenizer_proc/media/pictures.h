/* What an image becomes in a prompt: the pictures that the tower reads, and the text that goes around them. */
#pragma once

#include "common/memory.h"
#include "tokenizer_proc/media/image.h"

typedef struct {
    char before[64];
    Image image;
} Picture;

/* Empty when zeroed. */
typedef struct {
    ARRAY(Picture) list;
    const char *after;
} Pictures;

/* Takes `image` over. Call pictures_release whether or not it succeeds. */
bool pictures_make(Pictures *pictures, Image image, const EncoderConfig *config, Error *error);
void pictures_release(Pictures *pictures);

int32_t picture_token_count(const Picture *picture, const VisionConfig *vision);
