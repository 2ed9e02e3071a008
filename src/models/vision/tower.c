#include "models/vision/tower.h"

#include "base/memory.h"
#include "checkpoint/names.h"

enum { MAX_PATCH = 128, MAX_MERGE = 32 };

/* ---- Settings -------------------------------------------------------------------------------- */

static const char *either(config settings, const char *key, const char *other) {
    return config_has(settings, key) ? key : other;
}

void tower_read_sizes(tower *self, decoder_sizes defaults, const char *width_key) {
    builder *build = &self->build;
    config settings = build->config;
    decoder_sizes *sizes = &build->sizes;
    *sizes = defaults;
    sizes->hidden = build_read_width(build, width_key, defaults.hidden);
    sizes->intermediate = build_read_width(build, "intermediate_size", defaults.intermediate);
    sizes->layers = build->kept_layers =
        config_int(settings, either(settings, "depth", "num_hidden_layers"), defaults.layers, 1,
                   BUILD_MAX_LAYERS);
    sizes->heads = sizes->kv_heads =
        config_int(settings, either(settings, "num_heads", "num_attention_heads"), defaults.heads,
                   1, BUILD_MAX_HEADS);
    sizes->head_size = sizes->hidden / sizes->heads;
    if (defaults.head_size) {
        sizes->head_size =
            config_int(settings, "head_dim", defaults.head_size, 2, BUILD_MAX_HEAD_SIZE);
        sizes->kv_heads =
            config_int(settings, "num_key_value_heads", defaults.kv_heads, 1, BUILD_MAX_HEADS);
    }
    build_check_heads(build);
}

void tower_read_patches(tower *self, int32_t patch_size, int32_t merge) {
    config settings = self->build.config;
    const char *channels = either(settings, "in_channels", "num_channels");
    if (config_int(settings, channels, 3, 1, INT32_MAX) != 3)
        config_refuse(settings, channels, "ingle reads images as red, green and blue");
    self->processor->patch = config_int(settings, "patch_size", patch_size, 1, MAX_PATCH);
    self->processor->merge = MIN(MAX(merge, 1), MAX_MERGE);
    if (merge != self->processor->merge)
        fault_set(settings.fault, INGLE_ERROR_UNSUPPORTED,
                  "config.json: a row of features must stand for 1 to %d patches a side, not %d",
                  MAX_MERGE, merge);
}

void tower_use_tiles(tower *self, extent tile, int32_t most_tiles) {
    processor *rules = self->processor;
    int32_t side = tile.width / rules->patch;
    if (tile.width != tile.height || !side || side % rules->merge)
        fault_set(self->outer.fault, INGLE_ERROR_FORMAT,
                  "%s: tiles of %d by %d pixels do not part into squares of %d by %d patches",
                  self->settings.file, tile.width, tile.height, rules->merge, rules->merge);
    rules->tile = tile;
    rules->most_tiles = most_tiles;
    rules->most_rows =
        (int32_t)MIN((int64_t)most_tiles * processor_tile_rows(rules, tile), INT32_MAX);
}

const char *tower_read_token(tower *self, const char *key, const char *usual) {
    for (size_t i = 0; i < COUNT_OF(self->tokens); i++) {
        const char *text = json_get_string(self->tokens[i], key);
        if (!text)
            text = json_get_string(json_get(self->tokens[i], key), "content");
        char *kept = text && *text ? BUILD_ARRAY(&self->build, strlen(text) + 1, char) : NULL;
        if (kept)
            return memcpy(kept, text, strlen(text) + 1);
    }
    return usual;
}

/* ---- Weights --------------------------------------------------------------------------------- */

void tower_enter(tower *self, const char *const *roots, const char *sign) {
    checkpoint *source = self->build.source;
    if (!names_find_root(source, roots, sign))
        fault_set(
            &source->fault, INGLE_ERROR_NOT_FOUND,
            "the checkpoint has no weights for its %s encoder, such as %s%s, which mlx-lm "
            "and text-only copies leave out; use the original checkpoint, or one from mlx-vlm",
            strstr(*roots, "audio") ? "audio" : "vision", *roots, sign);
    self->build.root_name = source->root_name;
}

