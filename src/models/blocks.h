/* The blocks that families are made of. Each takes the normalized residual stream, and unless it
 * says otherwise adds its result to the stream. Back ends fuse neighbouring ops by pattern, so the
 * order of a block's ops matters to speed. */
#pragma once

#include "models/builder.h"

/* ---- Attention ------------------------------------------------------------------------------- */

/* How each head's query and key are RMS-normalized before they are rotated. */
typedef enum head_norms { HEADS_AS_THEY_ARE, HEADS_WITH_GAINS, HEADS_WITHOUT_GAINS } head_norms;

/* Its heads are those of builder.sizes. */
typedef struct attention_block {
    op_rope rope;     /* with no pairs, nothing turns */
    op_attend attend; /* a scale of 0 means 1 / sqrt(head_size) */
    bool input_bias;  /* of the queries, keys and values */
    bool output_bias;
    head_norms head_norms;
    bool value_norm;     /* without gains */
    bool keys_as_values; /* before their own norm; needs value_norm */
    bool gated;          /* q_proj gives each head a query, then a gate for its result */
    bool has_sinks;
    bool reuses_cache; /* attend.cache is an earlier layer's, and this one has no keys or values */
    const char *post_norm;
} attention_block;

/* Returns the cache that it attends to. */
int32_t build_attention(builder *build, view input, const attention_block *block);

/* An encoder's, whose result is a new buffer. `heads` has the queries, the keys and the values. A
 * scale of 0 means 1 / sqrt(head_size). */
view build_two_way_attention(builder *build, view heads, op_rope rope, op_attend attend);

/* Multi-head latent attention, which caches one short vector a token for all heads. */
typedef struct latent_block {
    op_rope rope;
    bool adjacent_pairs;
    int32_t query_rank; /* 0 if the queries come straight from the input */
    int32_t rank;
    int32_t rotary_size, plain_size, value_size; /* of a head */
    float scale;
    bool bias;
} latent_block;

void build_latent_attention(builder *build, view input, const latent_block *block);

/* Gated DeltaNet. `grouped`: the projections are two, with their rows grouped by key head. */
void build_delta_net(builder *build, view input, program_state shape, bool grouped);

/* ---- MLPs ------------------------------------------------------------------------------------ */

typedef struct mlp_block {
    const char *module; /* NULL means "mlp" */
    int32_t width;      /* 0 means sizes.intermediate */
    bool bias;
    bool fused; /* gate_up_proj holds the gate's rows and then the others */
    const char *post_norm;
} mlp_block;

typedef struct mlp_weights {
    matmul_part parts[EXPERT_PARTS];
} mlp_weights;

void build_gated_mlp(builder *build, view input, mlp_block block);
/* Its first two steps. What the second returns is yet to be multiplied by the down part. */
mlp_weights build_read_mlp(builder *build, mlp_block block);
view build_mlp_inner(builder *build, view input, const mlp_weights *weights);
/* As that, with any function. */
view build_gated(builder *build, view input, matmul_part gate, matmul_part up,
                 activation_kind function);
/* Multiplies `values` by the function of `gates`, which are lost. */
view build_gate(builder *build, view gates, view values, activation_kind function);

typedef struct experts_block {
    op_experts settings;     /* but for the parts, `adds` and router.shared */
    int32_t width;           /* of an expert */
    const char *router;      /* module */
    bool rounds_router;      /* when the rest is rounded */
    const char *module;      /* of the experts, in the original layout */
    const char *stacked;     /* and in MLX's */
    bool bias;               /* of the router and the experts */
    bool interleaved;        /* in gate_up_proj, the gate's rows and the others alternate */
    mlp_block shared;        /* an expert that every token takes, if it has a width */
    const char *shared_gate; /* NULL, or the module that weighs it */
} experts_block;

/* Reads how many experts there are and how many a token takes. `count_key` may also be spelled
 * num_local_experts. */
op_router build_read_router(builder *build, const char *count_key, const char *chosen_key,
                            op_router defaults);

void build_experts(builder *build, view input, const experts_block *block);
/* The same, but the router has an input of its own, there is no shared expert, and the result is a
 * new buffer. */
view build_experts_apart(builder *build, view input, view router_input, const experts_block *block);
