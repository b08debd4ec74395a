#include "tests/unit/expect.h"

#include "common/memory.h"
#include "common/quantization_config.h"

#define FP8_CHECKPOINT "{\"quantization_config\": {\"quant_method\": \"fp8\"}}"
#define COMPRESSED_CHECKPOINT(inputs)                                                                   \
    "{\"quantization_config\": {\"quant_method\": \"compressed-tensors\", \"config_groups\": {\"a\": {" \
    "\"weights\": {\"type\": \"float\", \"num_bits\": 8}, \"input_activations\": " inputs "}}}}"

/* Only a GPU acts on this, so no test of a CPU server would notice a mistake. */
static void activations_are_quantized_only_where_that_is_asked_for(void **state)
{
    (void)state;
    static const struct {
        const char *model, *quantization, *torchao_config;
        bool quantizes_activations;
    } cases[] = {
        {"{}", NULL, NULL, false},
        {"{}", "fp8", NULL, true},
        {"{}", NULL, "fp8dq-per_row", true},
        {"{}", NULL, "fp8wo", false},
        {FP8_CHECKPOINT, NULL, NULL, true},
        {FP8_CHECKPOINT, NULL, "fp8wo", false},
        {COMPRESSED_CHECKPOINT("{\"type\": \"float\"}"), "compressed-tensors", NULL, true},
        {COMPRESSED_CHECKPOINT("null"), NULL, NULL, false},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Options options = {.quantization = cases[i].quantization, .torchao_config = cases[i].torchao_config};
        QuantizationConfig config = {0};
        Json *model = NULL;
        Error error;
        EXPECT(json_parse(text_of(cases[i].model), &model, &error) &&
                   quantization_config_read(&config, model, &options, &error),
               "case %zu: %s", i, error.message);
        EXPECT(config.quantizes_activations == cases[i].quantizes_activations, "case %zu", i);
        json_release(model);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(activations_are_quantized_only_where_that_is_asked_for)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
