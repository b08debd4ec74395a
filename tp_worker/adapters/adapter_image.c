#include "tp_worker/adapters/adapter_image.h"

#include <inttypes.h>

#include "common/fingerprint.h"
#include "tp_worker/adapters/peft_config.h"
#include "tp_worker/weights/safetensors.h"

typedef struct {
    const StoredTensor *down; /* lora_A */
    const StoredTensor *up;   /* lora_B */
    Text module;              /* as the adapter names it */
} Factors;

/* Matching tensors with sites */

static bool take_suffix(Text *name, Text suffix)
{
    bool has_it = text_ends_with(*name, suffix);
    name->length -= has_it ? suffix.length : 0;
    return has_it;
}

/* PEFT writes base_model.model.MODULE.lora_A.weight. Trainers that save its state themselves may leave out the prefix,
 * or leave in the adapter's name. */
static bool parse_name(const char *stored_name, Text *module, bool *is_down)
{
    Text name = text_of(stored_name), prefix = TEXT("base_model.model.");
    if (text_starts_with(name, prefix))
        name = text_slice(name, prefix.length, name.length);
    bool is_weight = take_suffix(&name, TEXT(".default.weight")) || take_suffix(&name, TEXT(".weight"));
    *is_down = take_suffix(&name, TEXT(".lora_A"));
    bool is_factor = is_weight && (*is_down || take_suffix(&name, TEXT(".lora_B")));
    *module = name;
    return is_factor;
}

/* An adapter names a module as the checkpoint that it was trained on does, which may be by an alias. */
static bool names_site(Text module, const AdapterSite *site, const Manifest *manifest)
{
    bool is_same = text_is(module, site->module);
    for (size_t i = 0; !is_same && i < manifest->aliases.count; i++) {
        char *stored = name_alias_apply(manifest->aliases.items[i], site->module);
        is_same = stored && text_is(module, stored);
        free(stored);
    }
    return is_same;
}

static bool match_tensor(const Model *model, const StoredTensor *tensor, Factors *factors, Error *error)
{
    const AdapterSites *sites = &model->adapters;
    Text module;
    bool is_down;
    if (!parse_name(tensor->name, &module, &is_down))
        return error_set(error, ERROR_UNSUPPORTED,
                         "The tensor %s is no lora_A or lora_B. Adapters that change embeddings or replace whole "
                         "modules (modules_to_save) are not supported.",
                         tensor->name);
    size_t index = 0;
    while (index < sites->sites.count && !names_site(module, &sites->sites.items[index], &model->manifest))
        index++;
    if (index == sites->sites.count)
        return error_set(error, ERROR_UNSUPPORTED,
                         "The adapter changes %.*s. It may change only this model's projections of attention and of a "
                         "dense MLP, as far as --lora-target-modules lists them.",
                         TEXT_ARGUMENTS(module));
    const StoredTensor **place = is_down ? &factors[index].down : &factors[index].up;
    if (*place)
        return error_set(error, ERROR_BAD_REQUEST, "The tensors %s and %s are the same factor.", (*place)->name,
                         tensor->name);
    *place = tensor;
    factors[index].module = module;
    return true;
}

/* Reading */

static bool check_factor(const StoredTensor *tensor, int32_t rows, int32_t columns, Error *error)
{
    if (!tensor->has_dtype || (tensor->dtype != DTYPE_F32 && tensor->dtype != DTYPE_F16 && tensor->dtype != DTYPE_BF16))
        return error_set(error, ERROR_UNSUPPORTED, "The tensor %s is stored as %s, not as BF16, F16 or F32.",
                         tensor->name, tensor->format);
    if (tensor->dimension_count != 2)
        return error_set(error, ERROR_BAD_REQUEST, "The tensor %s is not a matrix.", tensor->name);
    if (tensor->shape[0] != rows || tensor->shape[1] != columns)
        return error_set(error, ERROR_BAD_REQUEST,
                         "The tensor %s has the shape [%" PRId64 ", %" PRId64
                         "], but this model and " ADAPTER_CONFIG_FILE " call for [%d, %d].",
                         tensor->name, tensor->shape[0], tensor->shape[1], rows, columns);
    return true;
}

/* Returns the values, which the caller frees, or NULL. */
static float *read_floats(const StoredTensor *tensor, Error *error)
{
    size_t count = (size_t)(tensor->shape[0] * tensor->shape[1]);
    void *stored = memory_allocate(tensor->bytes, 1);
    float *values = safetensors_read(tensor, 0, tensor->bytes, stored, error) ? NEW_ARRAY(float, count) : NULL;
    if (values)
        dtype_convert(values, DTYPE_F32, stored, tensor->dtype, count);
    free(stored);
    return values;
}

