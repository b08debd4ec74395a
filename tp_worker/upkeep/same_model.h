/* An update changes weights alone and a restart nothing, so all else that shapes the computation must stay as it is. */
#pragma once

#include "common/model_config.h"

/* Fails, naming what differs, unless a server with these flags would compute the folder's model as it does `served`. */
bool same_model_check(const ModelConfig *served, const char *folder, const Options *options, Error *error);
/* Equal, in every process of one build, for configurations that same_model_check takes for the same. */
uint64_t same_model_digest(const ModelConfig *config);
