/* `sluice bench tune-moe`. For each row count it starts from the default tiles, and varies one choice at a time. */
#include <stdio.h>
#include <unistd.h>

#include "bench/bench.h"
#include "bench/expert_layers.h"
#include "common/arithmetic.h"
#include "common/command_flags.h"
#include "common/log.h"
#include "common/model_config.h"

static const char USAGE[] =
    "Usage: sluice bench tune-moe --model FOLDER [FLAGS]\n\n"
    "Times tile choices for a model's experts on this GPU, and writes the best to a JSON file.\n"
    "It reads only config.json. A server finds the file in $SLUICE_MOE_CONFIG_DIR.";

static const int32_t ROW_COUNTS[] = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192};
static const int32_t STAGE_COUNTS[] = {3, 4, 5, 6, 8, EXPERT_STAGES_MAX};

/* A smaller gain is within the noise. */
static const double GAIN_MIN = 1.005;

typedef struct {
    KernelRig *rig;
    ExpertLayers *layers;
    int32_t rows;
    ExpertTiles best;
    double best_seconds;
} Search;

static double time_tiles(const Search *search, ExpertTiles tiles)
{
    int32_t count = search->rows > 16 ? 4 : EXPERT_LAYERS;
    search->layers->tuning = (ExpertTuning){{{search->rows, tiles}}, .count = 1};
    Launch launch = {.batch = &search->layers->batch, .shape = {.rows = search->rows}};
    return kernel_rig_time(search->rig, expert_layers_ops(search->layers, count), &launch) / count;
}

static ExpertTiles usable(const Search *search, ExpertTiles tiles)
{
    return search->layers->tuned_shape.code ? expert_tiles_for_codes(tiles) : tiles;
}

static void try_tiles(Search *search, ExpertTiles tiles)
{
    tiles = usable(search, tiles);
    if (memcmp(&tiles, &search->best, sizeof tiles) == 0 || !expert_tiles_check(tiles, &(Error){0}))
        return;
    double seconds = time_tiles(search, tiles);
    if (seconds * GAIN_MIN < search->best_seconds) {
        search->best = tiles;
        search->best_seconds = seconds;
    }
}

static ExpertTiles find_tiles(Search *search, const ExpertLayerShape *shape)
{
    const ExpertTiles usual = search->best =
        usable(search, expert_tiles_default((double)search->rows * shape->chosen / shape->experts));
    const double usual_seconds = search->best_seconds = time_tiles(search, usual);
    try_tiles(search, (ExpertTiles){usual.tokens / 2, usual.gate_up_stages, usual.down_stages});
    try_tiles(search, (ExpertTiles){usual.tokens * 2, usual.gate_up_stages, usual.down_stages});
    for (size_t i = 0; i < COUNT_OF(STAGE_COUNTS); i++)
        try_tiles(search, (ExpertTiles){search->best.tokens, STAGE_COUNTS[i], search->best.down_stages});
    for (size_t i = 0; i < COUNT_OF(STAGE_COUNTS); i++)
        try_tiles(search, (ExpertTiles){search->best.tokens, search->best.gate_up_stages, STAGE_COUNTS[i]});
    if (kernel_rig_is_sound(search->rig))
        printf("%5d rows: %3d tokens, %2d and %2d stages, %8.1f us (%.1f by default)\n", search->rows,
               search->best.tokens, search->best.gate_up_stages, search->best.down_stages, search->best_seconds * 1e6,
               usual_seconds * 1e6);
    fflush(stdout);
    return search->best;
}

static bool tune(const KernelSettings *settings, const ExpertLayerShape *shape, const char *folder, Error *error)
{
    ExpertLayers layers;
    Search search = {kernel_rig_open(settings, "tune-moe"), .layers = &layers};
    expert_layers_make(&layers, search.rig, shape, settings->backend.dtype, ROW_COUNTS[COUNT_OF(ROW_COUNTS) - 1]);
    kernel_rig_prepare(search.rig, expert_layers_ops(&layers, EXPERT_LAYERS), &layers.batch.limits);
    ExpertTuning tuning = {.count = COUNT_OF(ROW_COUNTS)};
    for (int32_t i = 0; i < tuning.count; i++) {
        search.rows = ROW_COUNTS[i];
        tuning.items[i] = (TunedTiles){search.rows, find_tiles(&search, shape)};
    }
    char *path =
        kernel_rig_is_sound(search.rig) ? expert_tuning_save(&tuning, &layers.tuned_shape, folder, error) : NULL;
    bool ok = kernel_rig_close(search.rig, error) && path;
    if (ok)
        printf("Wrote %s\n", path);
    free(path);
    return ok;
}

