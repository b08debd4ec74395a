/* Every endpoint. routes.c gives them their paths. */
#pragma once

#include "tokenizer_proc/api/call.h"

extern const Endpoint generate_endpoint, completions_endpoint, chat_completions_endpoint, score_endpoint;
extern const Endpoint embeddings_endpoint, encode_endpoint, rerank_endpoint, transcriptions_endpoint;
extern const Endpoint responses_endpoint, stored_response_endpoint;
extern const Endpoint messages_endpoint, count_tokens_endpoint;
extern const Endpoint tokenize_endpoint, detokenize_endpoint, parse_function_call_endpoint, separate_reasoning_endpoint;
extern const Endpoint root_endpoint, models_endpoint, model_endpoint, model_info_endpoint, server_info_endpoint;
extern const Endpoint load_endpoint, loads_endpoint, metrics_endpoint, status_endpoint;
extern const Endpoint health_endpoint, health_generate_endpoint;
extern const Endpoint abort_endpoint, flush_cache_endpoint, start_profile_endpoint, stop_profile_endpoint;
extern const Endpoint pause_endpoint, continue_endpoint, update_weights_endpoint, weight_version_endpoint;
extern const Endpoint release_memory_endpoint, resume_memory_endpoint, load_adapter_endpoint, unload_adapter_endpoint;

#define MODEL_PATH_PREFIX "/v1/models/"
#define RESPONSE_PATH_PREFIX "/v1/responses/"
