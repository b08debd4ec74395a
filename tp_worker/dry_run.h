/* --dry-run: records the model for every rank, as its worker would, and tells how each would spend its memory. It reads
 * only the model's configuration, and takes no memory on any device. */
#pragma once

#include "common/options.h"
#include "common/text.h"

/* A model that does not fit is a result, not a failure. */
bool dry_run_write(const Options *options, const char *model_folder, const char *draft_folder, TextBuffer *out,
                   Error *error);
