/* The tokens that steer Whisper, from generation_config.json. */
#pragma once

#include "tokenizer_proc/text/tokenizer.h"

enum {
    LANGUAGE_CODE_BYTES = 8,
};

typedef struct {
    char code[LANGUAGE_CODE_BYTES]; /* "en" */
    int32_t token;
} Language;

/* Empty when zeroed. */
typedef struct {
    int32_t start;
    int32_t previous; /* goes before the text that a client gives as context; or TOKEN_NONE */
    int32_t no_timestamps;
    int32_t transcribe; /* these three only for a multilingual model */
    int32_t translate;
    ARRAY(Language) languages;
    TokenIds banned;
    TokenIds banned_at_first;
} SpeechTokens;

/* Call speech_tokens_release whether or not it succeeds. */
bool speech_tokens_load(SpeechTokens *tokens, const char *folder, int32_t vocabulary_size, Error *error);
void speech_tokens_release(SpeechTokens *tokens);
