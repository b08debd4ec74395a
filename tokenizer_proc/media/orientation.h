/* How a camera was held, from a file's EXIF block. A block that is missing or damaged says upright. */
#pragma once

#include "tokenizer_proc/media/image.h"

/* EXIF's numbers, from 1 to 8. Any other stands for 1. */
typedef int32_t Orientation;

Orientation orientation_of_jpeg(Text file);
Orientation orientation_of_png(Text file);
Orientation orientation_of_webp(Text file);

/* Takes `image` over, and returns it upright. */
Image orientation_undo(Orientation orientation, Image image);
