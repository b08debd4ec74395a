#include "tokenizer_proc/served_model.h"

#include <sys/random.h>

#include "common/log.h"
#include "tokenizer_proc/media/source.h"

static void add_end_token(ServedModel *model, int32_t token)
{
    for (size_t i = 0; i < model->end_tokens.count; i++)
        if (model->end_tokens.items[i] == token)
            return;
    if (token >= 0 && token < model->config.vocabulary_size)
        array_push(&model->end_tokens, token);
}

static bool load_text_tools(ServedModel *model, const char *folder, Error *error)
{
    const Options *options = model->options;
    model->tokenizer = tokenizer_load(folder, error);
    if (!model->tokenizer)
        return false;
    add_end_token(model, tokenizer_eos_id(model->tokenizer));
    add_end_token(model, tokenizer_token_id(model->tokenizer, TEXT("<|eom_id|>"))); /* ends Llama's tool calls */
    add_end_token(model, tokenizer_token_id(model->tokenizer, TEXT("<|call|>")));   /* and gpt-oss's */

    ChatTemplateSource source = {.folder = folder,
                                 .file = options->chat_template,
                                 .name = options->hf_chat_template_name,
                                 .default_kwargs = options->default_chat_template_kwargs};
    model->chat_template = chat_template_load(&source, error);
    if (!model->chat_template)
        return false;
    Text jinja = chat_template_text(model->chat_template);
    if (!reasoning_format_choose(options->reasoning_parser, jinja, &model->reasoning_format, error) ||
        !tool_format_choose(options->tool_call_parser, jinja, &model->tool_format, error))
        return false;

    Error no_chat;
    if (chat_template_check(model->chat_template, &no_chat))
        log_info("Chat is ready. Reasoning parser: %s. Tool call parser: %s.",
                 reasoning_format_name(model->reasoning_format), tool_format_name(model->tool_format));
    else if (model->config.encoder.structure == STRUCTURE_DECODER && !model->config.encoder.pooling.pooling)
        log_warning("The chat routes are off. %s", no_chat.message);
    return true;
}

static bool prepare_for_media(ServedModel *model, const char *folder, Error *error)
{
    CHECK(getrandom(model->media_secret, sizeof model->media_secret, 0) == sizeof model->media_secret);
    return source_check_flags(model->options, error) &&
           (model->config.encoder.tower_kind != TOWER_WHISPER ||
            speech_tokens_load(&model->speech, folder, model->config.vocabulary_size, error));
}

bool served_model_load(ServedModel *model, const Options *options, const Topology *topology, Error *error)
{
    *model =
        (ServedModel){.options = options, .replica_count = topology->instance_count * options_shard_count(options)};
    if (!model_config_load(&model->config, topology->model_folder, options, error) ||
        !prepare_for_media(model, topology->model_folder, error))
        return false;
    for (int32_t i = 0; i < model->config.eos_token_count; i++)
        add_end_token(model, model->config.eos_tokens[i]);

    const char *preferred = options->preferred_sampling_params;
    if (preferred && !json_parse(text_of(preferred), &model->preferred_sampling, error))
        return error_prefix(error, "--preferred-sampling-params");
    return options->skip_tokenizer_init || load_text_tools(model, topology->tokenizer_folder, error);
}

void served_model_release(ServedModel *model)
{
    if (model->chat_template)
        chat_template_destroy(model->chat_template);
    if (model->tokenizer)
        tokenizer_destroy(model->tokenizer);
    json_release(model->preferred_sampling);
    free(model->end_tokens.items);
    speech_tokens_release(&model->speech);
}

bool served_model_require_tokenizer(const ServedModel *model, const char *what, Error *error)
{
    return model->tokenizer || error_set(error, ERROR_UNSUPPORTED,
                                         "%s needs a tokenizer, and the server runs with --skip-tokenizer-init.", what);
}