static bool read_shape(ExpertLayerShape *shape, KernelSettings *settings, const char *model, const Options *options,
                       Error *error)
{
    ModelConfig config;
    if (!model)
        return error_set(error, ERROR_BAD_REQUEST, "--model is needed.");
    if (!model_config_load(&config, model, options, error))
        return false;
    const ExpertConfig *experts = &config.experts;
    if (experts->style == EXPERTS_NONE)
        return error_set(error, ERROR_BAD_REQUEST, "%s has no experts to tune.", config.architecture);
    if (!expert_config_check_parts(experts, options->ep_size, options->tp_size, error))
        return false;
    settings->weight_format = config.quantization.format;
    if (!has_tiles(settings->weight_format))
        return error_set(error, ERROR_BAD_REQUEST,
                         "The kernel for MXFP4, and for groups of fewer than 128 inputs, has nothing to tune.");
    settings->backend.dtype = config.dtype == DTYPE_F32 ? DTYPE_BF16 : config.dtype;
    *shape =
        (ExpertLayerShape){.hidden_width = config.hidden_width,
                           .width = ROUND_UP(DIVIDE_UP(experts->width, options->tp_size / options->ep_size), 8),
                           .experts = experts->routing.experts,
                           .held_experts = experts->routing.experts / options->ep_size,
                           .chosen = experts->routing.chosen,
                           .shared_experts = config.has_mlp_bias || options->ep_size > 1 ? 0 : experts->shared_count};
    return true;
}

int bench_tune_moe_main(int count, char **arguments)
{
    int32_t cases_run = 0;
    KernelSettings settings = {.device = "cuda", .backend.device_shares = 1, .cases_run = &cases_run};
    Options options = {.tp_size = 1, .ep_size = 1, .dtype = "auto", .dry_run = true};
    const char *model = NULL, *folder = ".";
    const CommandFlag table[] = {
        {"model|model-path", "A folder with the model's config.json.", .string = &model},
        {"tp|tp-size", "As the model will be served.", .integer = &options.tp_size, .lowest = 1, .highest = RANKS_MAX},
        {"ep|ep-size", "As the model will be served.", .integer = &options.ep_size, .lowest = 1, .highest = RANKS_MAX},
        {"dtype", "Of the weights.", .string = &options.dtype, .choices = "auto|bfloat16|float16"},
        {"quantization", "As the model will be served.", .string = &options.quantization,
         .choices = "fp8|w8a8_fp8|w8a8_int8"},
        {"torchao-config", "As the model will be served.", .string = &options.torchao_config,
         .choices = "int8wo|fp8wo|int4wo-128|int4wo-256"},
        {"base-gpu-id", "Which GPU.", .integer = &settings.backend.device_index},
        {"output-dir", "Where the file goes.", .string = &folder},
    };
    CommandFlags flags = {0};
    command_flags_add(&flags, table, COUNT_OF(table));
    int status;
    if (!command_flags_parse(&flags, USAGE, count, arguments, NULL, &status))
        return status;

    Error error;
    ExpertLayerShape shape = {0};
    if (read_shape(&shape, &settings, model, &options, &error) &&
        (access(folder, W_OK) == 0 ||
         error_set(&error, ERROR_BAD_REQUEST, "--output-dir %s is not a folder that can be written.", folder)) &&
        tune(&settings, &shape, folder, &error))
        return EXIT_SUCCESS;
    log_error("%s", error.message);
    return error.kind == ERROR_BAD_REQUEST ? EXIT_USAGE : EXIT_FAILURE;
}
