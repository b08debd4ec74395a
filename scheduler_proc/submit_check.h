/* The last check of a request before it reaches the loop that all requests share, and the device. */
#pragma once

#include "common/error.h"
#include "proto/front.pb-c.h"

bool submit_check(const Pb__Submit *submit, int32_t vocabulary_size, int32_t request_tokens_max, Error *error);
/* Where a prompt must run in one step. */
bool submit_check_whole_prompt(const Pb__Submit *submit, int32_t step_rows_max, Error *error);
