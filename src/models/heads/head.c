/* What draft heads take from the model, and the steps that they share. */
#include "models/heads/head.h"

#include "base/memory.h"
#include "checkpoint/names.h"

#define NEVER_DRAWN (-1e30f) /* a logit; samplers refuse one that is infinite */

static bool is_building(const builder *model) {
    const head_builder *self = model->drafter;
    return self && self->source && checkpoint_ok(self->source) && checkpoint_ok(model->source);
}

/* ---- The model's side ------------------------------------------------------------------------ */

void head_read_taps(head_builder *self, const builder *model, config section, const char *key,
                    int32_t offset) {
    const json_object *list = json_get(section.object, key);
    size_t count = json_length(list);
    bool fits = count > 0 && count <= HEAD_MAX_TAPS;
    for (size_t i = 0; fits && i < count; i++) {
        json_object *item = json_object_array_get_idx(list, i);
        int32_t layer = json_object_get_int(item);
        fits = json_object_is_type(item, json_type_int) && layer >= -offset &&
               layer <= model->kept_layers - offset;
        self->taps[self->tap_count++] = fits ? layer + offset : 0;
    }
    if (!fits)
        fault_set(&self->source->fault, INGLE_ERROR_ARGUMENT,
                  "config.json: \"%s\" must list 1 to %d of the main model's %d layers; choose the "
                  "drafter that was made for this model",
                  key, HEAD_MAX_TAPS, model->kept_layers);
}

void head_prepare(builder *model) {
    head_builder *self = model->drafter;
    if (!self || !checkpoint_ok(model->source))
        return;
    head_open(self, model);
    if (is_building(model) && self->kind == HEAD_EAGLE3)
        eagle3_read_taps(self, model);
    if (is_building(model) && self->kind == HEAD_DFLASH)
        dflash_read_taps(self, model);
    if (!is_building(model))
        return;
    model->keeps_rows = self->tap_count == 0;
    for (int32_t i = 0; i < self->tap_count; i++)
        model->keeps_rows |= self->taps[i] == model->kept_layers;
    if (self->tap_count)
        self->tapped =
            program_add_buffer(model->code, ROWS_TOKENS, self->tap_count * model->sizes.hidden);
}

void head_copy(builder *build, view input, view output) {
    int32_t *order = BUILD_ARRAY(build, input.width, int32_t);
    for (int32_t i = 0; order && i < input.width; i++)
        order[i] = i;
    program_add(build->code, (op){OP_PERMUTE, input, output, .order = order});
}

void head_tap(builder *model, int32_t layer) {
    int32_t width = model->sizes.hidden;
    for (int32_t i = 0; is_building(model) && i < model->drafter->tap_count; i++)
        if (model->drafter->taps[i] == layer)
            head_copy(model, model->residual, view_slice(model->drafter->tapped, i * width, width));
}

void head_keep_hidden(builder *model, op_norm norm) {
    if (!is_building(model) || model->drafter->tap_count)
        return;
    model->drafter->carried = build_buffer(model, model->sizes.hidden);
    build_add_norm(model, model->residual, model->drafter->carried, norm);
}

void head_build(builder *model) {
    head_builder *self = model->drafter;
    const program *code = model->code;
    if (self && self->path && !code->failed && (!self->source || checkpoint_ok(self->source)) &&
        (!self->source || model->speech || !code->op_count ||
         code->ops[code->op_count - 1].kind != OP_SAMPLE))
        fault_set(&model->source->fault, INGLE_ERROR_ARGUMENT,
                  "this model writes no text from a prompt, so it has no use for --draft-model");
    if (is_building(model) && self->kind == HEAD_EAGLE3)
        eagle3_build(model);
    if (is_building(model) && self->kind == HEAD_DFLASH)
        dflash_build(model);
    if (is_building(model) && !self->traits.name)
        fault_set(&self->source->fault, INGLE_ERROR_ARGUMENT,
                  "%s, which the main model is not; choose the drafter that was made for it",
                  self->kind == HEAD_MTP ? "an MTP layer serves Qwen3-Next, Qwen3.5 or GLM"
                                         : "this assistant serves Gemma 4");
}

/* Of the weights that one row meets. */
static double part_bytes(const program *code, program_part part) {
    double bytes = 1;
    for (const op *source = code->ops; source < code->ops + code->op_count; source++) {
        const weight *matrices[MATMUL_MAX_PARTS];
        const op_router *router = &source->experts.router;
        double share =
            source->kind == OP_EXPERTS ? (double)router_picks(router) / router_experts(router) : 1;
        for (int32_t i = op_weights(source, matrices); i-- > 0;)
            if (source->part == part && source->kind != OP_EMBED)
                bytes += share * (double)weight_bytes(matrices[i]);
    }
    return bytes;
}

