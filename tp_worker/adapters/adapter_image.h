/* One rank's share of a PEFT adapter, in host memory and laid out as a device slot takes it. */
#pragma once

#include "tp_worker/models/model.h"

/* A LowRankHeader, and the values that follow it. */
typedef struct {
    LowRankHeader *header;
    size_t bytes;
} SiteImage;

typedef struct {
    SiteImage *sites; /* one for each of the model's */
    size_t site_count;
} AdapterImage;

/* Every tensor in the folder must have a site. Call adapter_image_release whether or not it succeeds. Any thread may
 * call it. */
bool adapter_image_read(AdapterImage *image, const Model *model, const char *folder, Error *error);
void adapter_image_release(AdapterImage *image);
