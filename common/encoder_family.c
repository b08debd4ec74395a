#include "common/encoder_family.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/arithmetic.h"
#include "common/encoder_flags.h"
#include "common/json_writer.h"
#include "common/memory.h"
#include "common/pooling_config.h"
#include "common/stack_config.h"
#include "common/vision_config.h"

enum {
    POSITIONS_MAX = 1 << 20,
};

typedef bool Restater(Json *model, EncoderConfig *encoder, Error *error);

struct EncoderFamily {
    const char *architecture;
    const char *model_type;
    const char *decoder; /* the architecture that it is restated as */
    Restater *restate;   /* NULL for a decoder without its head */
    bool classifies;
};

/* Lays the members that `format` writes over the model's. */
static void PRINTF_LIKE(2) overlay(Json *model, const char *format, ...)
{
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    CHECK(vsnprintf(text, sizeof text, format, arguments) < (int)sizeof text);
    va_end(arguments);
    Json *members;
    CHECK(json_parse(text_of(text), &members, &(Error){0}));
    json_merge(model, members);
    json_release(members);
}

/* Transformers keeps these families' weights in float32 unless config.json says otherwise. */
static void restate_stack(Json *model, const StackConfig *stack, int32_t context_tokens)
{
    overlay(model,
            "{\"hidden_size\": %d, \"intermediate_size\": %d, \"num_hidden_layers\": %d, \"num_attention_heads\": %d, "
            "\"max_position_embeddings\": %d, \"hidden_act\": \"silu\"}",
            stack->width, stack->mlp_width, stack->layer_count, stack->heads, context_tokens);
    if (!json_get(model, "torch_dtype"))
        overlay(model, "{\"torch_dtype\": \"float32\"}");
}

static bool refuse_other_berts(const Json *model, Error *error)
{
    Text positions = TEXT("absolute");
    if (!json_field_text(model, "position_embedding_type", &positions, error))
        return false;
    if (!text_is(positions, "absolute"))
        return error_set(error, ERROR_UNSUPPORTED,
                         "The position_embedding_type \"%.*s\" is not supported; absolute is.",
                         TEXT_ARGUMENTS(positions));
    return !json_is_true(json_get(model, "is_decoder")) ||
           error_set(error, ERROR_UNSUPPORTED, "An encoder with is_decoder set is not supported.");
}

static bool restate_bert(Json *model, EncoderConfig *encoder, Error *error)
{
    bool is_roberta = encoder->structure == STRUCTURE_ROBERTA;
    encoder->structure = is_roberta ? STRUCTURE_ROBERTA : STRUCTURE_BERT;
    encoder->text = (StackConfig){12, 768, 3072, 12, 1e-12f, NONLINEARITY_GELU};
    encoder->position_count = 512;
    encoder->type_count = 2;
    encoder->padding_token = 1;
    if (!refuse_other_berts(model, error) || !stack_config_read(&encoder->text, model, &usual_stack_keys, error) ||
        !json_field_int32(model, "max_position_embeddings", 2, POSITIONS_MAX, &encoder->position_count, error) ||
        !json_field_int32(model, "type_vocab_size", 1, POSITIONS_MAX, &encoder->type_count, error) ||
        (is_roberta && !json_field_int32(model, "pad_token_id", 0, POSITIONS_MAX, &encoder->padding_token, error)))
        return false;
    restate_stack(model, &encoder->text, encoder->position_count - (is_roberta ? encoder->padding_token + 1 : 0));
    if (!json_get(model, "vocab_size"))
        overlay(model, "{\"vocab_size\": 30522}");
    return true;
}

static bool restate_roberta(Json *model, EncoderConfig *encoder, Error *error)
{
    encoder->structure = STRUCTURE_ROBERTA;
    return restate_bert(model, encoder, error);
}

