/* Finds the draft model that the flags name, as hub_resolve does the model. */
#pragma once

#include "common/options.h"

/* Leaves `*folder` alone if they name none. The caller frees it. */
bool draft_folder_resolve(const Options *options, char **folder, Error *error);
