#include "tp_worker/models/draft.h"

#include "tp_worker/models/decoder.h"
#include "tp_worker/models/quantizing.h"

typedef struct {
    Builder *b;
    const DraftConfig *config;
    Draft *draft;
    Model *target;
} Recording;

/* Words that only drafts need */

static void copy_into(Builder *b, const Tensor *in, const Tensor *out, int32_t first_column)
{
    add_op(b, (Op){OP_COPY_ROWS, "join", .copy_rows = {in, out, .first_column = first_column}});
}

static Normed side_by_side(Builder *b, const Tensor *left, const Tensor *right)
{
    const Tensor *both = new_rows(b, left->columns + right->columns);
    copy_into(b, left, both, 0);
    copy_into(b, right, both, left->columns);
    return (Normed){.values = both};
}

static const Tensor *normed_by(Builder *b, const Tensor *in, Norm norm)
{
    return start_stream(b, in, norm).normed.values;
}

static Norm named_norm(const Recording *r, const char *name)
{
    return declare_norm(r->b, name, r->config->model.hidden_width, r->config->model.norm_epsilon);
}

static const Tensor *fuse(const Recording *r, const char *name, Normed in)
{
    Projection whole = {name, share_all(r->config->model.hidden_width)};
    return project(r->b, in, declare_stacked(r->b, name, &whole, 1, in.values->columns, r->config->has_fusion_bias));
}

static void enter_first_layer(const Recording *r)
{
    builder_enter(r->b, "model.layers.%d.", r->config->first_layer);
}

/* What goes into the layers */

static const Tensor *embeddings(const Recording *r)
{
    const ModelConfig *model = &r->config->model;
    builder_leave(r->b);
    Vocabulary vocabulary =
        r->config->has_own_embedding
            ? declare_vocabulary(r->b, "model.embed_tokens", NULL, model->vocabulary_size, model->hidden_width)
            : r->target->ends->embedding;
    vocabulary.scale = 0;
    return look_up_tokens(r->b, vocabulary);
}

/* EAGLE3 fuses three of the target's layers. The others read the output of its final norm. */
static void record_intake(const Recording *r)
{
    Draft *draft = r->draft;
    bool is_tapped = r->config->kind == DRAFT_EAGLE3;
    draft->features = is_tapped ? r->target->tapped : r->target->ends->residual;
    draft->gathered = new_rows(r->b, draft->features->columns);
    builder_enter(r->b, "model.");
    draft->carried = is_tapped ? fuse(r, "fc", (Normed){.values = draft->gathered})
                               : normed_by(r->b, draft->gathered, r->target->ends->final_norm);
    draft->intake.count = program_forward(draft->model.program).count;
}

static Stream begin_eagle(const Recording *r)
{
    Normed both = side_by_side(r->b, embeddings(r), r->draft->carried);
    builder_enter(r->b, "model.");
    return start_stream(r->b, fuse(r, "fc", both), (Norm){0});
}

/* Its attention reads the token and the hidden state side by side, and only the latter is the residual. */
static Stream begin_eagle3(const Recording *r)
{
    const Tensor *tokens = embeddings(r);
    enter_first_layer(r);
    Stream stream = start_stream(r->b, r->draft->carried, named_norm(r, "hidden_norm"));
    stream.normed = side_by_side(r->b, normed_by(r->b, tokens, named_norm(r, "input_layernorm")), stream.normed.values);
    return stream;
}

static Stream begin_mtp(const Recording *r)
{
    const Tensor *tokens = embeddings(r);
    enter_first_layer(r);
    tokens = normed_by(r->b, tokens, named_norm(r, "enorm"));
    Normed both = side_by_side(r->b, tokens, normed_by(r->b, r->draft->carried, named_norm(r, "hnorm")));
    const Tensor *fused = fuse(r, "eh_proj", both);
    return start_stream(r->b, fused, named_norm(r, "input_layernorm"));
}

/* What comes out of them */

static const WeightSlice *slice_of(const Manifest *manifest, const Tensor *tensor)
{
    const WeightSlice *slice = manifest->slices.items;
    while (slice->target != tensor)
        slice++;
    return slice;
}

/* The mapped tokens' rows of the target's head, loaded once more as a head of their own. */
static Vocabulary declare_mapped_head(const Recording *r)
{
    const Vocabulary *whole = &r->target->ends->head;
    Manifest *manifest = &r->target->manifest;
    Builder for_target = *r->b;
    for_target.model = r->target;
    Vocabulary head = declare_vocabulary(&for_target, "lm_head", NULL, r->config->logit_count, whole->table->columns);
    head.logit_cap = whole->logit_cap;
    manifest->slices.count--;

    WeightSlice slice = *slice_of(manifest, whole->table);
    const int32_t *tokens = r->config->token_map.items + head.tokens.span.first;
    slice.target = head.table;
    for (slice.target_row = 0; slice.target_row < head.tokens.span.count; slice.target_row += slice.rows.count) {
        slice.rows = (Span){tokens[slice.target_row], 1};
        while (slice.target_row + slice.rows.count < head.tokens.span.count &&
               tokens[slice.target_row + slice.rows.count] == slice.rows.first + slice.rows.count)
            slice.rows.count++;
        slice.is_ranks_own = true;
        array_push(&manifest->slices, slice);
    }
    return head;
}

