/* A model as a flat list of coarse ops over buffers of float rows. It is built once, at load, and
 * any back end can run it. */
#pragma once

#include "base/arena.h"
#include "base/error.h"
#include "checkpoint/weight.h"

/* How many rows a buffer has in a step. */
typedef enum row_kind {
    ROWS_TOKENS,  /* step.token_count */
    ROWS_OUTPUTS, /* step.output_count */
    ROWS_LOGITS,  /* step.logits_count: the first of the outputs */
} row_kind;

typedef struct program_buffer {
    row_kind rows;
    int32_t width;
} program_buffer;

/* Some columns of a buffer. */
typedef struct view {
    int32_t buffer;
    int32_t column;
    int32_t width;
} view;

/* What one attention layer keeps for each token. */
typedef struct program_kv_cache {
    int32_t heads;
    int32_t key_size;
    int32_t value_size;
    int32_t sliding_window; /* 0, or the most positions that any ATTEND looks at: see step_limits */
    bool values_in_keys;    /* a value is the end of its key, and is not stored again */
} program_kv_cache;

/* The floats that one token gives a KV cache. */
static inline int64_t program_kv_cache_width(const program_kv_cache *cache) {
    return cache->heads *
           ((int64_t)cache->key_size + (cache->values_in_keys ? 0 : cache->value_size));
}

/* What one DELTA_NET keeps for each sequence, in float32: a matrix of key_size by value_size for
 * each value head, and the last taps - 1 inputs of each channel of its convolution. */
typedef struct program_state {
    int32_t key_heads;
    int32_t value_heads; /* consecutive ones share a key head */
    int32_t key_size;
    int32_t value_size;
    int32_t taps;
} program_state;

/* Every head's query, then every head's key, then every head's value. */
static inline int32_t program_state_channels(const program_state *state) {
    return 2 * state->key_heads * state->key_size + state->value_heads * state->value_size;
}

static inline size_t program_state_floats(const program_state *state) {
    return (size_t)state->value_heads * (size_t)state->key_size * (size_t)state->value_size +
           (size_t)(state->taps - 1) * (size_t)program_state_channels(state);
}

typedef enum op_kind {
    OP_EMBED,      /* output = the table's row for each token */
    OP_NORM,       /* output = input / rms(input) * gain, in each slice. May work in place */
    OP_MATMUL,     /* output = input times each part's transpose, side by side */
    OP_ROPE,       /* rotates each head by the token's position, in place: output is input */
    OP_KV_WRITE,   /* stores input, which is every head's key and then any head's value */
    OP_ATTEND,     /* output = attention of the queries in input over a KV cache */
    OP_GATHER,     /* output = the rows of input that the step's outputs name */
    OP_EXPORT,     /* copies input to each step_output.hidden */
    OP_SAMPLE,     /* turns the logits in input, which it may overwrite, into the step's results */
    OP_GATE,       /* output = the activation of `extra`, gating input. In place: output is input */
    OP_HEADS,      /* output = each head of input, times the transpose of a matrix of its own */
    OP_EXPERTS,    /* output = a weighted sum of the gated MLPs that the scores in `extra` choose */
    OP_DELTA_NET,  /* output = a recurrent layer's result; it carries a state from step to step */
    OP_PERMUTE,    /* column i of output = column order[i] of input */
    OP_ADD,        /* output += input, times the sigmoid of `extra` if it has that one column */
    OP_LORA,       /* output += the low-rank product of input that each row's adapter gives */
    OP_SUPPLY,     /* in rows that stand for an image, output = what the step supplies */
    OP_LAYER_NORM, /* output = (input - its mean) / its deviation * gain + bias. May work in place
                    */
    OP_ACTIVATE,   /* output = a function of each value of input. May work in place */
    OP_MERGE,      /* output = consecutive rows of input, from each that the step's outputs name */
    OP_NEARBY,     /* output = a mix of each row of input and the few before it */
    OP_INPUT,      /* output = a port's rows. The rest of its buffer is lost. These come first */
    OP_OUTPUT,     /* copies input to a port. These come last */
    OP_KIND_COUNT,
} op_kind;