static bool restate_whisper(Json *model, EncoderConfig *encoder, Error *error)
{
    static const StackKeys decoder_keys = {"decoder_layers", "d_model", "decoder_ffn_dim", "decoder_attention_heads",
                                           "activation_function"};
    static const StackKeys encoder_keys = {"encoder_layers", "d_model", "encoder_ffn_dim", "encoder_attention_heads",
                                           "activation_function"};
    AudioConfig *audio = &encoder->audio;
    encoder->structure = STRUCTURE_WHISPER;
    encoder->tower_kind = TOWER_WHISPER;
    encoder->text = encoder->tower = (StackConfig){4, 384, 1536, 6, 1e-5f, NONLINEARITY_GELU};
    encoder->position_count = 448;
    *audio = (AudioConfig){.mel_bins = 80, .rows = 1500};
    if (!stack_config_read(&encoder->text, model, &decoder_keys, error) ||
        !stack_config_read(&encoder->tower, model, &encoder_keys, error) ||
        !json_field_int32(model, "max_target_positions", 8, POSITIONS_MAX, &encoder->position_count, error) ||
        !json_field_int32(model, "max_source_positions", 50, 1 << 14, &audio->rows, error) ||
        !json_field_int32(model, "num_mel_bins", 8, 256, &audio->mel_bins, error))
        return false;
    if (audio->mel_bins % 8 != 0)
        return error_set(error, ERROR_UNSUPPORTED, "num_mel_bins must be a multiple of 8, got %d.", audio->mel_bins);
    audio->span_tokens = ROUND_UP(audio->rows, AUDIO_SPAN_MULTIPLE);
    restate_stack(model, &encoder->text, audio->span_tokens + encoder->position_count);
    if (!json_get(model, "vocab_size"))
        overlay(model, "{\"vocab_size\": 51865}");
    if (!json_get(model, "tie_word_embeddings"))
        overlay(model, "{\"tie_word_embeddings\": true}");
    return true;
}

/* The outer config.json says whether the embeddings are tied, unless the inner one says that they are. */
static bool lift_text_config(Json *model, const char *model_type, Error *error)
{
    Json *text = json_retain(json_get(model, "text_config"));
    Text type = json_text(json_get(text, "model_type"));
    bool ok = !type.length || text_starts_with(type, text_of(model_type)) ||
              error_set(error, ERROR_UNSUPPORTED, "A text_config of the model_type \"%.*s\" is not supported; %s is.",
                        TEXT_ARGUMENTS(type), model_type);
    bool is_tied = json_is_true(json_get(model, "tie_word_embeddings"));
    if (json_kind(text) == JSON_OBJECT)
        json_merge(model, text);
    if (is_tied)
        overlay(model, "{\"tie_word_embeddings\": true}");
    json_release(text);
    return ok;
}

static bool restate_idefics3(Json *model, EncoderConfig *encoder, Error *error)
{
    if (!vision_config_read_idefics3(encoder, model, error))
        return false;
    /* Its head is stored even where the inner model calls itself tied. */
    bool is_tied = json_is_true(json_get(model, "tie_word_embeddings"));
    if (!lift_text_config(model, "llama", error))
        return false;
    overlay(model, "{\"tie_word_embeddings\": %s}", is_tied ? "true" : "false");
    return true;
}

static bool restate_qwen_vl(Json *model, EncoderConfig *encoder, Error *error)
{
    if (!vision_config_read_qwen(encoder, model, error) || !lift_text_config(model, "qwen2_5_vl", error))
        return false;
    if (!json_get(model, "rope_theta"))
        overlay(model, "{\"rope_theta\": 1000000}");
    const char *key = json_get(model, "rope_scaling") ? "rope_scaling" : "rope_parameters";
    const Json *rope = json_get(model, key), *sections = json_get(rope, "mrope_section");
    for (int axis = 0; axis < POSITION_AXES; axis++) {
        int64_t count = json_integer(json_at(sections, axis));
        if (json_count(sections) != POSITION_AXES || count < 0 || count > HEAD_WIDTH_MAX)
            return error_set(error, ERROR_BAD_REQUEST, "%s needs an mrope_section of three counts.", key);
        encoder->vision.text_sections[axis] = (int32_t)count;
    }
    /* Older files name the plain kind after its sections. */
    static const char *const kind_keys[] = {"type", "rope_type"};
    for (size_t i = 0; i < COUNT_OF(kind_keys); i++)
        if (text_is(json_text(json_get(rope, kind_keys[i])), "mrope"))
            overlay(model, "{\"%s\": {\"%s\": \"default\"}}", key, kind_keys[i]);
    return true;
}

/* Its text model is served alone. The outer end tokens are the ones that end a turn. */
static bool restate_gemma3(Json *model, EncoderConfig *encoder, Error *error)
{
    encoder->has_unused_tower = true;
    TextBuffer text = {0};
    JsonWriter writer = {.out = &text};
    json_begin_object(&writer, NULL);
    if (json_get(model, "eos_token_id"))
        json_write_value(&writer, "eos_token_id", json_get(model, "eos_token_id"));
    json_end_object(&writer);
    Json *ends = NULL;
    bool ok = json_parse(text_buffer_view(&text), &ends, error) && lift_text_config(model, "gemma3_text", error);
    if (ok)
        json_merge(model, ends);
    json_release(ends);
    text_buffer_release(&text);
    return ok;
}

#define LLAMA "LlamaForCausalLM"

