/* What the files of the CUDA back end share. Pointers are the device's, unless they are said to be
 * pinned, which both sides can reach, or point to the host's own structs. */
#pragma once

#include "backend/backend.h"
#include "backend/cuda/card.h"
#include "backend/cuda/kernels/lora_arguments.h"
#include "backend/cuda/kernels/repack_arguments.h"
#include "backend/cuda/kernels/sample_arguments.h"
#include "backend/cuda/sections.h"
#include "backend/gpu/convert.h"
#include "backend/gpu/factors.h"
#include "backend/gpu/image_rows.h"
#include "backend/gpu/stages.h"

enum {
    PARTIALS_BYTES = 32 << 20,
    ARRIVAL_COUNT = 1 << 16,
    MAX_SHORT_TOKENS = 32, /* of one sequence in a step; more are a long run */
    GRAPH_SIZES = 11,
};

/* What an op keeps on the device. */
typedef struct cuda_constants {
    cuda_matrix matrices[2]; /* the second is EXPERTS' last */
    cuda_norm norm;
    cuda_rope rope;
    bool first_rope;     /* no earlier op has these turns */
    const uint8_t *axes; /* if so */
    int32_t kind;        /* ATTEND */
    const float *sinks, *distance_bias;
    const float *bias, *scales;                 /* of a router */
    const int32_t *slots;                       /* likewise: see cuda_router */
    const float *filters, *rates, *rate_biases; /* DELTA_NET; NEARBY has the first */
    const int32_t *order;                       /* PERMUTE */
    const uint32_t *factors;                    /* LORA */
    gpu_affine affine;                          /* LAYER_NORM, ACTIVATE */
    float *port_rows; /* pinned: a copy of the buffer of an INPUT or an OUTPUT */
} cuda_constants;

/* Layers of one kind cut a step into the same tasks. */
typedef struct cuda_attention_kind {
    int32_t heads;
    int32_t group;
    int32_t sliding_window;
    int32_t chunked;
    int32_t pool;
    int32_t size; /* of a head, padded */
    int32_t mask;
    int32_t radius;
} cuda_attention_kind;

/* All that decides which kernels a step launches. */
typedef struct cuda_shape {
    int32_t rows[3];    /* by row_kind: at least as many as the step has */
    bool single_tokens; /* each sequence has one */
    bool short_runs, long_runs;
    int32_t sequences;
    int32_t long_tasks[MAX_ATTENTION_KINDS];
    bool long_splits[MAX_ATTENTION_KINDS];
    bool adapts;      /* some row may have terms in a LORA */
    int32_t supplied; /* rows */
    program_part part;
} cuda_shape;

/* Of a step that pauses. */
typedef struct cuda_pacing {
    const step *batch; /* or NULL */
    double queued_flops;
    bool is_abandoned;
} cuda_pacing;

