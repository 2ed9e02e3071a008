/* Everything that changes from one run of a program to the next: a ragged batch of prompt chunks
 * and decode tokens over a paged KV cache, and what is wanted back. The engine owns all of it. */
#pragma once

#include "program/program.h"

/* Consecutive tokens of one sequence. */
typedef struct step_sequence {
    int32_t first_row;
    int32_t row_count;
    int32_t position; /* of the first; the KV cache holds all earlier ones */
    /* Position p lies in slot p % page_size of pages[p / page_size]. Slots past the sequence's end
     * may hold anything. No other sequence of the step has a page that this one writes. */
    const int32_t *pages;
    /* Likewise for the caches that have a sliding window, if step_limits.swa_pages is not 0. An
     * entry that lies wholly before all that a layer's rows see is some page, which may hold
     * anything. */
    const int32_t *swa_pages;
    /* If the program has states: the slot that holds them as they were before the first row. At
     * position 0 they are zeros, and this is not read. */
    int32_t state;
    /* Which terms of each LORA its rows get. 0 is for a sequence that picks no adapter. */
    int32_t lora;
} step_sequence;

/* What images add to a row's token and position. */
typedef struct step_row {
    const float *supplied;       /* NULL, or what SUPPLY takes its columns from */
    int32_t rotary[ROTARY_AXES]; /* time, row and column: see op_rope.axes */
    /* The positions that see one another: see attend_mask. The span holds the row, and ends within
     * the step. Spans do not overlap. For cross-attention it is instead the first positions of the
     * sequence, which an encoder has filled. */
    int32_t span_first, span_last;
} step_row;

/* A row whose result is wanted. */
typedef struct step_output {
    int32_t row;
    float *hidden; /* NULL, or receives the row's last hidden state */

    /* The rest is for the first step.logits_count outputs alone. */
    float *logits;                  /* NULL, or receives them as the model gave them */
    const ingle_sampling *sampling; /* NULL: `token` is given. `seed` is always set */
    const int32_t *history;         /* the sequence's tokens, up to and with this row's */
    int32_t history_count;
    int32_t answer_start; /* in history: where presence and frequency penalties begin to count */
    int32_t draw;         /* the noise is a function of the seed, this number and the token */
    bool wants_logprob;
    int32_t top_count; /* at most INGLE_MAX_TOP_LOGPROBS and the vocabulary's size */
    /* NULL, or only the tokens whose bit token % 32 of mask[token / 32] is set may be sampled. If
     * there is none, the result is some token of the vocabulary. */
    const uint32_t *mask;

    /* Results. Log-probabilities are the model's own, before any sampling setting. */
    int32_t token; /* -1 if the logits were NaN or infinite */
    float logprob;
    ingle_token_value top[INGLE_MAX_TOP_LOGPROBS]; /* likeliest first; on a tie, the lower id */
} step_output;

/* What the INPUT and the OUTPUT of this name read and write. They touch only their own columns. */
typedef struct step_port {
    const char *name;
    float *rows; /* as many as the op's buffer has in the step, and as wide */
} step_port;

typedef struct step {
    int32_t token_count;
    int32_t *tokens;
    int32_t sequence_count;
    step_sequence *sequences; /* in order of rows, which they cover */
    int32_t output_count;     /* at most token_count; in any order of rows */
    int32_t logits_count;
    step_output *outputs;
    /* NULL, or one zero for each of the program's ops, to which a back end may add its time. Ops
     * that are fused give theirs to the one that does most of the work. */
    double *op_seconds;
    /* If the program has states: [row], the slot that receives them as they are after that row, or
     * -1. No slot is written twice, or read by another sequence; it may be the sequence's own. */
    int32_t *saves;
    const step_port *ports; /* one for each name in the program, and any others */
    size_t port_count;
    const step_row *rows; /* [token_count]; NULL if each is step_plain_row of its position */
    /* NULL, or a back end that works in `submit` calls this several times a second while its other
     * threads rest, so that a long step can make way for others. False abandons the step. */
    bool (*pause)(void *user);
    void *user;
    program_part part;
    const int32_t *recalled; /* [token_count], for any part but the model's: see op.recalls */
    /* `wait` adds to these, if a GPU caches experts: picks that it held, and that it lacked. */
    uint64_t expert_hits, expert_misses;
} step;

static inline bool step_goes_on(const step *batch) {
    return !batch->pause || batch->pause(batch->user);
}

static inline step_row step_plain_row(int32_t position) {
    return (step_row){NULL, {position, position, position}, position, position};
}

/* `row` counts from the step's first, and is one of the sequence's. */
static inline step_row step_row_of(const step *batch, const step_sequence *sequence, int32_t row) {
    return batch->rows ? batch->rows[row]
                       : step_plain_row(sequence->position + row - sequence->first_row);
}

/* Positions, both included. */
typedef struct step_reach {
    int32_t first, last;
} step_reach;

