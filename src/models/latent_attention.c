/* Multi-head latent attention (MLA), in its absorbed form. The matrix that would expand the latent
 * vector to each head's key is applied to the query instead, and the one for the values to the
 * result. So all heads attend to one key, [rotary | latent], whose end is also the value. */
#include "checkpoint/widening.h"
#include "models/blocks.h"

#define LATENT_EPSILON 1e-6f /* whatever the config gives the other norms */

typedef struct absorbed {
    const weight *keys;   /* [head][rank][plain_size] */
    const weight *values; /* [head][value_size][rank] */
} absorbed;

static absorbed read_expansions(builder *build, const latent_block *block) {
    checkpoint *source = build->source;
    int32_t heads = build->sizes.heads, plain = block->plain_size, each = plain + block->value_size;
    local_name key_name = build_name(build, "self_attn.embed_q");
    local_name value_name = build_name(build, "self_attn.unembed_out");
    tensor_shape key_shape = SHAPE(heads, block->rank, plain);
    tensor_shape value_shape = SHAPE(heads, block->value_size, block->rank);
    absorbed found;
    if (!source->has_files || checkpoint_has(source, NAME("self_attn.embed_q.weight"))) { /* MLX */
        found.keys = checkpoint_stored(source, key_name.text, key_shape);
        found.values = checkpoint_stored(source, value_name.text, value_shape);
    } else {
        const weight *both = checkpoint_stored(source, NAME("self_attn.kv_b_proj"),
                                               SHAPE(heads * each, block->rank));
        /* Transposing rounds to the format's type, and only a matmul's input can be reordered. */
        const weight *exact =
            both && both->source == WEIGHT_REPACKED ? view_widen(source, both, FLOAT_F32) : both;
        found.keys =
            view_transpose(source, view_pick(source, exact, (row_pattern){plain, each}), plain);
        found.values = view_pick(source, both && both->input_order ? exact : both,
                                 (row_pattern){block->value_size, each, plain});
    }
    found.keys = checkpoint_use(source, found.keys, key_name.text, key_shape);
    found.values = checkpoint_use(source, found.values, value_name.text, value_shape);
    return found;
}

static void normalize(builder *build, const char *module, view part, int32_t size) {
    op_norm norm = build_read_norm(build, module, size);
    norm.epsilon = LATENT_EPSILON;
    build_add_norm(build, part, part, norm);
}

/* A part whose heads are [`before` rows | rotary], as [rotary | those rows]. */
static matmul_part rotary_first(builder *build, const latent_block *block, matmul_part part,
                                int32_t before) {
    return build_pick(build, part,
                      build_rope_order(build, before + block->rotary_size, before,
                                       block->rotary_size / 2, block->adjacent_pairs));
}

/* Writes the key, and after it any compressed query. Returns the heads' [rotary | plain]. */
static view project(builder *build, view input, const latent_block *block, view key) {
    int32_t hidden = build->sizes.hidden, rank = block->query_rank;
    op_matmul matmul = {.part_count = 1};
    matmul_part down =
        build_linear(build, NAME("self_attn.kv_a_proj_with_mqa"), key.width, hidden, block->bias);
    matmul.parts[0] = rotary_first(build, block, down, block->rank);
    if (rank)
        matmul.parts[matmul.part_count++] =
            build_linear(build, NAME("self_attn.q_a_proj"), rank, hidden, block->bias);
    program_add(build->code,
                (op){OP_MATMUL, input, view_slice(key, 0, key.width + rank), .matmul = matmul});
    if (rank) {
        input = view_slice(key, key.width, rank);
        normalize(build, "self_attn.q_a_layernorm", input, rank);
    }
    matmul_part up = build_linear(build, NAME("self_attn.%s", rank ? "q_b_proj" : "q_proj"),
                                  build->sizes.heads * (block->plain_size + block->rotary_size),
                                  rank ? rank : hidden, false);
    return build_matmul(build, input, rotary_first(build, block, up, block->plain_size));
}

void build_latent_attention(builder *build, view input, const latent_block *block) {
    program *code = build->code;
    int32_t heads = build->sizes.heads, rotary = block->rotary_size, size = rotary + block->rank;
    view all = build_buffer(build, (heads + 1) * size + block->query_rank);
    view queries = view_slice(all, 0, heads * size), key = view_slice(all, heads * size, size);
    view rotated = view_slice(all, 0, (heads + 1) * size);
    view narrow_queries = project(build, input, block, key);
    absorbed expansions = read_expansions(build, block);
    program_add(code,
                (op){OP_HEADS, narrow_queries, queries, .heads = {expansions.keys, heads, rotary}});
    normalize(build, "self_attn.kv_a_layernorm", view_slice(key, rotary, block->rank), block->rank);
    op_rope rope = block->rope;
    rope.head_size = size;
    program_add(code, (op){OP_ROPE, rotated, rotated, .rope = rope});

    int32_t cache = program_add_kv_cache(
        code, (program_kv_cache){1, size, block->rank, .values_in_keys = true});
    view mixed = build_buffer(build, heads * block->rank);
    program_add(code, (op){OP_KV_WRITE, key, .cache = cache});
    program_add(code, (op){OP_ATTEND, queries, mixed, .attend = {cache, .scale = block->scale}});
    mixed = build_end_mixing(build, mixed);

    view values = build_buffer(build, heads * block->value_size);
    program_add(code, (op){OP_HEADS, mixed, values, .heads = {expansions.values, heads}});
    build_add_matmul(build, values,
                     build_linear(build, NAME("self_attn.o_proj"), build->sizes.hidden,
                                  heads * block->value_size, block->bias),
                     NULL);
}
