/* Gemma 4: its own decoder's layers on an image of any shape, with an embedding and a rotation for
 * each axis, and products that may be clamped. Gemma 4 12B projects large patches, with no layers.
 */
#include "models/vision/tower.h"

#include "base/memory.h"

#include <math.h>

static const decoder_sizes defaults = {.hidden = 768,
                                       .intermediate = 3072,
                                       .layers = 16,
                                       .heads = 12,
                                       .kv_heads = 12,
                                       .head_size = 64};

/* ---- The processor --------------------------------------------------------------------------- */

/* As large as the rows allow, in whole squares. */
static bool plan_image(const processor *self, extent size, image_plan *plan, ingle_error *error) {
    int32_t side = self->patch * self->merge, most = self->most_rows;
    double factor = sqrt((double)most * side * side / ((double)size.width * size.height));
    extent grid = {(int32_t)(factor * size.width / side), (int32_t)(factor * size.height / side)};
    if (!grid.height)
        grid = (extent){MIN(MAX(size.width / size.height, 1), most), 1};
    else if (!grid.width)
        grid = (extent){1, MIN(MAX(size.height / size.width, 1), most)};
    *plan = plan_whole((extent){grid.width * side, grid.height * side});
    return MAX(grid.width, grid.height) * self->merge <= self->bounds.width ||
           error_set(error, INGLE_ERROR_ARGUMENT,
                     "an image of %d by %d pixels is too thin for this model", size.width,
                     size.height);
}

/* Returns the side of a pool. */
static int32_t read_processor(tower *self, int32_t positions) {
    static const double zeros[3] = {0}, ones[3] = {1, 1, 1};
    processor *rules = self->processor;
    *rules = (processor){plan_image, .bounds = {positions, positions}};
    rules->token = tower_read_token(self, "image_token", "<|image|>");
    rules->start = tower_read_token(self, "boi_token", "<|image>");
    rules->end = tower_read_token(self, "eoi_token", "<image|>");
    processor_read_pixels(rules, self->settings,
                          (pixel_defaults){RESAMPLE_BICUBIC, zeros, ones, .is_raw = true});
    tower_read_patches(self, 16,
                       config_int(self->build.config, "pooling_kernel_size", 3, 1, INT32_MAX));
    rules->most_rows = config_int(self->settings, "max_soft_tokens", 280, 1, PROCESSOR_MAX_SIDE);
    self->build.sizes.epsilon = config_number(self->build.config, "rms_norm_eps", 1e-6, 0, 1);
    return rules->merge;
}

static bool is_two_way(const tower *self, const char *usual) {
    const char *key = "use_bidirectional_attention";
    const char *where = json_get_string(self->text.object, key);
    return !config_is_null(self->text, key) && strcmp(where ? where : usual, "vision") == 0;
}

/* ---- Layers ---------------------------------------------------------------------------------- */

/* `end` is "input" or "output". */
static op_activate read_clamp(builder *build, const char *module, const char *end) {
    op_activate clamp = {ACTIVATION_CLAMP, -INFINITY, INFINITY};
    if (!config_bool(build->config, "use_clipped_linears", false) || !build->source->has_files)
        return clamp;
    const float *low = checkpoint_floats(build->source, NAME("%s.%s_min", module, end), SHAPE(0));
    const float *high = checkpoint_floats(build->source, NAME("%s.%s_max", module, end), SHAPE(0));
    return low && high ? (op_activate){ACTIVATION_CLAMP, *low, *high} : clamp;
}

static bool has_limits(op_activate clamp) {
    return clamp.low > -INFINITY || clamp.high < INFINITY;
}

view gemma4_project(tower *self, view input, const char *module, view output, row_pattern order) {
    builder *build = &self->build;
    op_activate before = read_clamp(build, module, "input");
    op_activate after = read_clamp(build, module, "output");
    if (has_limits(before)) {
        view clamped = build_buffer(build, input.width);
        program_add(build->code, (op){OP_ACTIVATE, input, clamped, .activate = before});
        input = clamped;
    }
    matmul_part part =
        build_linear(build, NAME("%s.linear", module), output.width, input.width, false);
    program_add(build->code, (op){OP_MATMUL, input, output,
                                  .matmul = {{build_pick(build, part, order)}, 1, MATMUL_STORE}});
    return has_limits(after) ? tower_activate(self, output, after) : output;
}

view gemma4_apply(tower *self, view input, const char *module, int32_t outputs) {
    return gemma4_project(self, input, module, build_buffer(&self->build, outputs), EVERY_ROW);
}

static void make_heads(tower *self, view input, const char *module, const char *gains, view heads,
                       row_pattern order) {
    builder *build = &self->build;
    gemma4_project(self, input, module, heads, order);
    op_norm norm = build_read_norm(build, gains, build->sizes.head_size);
    norm.gain = view_pick_floats(build->source, norm.gain, norm.slice, order);
    build_add_norm(build, heads, heads, norm);
}

/* Each half of a head is rotated as a head of its own, so the middle quarters change places. */
static row_pattern order_for_rope(builder *build) {
    int32_t size = build->sizes.head_size, *order = BUILD_ARRAY(build, size, int32_t);
    for (int32_t i = 0, each = size / 4; order && i < size; i++)
        order[i] = i + (i / each == 1 ? each : i / each == 2 ? -each : 0);
    return (row_pattern){size, size, .order = order};
}

