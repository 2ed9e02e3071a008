#include "checkpoint/gguf/source.h"
#include "models/encoding.h"

#include "models/heads/head.h"

#include <stdarg.h>
#include <stdio.h>

local_name build_name(const builder *build, const char *format, ...) {
    local_name name;
    const char *root = build->root_name ? build->root_name : "";
    int at = build->layer < 0
                 ? snprintf(name.text, sizeof name.text, "%s", root)
                 : snprintf(name.text, sizeof name.text, "%s%s.%d.", root,
                            build->layers_name ? build->layers_name : "layers", build->layer);
    va_list values;
    va_start(values, format);
    vsnprintf(name.text + at, sizeof name.text - (size_t)at, format, values);
    va_end(values);
    return name;
}

matmul_part build_linear(builder *build, const char *name, int32_t rows, int32_t columns,
                         bool bias) {
    matmul_part part = {checkpoint_matrix(build->source, name, SHAPE(rows, columns))};
    char bias_name[CHECKPOINT_NAME_BYTES + sizeof ".bias"];
    snprintf(bias_name, sizeof bias_name, "%s.bias", name);
    if (bias)
        part.bias = checkpoint_floats(build->source, bias_name, SHAPE(rows));
    return part;
}

matmul_part build_pick(builder *build, matmul_part part, row_pattern pattern) {
    int32_t rows = part.matrix ? part.matrix->rows : 0;
    return (matmul_part){view_pick(build->source, part.matrix, pattern),
                         view_pick_floats(build->source, part.bias, rows, pattern)};
}

op_norm build_read_norm(builder *build, const char *module, int32_t slice) {
    const float *gain = module ? checkpoint_gains(build->source, NAME("%s.weight", module),
                                                  SHAPE(slice), build->gain_offset, 1)
                               : checkpoint_ones(build->source, (size_t)slice);
    return (op_norm){gain, slice, (float)build->sizes.epsilon};
}

/* The first of an image's features replace the embedding, and the others add to the stream. */
static void supply(builder *build, int32_t index) {
    op_supply part = {index * build->sizes.hidden, .adds = index > 0};
    if (build->images && index <= build->images->deep_layers)
        program_add(build->code, (op){OP_SUPPLY, .output = build->residual, .supply = part});
}

void build_embedding(builder *build, float scale) {
    decoder_sizes sizes = build->sizes;
    head_prepare(build);
    build->embedding = checkpoint_embedding(build->source, sizes.vocab, sizes.hidden, sizes.tied);
    build->rows = ROWS_TOKENS;
    build->residual = build_buffer(build, sizes.hidden);
    program_add(build->code,
                (op){OP_EMBED, .output = build->residual, .embed = {build->embedding, scale}});
    supply(build, 0);
}

bool build_next_layer(builder *build) {
    if (build->layer >= 0)
        supply(build, build->layer + 1);
    head_tap(build, build->layer + 1);
    if (!checkpoint_ok(build->source) || ++build->layer >= build->kept_layers)
        build->layer = -1;
    build->code->layer = build->layer + 1;
    return build->layer >= 0;
}

view build_buffer(builder *build, int32_t width) {
    return program_add_buffer(build->code, build->rows, width);
}

view build_current_rows(builder *build, view earlier) {
    if (build->rows == ROWS_TOKENS)
        return earlier;
    view output = build_buffer(build, earlier.width);
    program_add(build->code, (op){OP_GATHER, earlier, output});
    return output;
}

view build_end_mixing(builder *build, view mixed) {
    if (build->layer == build->kept_layers - 1 && !build->keeps_rows &&
        !(build->images && build->layer < build->images->deep_layers))
        build->rows = ROWS_OUTPUTS;
    mixed = build_current_rows(build, mixed);
    build->residual = build_current_rows(build, build->residual);
    return mixed;
}

void build_add_norm(builder *build, view input, view output, op_norm norm) {
    program_add(build->code, (op){OP_NORM, input, output, .norm = norm});
}

view build_norm(builder *build, const char *module) {
    view output = build_buffer(build, build->sizes.hidden);
    build_add_norm(build, build->residual, output,
                   build_read_norm(build, module, build->sizes.hidden));
    return output;
}

void build_add_normalized(builder *build, const char *module, view input, view sum, float scale) {
    op_norm norm = build_read_norm(build, module, build->sizes.hidden);
    norm.adds = true;
    norm.scale = scale;
    build_add_norm(build, input, sum, norm);
}

view build_matmul(builder *build, view input, matmul_part part) {
    view output = build_buffer(build, part.matrix ? part.matrix->rows : 0);
    program_add(build->code, (op){OP_MATMUL, input, output, .matmul = {{part}, 1, MATMUL_STORE}});
    return output;
}

void build_add_matmul(builder *build, view input, matmul_part part, const char *post_norm) {
    if (post_norm)
        build_add_normalized(build, post_norm, build_matmul(build, input, part), build->residual,
                             0);
    else
        program_add(build->code,
                    (op){OP_MATMUL, input, build->residual, .matmul = {{part}, 1, MATMUL_ADD}});
}

static void add_logits(builder *build, view hidden, float soft_cap) {
    view logits = program_add_buffer(build->code, ROWS_LOGITS, build->sizes.vocab);
    matmul_part head = {checkpoint_head(build->source, build->embedding, build->sizes.tied)};
    program_add(build->code, (op){OP_EXPORT, hidden});
    program_add(build->code, (op){OP_MATMUL, hidden, logits, .matmul = {{head}, 1, MATMUL_STORE}});
    program_add(build->code, (op){OP_SAMPLE, logits, .soft_cap = soft_cap});
}

void build_head(builder *build, float soft_cap) {
    op_norm norm = build_read_norm(build, "norm", build->sizes.hidden);
    head_keep_hidden(build, norm);
    if (build->rows == ROWS_TOKENS) {
        build->rows = ROWS_OUTPUTS;
        build->residual = build_current_rows(build, build->residual);
    }
    view hidden = build_buffer(build, build->sizes.hidden);
    build_add_norm(build, build->residual, hidden, norm);
    if (!build->code->reads_whole && !encoding_classifies(build->source->root.object)) {
        add_logits(build, hidden, soft_cap);
        return;
    }
    program_add(build->code, (op){OP_EXPORT, hidden});
    for (int32_t i = 0; i < DENSE_MODULES; i++) {
        int32_t size = config_int(build->config, NAME(DENSE_SIZE_KEY, i), 0, 1, READOUT_MAX_SIZE);
        if (size)
            readout_add_linear(&build->reading->head, build->source, NAME(DENSE_MODULE, i), size,
                               false);
    }
    if (encoding_classifies(build->source->root.object))
        encoding_add_labels(build, "score", false, CLASSIFIES_LAST);
}