typedef struct cuda {
    backend base;
    card card;
    int32_t threads; /* that read weights */
    bool int8_cache;

    const program *code;
    step_limits limits;
    stage *stages;             /* [op] */
    cuda_constants *constants; /* [op] */
    buffer_place *places;
    size_t activation_floats;
    cuda_attention_kind kinds[MAX_ATTENTION_KINDS];
    int32_t kind_count;
    factors_survey loras;
    int32_t supplied_width;
    bool has_axes, is_encoder;
    uint8_t **caches;
    float **states;
    const weight *host_table; /* or NULL */
    void *table_scratch;      /* the host's, for reading it */

    /* All of these lie in one allocation. */
    float *activations;
    void *packed;         /* a matmul's input, when its writer could not pack it */
    void *prepared;       /* queries, or the inner values of MATMUL, EXPERTS, DELTA_NET or LORA */
    cuda_sorting sorting; /* only its lists */
    float *partials;
    uint32_t *arrivals;
    float *supplied; /* [token][supplied_width] */
    float *adjusted;
    uint32_t *seen;
    cuda_step *step;

    /* Of two steps in flight, the first has been sampled. So only this is needed twice. */
    cuda_step *pinned_step, *earlier_step;
    cuda_draw *pinned_draws;
    gpu_result *pinned_results;
    uint8_t *pinned_lists; /* histories, biases and masks; grows when a step needs more */
    size_t lists_capacity;
    uint8_t *pinned_pages; /* once there has been a transfer */

    struct cuda_offload *offload; /* NULL unless experts stay in main memory */
    int32_t host_kernels; /* which of the CPU's tables computes them; tests try the lesser ones */
    uint32_t clock;       /* as in simulated_token, for the next step */
    uint32_t *simulated_clock; /* the card's copy, if any routing is simulated */

    /* Nobody need wait for a step of PART_FILL, so those take turns at two of their own. */
    cuda_step *fill_steps[2];
    bool fill_attends;

    size_t sample_at[PART_COUNT]; /* the first op that is left for `sample`, or the part's end */
    cuda_shape shape;             /* of the last step that was submitted */
    cuda_pacing pacing;           /* while it is being submitted */
    int32_t in_flight;            /* steps */
    void *earlier_end;            /* an event, between two of those */

    void *graphs[PART_COUNT][GRAPH_SIZES][2][2]; /* [part][size][single_tokens][adapts] */
    void **events;                               /* [op + 1], once a step has been profiled */
} cuda;

/* A view, as the kernels take it in a step of this shape. */
cuda_rows cuda_view(const cuda *device, view part, const cuda_shape *shape, bool packed);

static inline int32_t cuda_row_count(const cuda *device, view part, const cuda_shape *shape) {
    return shape->rows[device->code->buffers[part.buffer].rows];
}

/* Threads take several columns when there are rows enough to fill the card. */
static inline int32_t cuda_column_span(const cuda *device, view part, const cuda_shape *shape) {
    return ROW_THREADS *
           (cuda_row_count(device, part, shape) > device->card.multiprocessors ? 8 : 1);
}

/* Zeros for no op. */
static inline cuda_constants cuda_constants_of(const cuda *device, const op *source) {
    return source ? device->constants[source - device->code->ops] : (cuda_constants){0};
}

/* layout.c. Planning touches no card, and may be done again. */
bool cuda_layout_plan(cuda *device, const program *code, const step_limits *limits,
                      backend_needs *needs, ingle_error *error);
void cuda_layout_take(cuda *device);
void cuda_layout_free(cuda *device);

/* weights.c: fills each op's matrices. */
uint64_t cuda_weights_overhead(const cuda *device); /* beyond the checkpoint's own bytes */
void cuda_weights_load(cuda *device);
/* The parts of that, for a matrix that is filled in another way. */
void cuda_carve_matrix(carver *space, const op *source, cuda_matrix *matrix);
void cuda_load_book(card *gpu, format_id id, const cuda_section *section); /* if it has one */
cuda_repack cuda_repack_of(const weight *matrix, const cuda_matrix *target, part_place place);
/* Writes a row as cuda_repack has it. */
size_t cuda_staged_row_bytes(const weight *matrix);
void cuda_stage_row(matmul_part part, int32_t row, void *scratch, uint8_t *target);

/* encode.c: launches a step's kernels, in three parts. `batch` is NULL for a graph. */
void cuda_encode_fetch(cuda *device);
void cuda_encode(cuda *device, const cuda_shape *shape, const step *batch);
void cuda_encode_sampling(cuda *device, const cuda_shape *shape, const step *batch);
void cuda_clear(cuda *device, view part, const cuda_shape *shape);

/* matmul.c */
void cuda_matmul_encode(cuda *device, const stage *matmul, const cuda_shape *shape);
/* Of the kernels with this name, the one with the fewest formats that has the matrix's; or NULL. */
void *cuda_find_kernel(const card *gpu, const char *name, const cuda_matrix *matrix);
int32_t cuda_spread_out(const card *gpu, int32_t shared_bytes);
/* The size of run that suits members of this many tokens each, and a matmul of such runs. */
int32_t cuda_run_tokens(const card *gpu, const cuda_matrix *first, const cuda_matrix *second,
                        int32_t tokens);
