/* Gated DeltaNet. */
#include "models/blocks.h"

#include <math.h>

static matmul_part projection(builder *build, const char *name, int32_t rows) {
    return build_linear(build, NAME("linear_attn.in_proj_%s", name), rows, build->sizes.hidden,
                        false);
}

/* A projection that has each key head's parts together, with each part's heads together instead.
 * `sizes` are the parts' rows for one key head, and end with a 0. */
static matmul_part ungroup(builder *build, const char *name, int32_t heads, const int32_t *sizes) {
    const weight *parts[4] = {0};
    int32_t count = 0, period = 0;
    while (sizes[count])
        period += sizes[count++];
    const weight *grouped = projection(build, name, heads * period).matrix;
    for (int32_t i = 0, first = 0; i < count; first += sizes[i++])
        parts[i] = view_pick(build->source, grouped, (row_pattern){sizes[i], period, first});
    return (matmul_part){view_stack(build->source, parts, count)};
}

static op_matmul read_projections(builder *build, program_state shape, bool grouped) {
    int32_t each = shape.value_heads / shape.key_heads, keys = shape.key_size;
    int32_t values = each * shape.value_size;
    op_matmul matmul = {0};
    matmul_part *next = matmul.parts;
    /* A converter may have parted the first already. */
    if (grouped && !checkpoint_has(build->source, NAME("linear_attn.in_proj_qkv.weight"))) {
        *next++ =
            ungroup(build, "qkvz", shape.key_heads, (int32_t[]){keys, keys, values, values, 0});
    } else {
        *next++ = projection(build, "qkv", program_state_channels(&shape));
        *next++ = projection(build, "z", shape.value_heads * shape.value_size);
    }
    if (grouped) {
        *next++ = ungroup(build, "ba", shape.key_heads, (int32_t[]){each, each, 0});
    } else {
        *next++ = projection(build, "b", shape.value_heads);
        *next++ = projection(build, "a", shape.value_heads);
    }
    matmul.part_count = (int32_t)(next - matmul.parts);
    return matmul;
}

static const float *read_filters(builder *build, program_state shape) {
    local_name name = build_name(build, "linear_attn.conv1d.weight");
    tensor_shape in_mlx = SHAPE(program_state_channels(&shape), shape.taps, 1);
    tensor_shape original = SHAPE(program_state_channels(&shape), 1, shape.taps);
    if (!build->source->has_files || checkpoint_has_shape(build->source, name.text, in_mlx))
        return checkpoint_gains(build->source, name.text, in_mlx, 0, 1);
    return checkpoint_floats_as(build->source, name.text, original, EVERY_ROW, name.text, in_mlx);
}

static const float *read_rates(builder *build, int32_t heads) {
    const float *logs = checkpoint_floats(build->source, NAME("linear_attn.A_log"), SHAPE(heads));
    float *rates = BUILD_ARRAY(build, heads, float);
    for (int32_t i = 0; rates && i < heads; i++)
        rates[i] = -expf(logs[i]);
    return rates;
}

void build_delta_net(builder *build, view input, program_state shape, bool grouped) {
    checkpoint *source = build->source;
    int32_t values = shape.value_heads * shape.value_size;
    view all = build_buffer(build, program_state_channels(&shape) + values + 2 * shape.value_heads);
    program_add(build->code,
                (op){OP_MATMUL, input, all, .matmul = read_projections(build, shape, grouped)});

    op_delta_net net = {program_add_state(build->code, shape), read_filters(build, shape),
                        .epsilon = (float)build->sizes.epsilon};
    net.rates = read_rates(build, shape.value_heads);
    net.rate_biases =
        checkpoint_floats(source, NAME("linear_attn.dt_bias"), SHAPE(shape.value_heads));
    net.gain =
        checkpoint_gains(source, NAME("linear_attn.norm.weight"), SHAPE(shape.value_size), 0, 1);
    view mixed = build_buffer(build, values);
    program_add(build->code, (op){OP_DELTA_NET, all, mixed, .delta_net = net});
    matmul_part output =
        build_linear(build, NAME("linear_attn.out_proj"), build->sizes.hidden, values, false);
    build_add_matmul(build, build_end_mixing(build, mixed), output, NULL);
}