/* How a gate g lets a value v through. */
typedef enum gate_kind {
    GATE_SILU,    /* g * sigmoid(g) * v */
    GATE_GELU,    /* g * (1 + tanh(sqrt(2 / pi) * (g + 0.044715 g^3))) / 2 * v */
    GATE_SIGMOID, /* sigmoid(g) * v */
    GATE_CLAMPED, /* g * sigmoid(sharpness * g) * (v + 1), once g and |v| are cut to `limit` */
} gate_kind;

typedef struct op_gate {
    gate_kind kind;
    float sharpness, limit;
} op_gate;

typedef struct op_embed {
    const weight *table;
    float scale;       /* of the rows; 0 means 1 */
    bool stays_mapped; /* the table is large and only looked up, so no device should copy it */
} op_embed;

typedef struct op_norm {
    const float *gain; /* [slice] */
    int32_t slice;     /* a whole row, or a head */
    float epsilon;
    bool adds;   /* the result to what output already holds, which is then not input */
    float scale; /* of that sum; 0 means 1 */
} op_norm;

typedef struct op_layer_norm {
    const float *gain, *bias; /* [input.width] */
    float epsilon;
} op_layer_norm;

typedef enum activation_kind {
    ACTIVATION_SILU,       /* x * sigmoid(x) */
    ACTIVATION_QUICK_GELU, /* x * sigmoid(1.702 x) */
    ACTIVATION_GELU_TANH,  /* as in GATE_GELU */
    ACTIVATION_GELU_ERF,   /* x * (1 + erf(x / sqrt(2))) / 2 */
    ACTIVATION_CLAMP,      /* x, cut to between `low` and `high`, which may be infinite */
    ACTIVATION_AFFINE,     /* x * gain + bias */
} activation_kind;

typedef struct op_activate {
    activation_kind kind;
    float low, high;
    const float *gain, *bias; /* [input.width] */
} op_activate;

/* Rows without step_row.supplied keep their bits, so a step that has none may skip the op. */
typedef struct op_supply {
    int32_t column; /* of the supplied floats, the first of output.width */
    bool adds;      /* to what output already holds */
} op_supply;

/* The rows lie side by side, or are averaged. */
typedef struct op_merge {
    int32_t rows;
    bool averages;
} op_merge;

enum { NEARBY_MAX_ROWS = 32 };

/* Uncached, so each sequence must be whole in the step. Without heads it is a causal convolution of
 * each column, whose taps are `terms`. With them it is attention: input is every head's query, then
 * key, then value, and a score is cap * tanh(query . (key + term) / cap). */
typedef struct op_nearby {
    const float *terms; /* [rows][output.width], the row's own first */
    int32_t rows;
    int32_t head_size; /* or 0 */
    float soft_cap;
} op_nearby;

enum { MATMUL_MAX_PARTS = 4 };

typedef struct matmul_part {
    const weight *matrix;
    const float *bias; /* [matrix->rows], or NULL */
} matmul_part;

typedef enum matmul_epilogue {
    MATMUL_STORE,
    MATMUL_ADD,    /* to what output already holds */
    MATMUL_SWIGLU, /* two parts of one shape: output = the first, gating the second */
} matmul_epilogue;

/* Works on as many rows as output has. Parts may differ in format. */
typedef struct op_matmul {
    matmul_part parts[MATMUL_MAX_PARTS];
    int32_t part_count;
    matmul_epilogue epilogue;
    op_gate gate; /* MATMUL_SWIGLU */
} op_matmul;

/* The first `kept` columns of each head are copied, and the product of the rest follows them. */
typedef struct op_heads {
    const weight *matrix; /* the heads' matrices, one below the other */
    int32_t heads;
    int32_t kept;
} op_heads;

/* Columns of an op's input, and those of its output that they lead to, from the views' starts. */
typedef struct lora_piece {
    int32_t input, inputs;
    int32_t output, outputs;
} lora_piece;

