/* The contract between the host and the kernels, which WGSL and Metal each fulfil.
 *
 * A kernel takes one of these structs, constants that are fixed when it is compiled, and bindings,
 * listed in order with a star on those that it writes. Binding 0 is always the step. A binding that
 * a call has no use for is a small buffer of zeros. A grid is (x, y, z) groups. Activations are
 * rows of floats; strides are multiples of 16, and what lies outside a view may be anything. No
 * kernel relies on infinities. */
#pragma once

#include "backend/gpu/forms.h"

/* ---- The step: 32-bit words. Offsets count words from its start ---------------------------------
 */

enum { GPU_MAX_ROPES = 8, GPU_MAX_TASK_LISTS = 16 };

typedef struct gpu_step {
    uint32_t rows[3];              /* by row_kind */
    uint32_t tokens;               /* gpu_token[] */
    uint32_t outputs;              /* the row of each */
    uint32_t sequences;            /* gpu_sequence[] */
    uint32_t draws;                /* gpu_draw[] */
    uint32_t words;                /* in all */
    uint32_t turns[GPU_MAX_ROPES]; /* [token][pair][cosine, sine], already scaled */
    struct {
        uint32_t offset; /* gpu_task[] */
        uint32_t splits;
    } tasks[GPU_MAX_TASK_LISTS];
    uint32_t loras;    /* as step_list_loras has them, if the program has a LORA */
    uint32_t supplied; /* the rows that are */
    /* A launch of an encoder may be a piece of a grid, and this is the y of its first group. Every
     * kernel adds it, but those of EMBED, SUPPLY, EXPERTS, DELTA_NET, LORA and SAMPLE. */
    uint32_t skipped;
    uint32_t reaches[GPU_MAX_TASK_LISTS]; /* gpu_reach[token]; 0 if attention is causal */
} gpu_step;

typedef struct gpu_token {
    uint32_t token;
    uint32_t slots[2]; /* in the first pool of the KV cache, and in the SWA pool */
    int32_t save;      /* as in step.saves */
} gpu_token;

typedef struct gpu_sequence {
    uint32_t first_row, row_count, position;
    int32_t state;     /* negative: zeros */
    uint32_t pages[2]; /* its page table for each pool */
} gpu_sequence;

/* Some columns of a buffer. */
typedef struct gpu_view {
    uint32_t column, stride;
} gpu_view;

/* ---- Weights ------------------------------------------------------------------------------------
 *
 * A sheet is as many of a matrix's rows as fit one binding, in two arrays:
 *
 *   codes   each row's floats or stream of codes, as MLX stores them, in whole units of UNIT
 *           columns; only rows of floats ever need padding, which is zeros.
 *   terms   [row][group], with no padding: a scale of TYPE, and any bias after it; or the scale's
 *           byte. Rows' factors follow all of those, from the next word on. Stepped scales are
 *           [row][super-block] as in format.h, but with each minimum right after its scale.
 *
 * Constants of every kernel that reads one: BITS (0 for floats), TYPE (float_type), format.h's
 * CODES, SCALES and OFFSET, UNIT (16 or 32), and UNIT_GROUPS (2 if a unit is two groups, and 1 if
 * it divides one). */

/* "embed": a thread for each unit of (x) each token (y). Skips the tokens of other sheets.
 * Bindings: step, codes, terms, *output. */
typedef struct gpu_embed {
    gpu_view output;
    uint32_t first_row, rows, columns;
    uint32_t group_shift; /* log2 of the units in a group */
    float scale;
} gpu_embed;

enum { GPU_STORE, GPU_ADD, GPU_GATED /* by what the output holds */ };
enum { GPU_FEW_ROWS = 16, GPU_TILE_ROWS = 128 };

/* "matmul_few": GPU_FEW_ROWS rows of a member (x) by TOKENS (1 or 4) rows of input (y).
 * "matmul_tile": GPU_TILE_ROWS rows by TOKENS (32 or 128). For a driver that slices tiles, the
 * rows are divided by the constant SLICES, which is 4 with 32 tokens, so that there are more
 * groups. Constants: TOKENS, and RAGGED if the columns are not whole units. Bindings: step, codes,
 * terms, bias [row of the sheet], routing, input, *output.
 *
 * A sheet has one member, or several heads or experts of `rows` rows each. Without `picks`, z is
 * the member. With them, y is a pair for matmul_few, whose TOKENS is then 1, and a task of the
 * routing for matmul_tile; rows of output are pairs, and other sheets' experts are skipped. */
