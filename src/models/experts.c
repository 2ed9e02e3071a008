/* Mixture of experts (MoE): routed experts, from each of the layouts that they are stored in. */
#include "checkpoint/names.h"
#include "checkpoint/packed.h"
#include "checkpoint/widening.h"
#include "models/blocks.h"

static const char *const part_names[EXPERT_PARTS] = {"gate_proj", "up_proj", "down_proj"};

op_router build_read_router(builder *build, const char *count_key, const char *chosen_key,
                            op_router defaults) {
    config settings = build->config;
    op_router router = defaults;
    if (!config_has(settings, count_key) && config_has(settings, "num_local_experts"))
        count_key = "num_local_experts";
    router.count = config_int(settings, count_key, defaults.count, 1, ROUTER_MAX_EXPERTS);
    router.chosen = config_int(settings, chosen_key, defaults.chosen, 1, ROUTER_MAX_CHOSEN);
    if (router.chosen > router.count)
        fault_set(settings.fault, INGLE_ERROR_FORMAT,
                  "config.json: \"%s\" (%d) cannot be more than \"%s\" (%d)", chosen_key,
                  router.chosen, count_key, router.count);
    return router;
}

/* ---- Layouts --------------------------------------------------------------------------------- */

/* [expert][rows][columns] */
static tensor_shape stack_shape(const builder *build, const experts_block *block,
                                expert_part part) {
    int32_t count = block->settings.router.count, hidden = build->sizes.hidden;
    return part == EXPERT_DOWN ? SHAPE(count, hidden, block->width)
                               : SHAPE(count, block->width, hidden);
}

static tensor_shape transposed(tensor_shape stack) {
    return SHAPE(stack.sizes[0], stack.sizes[2], stack.sizes[1]);
}

static local_name stack_name(const builder *build, const experts_block *block, expert_part part) {
    return build_name(build, "%s.%s", block->stacked, part_names[part]);
}

static const weight *use_stack(builder *build, const experts_block *block, expert_part part,
                               const weight *stack) {
    checkpoint *source = build->source;
    tensor_shape shape = stack_shape(build, block, part);
    if (stack && source->amend_experts)
        stack = source->amend_experts(source->amender,
                                      (expert_stack){NAME("%s", block->module),
                                                     NAME("%s", block->stacked), part_names[part],
                                                     block->interleaved, shape},
                                      stack);
    return checkpoint_use(source, stack, stack_name(build, block, part).text, shape);
}

/* A part, from the rows that `pattern` picks out of a stack and out of its biases. */
static matmul_part use_part(builder *build, const experts_block *block, expert_part part,
                            const weight *stack, row_pattern pattern, const char *bias_name) {
    checkpoint *source = build->source;
    tensor_shape shape = stack_shape(build, block, part);
    int32_t count = shape.sizes[0], rows = shape.sizes[1];
    matmul_part used = {use_stack(build, block, part, view_pick(source, stack, pattern))};
    if (block->bias)
        used.bias = checkpoint_floats_as(
            source, bias_name, SHAPE(count, rows * (pattern.period / pattern.run)), pattern,
            NAME("%s.%s.bias", block->stacked, part_names[part]), SHAPE(count, rows));
    return used;
}

/* MLX's: a stack for each part. */
static matmul_part read_stack(builder *build, const experts_block *block, expert_part part) {
    const weight *stack = checkpoint_stored(build->source, stack_name(build, block, part).text,
                                            stack_shape(build, block, part));
    return use_part(build, block, part, stack, EVERY_ROW,
                    NAME("%s.%s.bias", block->stacked, part_names[part]));
}

/* MLX keeps them in one tensor, which takes their place among the entries. */
static const float *read_biases(builder *build, const experts_block *block, expert_part part,
                                tensor_shape shape) {
    size_t rows = (size_t)shape.sizes[1], entries = build->source->entry_count;
    float *all = checkpoint_allocate(build->source, (size_t)shape.sizes[0] * rows, sizeof *all);
    for (int32_t i = 0; all && i < shape.sizes[0]; i++) {
        const float *own = checkpoint_floats(
            build->source, NAME("%s.%d.%s.bias", block->module, i, part_names[part]),
            SHAPE(shape.sizes[1]));
        if (own)
            memcpy(all + (size_t)i * rows, own, rows * sizeof *own);
    }
    weight *joined = BUILD_ARRAY(build, 1, weight);
    if (!joined)
        return NULL;
    *joined = (weight){"", shape.sizes[0] * shape.sizes[1], 1, .data.values = (const uint8_t *)all};
    build->source->entry_count = entries;
    names_add_entry(
        build->source, NAME("%s.%s.bias", block->stacked, part_names[part]),
        (checkpoint_entry){NULL, SHAPE(shape.sizes[0], shape.sizes[1]), joined, .floats = all});
    return all;
}

