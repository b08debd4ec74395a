/* What the tokenizer process knows of the model. It does not change once the server is ready, so any thread may read
 * it. */
#pragma once

#include "common/model_config.h"
#include "common/options.h"
#include "common/topology.h"
#include "tokenizer_proc/media/speech_tokens.h"
#include "tokenizer_proc/parsers/formats.h"
#include "tokenizer_proc/template/chat_template.h"
#include "tokenizer_proc/text/tokenizer.h"

typedef struct {
    const Options *options;
    ModelConfig config;
    Tokenizer *tokenizer; /* NULL under --skip-tokenizer-init, and then so are the next three */
    ChatTemplate *chat_template;
    const ReasoningFormat *reasoning_format;
    const ToolFormat *tool_format;
    Json *preferred_sampling; /* --preferred-sampling-params, or NULL */
    TokenIds end_tokens;      /* every token with which the model ends a reply */
    SpeechTokens speech;
    uint8_t media_secret[32]; /* goes into the digests of images and audio */

    /* From the replicas, once they are ready. */
    int32_t replica_count;
    int32_t request_tokens_max; /* prompt and output together, on whichever replica */
} ServedModel;

/* Call served_model_release whether or not it succeeds. */
bool served_model_load(ServedModel *model, const Options *options, const Topology *topology, Error *error);
void served_model_release(ServedModel *model);

/* Fails, naming `what`, under --skip-tokenizer-init. */
bool served_model_require_tokenizer(const ServedModel *model, const char *what, Error *error);