const weight *tower_tensor(tower *self, const char *name, tensor_shape shape) {
    builder *build = &self->build;
    checkpoint *source = build->source;
    const weight *matrix = checkpoint_matrix(source, NAME("%s", name), shape);
    if (matrix && source->entry_count)
        source->entries[source->entry_count - 1].is_bare = checkpoint_has(source, NAME("%s", name));
    return matrix;
}

matmul_part tower_convolution(tower *self, const char *module, kernel_shape shape, bool bias) {
    builder *build = &self->build;
    matmul_part part = {view_convolution(build->source, NAME("%s", module), shape)};
    if (bias)
        part.bias = checkpoint_floats(build->source, NAME("%s.bias", module), SHAPE(shape.outputs));
    return part;
}

matmul_part tower_patch_kernel(tower *self, const char *module, int32_t frames, bool bias) {
    kernel_shape shape = {self->build.sizes.hidden, 3, frames, self->processor->patch};
    return tower_convolution(self, module, shape, bias);
}

matmul_part tower_linear(tower *self, const char *module, int32_t rows, int32_t columns,
                         bool bias) {
    builder *build = &self->build;
    return build_linear(build, NAME("%s", module), rows, columns, bias);
}

/* ---- Steps ----------------------------------------------------------------------------------- */

void tower_begin(tower *self, position_table positions) {
    builder *build = &self->build;
    self->made->positions = positions;
    self->pixels = build_buffer(build, 3 * self->processor->patch * self->processor->patch);
    program_add(build->code, (op){OP_INPUT, .output = self->pixels, .port = {PORT_PIXELS}});
    if (!positions.kind)
        return;
    build->residual = build_buffer(build, build->sizes.hidden);
    program_add(build->code, (op){OP_INPUT, .output = build->residual, .port = {PORT_POSITIONS}});
}

void tower_embed(tower *self, matmul_part kernel) {
    if (self->made->positions.kind)
        build_add_matmul(&self->build, self->pixels, kernel, NULL);
    else
        self->build.residual = build_matmul(&self->build, self->pixels, kernel);
}

view tower_apply(tower *self, view input, const char *module, int32_t outputs, bool bias) {
    return build_matmul(&self->build, input,
                        tower_linear(self, module, outputs, input.width, bias));
}

view tower_layer_norm(tower *self, view input, const char *module, double epsilon) {
    builder *build = &self->build;
    tensor_shape shape = SHAPE(input.width);
    op_layer_norm norm = {.epsilon = (float)epsilon};
    norm.gain = checkpoint_gains(build->source, NAME("%s.weight", module), shape, 0, 1);
    norm.bias = checkpoint_floats(build->source, NAME("%s.bias", module), shape);
    view output = build_buffer(build, input.width);
    program_add(build->code, (op){OP_LAYER_NORM, input, output, .layer_norm = norm});
    return output;
}

view tower_rms_norm(tower *self, view input, const char *module) {
    view output = build_buffer(&self->build, input.width);
    build_add_norm(&self->build, input, output, build_read_norm(&self->build, module, input.width));
    return output;
}

view tower_activate(tower *self, view values, op_activate function) {
    program_add(self->build.code, (op){OP_ACTIVATE, values, values, .activate = function});
    return values;
}

view tower_merge(tower *self, view input, bool averages) {
    op_merge merge = {self->processor->merge * self->processor->merge, averages};
    self->build.rows = ROWS_OUTPUTS;
    view output = build_buffer(&self->build, input.width * (averages ? 1 : merge.rows));
    program_add(self->build.code, (op){OP_MERGE, input, output, .merge = merge});
    return output;
}

void tower_project(tower *self, view input, matmul_part part, int32_t level) {
    builder *build = &self->build;
    int32_t width = self->width;
    if (part.matrix && part.matrix->rows != width)
        fault_set(self->outer.fault, INGLE_ERROR_FORMAT,
                  "config.json: the vision encoder gives rows of %d, but the language model's "
                  "\"hidden_size\" is %d",
                  part.matrix->rows, width);
    if (!self->features.width)
        self->features = build_buffer(build, width * (1 + self->made->needs.deep_layers));
    program_add(build->code,
                (op){OP_MATMUL, input, view_slice(self->features, level * width, width),
                     .matmul = {{part}, 1, MATMUL_STORE}});
}
