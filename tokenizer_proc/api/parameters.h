/* The sampling fields of a request. The APIs differ in a few names and defaults, and agree on the rest. */
#pragma once

#include "tokenizer_proc/api/call.h"

typedef struct {
    const char *max_tokens; /* the fields' names */
    const char *min_tokens;
    const char *seed;
    const char *stop;
    int32_t default_max_tokens;
    bool null_lifts_limit;     /* an explicit null for max_tokens means the rest of the context */
    bool takes_model_defaults; /* those of generation_config.json */
} ParameterStyle;

/* That of /generate's sampling_params, and of --preferred-sampling-params. */
extern const ParameterStyle native_style;

/* Each field comes from `fields` (which may be NULL), else from --preferred-sampling-params, else from the defaults. */
bool parameters_read(Call *call, const Json *fields, const ParameterStyle *style, Parameters *parameters, Error *error);

/* The nearest temperature that keeps the logits finite. */
float parameters_bound_temperature(float temperature);

/* Fails if the parameters already have a grammar. `key` is the field that asks for this one. */
bool parameters_set_grammar(Call *call, Parameters *parameters, const char *key, Pb__Grammar__Kind kind, Text source,
                            Error *error);
/* OpenAI's response_format, which may be NULL. */
bool parameters_read_response_format(Call *call, const Json *format, Parameters *parameters, Error *error);

/* return_hidden_states: false, "last", or true, which means `when_true`. */
bool parameters_read_hidden_states(const Call *call, const Json *value, Pb__Scoring__HiddenStates when_true,
                                   Pb__Scoring *scoring, Error *error);

/* For start-up, so that a bad flag does not fail every request instead. */
bool parameters_check_preferred(const ServedModel *model, Error *error);
