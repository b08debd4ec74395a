/* LoRA adapters in the API: how a request picks one. Their routes are in endpoints.h. */
#pragma once

#include "tokenizer_proc/api/call.h"

/* Reads `model` and lora_path for every prompt of the request. Names are looked up only when it is submitted. */
bool adapters_read_choice(Call *call, const Json *body, Error *error);