void head_finish(head_builder *self, program *code) {
    if (self->traits.fills)
        head_add_fill(self, code);
    self->traits.cost_estimate = part_bytes(code, PART_DRAFT) / part_bytes(code, PART_MODEL);
}

/* ---- The head's ------------------------------------------------------------------------------ */

builder head_start(builder *model) {
    head_builder *self = model->drafter;
    program *code = model->code;
    if (!code->failed) {
        self->embed = code->ops[0];
        self->head = code->ops[code->op_count - 2];
        self->sample = code->ops[code->op_count - 1];
    }
    return (builder){self->source,    self->source->text,    code,
                     .layer = -1,     .sizes = model->sizes, .rows = ROWS_TOKENS,
                     .drafter = self, .keeps_rows = true};
}

view head_join(builder *build, op embed) {
    view carried = build->drafter->carried;
    int32_t width = embed.output.width;
    view both = build_buffer(build, width + carried.width);
    build->code->part = PART_DRAFT;
    program_add(build->code,
                (op){OP_GATHER, carried, view_slice(both, width, carried.width), .recalls = true});
    embed.output = view_slice(both, 0, width);
    program_add(build->code, embed);
    return both;
}

void head_expect(builder *build, const char *what, int32_t own, int32_t models) {
    if (own != models)
        fault_set(&build->source->fault, INGLE_ERROR_ARGUMENT,
                  "its %s is %d, but the main model's is %d; choose the drafter that was made for "
                  "this model",
                  what, own, models);
}

static view wanted_rows(builder *build, view hidden) {
    build->rows = ROWS_OUTPUTS;
    return build_current_rows(build, hidden);
}

void head_sample_shared(builder *build, view hidden) {
    op head = build->drafter->head;
    head.input = wanted_rows(build, hidden);
    program_add(build->code, head);
    program_add(build->code, build->drafter->sample);
}

/* The token of each of the head's rows lies so far beyond that row's number. */
static int64_t read_offset(const tensor *offsets, int32_t row) {
    int64_t wide = 0, room;
    int32_t narrow = 0;
    bool is_wide = offsets && strcmp(offsets->type, "I64") == 0;
    size_t size = is_wide ? sizeof wide : sizeof narrow;
    if (offsets)
        memcpy(is_wide ? (void *)&wide : &narrow,
               ranges_read(offsets->data, (uint64_t)row * size, size, &room), size);
    return is_wide ? wide : narrow;
}

/* Spreads the logits over the model's vocabulary, where each token then meets the same noise. */
static void spread_logits(builder *build, view own, view all) {
    checkpoint *source = build->source;
    const tensor *offsets = names_find(source, "d2t", "");
    if (offsets || (source->has_files && own.width < all.width))
        names_require(source, "d2t", "", SHAPE(own.width),
                      offsets && strcmp(offsets->type, "I32") == 0 ? "I32" : "I64");
    int32_t *order = BUILD_ARRAY(build, all.width, int32_t);
    float *gain = BUILD_ARRAY(build, all.width, float),
          *bias = BUILD_ARRAY(build, all.width, float);
    for (int32_t row = 0; bias && row < own.width; row++) {
        int64_t offset = read_offset(offsets, row);
        if (offset < -row || offset >= all.width - row) {
            fault_set(&source->fault, INGLE_ERROR_ARGUMENT,
                      "it drafts tokens that the main model's vocabulary of %d lacks; choose the "
                      "drafter that was made for this model",
                      all.width);
            break;
        }
        order[row + offset] = row;
        gain[row + offset] = 1;
    }
    for (int32_t token = 0; bias && token < all.width; token++)
        bias[token] = gain[token] != 0 ? 0 : NEVER_DRAWN;
    program_add(build->code, (op){OP_PERMUTE, own, all, .order = order});
    program_add(build->code, (op){OP_ACTIVATE, all, all,
                                  .activate = {ACTIVATION_AFFINE, .gain = gain, .bias = bias}});
}

void head_sample_own(builder *build, view hidden, const char *module, int32_t rows) {
    view all = build->drafter->sample.input;
    op_matmul head = {{build_linear(build, module, rows, hidden.width, false)}, 1};
    view own = rows == all.width ? all : program_add_buffer(build->code, ROWS_LOGITS, rows);
    program_add(build->code, (op){OP_MATMUL, wanted_rows(build, hidden), own, .matmul = head});
    if (rows != all.width)
        spread_logits(build, own, all);
    program_add(build->code, (op){OP_SAMPLE, all});
}