typedef struct gpu_matmul {
    gpu_gate gate;
    uint32_t epilogue;
    gpu_view input, output; /* the input's column is a multiple of 4 */
    uint32_t row_kind;
    uint32_t rows, columns, group_shift;
    uint32_t has_bias;
    uint32_t first_member, members;
    uint32_t input_step, output_step; /* columns from one head to the next */
    uint32_t picks;
    uint32_t input_picks; /* pairs that share a row of input: `picks`, or 1 */
    uint32_t weighs;      /* the result, before its bias, by the pair's weight */
    uint32_t tasks;       /* where they start in the routing */
} gpu_matmul;

/* ---- Experts ------------------------------------------------------------------------------------
 *
 * Pair p is pick p % picks of row p / picks. The routing is words: a gpu_pair for each, and from
 * `tasks` on, a count and that many of [expert, first place in the sorted order, count]. */
typedef struct gpu_pair {
    uint32_t expert;
    float weight;
    uint32_t sorted; /* the pair that has this place when they are ordered by expert */
} gpu_pair;

/* "route": a row (y), as op_router says. Bindings: step, bias, scales, scores, *routing. */
typedef struct gpu_route {
    gpu_view scores;
    uint32_t count, chosen, sigmoid, normalizes, has_bias, has_scales, groups, kept_groups;
    uint32_t shared_expert;
} gpu_route;

/* "sort": one group orders the pairs and cuts each expert's into tasks of at most `tokens`.
 * Bindings: step, *routing. */
typedef struct gpu_sort {
    uint32_t row_kind, picks, experts, tokens, tasks;
} gpu_sort;

/* "combine": a thread for each column (x) of a row (y) sums its pairs.
 * Bindings: step, routing, pairs, *output. */
typedef struct gpu_combine {
    gpu_view pairs, output;
    uint32_t width, picks, weighs, adds;
} gpu_combine;

/* ---- Rows ---------------------------------------------------------------------------------------
 *
 * With `same`, the input lies in the output's buffer, and its own binding is unused. */

/* "norm": a slice (x) of a row (y). Constant: SLICE. Bindings: step, gain, input, *output. */
typedef struct gpu_norm {
    gpu_view input, output;
    uint32_t same, has_gain, adds;
    float epsilon, scale; /* of the result, or of the sum if it adds */
} gpu_norm;

/* "gate": a thread for each column (x) of a row (y). Bindings: step, input (gates), *output. */
typedef struct gpu_gating {
    gpu_gate gate;
    uint32_t same;
    gpu_view input, output;
    uint32_t width;
    uint32_t input_step; /* 1, or 0 if one gate serves the row */
} gpu_gating;

/* "copy": a thread for each column (x) of a row (y) of a head (z).
 * Bindings: step, input, *output. */
typedef struct gpu_copy {
    gpu_view input, output;
    uint32_t width, input_step, output_step;
    /* 1: row y of the output is the row that the step's output y names. 2: that step.recalled does,
     * which comes right after those. */
    uint32_t gathers;
    uint32_t averaged; /* 0, or it is the mean of so many, from that one on */
} gpu_copy;

/* "supply": a thread for each column (x) of a supplied row (y). The input has a row for each token.
 * Bindings: step, input, *output. */
typedef struct gpu_supply {
    gpu_view input, output;
    uint32_t width, adds;
} gpu_supply;

/* "layer_norm": a row (y). "activate": a thread for each column (x) of a row (y).
 * Bindings: step, gain, bias, input, *output. */
typedef struct gpu_mapping {
    gpu_view input, output;
    uint32_t width, same;
    float epsilon;
    gpu_activation activation;
} gpu_mapping;

/* "permute": a thread for each column (x) of a row (y). Bindings: step, order, input, *output.
 * "add": likewise. Bindings: step, scores, input, *output. */
typedef struct gpu_columns {
    gpu_view input, output, scores;
    uint32_t width, has_scores;
} gpu_columns;

/* "shrink": for a row (y) and a piece (z), group x takes every rank_groups-th rank from x on.
 * Bindings: step, factors, input, *inner [row][piece][max_rank].
 * "expand": a thread for each output (x) of a row (y) and a piece (z).
 * Bindings: step, factors, inner, *output. */
typedef struct gpu_lora {
    gpu_view input, output;
    uint32_t of_outputs; /* the rows are the step's outputs, not its tokens */
    uint32_t looks_up;   /* it has no input */
    uint32_t pieces, max_rank, rank_groups;
} gpu_lora;

