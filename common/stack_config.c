#include "common/stack_config.h"

#include "common/limits.h"

enum {
    WIDTH_MAX = 1 << 16,
};

const StackKeys usual_stack_keys = {"num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads",
                                    "hidden_act"};

static bool read_nonlinearity(StackConfig *stack, const Json *model, const char *key, Error *error)
{
    if (!key || !json_get(model, key))
        return true;
    Text name = json_text(json_get(model, key));
    bool is_exact = text_is(name, "gelu");
    stack->nonlinearity = is_exact ? NONLINEARITY_GELU : NONLINEARITY_GELU_TANH;
    return is_exact || text_is(name, "gelu_new") || text_is(name, "gelu_pytorch_tanh") ||
           error_set(error, ERROR_UNSUPPORTED,
                     "The %s \"%.*s\" is not supported. These are: gelu, gelu_new and gelu_pytorch_tanh.", key,
                     TEXT_ARGUMENTS(name));
}

bool stack_config_read(StackConfig *stack, const Json *model, const StackKeys *keys, Error *error)
{
    double epsilon = stack->norm_epsilon;
    if (!json_field_int32(model, keys->layer_count, 1, LAYERS_MAX, &stack->layer_count, error) ||
        !json_field_int32(model, keys->width, 1, WIDTH_MAX, &stack->width, error) ||
        !json_field_int32(model, keys->mlp_width, 1, WIDTH_MAX, &stack->mlp_width, error) ||
        !json_field_int32(model, keys->heads, 1, WIDTH_MAX, &stack->heads, error) ||
        !json_field_real(model, "layer_norm_eps", &epsilon, error) ||
        !read_nonlinearity(stack, model, keys->nonlinearity, error))
        return false;
    if (epsilon < 0)
        return error_set(error, ERROR_BAD_REQUEST, "layer_norm_eps must not be negative, got %g.", epsilon);
    stack->norm_epsilon = (float)epsilon;
    if (stack->width % (8 * stack->heads) != 0 || stack->width / stack->heads > RANGE_HEAD_WIDTH_MAX)
        return error_set(error, ERROR_UNSUPPORTED, "%s (%d) over %s (%d) must be a multiple of 8 up to %d.",
                         keys->width, stack->width, keys->heads, stack->heads, RANGE_HEAD_WIDTH_MAX);
    return true;
}
