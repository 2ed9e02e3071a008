/* The gated MLP. */
#include "models/blocks.h"

#include <float.h>

mlp_weights build_read_mlp(builder *build, mlp_block block) {
    const char *module = block.module ? block.module : "mlp";
    int32_t width = block.width ? block.width : build->sizes.intermediate;
    int32_t hidden = build->sizes.hidden;
    mlp_weights weights;
    matmul_part *parts = weights.parts;
    if (block.fused) {
        matmul_part both =
            build_linear(build, NAME("%s.gate_up_proj", module), 2 * width, hidden, block.bias);
        parts[EXPERT_GATE] = build_pick(build, both, (row_pattern){width, 2 * width});
        parts[EXPERT_UP] = build_pick(build, both, (row_pattern){width, 2 * width, width});
    } else {
        parts[EXPERT_GATE] =
            build_linear(build, NAME("%s.gate_proj", module), width, hidden, block.bias);
        parts[EXPERT_UP] =
            build_linear(build, NAME("%s.up_proj", module), width, hidden, block.bias);
    }
    parts[EXPERT_DOWN] =
        build_linear(build, NAME("%s.down_proj", module), hidden, width, block.bias);
    return weights;
}

view build_mlp_inner(builder *build, view input, const mlp_weights *weights) {
    matmul_part gate = weights->parts[EXPERT_GATE], up = weights->parts[EXPERT_UP];
    view inner = build_buffer(build, up.matrix ? up.matrix->rows : 0);
    op_matmul matmul = {{gate, up}, 2, MATMUL_SWIGLU, {build->sizes.activation}};
    program_add(build->code, (op){OP_MATMUL, input, inner, .matmul = matmul});
    return inner;
}

void build_gated_mlp(builder *build, view input, mlp_block block) {
    mlp_weights weights = build_read_mlp(build, block);
    build_add_matmul(build, build_mlp_inner(build, input, &weights), weights.parts[EXPERT_DOWN],
                     block.post_norm);
}

static const float *filled(builder *build, int32_t count, float value) {
    float *values = BUILD_ARRAY(build, count, float);
    for (int32_t i = 0; values && i < count; i++)
        values[i] = value;
    return values;
}

view build_gate(builder *build, view gates, view values, activation_kind function) {
    op_gate gate = {function == ACTIVATION_SILU ? GATE_SILU : GATE_GELU};
    if (function != ACTIVATION_SILU && function != ACTIVATION_GELU_TANH) {
        /* With no sharpness, this gate is g / 2 * (v + 1), which is a product if v is doubled less
         * one. */
        gate = (op_gate){GATE_CLAMPED, 0, FLT_MAX};
        op_activate doubling = {ACTIVATION_AFFINE, .gain = filled(build, values.width, 2),
                                .bias = filled(build, values.width, -1)};
        program_add(build->code, (op){OP_ACTIVATE, gates, gates, .activate = {function}});
        program_add(build->code, (op){OP_ACTIVATE, values, values, .activate = doubling});
    }
    program_add(build->code, (op){OP_GATE, values, values, .gate = gate, .extra = gates});
    return values;
}

view build_gated(builder *build, view input, matmul_part gate, matmul_part up,
                 activation_kind function) {
    if (function == ACTIVATION_SILU)
        return build_mlp_inner(build, input, &(mlp_weights){{gate, up}});
    view gates = build_matmul(build, input, gate);
    return build_gate(build, gates, build_matmul(build, input, up), function);
}