void cuda_multiply_runs(card *gpu, cuda_matmul job, int32_t run_tokens, int32_t most_runs);
/* If a SwiGLU's gates and values lie apart, has it store both in `room`, and returns what is then
 * left to do. Applying that does nothing otherwise. */
cuda_gating cuda_defer_gates(cuda_matmul *job, float *room);
void cuda_apply_gates(card *gpu, cuda_gating job, int32_t rows);

/* stream.c: launches a matmul if its tokens are few enough, and says whether it did. */
bool cuda_stream_matmul(cuda *device, const cuda_matmul *job);

/* moe.c: EXPERTS and HEADS. A step's pairs take this many packed rows. */
size_t cuda_moe_rows(const cuda *device, const op *source, int32_t tokens);
cuda_router cuda_router_of(const cuda *device, const op *source, const cuda_shape *shape);
void cuda_moe_encode(cuda *device, const stage *grouped, const cuda_shape *shape);

/* lora.c */
bool cuda_lora_plan(cuda *device, ingle_error *error);
void cuda_lora_load(cuda *device);
void cuda_lora_encode(cuda *device, const op *source, const cuda_shape *shape);

/* encoding.c: SUPPLY, LAYER_NORM, ACTIVATE and MERGE. */
void cuda_send_supplied(cuda *device, const step *batch);
void cuda_nearby_encode(cuda *device, const op *source, const cuda_shape *shape);
void cuda_encoding_encode(cuda *device, const op *source, const cuda_shape *shape);
/* The work between two pauses. */
double cuda_piece_flops(const cuda *device);
/* Comes before a launch of so much work, and pauses if that is due. False: leave the launch out. */
bool cuda_make_way(cuda *device, double flops);

/* transfer.c */
bool cuda_transfer(void *base, const step_transfer *copy, ingle_error *error);

/* delta_net.c */
bool cuda_delta_net_check(const program *code, ingle_error *error);
size_t cuda_state_floats(const program_state *state);
int32_t cuda_mixed_floats(const program_state *state);
void cuda_delta_net_encode(cuda *device, const op *source, const cuda_shape *shape);

/* attention.c */
bool cuda_attention_classify(cuda *device, ingle_error *error);
int32_t cuda_head_size(const program_kv_cache *cache);
int32_t cuda_chunk_bytes(const cuda *device, const program_kv_cache *cache);
size_t cuda_block_bytes(const cuda *device, const program_kv_cache *cache);
void cuda_attention_encode(cuda *device, const stage *attention, const cuda_shape *shape);

/* The offsets in a step that its tasks name. */
typedef struct cuda_task_lists {
    int32_t blocks; /* the first sequence's, which the others' follow */
    int32_t reaches;
} cuda_task_lists;

static inline op_attend cuda_attend_of(const cuda_attention_kind *kind) {
    return (op_attend){.sliding_window = kind->sliding_window,
                       .chunked = kind->chunked,
                       .mask = (attend_mask)kind->mask,
                       .radius = kind->radius};
}

/* tasks.c: writes a kind's short or long tasks for a step and returns how many. */
size_t cuda_tasks_capacity(const cuda *device, const cuda_attention_kind *kind);
int32_t cuda_tasks_write(const cuda *device, const cuda_attention_kind *kind, const step *batch,
                         bool is_long, cuda_task_lists lists, cuda_attention_task *tasks);

static inline bool cuda_long_on_hopper(const cuda *device, int32_t head_size) {
    return device->card.hopper && head_size <= MAX_NARROW_SIZE;
}

/* describe.c: writes the pinned step, and its draws. */
size_t cuda_step_capacity(const cuda *device);
cuda_shape cuda_describe(cuda *device, const step *batch);
void cuda_describe_draws(cuda *device, const step *batch);
