/* An update changes weights alone, so everything else that shapes the computation must stay as it is. */
#pragma once

#include "common/model_config.h"

/* Fails, naming what differs, unless a server with these flags would compute the folder's model as it does `served`. */
bool same_model_check(const ModelConfig *served, const char *folder, const Options *options, Error *error);