/* A rank that holds some of the outputs takes all of A, and one that holds some of the inputs all of B. Either way the
 * change is split as the product is, and needs no collective of its own. */
static SiteImage lay_out(const AdapterSite *site, LowRankHeader header, const float *down, const float *up)
{
    const WeightSlice *share = &site->share;
    size_t rank = (size_t)header.rank, inputs = (size_t)share->target_columns;
    size_t outputs = LOW_RANK_PADDED((size_t)share->rows.count);
    header.rank = LOW_RANK_PADDED(header.rank);
    size_t count = low_rank_value_count(header.rank, share->target_columns, share->rows.count);
    float *values = NEW_ARRAY(float, count), *transposed = values + header.rank * inputs;
    for (size_t i = 0; i < rank; i++) {
        for (int32_t column = 0; column < share->columns.count; column++)
            values[i * inputs + column] = down[i * share->stored_columns + share->columns.first + column];
        for (int32_t row = 0; row < share->rows.count; row++)
            transposed[i * outputs + row] = up[(size_t)(share->rows.first + row) * rank + i];
    }
    size_t bytes = sizeof header + count * dtype_bytes(site->slots->dtype);
    SiteImage image = {memory_allocate(bytes, 1), bytes};
    *image.header = header;
    dtype_convert(image.header + 1, site->slots->dtype, values, DTYPE_F32, count);
    free(values);
    return image;
}

static bool read_site(SiteImage *image, const AdapterSite *site, Factors factors, const PeftConfig *config,
                      int32_t rank_max, Error *error)
{
    LowRankHeader header = {0};
    if (!factors.down && !factors.up) {
        *image = (SiteImage){memory_copy(&header, sizeof header), sizeof header};
        return true;
    }
    if (!factors.down || !factors.up)
        return error_set(error, ERROR_BAD_REQUEST, "%s has no lora_%c.", site->module, factors.down ? 'B' : 'A');
    char *module = string_format("%.*s", (int)factors.module.length, factors.module.bytes);
    bool is_described = peft_config_describe(config, module, &header.rank, &header.scale, error);
    free(module);
    if (!is_described || !check_factor(factors.down, header.rank, site->share.stored_columns, error) ||
        !check_factor(factors.up, site->share.stored_rows, header.rank, error))
        return false;
    if (header.rank > rank_max)
        return error_set(error, ERROR_BAD_REQUEST,
                         "%s has rank %d, and this server has room for %d. Start it with a larger --max-lora-rank.",
                         site->module, header.rank, rank_max);
    float *down = read_floats(factors.down, error), *up = down ? read_floats(factors.up, error) : NULL;
    if (up)
        *image = lay_out(site, header, down, up);
    free(down);
    free(up);
    return image->header != NULL;
}

static bool read_sites(AdapterImage *image, const Model *model, const SafetensorsFile *file, const PeftConfig *config,
                       Error *error)
{
    const AdapterSites *sites = &model->adapters;
    Factors *factors = NEW_ARRAY(Factors, image->site_count);
    bool ok = file->tensor_count > 0 || error_set(error, ERROR_BAD_REQUEST, "It holds no tensors.");
    for (size_t i = 0; ok && i < file->tensor_count; i++)
        ok = match_tensor(model, &file->tensors[i], factors, error);
    for (size_t i = 0; ok && i < image->site_count; i++)
        ok = read_site(&image->sites[i], &sites->sites.items[i], factors[i], config, sites->limits.rank_max, error);
    free(factors);
    return ok || error_prefix(error, "%s", file->path);
}

bool adapter_image_read(AdapterImage *image, const Model *model, const char *folder, Error *error)
{
    size_t site_count = model->adapters.sites.count;
    *image = (AdapterImage){NEW_ARRAY(SiteImage, site_count), site_count};
    PeftConfig config;
    char *path = string_format("%s/" ADAPTER_WEIGHTS_FILE, folder);
    SafetensorsFile *file = peft_config_read(&config, folder, error) ? safetensors_open(path, error) : NULL;
    bool ok = file && read_sites(image, model, file, &config, error);
    if (file)
        safetensors_close(file);
    peft_config_release(&config);
    free(path);
    return ok;
}

void adapter_image_release(AdapterImage *image)
{
    for (size_t i = 0; i < image->site_count; i++)
        free(image->sites[i].header);
    free(image->sites);
    *image = (AdapterImage){0};
}
