/* The layers of vision transformers. */
#include "models/vision/tower.h"

#include <math.h>

op_rope tower_read_rope(tower *self, double theta, rope_axes axes, bool staggered) {
    builder *build = &self->build;
    config settings = build->config, newer = config_section(settings, "rope_parameters");
    const char *type = config_string(newer, "rope_type", "default");
    if (strcmp(type, "default") != 0 && strcmp(type, "axial") != 0)
        config_refuse(newer, "rope_type", "ingle runs encoders with axial RoPE");
    theta = config_number(config_has(newer, "rope_theta") ? newer : settings, "rope_theta", theta,
                          1.001, 1e18);
    int32_t size = build->sizes.head_size, pairs = size / 2, each = size / 4;
    if (size % 4)
        fault_set(settings.fault, INGLE_ERROR_FORMAT,
                  "config.json: RoPE on two axes needs a head size that 4 divides, not %d", size);
    float *frequencies = BUILD_ARRAY(build, pairs, float);
    uint8_t *turned_by = BUILD_ARRAY(build, pairs, uint8_t);
    for (int32_t i = 0; frequencies && turned_by && i < pairs; i++) {
        bool is_second = i >= each;
        int32_t index = 2 * (i % each) + (staggered && is_second);
        frequencies[i] = 1 / powf((float)theta, (float)index / (float)pairs);
        turned_by[i] = is_second == (axes == ROWS_THEN_COLUMNS) ? 2 : 1;
    }
    return (op_rope){frequencies, pairs, size, 1, turned_by};
}

void tower_attention(tower *self, view input, const vit_attention *block) {
    builder *build = &self->build;
    int32_t hidden = build->sizes.hidden, width = build->sizes.heads * build->sizes.head_size;
    op_matmul matmul = {.part_count = block->is_fused ? 1 : 3};
    for (int32_t i = 0; i < matmul.part_count; i++) {
        local_name name = block->is_fused
                              ? build_name(build, "%s.qkv", block->module)
                              : build_name(build, "%s.%c_proj", block->module, "qkv"[i]);
        matmul.parts[i] = build_linear(build, name.text, 3 * width / matmul.part_count, hidden,
                                       block->input_bias);
        if (block->order.run && i < 2)
            matmul.parts[i] = build_pick(build, matmul.parts[i], block->order);
    }
    view heads = build_buffer(build, 3 * width);
    program_add(build->code, (op){OP_MATMUL, input, heads, .matmul = matmul});
    view mixed = build_two_way_attention(
        &self->build, heads, block->rope,
        (op_attend){.mask = block->is_windowed ? MASK_SPAN : MASK_SEQUENCE});
    matmul_part output = build_linear(build, NAME("%s.%s", block->module, block->output), hidden,
                                      width, block->output_bias);
    build_add_matmul(build, mixed, output, NULL);
}

void tower_mlp(tower *self, view input, const char *first, const char *second,
               activation_kind function) {
    decoder_sizes sizes = self->build.sizes;
    view inner = tower_apply(self, input, first, sizes.intermediate, true);
    build_add_matmul(&self->build, tower_activate(self, inner, (op_activate){function}),
                     tower_linear(self, second, sizes.hidden, sizes.intermediate, true), NULL);
}

view tower_gated_mlp(tower *self, view input, mlp_block block, activation_kind function,
                     matmul_part *down) {
    builder *build = &self->build;
    mlp_weights weights = build_read_mlp(build, block);
    *down = weights.parts[EXPERT_DOWN];
    return build_gated(build, input, weights.parts[EXPERT_GATE], weights.parts[EXPERT_UP],
                       function);
}

void tower_add_gated_mlp(tower *self, view input, mlp_block block, activation_kind function) {
    matmul_part down;
    view inner = tower_gated_mlp(self, input, block, function, &down);
    build_add_matmul(&self->build, inner, down, NULL);
}