/* The first row with a model_type serves a config.json that names no architecture. */
static const EncoderFamily FAMILIES[] = {
    {"BertModel", "bert", LLAMA, restate_bert, false},
    {"BertForMaskedLM", "bert", LLAMA, restate_bert, false},
    {"BertForSequenceClassification", "bert", LLAMA, restate_bert, true},
    {"XLMRobertaModel", "xlm-roberta", LLAMA, restate_roberta, false},
    {"XLMRobertaForMaskedLM", "xlm-roberta", LLAMA, restate_roberta, false},
    {"XLMRobertaForSequenceClassification", "xlm-roberta", LLAMA, restate_roberta, true},
    {"RobertaModel", "roberta", LLAMA, restate_roberta, false},
    {"RobertaForMaskedLM", "roberta", LLAMA, restate_roberta, false},
    {"RobertaForSequenceClassification", "roberta", LLAMA, restate_roberta, true},
    {"WhisperForConditionalGeneration", "whisper", LLAMA, restate_whisper, false},
    {"Idefics3ForConditionalGeneration", "idefics3", LLAMA, restate_idefics3, false},
    {"Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl", "Qwen2ForCausalLM", restate_qwen_vl, false},
    {"Gemma3ForConditionalGeneration", "gemma3", "Gemma3ForCausalLM", restate_gemma3, false},
    {"LlamaModel", "llama", LLAMA, NULL, false},
    {"MistralModel", "mistral", "MistralForCausalLM", NULL, false},
    {"Qwen2Model", "qwen2", "Qwen2ForCausalLM", NULL, false},
    {"Qwen3Model", "qwen3", "Qwen3ForCausalLM", NULL, false},
};

const EncoderFamily *encoder_family_find(const Json *model)
{
    Text architecture = json_text(json_at(json_get(model, "architectures"), 0));
    for (const EncoderFamily *family = FAMILIES; family < FAMILIES + COUNT_OF(FAMILIES); family++)
        if (architecture.length
                ? text_is(architecture, family->architecture)
                : family->restate && text_is(json_text(json_get(model, "model_type")), family->model_type))
            return family;
    return NULL;
}

void encoder_family_list(TextBuffer *names)
{
    for (size_t i = 0; i < COUNT_OF(FAMILIES); i++)
        text_buffer_format(names, ", %s", FAMILIES[i].architecture);
}

bool encoder_family_restate(const EncoderFamily *family, Json *model, EncoderConfig *encoder, Error *error)
{
    if (family->restate && !family->restate(model, encoder, error))
        return false;
    overlay(model, "{\"architectures\": [\"%s\"]}", family->decoder);
    return true;
}

static bool check_shapes(const ModelConfig *config, const Json *model, Error *error)
{
    const EncoderConfig *encoder = &config->encoder;
    const int32_t *sections = encoder->vision.text_sections;
    if (encoder->tower_kind == TOWER_QWEN && 2 * (sections[0] + sections[1] + sections[2]) != config->head_width)
        return error_set(error, ERROR_BAD_REQUEST, "mrope_section must add up to %d, half the width of a head.",
                         config->head_width / 2);
    if (encoder_reads_images(encoder) && encoder->vision.token >= config->vocabulary_size)
        return error_set(error, ERROR_BAD_REQUEST, "image_token_id (%d) is outside the vocabulary of %d tokens.",
                         encoder->vision.token, config->vocabulary_size);
    int32_t least = encoder->audio.span_tokens ? encoder->audio.span_tokens + 8 : 2;
    int64_t most = json_integer(json_get(model, "max_position_embeddings"));
    if (encoder->structure != STRUCTURE_DECODER && (config->context_tokens < least || config->context_tokens > most))
        return error_set(error, ERROR_BAD_REQUEST, "--context-length must be between %d and %d for this model, got %d.",
                         least, (int32_t)most, config->context_tokens);
    return true;
}

bool encoder_family_complete(const EncoderFamily *family, ModelConfig *config, const Json *model, const char *folder,
                             const Options *options, Error *error)
{
    EncoderConfig *encoder = &config->encoder;
    if (family) {
        config->architecture = family->architecture;
        config->model_type = family->model_type;
    }
    bool must_embed = options->is_embedding || encoder_is_bidirectional(encoder) || (family && !family->restate);
    return check_shapes(config, model, error) &&
           (family && family->classifies ? pooling_config_read_classifier(&encoder->pooling, model, folder, error)
                                         : pooling_config_read_embedder(encoder, model, folder, must_embed, error)) &&
           (!encoder_reads_images(encoder) ||
            vision_config_load_processor(encoder, folder, config->context_tokens, error)) &&
           encoder_flags_check(config, options, error);
}
