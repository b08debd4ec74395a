/* Resizing that gives Pillow's bytes, since those are what the models were trained on. */
#pragma once

#include "tokenizer_proc/media/image.h"

/* Takes `image` over. */
Image image_resize(Image image, int32_t height, int32_t width, ResizeFilter filter);
