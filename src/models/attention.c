/* Grouped-query attention (GQA). */
#include "models/blocks.h"

#include <math.h>

/* One buffer holds the queries, the keys, the values and the gates, in that order. */
typedef struct head_views {
    view queries, keys, values, gates;
} head_views;

static view after(view earlier, int32_t width) {
    return view_slice(earlier, earlier.width, width);
}

static head_views place_heads(builder *build, const attention_block *block) {
    decoder_sizes sizes = build->sizes;
    int32_t query_width = sizes.heads * sizes.head_size;
    int32_t key_width = block->reuses_cache ? 0 : sizes.kv_heads * sizes.head_size;
    int32_t gate_width = block->gated ? query_width : 0;
    view all = build_buffer(build, query_width + 2 * key_width + gate_width);
    head_views heads = {view_slice(all, 0, query_width)};
    heads.keys = after(heads.queries, key_width);
    heads.values = after(heads.keys, key_width);
    heads.gates = after(heads.values, gate_width);
    return heads;
}

/* `order` is of the rows of a query or a key. */
static void project(builder *build, view input, const attention_block *block, head_views heads,
                    row_pattern order) {
    int32_t size = build->sizes.head_size, hidden = input.width;
    int32_t query_rows = heads.queries.width + heads.gates.width, key_rows = heads.keys.width;
    bool bias = block->input_bias, has_values = key_rows && !block->keys_as_values;
    matmul_part both = build_linear(build, NAME("self_attn.q_proj"), query_rows, hidden, bias);
    op_matmul matmul = {.part_count = 1};
    matmul_part *parts = matmul.parts;
    parts[0] = block->gated ? build_pick(build, both, (row_pattern){size, 2 * size}) : both;
    parts[0] = build_pick(build, parts[0], order);
    if (key_rows)
        parts[matmul.part_count++] = build_pick(
            build, build_linear(build, NAME("self_attn.k_proj"), key_rows, hidden, bias), order);
    if (has_values)
        parts[matmul.part_count++] =
            build_linear(build, NAME("self_attn.v_proj"), key_rows, hidden, bias);
    if (block->gated)
        parts[matmul.part_count++] = build_pick(build, both, (row_pattern){size, 2 * size, size});
    view output = view_slice(heads.queries, 0, query_rows + key_rows * (1 + has_values));
    program_add(build->code, (op){OP_MATMUL, input, output, .matmul = matmul});
}

static void normalize_heads(builder *build, const attention_block *block, const char *module,
                            view heads, row_pattern order) {
    if (block->head_norms == HEADS_AS_THEY_ARE || !heads.width)
        return;
    op_norm norm = build_read_norm(build, block->head_norms == HEADS_WITH_GAINS ? module : NULL,
                                   build->sizes.head_size);
    norm.gain = view_pick_floats(build->source, norm.gain, norm.slice, order);
    build_add_norm(build, heads, heads, norm);
}

static head_views prepare_heads(builder *build, view input, const attention_block *block) {
    int32_t size = build->sizes.head_size;
    row_pattern order = {size, size};
    if (build->sizes.adjacent_pairs && block->rope.pairs)
        order = build_rope_order(build, size, 0, block->rope.pairs, true);
    head_views heads = place_heads(build, block);
    project(build, input, block, heads, order);
    if (block->value_norm && heads.values.width)
        build_add_norm(build, block->keys_as_values ? heads.keys : heads.values, heads.values,
                       build_read_norm(build, NULL, size));
    normalize_heads(build, block, "self_attn.q_norm", heads.queries, order);
    normalize_heads(build, block, "self_attn.k_norm", heads.keys, order);
    view rotated = view_slice(heads.queries, 0, heads.queries.width + heads.keys.width);
    if (block->rope.pairs)
        program_add(build->code, (op){OP_ROPE, rotated, rotated, .rope = block->rope});
    return heads;
}

int32_t build_attention(builder *build, view input, const attention_block *block) {
    decoder_sizes sizes = build->sizes;
    head_views heads = prepare_heads(build, input, block);
    op_attend attend = block->attend;
    if (attend.scale == 0)
        attend.scale = (float)(1 / sqrt(sizes.head_size));
    two_way_layers two_way = build->images ? build->images->two_way : TWO_WAY_NONE;
    if (two_way == TWO_WAY_ALL || (two_way == TWO_WAY_SLIDING && attend.sliding_window))
        attend.mask = build->images->mask;
    if (block->has_sinks)
        attend.sinks =
            checkpoint_floats(build->source, NAME("self_attn.sinks"), SHAPE(sizes.heads));
    if (build->code->reads_whole) {
        if (attend.sliding_window == 1)
            config_refuse(build->config, "sliding_window", "a token must see its neighbours");
        attend = (op_attend){
            .scale = attend.scale, .mask = MASK_SEQUENCE, .radius = attend.sliding_window / 2};
    }
    if (!block->reuses_cache) {
        program_kv_cache shape = {sizes.kv_heads, sizes.head_size, sizes.head_size,
                                  attend.sliding_window};
        if (!build->code->reads_whole || !build->code->cache_count)
            attend.cache = program_add_kv_cache(build->code, shape);
        view stored = view_slice(heads.keys, 0, 2 * heads.keys.width);
        program_add(build->code, (op){OP_KV_WRITE, stored, .cache = attend.cache});
    }
    view mixed = build_buffer(build, heads.queries.width);
    program_add(build->code, (op){OP_ATTEND, heads.queries, mixed, .attend = attend});
    if (block->gated)
        program_add(build->code,
                    (op){OP_GATE, mixed, mixed, .gate = {GATE_SIGMOID}, .extra = heads.gates});
    matmul_part output = build_linear(build, NAME("self_attn.o_proj"), sizes.hidden,
                                      sizes.heads * sizes.head_size, block->output_bias);
    build_add_matmul(build, build_end_mixing(build, mixed), output, block->post_norm);
    return attend.cache;
}

/* All layers take turns with one cache, as none looks at it again. */
view build_two_way_attention(builder *build, view heads, op_rope rope, op_attend attend) {
    decoder_sizes sizes = build->sizes;
    int32_t queries = sizes.heads * sizes.head_size, keys = sizes.kv_heads * sizes.head_size;
    view rotated = view_slice(heads, 0, queries + keys), mixed = build_buffer(build, queries);
    if (!build->code->cache_count)
        program_add_kv_cache(build->code,
                             (program_kv_cache){sizes.kv_heads, sizes.head_size, sizes.head_size});
    if (attend.scale == 0)
        attend.scale = (float)(1 / sqrt(sizes.head_size));
    if (rope.pairs)
        program_add(build->code, (op){OP_ROPE, rotated, rotated, .rope = rope});
    program_add(build->code, (op){OP_KV_WRITE, view_slice(heads, queries, 2 * keys), .cache = 0});
    program_add(build->code,
                (op){OP_ATTEND, view_slice(heads, 0, queries), mixed, .attend = attend});
    return mixed;
}