/* What a row sees. Neither end falls from one row of a sequence to the next. */
static inline step_reach step_reach_of(const step *batch, const op_attend *attend,
                                       const step_sequence *sequence, int32_t row) {
    int32_t position = sequence->position + row - sequence->first_row;
    int32_t start = attend_start(attend, position);
    if (attend->mask == MASK_CAUSAL)
        return (step_reach){start, position};
    if (attend->mask == MASK_SEQUENCE) {
        int32_t last = sequence->position + sequence->row_count - 1, radius = attend->radius;
        return (step_reach){radius && position > radius ? position - radius : 0,
                            radius && last - position > radius ? position + radius : last};
    }
    step_row own = step_row_of(batch, sequence, row);
    if (attend->mask == MASK_AFTER_SPAN)
        return (step_reach){own.span_last + 1, position};
    bool from_start = attend->mask == MASK_THROUGH_SPAN ||
                      (attend->mask == MASK_CAUSAL_AND_SPAN && start < own.span_first);
    return (step_reach){from_start ? start : own.span_first, own.span_last};
}

static inline int32_t step_row_count(const step *batch, row_kind rows) {
    return rows == ROWS_TOKENS    ? batch->token_count
           : rows == ROWS_OUTPUTS ? batch->output_count
                                  : batch->logits_count;
}

/* Writes the adapter of each token, and then of each output. Returns whether any is not 0. */
bool step_list_loras(const step *batch, int32_t *adapters);

/* Where the rows of a kind start in that list. */
static inline int32_t step_loras_start(const step *batch, row_kind rows) {
    return rows == ROWS_TOKENS ? 0 : batch->token_count;
}

/* Does the work of an INPUT or an OUTPUT, given where a back end keeps its buffer in the host's
 * memory. */
void step_copy_port(const step *batch, const program *code, const op *source, float *rows,
                    size_t stride);

/* The most that a step may hold, and the size of the KV cache. */
typedef struct step_limits {
    int32_t tokens;
    int32_t sequences;
    int32_t logits;
    int32_t context;   /* positions in a sequence */
    int32_t page_size; /* a multiple of 16 */
    int32_t pages;
    /* The caches that have a sliding window take their pages from a second pool of this size, or if
     * it is 0, from the first, like any other. */
    int32_t swa_pages;
    int32_t state_slots;
    int32_t sliding_window; /* with swa_pages: the longest of any layer. Back ends need not know */
    int32_t span_tokens;    /* of `tokens`, those kept for finishing a two-way span. Likewise */
    int32_t outputs;        /* 0: as many as tokens */
    bool reads_whole;       /* as in the program: no prompt is chunked or cached. Likewise */
} step_limits;

static inline int32_t step_most_rows(const step_limits *limits, row_kind rows) {
    return rows == ROWS_LOGITS                       ? limits->logits
           : rows == ROWS_OUTPUTS && limits->outputs ? limits->outputs
                                                     : limits->tokens;
}

static inline bool step_in_swa_pool(const step_limits *limits, const program_kv_cache *cache) {
    return cache->sliding_window && limits->swa_pages;
}

static inline int32_t step_page_count(const step_limits *limits, const program_kv_cache *cache) {
    return step_in_swa_pool(limits, cache) ? limits->swa_pages : limits->pages;
}

static inline const int32_t *step_pages(const step_limits *limits, const program_kv_cache *cache,
                                        const step_sequence *sequence) {
    return step_in_swa_pool(limits, cache) ? sequence->swa_pages : sequence->pages;
}

typedef enum pool_kind { POOL_PAGES, POOL_SWA_PAGES, POOL_STATES } pool_kind;

/* A copy of pages or of state slots between a device and the host, in the device's own layout. With
 * no SWA pool, a page has every layer. backend_transfer_bytes gives the size of each. */
typedef struct step_transfer {
    pool_kind pool;
    const int32_t *numbers;
    int32_t count;
    void *bytes; /* one after the other */
    bool to_device;
} step_transfer;

static inline pool_kind step_pool_of(const step_limits *limits, const program_kv_cache *cache) {
    return step_in_swa_pool(limits, cache) ? POOL_SWA_PAGES : POOL_PAGES;
}

/* Copies item `number` of an array in the host's memory to or from `*host`, and moves that on. */
void step_transfer_part(const step_transfer *copy, uint8_t **host, void *items, size_t number,
                        size_t item_bytes);

/* All that the engine sees of a model on a device. Each `submit` is followed by a `wait` for the
 * same step, which must not change in between. A device may still be at work when the first
 * returns. The second fills in the results, and fails only if the device has. */
typedef struct step_runner {
    void (*submit)(void *self, step *batch);
    bool (*wait)(void *self, step *batch, ingle_error *error);
    void *self;
    /* NULL, or comes between those two and starts the step's SAMPLE. Until then, an output needs
     * only its `row`, `hidden` and `logits`. What the step points to may change once this has
     * returned, and its pages once `submit` has. */
    void (*sample)(void *self, step *batch);
    /* Between `sample` and `wait`, the next step may be submitted, unless this one has an output
     * with `hidden` or `logits`. Its tokens may be step_pending_token. A step of PART_FILL needs
     * only `submit`, and does not count as the step before. */
    bool overlaps;
    /* NULL, or is done when it returns. It comes after the work of the steps that have been
     * submitted, and never between a step's `submit` and its `sample`. */
    bool (*transfer)(void *self, const step_transfer *copy, ingle_error *error);
} step_runner;

/* Stands for the token of an output of the step before, or for any token if that is -1. */
static inline int32_t step_pending_token(int32_t output) {
    return ~output;
}

static inline void step_start(step_runner runner, step *batch) {
    runner.submit(runner.self, batch);
    if (runner.sample)
        runner.sample(runner.self, batch);
}

static inline bool step_run(step_runner runner, step *batch, ingle_error *error) {
    step_start(runner, batch);
    return runner.wait(runner.self, batch, error);
}