/* A module for each expert. Only quantizers write these with biases. Biases and adapters would not
 * follow a change in the order of rows. */
static void read_modules(builder *build, const experts_block *block, matmul_part *parts) {
    checkpoint *source = build->source;
    int32_t count = block->settings.router.count;
    const weight *modules[EXPERT_PARTS][ROUTER_MAX_EXPERTS] = {0};
    for (expert_part part = 0; part < EXPERT_PARTS; part++) {
        tensor_shape shape = stack_shape(build, block, part);
        for (int32_t i = 0; i < count; i++)
            modules[part][i] =
                checkpoint_stored(source, NAME("%s.%d.%s", block->module, i, part_names[part]),
                                  SHAPE(shape.sizes[1], shape.sizes[2]));
    }
    const int32_t *order = NULL;
    bool are_aligned = !block->bias && !source->amend_experts &&
                       view_align_experts(source, modules[EXPERT_GATE], modules[EXPERT_UP],
                                          modules[EXPERT_DOWN], count, &order);
    for (expert_part part = 0; part < EXPERT_PARTS; part++) {
        if (!are_aligned)
            view_make_alike(source, modules[part], count);
        weight *stack = view_stack(source, modules[part], count);
        if (stack && part != EXPERT_DOWN)
            stack->input_order = order;
        parts[part].matrix = use_stack(build, block, part, stack);
        if (block->bias)
            parts[part].bias = read_biases(build, block, part, stack_shape(build, block, part));
    }
}

/* A quantizer's stack of such modules. */
static matmul_part read_packed_stack(builder *build, const experts_block *block, expert_part part) {
    const weight *stack =
        checkpoint_stored(build->source, NAME("%s.%s", block->module, part_names[part]),
                          stack_shape(build, block, part));
    return use_part(build, block, part, stack, EVERY_ROW,
                    NAME("%s.%s.bias", block->module, part_names[part]));
}

static const weight *read_tensor(builder *build, const experts_block *block, const char *name,
                                 tensor_shape shape, bool is_transposed) {
    local_name module = build_name(build, "%s.%s", block->module, name);
    if (packed_find(build->source, module.text))
        return checkpoint_amend(build->source, module.text, shape,
                                packed_bind(build->source, module.text, shape, is_transposed));
    const weight *matrix =
        checkpoint_stored(build->source, module.text, is_transposed ? transposed(shape) : shape);
    return is_transposed ? view_transpose(build->source, matrix, shape.sizes[2]) : matrix;
}

/* Packing shortens a stack's inputs, so it is transposed if its last axis has the outputs. */
static bool ends_with_rows(builder *build, const experts_block *block, const char *name,
                           tensor_shape shape) {
    const tensor *codes = packed_find(build->source, NAME("%s.%s", block->module, name));
    return codes && codes->rank == 3 && codes->shape[2] == (uint64_t)shape.sizes[1];
}

/* One tensor for gate and up, and one for down, both transposed or neither. The two cannot both be
 * square, so their shapes tell. */
static void read_fused(builder *build, const experts_block *block, matmul_part *parts) {
    tensor_shape fused = stack_shape(build, block, EXPERT_GATE);
    tensor_shape down = stack_shape(build, block, EXPERT_DOWN);
    fused.sizes[1] *= 2;
    bool is_transposed =
        fused.sizes[1] != fused.sizes[2]
            ? checkpoint_has_shape(build->source, NAME("%s.gate_up_proj", block->module),
                                   transposed(fused))
            : checkpoint_has_shape(build->source, NAME("%s.down_proj", block->module),
                                   transposed(down));
    is_transposed |= ends_with_rows(build, block, "gate_up_proj", fused) &&
                     ends_with_rows(build, block, "down_proj", down);
    const weight *both = read_tensor(build, block, "gate_up_proj", fused, is_transposed);
    int32_t run = block->interleaved ? 1 : block->width;
    for (expert_part part = EXPERT_GATE; part <= EXPERT_UP; part++)
        parts[part] = use_part(build, block, part, both,
                               (row_pattern){run, 2 * run, part == EXPERT_UP ? run : 0},
                               NAME("%s.gate_up_proj_bias", block->module));
    parts[EXPERT_DOWN] = use_part(build, block, EXPERT_DOWN,
                                  read_tensor(build, block, "down_proj", down, is_transposed),
                                  EVERY_ROW, NAME("%s.down_proj_bias", block->module));
}

