/* A PEFT folder's adapter_config.json. Whatever would make PEFT compute anything but plain LoRA is refused by name. */
#pragma once

#include "common/json.h"

enum {
    LORA_RANK_MAX = 1024,
};

/* Empty when zeroed. */
typedef struct {
    Json *document;
    int32_t rank;
    double alpha;
    bool is_rank_stabilized;
    int32_t largest_rank; /* with those of rank_pattern */
} PeftConfig;

/* Call peft_config_release whether or not it succeeds. */
bool peft_config_read(PeftConfig *config, const char *folder, Error *error);
void peft_config_release(PeftConfig *config);

/* The rank and the scale of one module, after rank_pattern and alpha_pattern. */
bool peft_config_describe(const PeftConfig *config, const char *module, int32_t *rank, float *scale, Error *error);