/* What one adapter does to one piece: output = output * gain + bias + (input . down) up. */
typedef struct lora_term {
    int32_t rank;             /* 0: nothing at all, and the output keeps its bits */
    const float *down;        /* [rank][inputs] */
    const float *up;          /* [rank][outputs] */
    const float *gain, *bias; /* [outputs], or NULL */
} lora_term;

/* Works on as many rows as output has. With no input, a row is its token, one-hot. */
typedef struct op_lora {
    const lora_piece *pieces; /* their outputs are in order, and do not overlap */
    const lora_term *terms;   /* [adapter][piece]: see step_sequence.lora */
    int32_t piece_count, adapter_count;
    int32_t max_rank; /* of any term */
} op_lora;

static inline const lora_term *lora_term_of(const op_lora *lora, int32_t adapter, int32_t piece) {
    return &lora->terms[(size_t)adapter * (size_t)lora->piece_count + (size_t)piece];
}

/* The floats of a row between `down` and `up`: [piece][max_rank]. */
static inline size_t lora_inner_floats(const op_lora *lora) {
    return (size_t)lora->piece_count * (size_t)lora->max_rank;
}

enum { ROUTER_MAX_EXPERTS = 1024, ROUTER_MAX_CHOSEN = 31, ROUTER_MAX_GROUPS = 32 };

/* An expert after the routed ones, which every token takes. */
typedef enum shared_expert {
    SHARED_NONE,
    SHARED_PLAIN, /* with a weight of 1 */
    SHARED_GATED, /* weighted by the sigmoid of one more score */
} shared_expert;

/* For timing: made-up scores take the place of the model's. See backend/simulated_routing.h. */
typedef enum simulated_routing { ROUTING_OWN, ROUTING_EVEN, ROUTING_STICKY } simulated_routing;

/* Scores become shares by a softmax, or each by a sigmoid. The experts with the highest scores are
 * chosen, or with a bias, those with the highest share + bias; on a tie, the first. An expert's
 * weight is its share, perhaps over the sum of the chosen shares, times its scale. */
typedef struct op_router {
    int32_t count;
    int32_t chosen;
    bool sigmoid;
    bool normalizes;
    const float *bias;   /* [count], or NULL */
    const float *scales; /* [count], or NULL */
    /* With a bias and more than one group, only experts of the best groups can be chosen. A group
     * is a run of count / groups experts, and is judged by the sum of its best two. */
    int32_t groups, kept_groups;
    shared_expert shared;
    simulated_routing simulated;
} op_router;

static inline int32_t router_experts(const op_router *router) {
    return router->count + (router->shared != SHARED_NONE);
}

/* How many experts a token takes. */
static inline int32_t router_picks(const op_router *router) {
    return router->chosen + (router->shared != SHARED_NONE);
}

typedef enum expert_part { EXPERT_GATE, EXPERT_UP, EXPERT_DOWN, EXPERT_PARTS } expert_part;

typedef struct op_experts {
    op_router router;
    matmul_part parts[EXPERT_PARTS]; /* each holds all the experts', one below the other */
    op_gate gate;
    bool weighs_input; /* of each expert, in place of its output */
    bool adds;         /* to what output already holds */
    /* No pieces, or one for each part, with one expert's sizes. A term has the factors of every
     * routed expert, one after the other, and no gain or bias. */
    op_lora adapters;
} op_experts;

/* What an adapter adds to one part of one expert. */
static inline lora_term expert_term(const op_experts *experts, int32_t adapter, int32_t part,
                                    int32_t expert) {
    const op_lora *lora = &experts->adapters;
    const lora_term *all = lora->piece_count ? lora_term_of(lora, adapter, part) : NULL;
    if (!all || !all->rank || expert >= experts->router.count)
        return (lora_term){0};
    size_t lines = (size_t)expert * (size_t)all->rank;
    return (lora_term){all->rank, all->down + lines * (size_t)lora->pieces[part].inputs,
                       all->up + lines * (size_t)lora->pieces[part].outputs};
}