static void add_attention(tower *self, view input, op_rope rope, row_pattern order) {
    builder *build = &self->build;
    decoder_sizes sizes = build->sizes;
    int32_t queries = sizes.heads * sizes.head_size, keys = sizes.kv_heads * sizes.head_size;
    view heads = build_buffer(build, queries + 2 * keys);
    make_heads(self, input, "self_attn.q_proj", "self_attn.q_norm", view_slice(heads, 0, queries),
               order);
    make_heads(self, input, "self_attn.k_proj", "self_attn.k_norm",
               view_slice(heads, queries, keys), order);
    make_heads(self, input, "self_attn.v_proj", NULL, view_slice(heads, queries + keys, keys),
               EVERY_ROW);
    view mixed = build_two_way_attention(&self->build, heads, rope,
                                         (op_attend){.scale = 1, .mask = MASK_SEQUENCE});
    build_add_normalized(build, "post_attention_layernorm",
                         gemma4_apply(self, mixed, "self_attn.o_proj", sizes.hidden),
                         build->residual, 0);
}

static void add_mlp(tower *self, view input, activation_kind function) {
    builder *build = &self->build;
    view gates = gemma4_apply(self, input, "mlp.gate_proj", build->sizes.intermediate);
    view values = gemma4_apply(self, input, "mlp.up_proj", build->sizes.intermediate);
    view inner = build_gate(build, gates, values, function);
    build_add_normalized(build, "post_feedforward_layernorm",
                         gemma4_apply(self, inner, "mlp.down_proj", build->sizes.hidden),
                         build->residual, 0);
}

/* ---- The encoders ---------------------------------------------------------------------------- */

/* Multiplies by sqrt(hidden), and then perhaps takes a mean away and scales again. */
static view standardize(tower *self, view pooled) {
    builder *build = &self->build;
    tensor_shape shape = SHAPE(pooled.width);
    bool is_learned = config_bool(build->config, "standardize", false);
    const float *mean =
        is_learned ? checkpoint_floats(build->source, NAME("std_bias"), shape) : NULL;
    const float *scale = is_learned
                             ? checkpoint_gains(build->source, NAME("std_scale"), shape, 0, 1)
                             : checkpoint_ones(build->source, (size_t)pooled.width);
    float *gain = BUILD_ARRAY(build, pooled.width, float);
    float *bias = BUILD_ARRAY(build, pooled.width, float);
    for (int32_t i = 0; scale && gain && bias && i < pooled.width; i++) {
        gain[i] = sqrtf((float)pooled.width) * scale[i];
        bias[i] = mean ? -mean[i] * scale[i] : 0;
    }
    return tower_activate(self, pooled,
                          (op_activate){ACTIVATION_AFFINE, .gain = gain, .bias = bias});
}

static void embed(tower *self, view rows) {
    tower_enter(self, ROOTS("embed_vision.", "embed_vision.multimodal_embedder."),
                "embedding_projection.weight");
    view normalized = tower_rms_norm(self, rows, NULL);
    tower_project(self, normalized,
                  tower_linear(self, "embedding_projection", self->width, rows.width, false), 0);
}

void gemma4_vision_build(tower *self) {
    builder *build = &self->build;
    tower_read_sizes(self, defaults, "hidden_size");
    int32_t hidden = build->sizes.hidden;
    int32_t side = build_read_width(build, "position_embedding_size", 10240);
    read_processor(self, side);
    for (size_t channel = 0; channel < 3; channel++)
        for (size_t level = 0; level < 256; level++)
            self->processor->levels[channel][level] =
                2 * (self->processor->levels[channel][level] - 0.5f);
    if (is_two_way(self, ""))
        self->made->needs = (media_needs){.two_way = TWO_WAY_SLIDING, .mask = MASK_THROUGH_SPAN};
    op_rope rope = tower_read_rope(self, 100, COLUMNS_THEN_ROWS, false);
    row_pattern order = order_for_rope(build);
    activation_kind function =
        build_read_activation(build->config, "hidden_activation", "gelu_pytorch_tanh");

    const char *table = "patch_embedder.position_embedding_table";
    tower_enter(self, ROOTS("vision_tower."), table);
    tower_begin(self, (position_table){POSITIONS_BY_AXIS,
                                       tower_tensor(self, table, SHAPE(2, side, hidden)), side});
    tower_embed(self,
                tower_linear(self, "patch_embedder.input_proj", hidden, self->pixels.width, false));
    build->layers_name = "encoder.layers";
    while (build_next_layer(build)) {
        add_attention(self, build_norm(build, "input_layernorm"), rope, order);
        add_mlp(self, build_norm(build, "pre_feedforward_layernorm"), function);
    }
    embed(self, standardize(self, tower_merge(self, build->residual, true)));
}

void gemma4_unified_vision_build(tower *self) {
    builder *build = &self->build;
    int32_t hidden = build->sizes.hidden = build_read_width(build, "mm_embed_dim", 3840);
    int32_t side = build_read_width(build, "mm_posemb_size", 1120);
    int32_t pool = read_processor(self, side);
    self->processor->patch *= pool;
    self->processor->merge = 1;
    self->processor->is_like_torch = true;
    if (is_two_way(self, "vision"))
        self->made->needs = (media_needs){.two_way = TWO_WAY_ALL, .mask = MASK_CAUSAL_AND_SPAN};

    tower_enter(self, ROOTS("vision_embedder.", "embed_vision."), "patch_ln1.weight");
    const weight *table = tower_tensor(self, "pos_embedding", SHAPE(side, 2, hidden));
    tower_begin(self, (position_table){POSITIONS_BY_PLACE, table, side});
    view patches = tower_layer_norm(self, self->pixels, "patch_ln1", TORCH_EPSILON);
    patches = tower_apply(self, patches, "patch_dense", hidden, true);
    patches = tower_layer_norm(self, patches, "patch_ln2", TORCH_EPSILON);
    program_add(build->code, (op){OP_ADD, patches, build->residual});
    patches = tower_layer_norm(self, build->residual, "pos_norm", TORCH_EPSILON);
    embed(self, tower_merge(self, patches, false));
}