/* ---- Attention ----------------------------------------------------------------------------------
 *
 * A shard of a KV cache is [slot][head][entry], for as many heads as fit one binding. An entry is
 * units of 8 values, padded with zeros: the key's, and then the value's unless that is the end of
 * the key. A unit is 8 of f16, or with INT8, 8 signed bytes; one more then ends the entry, and
 * holds the key's and the value's scale as floats. */

/* "heads": one head (x) of a token (y): the queries, then the shard's keys, then its values. It is
 * normed and turned, then written back, or to the KV cache if it is a key or a value.
 * Constants: SIZE (of the longer of a key and a value), INT8.
 * Bindings: step, query gain, key gain, *rows, *cache. */
typedef struct gpu_heads {
    gpu_view rows;                     /* the queries */
    uint32_t key_column, value_column; /* of the shard's first head */
    uint32_t query_heads, cache_heads;
    uint32_t key_size, value_size; /* the second is 0 if values are in the keys */
    uint32_t pool;
    uint32_t rope, pairs; /* index in step.turns; no pairs: no turn */
    uint32_t norms_queries, norms_keys;
    uint32_t key_norm_start; /* earlier columns of a key are not normed */
    float query_epsilon, key_epsilon;
} gpu_heads;

/* Up to QUERIES of a sequence's queries for one KV head. They are numbered token * group
 * + head in the group. */
typedef struct gpu_task {
    uint32_t sequence, first_query;
} gpu_task;

enum { GPU_ATTEND_KEYS = 128, GPU_NARROW_QUERIES = 4 };

/* "attend": a head of the shard (x), a task (y), and a split of its keys (z). With one split it
 * writes the output, and otherwise partials: [task][head][split][query][highest score, sum of
 * weights, the 8 * VALUE_UNITS weighted sums].
 * Bindings: step, sinks, cache, queries, *output, *partials.
 * "merge": finishes a head (x), task (y) and query (z). Bindings: step, sinks, partials, *output.
 * Constants of both: QUERIES (4, 8 or 16), KEY_UNITS, VALUE_UNITS, VALUE_START (its first unit in
 * an entry), INT8. */
typedef struct gpu_attend {
    gpu_view queries, output;
    uint32_t list; /* in step.tasks */
    uint32_t first_head, heads, group;
    uint32_t key_size, value_size;
    uint32_t value_skip; /* columns of its first unit that come before a value */
    uint32_t pool, page_size, sliding_window, chunked, has_sinks, period, lead;
    float scale, growth;
    uint32_t farthest; /* if not 0, `sinks` holds the op's distance_bias */
} gpu_attend;

/* ---- DeltaNet -----------------------------------------------------------------------------------
 *
 * A slot of the states is [value head][value][key], and then [earlier input][channel].
 *
 * "convolve": a thread for each channel (x) of a sequence (y). Constant: TAPS.
 * Bindings: step, filters, input, *states, *mixed.
 * "recur": GPU_RECUR_VALUES values (x) of a sequence (y) and value head (z). The queries and keys
 * in `mixed` have a mean square of 1 / key_size by then. Writes q S. Constant: KEY_SIZE. Bindings:
 * step, rates, rate biases, input, mixed, *states, *output. */
enum { GPU_RECUR_VALUES = 16 };

typedef struct gpu_delta {
    gpu_view input, output;
    uint32_t mixed_stride, slot_floats, channels;
    uint32_t key_heads, value_heads, key_size, value_size;
} gpu_delta;

/* ---- Sampling -------------------------------------------------------------------------------- */

/* Stands for minus infinity. */
#define GPU_BANNED (-3e38f)

/* Of a token's logit: add the bias, then divide by the penalty if the result is positive or else
 * multiply, then take off the loss. No token is listed twice. */
typedef struct gpu_change {
    uint32_t token;
    float bias, penalty, loss;
} gpu_change;

typedef struct gpu_draw {
    int32_t token; /* negative: draw one */
    uint32_t top_count, wants_logprob;
    uint32_t mask;                  /* its offset, or 0 */
    uint32_t changes, change_count; /* gpu_change[] */
    uint32_t noise_key[2];          /* the low half first */
    float sharpness;                /* 1 / temperature, or 0 to take the highest */
    uint32_t top_k;                 /* or 0 */
    float top_p;
    float reach; /* min_p keeps the logits down to the highest plus this */
} gpu_draw;

/* "sample": a row (y), as backend/sampling.h says. It leaves the logits capped, and otherwise as
 * they were. Bindings: step, *logits, *adjusted (rows of the same stride), *results. */
typedef struct gpu_sample {
    gpu_view logits;
    uint32_t count;
    float soft_cap;
} gpu_sample;