/* Gated DeltaNet. A row of input is the state's channels, then z [value head][value_size], then
 * b and a [value head]. For each token in turn:
 *
 *   q, k, v = silu(a causal convolution of each channel)
 *   k /= sqrt(k.k + 1e-6); q likewise, and by sqrt(key_size)
 *   S *= exp(rate * softplus(a + rate_bias));  S += k (v - k S) * sigmoid(b)
 *   output = (q S) / rms(q S) * gain * silu(z)
 */
typedef struct op_delta_net {
    int32_t state;
    const float *filters;     /* [channel][tap], the oldest input's first */
    const float *rates;       /* [value head], below zero */
    const float *rate_biases; /* [value head] */
    const float *gain;        /* [value_size] */
    float epsilon;
} op_delta_net;

enum { ROTARY_AXES = 3 };

/* Columns i and i + pairs of a head turn by the float32 product position * frequencies[i]. */
typedef struct op_rope {
    const float *frequencies; /* [pairs]; layers that rotate alike share the pointer */
    int32_t pairs;            /* at most head_size / 2; any further columns stay as they are */
    int32_t head_size;
    float scale; /* of the sines and cosines */
    /* NULL, or [pairs]: which of step_row.rotary takes the position's place, as in M-RoPE. */
    const uint8_t *axes;
} op_rope;

/* Which positions a token sees. A row's span is in its step_row. */
typedef enum attend_mask {
    MASK_CAUSAL,          /* its own and earlier ones, within any sliding window */
    MASK_CAUSAL_AND_SPAN, /* those, and the whole of its span */
    MASK_THROUGH_SPAN,    /* the causal ones, and the later ones of its span */
    MASK_SPAN,            /* its span alone */
    MASK_SEQUENCE,        /* all, up to its sequence's last row in the step */
    MASK_AFTER_SPAN,      /* its own and earlier ones, back to the end of a span that precedes it */
} attend_mask;

/* Consecutive query heads share a head of the KV cache. */
typedef struct op_attend {
    int32_t cache;
    int32_t sliding_window; /* a token sees this many positions, its own among them; 0: all */
    float scale;            /* of the scores */
    bool chunked;           /* the sliding window starts at the last multiple of its size */
    const float *sinks; /* NULL, or for each query head the score of a key whose value is zero */
    /* If not 0, scores are also scaled by 1 + growth * log(1 + (position + lead) / period), in
     * which the division is of integers. */
    float growth;
    int32_t period, lead;
    attend_mask mask;
    int32_t radius; /* with MASK_SEQUENCE: 0, or how many positions a token sees on each side */
    /* With MASK_SEQUENCE: NULL, or [query head][2 * farthest + 1], which is added to the scaled
     * scores. The index is farthest + the key's position - the query's, cut to the table. */
    const float *distance_bias;
    int32_t farthest;
} op_attend;

/* The first position that a token sees with MASK_CAUSAL. */
static inline int32_t attend_start(const op_attend *attend, int32_t position) {
    if (attend->chunked)
        return position - position % attend->sliding_window;
    return attend->sliding_window && position >= attend->sliding_window
               ? position + 1 - attend->sliding_window
               : 0;
}

/* A port is a buffer's counterpart in the host's memory, which each step supplies: see step_port.
 */
typedef struct op_port {
    char name[24];
} op_port;

/* A step runs one part of a program. The last two are those of a drafter that reads the model's
 * hidden states, and so shares its device, its weights and its pages. */
typedef enum program_part {
    PART_MODEL,
    PART_FILL,  /* only writes the drafter's KV caches */
    PART_DRAFT, /* ends in a SAMPLE of its own */
    PART_COUNT,
} program_part;

