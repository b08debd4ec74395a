#include "tokenizer_proc/media/speech_tokens.h"

#include "common/arithmetic.h"
#include "common/limits.h"
#include "common/tokenizer_file.h"

static bool require_token(const Json *object, const char *key, int32_t vocabulary_size, int32_t *token, Error *error)
{
    return json_get(object, key) ? json_field_int32(object, key, 0, vocabulary_size - 1, token, error)
                                 : error_set(error, ERROR_BAD_REQUEST, "%s is missing.", key);
}

/* An id outside the vocabulary is never drawn, and so needs no ban. */
static bool read_bans(const Json *file, const char *key, int32_t vocabulary_size, TokenIds *tokens, Error *error)
{
    const Json *list = json_get(file, key);
    if (json_count(list) > LOGIT_BIASES_MAX / 2)
        return error_set(error, ERROR_UNSUPPORTED, "%s has more than %d tokens.", key, LOGIT_BIASES_MAX / 2);
    for (size_t i = 0; i < json_count(list); i++) {
        int64_t token = json_integer(json_at(list, i));
        bool is_new = token >= 0 && token < vocabulary_size;
        for (size_t earlier = 0; is_new && earlier < tokens->count; earlier++)
            is_new = tokens->items[earlier] != token;
        if (is_new)
            array_push(tokens, (int32_t)token);
    }
    return true;
}

static bool read_languages(SpeechTokens *tokens, const Json *file, int32_t vocabulary_size, Error *error)
{
    const Json *languages = json_get(file, "lang_to_id"), *tasks = json_get(file, "task_to_id");
    if (json_count(languages) == 0 ||
        (json_get(file, "is_multilingual") && !json_is_true(json_get(file, "is_multilingual"))))
        return true;
    if (json_count(languages) > CHOSEN_LOGPROBS_MAX)
        return error_set(error, ERROR_UNSUPPORTED, "lang_to_id has more than %d languages.", CHOSEN_LOGPROBS_MAX);
    for (JsonMember member = {0}; json_next_member(languages, &member);) {
        Language language = {0};
        const char *code = member.key + strspn(member.key, "<|");
        memcpy(language.code, code, MIN(strcspn(code, "|"), sizeof language.code - 1));
        if (!require_token(languages, member.key, vocabulary_size, &language.token, error))
            return false;
        array_push(&tokens->languages, language);
    }
    return require_token(tasks, "transcribe", vocabulary_size, &tokens->transcribe, error) &&
           require_token(tasks, "translate", vocabulary_size, &tokens->translate, error);
}

static bool read_tokens(SpeechTokens *tokens, const Json *file, int32_t vocabulary_size, Error *error)
{
    return require_token(file, "decoder_start_token_id", vocabulary_size, &tokens->start, error) &&
           require_token(file, "no_timestamps_token_id", vocabulary_size, &tokens->no_timestamps, error) &&
           json_field_int32(file, "prev_sot_token_id", 0, vocabulary_size - 1, &tokens->previous, error) &&
           read_languages(tokens, file, vocabulary_size, error) &&
           read_bans(file, "suppress_tokens", vocabulary_size, &tokens->banned, error) &&
           read_bans(file, "begin_suppress_tokens", vocabulary_size, &tokens->banned_at_first, error);
}

bool speech_tokens_load(SpeechTokens *tokens, const char *folder, int32_t vocabulary_size, Error *error)
{
    *tokens = (SpeechTokens){.previous = TOKEN_NONE};
    Json *file;
    bool ok =
        tokenizer_file_parse(folder, "generation_config.json", true, &file, error) &&
        (read_tokens(tokens, file, vocabulary_size, error) || error_prefix(error, "%s/generation_config.json", folder));
    json_release(file);
    return ok;
}

void speech_tokens_release(SpeechTokens *tokens)
{
    free(tokens->languages.items);
    free(tokens->banned.items);
    free(tokens->banned_at_first.items);
}
