/* --speculative-token-map: the tokens that a draft may guess, as FR-Spec publishes them. */
#pragma once

#include "common/error.h"
#include "tp_worker/models/draft.h"

/* Reads a list or a vector of ids that torch.save wrote. Nothing in the file is run. The tokens come out ascending,
 * and each once. */
bool token_map_load(TokenList *tokens, const char *path, int32_t vocabulary_size, Error *error);
