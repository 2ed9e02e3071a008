/* Back ends fuse neighbouring ops by pattern, so the order of the ops here matters to speed. */
#include "models/builder.h"

#include <math.h>
#include <stdio.h>

typedef struct local_name {
    char text[CHECKPOINT_NAME_BYTES];
} local_name;

static local_name name_of(const builder *build, const char *module, const char *suffix) {
    local_name name;
    if (build->layer < 0)
        snprintf(name.text, sizeof name.text, "%s%s", module, suffix);
    else
        snprintf(name.text, sizeof name.text, "layers.%d.%s%s", build->layer, module, suffix);
    return name;
}

static view new_buffer(builder *build, int32_t width) {
    return program_add_buffer(build->code, build->rows, width);
}

static matmul_part linear(builder *build, const char *module, view input, int32_t width,
                          bool bias) {
    checkpoint *source = build->source;
    matmul_part part = {
        checkpoint_matrix(source, name_of(build, module, "").text, width, input.width), NULL};
    if (bias)
        part.bias = checkpoint_vector(source, name_of(build, module, ".bias").text, width);
    return part;
}

static void add_norm(builder *build, const char *module, view input, view output, int32_t slice) {
    const float *gain =
        checkpoint_vector(build->source, name_of(build, module, ".weight").text, slice);
    program_add(build->code, (op){OP_NORM, input, output, .norm = {gain, slice, build->epsilon}});
}

static void add_to_residual(builder *build, const char *module, view input, bool bias) {
    matmul_part part = linear(build, module, input, build->residual.width, bias);
    program_add(build->code,
                (op){OP_MATMUL, input, build->residual, .matmul = {{part}, 1, MATMUL_ADD}});
}

static view gather(builder *build, view input) {
    view output = program_add_buffer(build->code, ROWS_OUTPUTS, input.width);
    program_add(build->code, (op){OP_GATHER, input, output});
    return output;
}

void build_embedding(builder *build) {
    decoder_sizes sizes = build->sizes;
    build->embedding = checkpoint_embedding(build->source, sizes.vocab, sizes.hidden);
    build->residual = new_buffer(build, sizes.hidden);
    program_add(build->code,
                (op){OP_EMBED, .output = build->residual, .embed = {build->embedding}});
}

bool build_next_layer(builder *build) {
    if (checkpoint_ok(build->source) && ++build->layer < build->sizes.layers)
        return true;
    build->layer = -1;
    return false;
}

view build_norm(builder *build, const char *module) {
    view output = new_buffer(build, build->residual.width);
    add_norm(build, module, build->residual, output, output.width);
    return output;
}

/* Returns the rotated queries, the rotated keys and the values, side by side. */
static view project_heads(builder *build, view input, const attention_block *block) {
    int32_t head_size = build->sizes.head_size;
    int32_t query_width = build->sizes.heads * head_size;
    int32_t key_width = build->sizes.kv_heads * head_size;
    view all = new_buffer(build, query_width + 2 * key_width);
    op_matmul matmul = {.part_count = 3, .epilogue = MATMUL_STORE};
    matmul.parts[0] = linear(build, "self_attn.q_proj", input, query_width, block->input_bias);
    matmul.parts[1] = linear(build, "self_attn.k_proj", input, key_width, block->input_bias);
    matmul.parts[2] = linear(build, "self_attn.v_proj", input, key_width, block->input_bias);
    program_add(build->code, (op){OP_MATMUL, input, all, .matmul = matmul});
    if (block->head_norms) {
        view queries = view_slice(all, 0, query_width);
        view keys = view_slice(all, query_width, key_width);
        add_norm(build, "self_attn.q_norm", queries, queries, head_size);
        add_norm(build, "self_attn.k_norm", keys, keys, head_size);
    }
    view rotated = view_slice(all, 0, query_width + key_width);
    program_add(build->code, (op){OP_ROPE, rotated, rotated, .rope = block->rope});
    return all;
}

void build_attention(builder *build, view input, const attention_block *block) {
    decoder_sizes sizes = build->sizes;
    view all = project_heads(build, input, block);
    view queries = view_slice(all, 0, sizes.heads * sizes.head_size);
    view stored = view_slice(all, queries.width, all.width - queries.width);
    view mixed = new_buffer(build, queries.width);
    program_cache shape = {sizes.kv_heads, sizes.head_size, sizes.head_size};
    op_attend attend = {.cache = program_add_cache(build->code, shape),
                        .window = block->window,
                        .scale = (float)(1 / sqrt(sizes.head_size))};
    program_add(build->code, (op){OP_KV_WRITE, stored, .cache = attend.cache});
    program_add(build->code, (op){OP_ATTEND, queries, mixed, .attend = attend});
    if (build->layer == sizes.layers - 1) { /* no later op looks across rows */
        mixed = gather(build, mixed);
        build->residual = gather(build, build->residual);
        build->rows = ROWS_OUTPUTS;
    }
    add_to_residual(build, "self_attn.o_proj", mixed, block->output_bias);
}

void build_gated_mlp(builder *build, view input, bool bias) {
    view inner = new_buffer(build, build->sizes.intermediate);
    op_matmul matmul = {.part_count = 2, .epilogue = MATMUL_SWIGLU};
    matmul.parts[0] = linear(build, "mlp.gate_proj", input, inner.width, bias);
    matmul.parts[1] = linear(build, "mlp.up_proj", input, inner.width, bias);
    program_add(build->code, (op){OP_MATMUL, input, inner, .matmul = matmul});
    add_to_residual(build, "mlp.down_proj", inner, bias);
}

void build_head(builder *build) {
    view hidden = build_norm(build, "norm");
    view logits = program_add_buffer(build->code, ROWS_LOGITS, build->sizes.vocab);
    matmul_part head = {checkpoint_head(build->source, build->embedding), NULL};
    program_add(build->code, (op){OP_EXPORT, hidden});
    program_add(build->code, (op){OP_MATMUL, hidden, logits, .matmul = {{head}, 1, MATMUL_STORE}});
    program_add(build->code, (op){OP_SAMPLE, logits});
}