static Vocabulary choose_head(const Recording *r)
{
    const DraftConfig *config = r->config;
    builder_leave(r->b);
    if (!config->has_own_head)
        return config->token_map.count ? declare_mapped_head(r) : r->target->ends->head;
    return declare_vocabulary(r->b, "lm_head", NULL, config->logit_count, config->model.hidden_width);
}

static ModelEnds record_head_layers(const Recording *r)
{
    DraftKind kind = r->config->kind;
    record_intake(r);
    Positions positions = decoder_positions(r->b, &r->config->model);
    Stream stream = kind == DRAFT_EAGLE ? begin_eagle(r) : kind == DRAFT_EAGLE3 ? begin_eagle3(r) : begin_mtp(r);
    decoder_layers(r->b, &r->config->model, r->config->first_layer, &stream, positions);
    r->draft->paused[1].live = stream.residual;

    ModelEnds ends = {.head = choose_head(r), .residual = stream.residual};
    if (kind == DRAFT_EAGLE3)
        ends.final_norm = named_norm(r, "model.norm");
    if (kind == DRAFT_MTP) {
        /* Its next level, like its first, reads a hidden state that has been through a final norm. */
        const Tensor *rows = new_rows(r->b, stream.residual->columns);
        copy_into(r->b, stream.residual, rows, 0);
        enter_first_layer(r);
        ends.residual = normed_by(r->b, rows, named_norm(r, "shared_head.norm"));
    }
    return ends;
}

/* Names */

static void rename_slices(Manifest *manifest, const char *from, const char *prefix, const char *to)
{
    for (WeightSlice *slice = manifest->slices.items; slice < manifest->slices.items + manifest->slices.count; slice++)
        if (text_starts_with(text_of(slice->name), text_of(from)))
            slice->name = arena_format(&manifest->arena, "%s%s%s", prefix, to, slice->name + strlen(from));
}

/* Heads come with copies of what they share with the target, and an MTP layer comes with the whole target. */
static void name_as_stored(Manifest *manifest, const DraftConfig *config)
{
    static const char *const UNUSED[] = {"d2t", "t2d", "embed_tokens.", "model.embed_tokens.", "lm_head."};
    if (config->kind == DRAFT_MTP) {
        array_push(&manifest->unused_prefixes, "");
        return;
    }
    if (config->layer_prefix)
        rename_slices(manifest, "model.layers.0.", "model.", config->layer_prefix);
    rename_slices(manifest, "model.", config->prefix, "");
    for (size_t i = 0; i < COUNT_OF(UNUSED); i++)
        array_push(&manifest->unused_prefixes, UNUSED[i]);
}

static ModelPlacement place_draft(const ModelPlacement *targets)
{
    bool is_whole = targets->shard_count > 1;
    return (ModelPlacement){.rank = is_whole ? 0 : targets->rank,
                            .rank_count = is_whole ? 1 : targets->rank_count,
                            .activation_dtype = targets->activation_dtype,
                            .limits = targets->limits,
                            .is_draft = true};
}

static void divide_forward(Draft *draft, int32_t slots)
{
    OpList forward = program_forward(draft->model.program);
    const Op *first = forward.items + draft->intake.count, *end = forward.items + forward.count, *last = end - 1;
    while (last->kind != OP_ATTENTION && last->kind != OP_LATENT_ATTENTION)
        last--;
    draft->intake.items = forward.items;
    draft->layers = (OpList){first, (size_t)(last + 1 - first)};
    draft->rest = (OpList){last + 1, (size_t)(end - last - 1)};
    if (!draft->features)
        return;
    draft->paused[0].live = last->kind == OP_ATTENTION ? last->attention.out : last->latent_attention.out;
    for (DraftState *state = draft->paused; state < draft->paused + DRAFT_PAUSED_STATES; state++)
        state->saved = program_tensor(draft->model.program, state->live->dtype, slots, state->live->columns);
}

void draft_record(Draft *draft, const DraftConfig *config, Model *target, const ModelPlacement *placement)
{
    const BatchLimits *limits = &placement->limits;
    *draft = (Draft){.model.program = program_create(limits->rows),
                     .model.manifest.quantization = config->model.quantization};
    draft->model.manifest.quantization.quantizes_head &= config->has_own_head;
    Program *program = draft->model.program;
    Builder builder = {.model = &draft->model, .placement = place_draft(placement), .dtype = config->model.dtype};
    builder_start(&builder);

    bool is_head = config->kind != DRAFT_WHOLE_MODEL;
    ModelEnds ends = is_head ? record_head_layers(&(Recording){&builder, config, draft, target})
                             : decoder_forward(&builder, &config->model);
    int32_t width = ends.residual->columns;
    int32_t state_count = limits->slots * placement->guess_table->branches;
    draft->output =
        (DraftState){ends.residual, program_tensor(program, placement->activation_dtype, state_count, width)};

    program_begin_head(program, limits->logit_rows);
    draft->head_input = new_rows(&builder, width);
    const Tensor *hidden =
        ends.final_norm.weight ? normed_by(&builder, draft->head_input, ends.final_norm) : draft->head_input;
    draft->logits = project_logits(&builder, hidden, ends.head);

    model_quantize(&draft->model);

    divide_forward(draft, limits->slots);
    if (is_head)
        name_as_stored(&draft->model.manifest, config);
}