/* A view that an op lacks has width 0. */
typedef struct op {
    op_kind kind;
    view input;
    view output;
    union {
        op_embed embed;
        op_norm norm;
        op_matmul matmul;
        op_rope rope;
        int32_t cache; /* OP_KV_WRITE */
        op_attend attend;
        float soft_cap; /* OP_SAMPLE: 0, or the logits first become cap * tanh(logit / cap) */
        op_gate gate;
        op_heads heads;
        op_experts experts;
        op_delta_net delta_net;
        const int32_t *order; /* OP_PERMUTE: [output.width] */
        op_lora lora;
        op_port port;
        op_supply supply;
        op_layer_norm layer_norm;
        op_activate activate;
        op_merge merge;
        op_nearby nearby;
        /* OP_GATHER: output has a row for each token, which step.recalled names among those that
         * the steps before left in input. */
        bool recalls;
    };
    view extra;        /* a second input. OP_GATE's is as wide as input, or has one column */
    int32_t layer;     /* for reports: set by program_add */
    program_part part; /* likewise. The parts come in order */
} op;

/* A zeroed program is empty. */
typedef struct program {
    op *ops;
    size_t op_count, op_capacity;
    program_buffer *buffers;
    size_t buffer_count, buffer_capacity;
    program_kv_cache *caches;
    size_t cache_count, cache_capacity;
    program_state *states;
    size_t state_count, state_capacity;
    arena constants;       /* for whatever the ops point to */
    int32_t layer;         /* of the ops that are added next: from 1, or 0 outside the layers */
    bool may_round_floats; /* matmuls' weights and inputs to 16 bits, on the CPU as on a GPU */
    bool reads_whole;      /* attention is two-way, so all of a prompt must be in one step */
    bool failed;           /* memory ran out while building; program_check reports it */
    program_part part;     /* of the ops that are added next */
} program;

/* A view of the whole of a new buffer. */
view program_add_buffer(program *code, row_kind rows, int32_t width);
int32_t program_add_kv_cache(program *code, program_kv_cache cache);
int32_t program_add_state(program *code, program_state state);
void program_add(program *code, op step);
/* For passes: leaves the program with no ops, and returns them (free) to be added again. */
op *program_take_ops(program *code, size_t *count);
/* Checks that every op's shapes agree. */
bool program_check(const program *code, ingle_error *error);
void program_free(program *code);

/* The index of a part's first op, which is where the part before it ends. Takes PART_COUNT too. */
static inline size_t program_part_start(const program *code, program_part part) {
    size_t start = part == PART_MODEL ? 0 : code->op_count;
    while (start > 0 && code->ops[start - 1].part >= part)
        start--;
    return start;
}

static inline size_t program_part_end(const program *code, program_part part) {
    return program_part_start(code, (program_part)(part + 1));
}

static inline view view_slice(view whole, int32_t column, int32_t width) {
    return (view){whole.buffer, whole.column + column, width};
}

static inline bool view_equals(view first, view second) {
    return first.buffer == second.buffer && first.column == second.column &&
           first.width == second.width;
}

static inline bool views_overlap(view first, view second) {
    return first.buffer == second.buffer && first.column < second.column + second.width &&
           second.column < first.column + first.width;
}

/* The columns that an INPUT or an OUTPUT copies. */
static inline view op_port_view(const op *source) {
    return source->kind == OP_INPUT ? source->output : source->input;
}

static inline bool op_is_port(const op *source) {
    return source->kind == OP_INPUT || source->kind == OP_OUTPUT;
}

const char *op_name(op_kind kind);

/* The matrices that an op multiplies by, or looks rows up in. Returns how many. */
int32_t op_weights(const op *source, const weight *matrices[MATMUL_MAX_PARTS]);

/* Where a buffer lies in a back end's scratch memory, counted in floats. */
typedef struct buffer_place {
    size_t offset; /* a multiple of 16 */
    size_t stride; /* an odd multiple of 16, so that rows do not crowd into a few cache sets */
} buffer_place;

/* Fills places[buffer_count], letting buffers whose lives do not overlap share memory. A buffer
 * lives from the first op that names it to the last, or to the end if EXPORT or SAMPLE does.
 * `max_rows` is indexed by row_kind. */
bool program_plan(const program *code, const int32_t max_rows[3], buffer_place *places,
                  size_t *total_floats, ingle_error *error);
