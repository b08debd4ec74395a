#include "tokenizer_proc/api/missing_routes.h"

#include "common/memory.h"
#include "tokenizer_proc/api/failure.h"

enum {
    PATHS_MAX = 10,
};

static const struct {
    const char *feature;
    const char *paths[PATHS_MAX];
} missing[] = {
    {"naming a classifier's labels (/classify gives their scores)", {"/v1/classify"}},
    {"slowing generation down", {"/slow_down"}},
    {"weights that come as Python pickles or through PyTorch. Save them, and use /update_weights_from_disk",
     {"/update_weights_from_tensor", "/update_weights_from_ipc", "/update_weights_from_distributed",
      "/init_weights_update_group", "/destroy_weights_update_group"}},
    {"adapters that come as Python pickles. Save them, and use /load_lora_adapter",
     {"/load_lora_adapter_from_tensors"}},
    {"reading the weights of a running server", {"/get_weights_by_name", "/weights_checker"}},
    {"sessions", {"/open_session", "/close_session"}},
    {"changing its settings while it runs", {"/configure_logging", "/set_internal_state", "/freeze_gc"}},
    {"the APIs of Ollama, SageMaker and Vertex AI",
     {"/api/chat", "/api/generate", "/api/tags", "/api/show", "/invocations", "/vertex_generate"}},
};

void missing_route_refuse(HttpExchange *exchange, Text path)
{
    Error error;
    error_write(&error, ERROR_NOT_FOUND, "Sluice has no route %.*s.", TEXT_ARGUMENTS(path));
    for (size_t i = 0; i < COUNT_OF(missing); i++)
        for (size_t j = 0; j < PATHS_MAX && missing[i].paths[j]; j++)
            if (text_is(path, missing[i].paths[j]))
                error_write(&error, ERROR_UNSUPPORTED, "%s is not served: Sluice does not support %s.",
                            missing[i].paths[j], missing[i].feature);
    failure_reply(exchange, DIALECT_NATIVE, &error);
}