static op_experts read_experts(builder *build, const experts_block *block) {
    checkpoint *source = build->source;
    op_experts experts = block->settings;
    bool is_stacked =
        !source->has_files || checkpoint_has(source, NAME("%s.gate_proj.weight", block->stacked));
    bool is_fused =
        (block->interleaved && !packed_find(source, NAME("%s.0.gate_proj", block->module))) ||
        checkpoint_has(source, NAME("%s.gate_up_proj", block->module)) ||
        packed_find(source, NAME("%s.gate_up_proj", block->module));
    if (is_fused && !is_stacked)
        read_fused(build, block, experts.parts);
    else if (!is_stacked && !packed_find(source, NAME("%s.gate_proj", block->module)))
        read_modules(build, block, experts.parts);
    else
        for (expert_part part = 0; part < EXPERT_PARTS; part++)
            experts.parts[part] = (is_stacked ? read_stack : read_packed_stack)(build, block, part);
    return experts;
}

/* ---- Ops ------------------------------------------------------------------------------------- */

/* The experts' scores, and after them any shared expert's. */
static view score(builder *build, view input, const experts_block *block, bool shared_is_gated) {
    checkpoint *source = build->source;
    int32_t count = block->settings.router.count, hidden = build->sizes.hidden;
    op_matmul matmul = {.part_count = 1};
    matmul.parts[0].matrix = checkpoint_router(source, NAME("%s", block->router),
                                               SHAPE(count, hidden), block->rounds_router);
    if (block->bias)
        matmul.parts[0].bias =
            checkpoint_floats(source, NAME("%s.bias", block->router), SHAPE(count));
    if (shared_is_gated)
        matmul.parts[matmul.part_count++].matrix = checkpoint_router(
            source, NAME("%s", block->shared_gate), SHAPE(1, hidden), block->rounds_router);
    view scores = build_buffer(build, count + shared_is_gated);
    program_add(build->code, (op){OP_MATMUL, input, scores, .matmul = matmul});
    return scores;
}

/* Makes the shared expert the last of the stack, if it is like the others. */
static bool join_shared(builder *build, const experts_block *block, const mlp_weights *shared,
                        op_experts *experts) {
    bool alike = checkpoint_ok(build->source) && block->shared.width == block->width;
    for (int part = 0; alike && part < EXPERT_PARTS; part++)
        alike = formats_equal(shared->parts[part].matrix->format,
                              experts->parts[part].matrix->format) &&
                !shared->parts[part].matrix->input_order &&
                !experts->parts[part].matrix->input_order;
    for (int part = 0; alike && part < EXPERT_PARTS; part++) {
        const weight *both[] = {experts->parts[part].matrix, shared->parts[part].matrix};
        experts->parts[part].matrix = view_stack(build->source, both, 2);
    }
    if (alike)
        experts->router.shared = block->shared_gate ? SHARED_GATED : SHARED_PLAIN;
    return alike;
}

void build_experts(builder *build, view input, const experts_block *block) {
    bool has_shared = block->shared.width, is_gated = has_shared && block->shared_gate;
    view scores = score(build, input, block, is_gated);
    op_experts experts = read_experts(build, block);
    mlp_weights shared = has_shared ? build_read_mlp(build, block->shared) : (mlp_weights){0};
    bool is_apart = has_shared && !join_shared(build, block, &shared, &experts);
    view routed = is_apart ? view_slice(scores, 0, experts.router.count) : scores;
    experts.adds = true;
    program_add(build->code,
                (op){OP_EXPERTS, input, build->residual, .experts = experts, .extra = routed});
    if (!is_apart)
        return;
    view inner = build_mlp_inner(build, input, &shared);
    if (is_gated)
        program_add(build->code, (op){OP_GATE, inner, inner, .gate = {GATE_SIGMOID},
                                      .extra = view_slice(scores, routed.width, 1)});
    build_add_matmul(build, inner, shared.parts[EXPERT_DOWN], NULL);
}

view build_experts_apart(builder *build, view input, view router_input,
                         const experts_block *block) {
    view scores = score(build, router_input, block, false);
    view output = build_buffer(build, build->sizes.hidden);
    program_add(build->code, (op){OP_EXPERTS, input, output, .experts = read_experts(build, block),
                                  .extra = scores});
    return output;
}
