/* What the files of the CPU back end share. The engine's thread walks the op list, and each op
 * spreads its work over a thread pool. */
#pragma once

#include "backend/backend.h"
#include "backend/cpu/pairs.h"

typedef struct cpu_op {
    const op *source;
    const cpu_matrix *matrices[MATMUL_MAX_PARTS]; /* an embedding has one if it is also the head */
    bool new_turns;      /* OP_ROPE: its frequencies are not those of the one before */
    float *filters;      /* OP_DELTA_NET: [tap][channel], and then a row of zeros */
    size_t state_offset; /* OP_DELTA_NET: in a slot, in floats */
} cpu_op;

/* One layer's part of a block. A block is 16 positions of every layer of a pool, and a page is one
 * or more blocks, so that a page in use is one stretch of memory. */
typedef struct cpu_kv_cache {
    cpu_chunk_shape shape;
    const program_kv_cache *sizes;
    size_t offset; /* of its first head's chunk */
} cpu_kv_cache;

typedef struct cpu {
    backend base;
    const cpu_kernels *kernels;
    thread_pool *workers;
    int32_t threads;
    bool int8_cache;

    const program *code;
    step_limits limits;
    cpu_op *ops;
    cpu_matrices matrices;
    buffer_place *places;
    cpu_kv_cache *caches;
    size_t block_bytes[2]; /* of the layers without a sliding window, and of those with one */
    uint8_t *pools[2];
    size_t pool_bytes[2];
    float *states;
    size_t slot_floats, states_bytes;
    arena constants;

    /* All of these lie in `scratch`. */
    uint8_t *scratch;
    size_t scratch_bytes;
    float *activations;
    size_t activation_floats;
    cpu_room room;
    uint8_t *shared_room;
    uint8_t *thread_rooms;
    float *turns; /* [row][2 * max_pairs] */
    size_t max_pairs;
    int32_t *token_counts; /* [thread][max_vocab], zero between uses */
    size_t max_vocab;
    const uint8_t *empty_chunk; /* zeros */
    int32_t *row_sequences;     /* [row] */
    int32_t *row_loras;         /* as step_list_loras has them */

    uint32_t clock; /* as in simulated_token */
    step *batch;    /* while it runs */
    double charged_until;
    bool is_abandoned; /* by step.pause */
} cpu;

static inline float *cpu_row(const cpu *device, view part, int32_t row) {
    buffer_place place = device->places[part.buffer];
    return device->activations + place.offset + (size_t)row * place.stride + part.column;
}

static inline int32_t cpu_row_count(const cpu *device, view part) {
    return step_row_count(device->batch, device->code->buffers[part.buffer].rows);
}

static inline void *cpu_thread_room(const cpu *device, int32_t thread) {
    return device->thread_rooms + (size_t)thread * device->room.thread_bytes;
}

/* The chunk that holds a position of one head. */
static inline uint8_t *cpu_chunk(const cpu *device, const cpu_kv_cache *cache, int32_t head,
                                 const step_sequence *sequence, int32_t position) {
    int32_t page_size = device->limits.page_size;
    const int32_t *pages = step_pages(&device->limits, cache->sizes, sequence);
    size_t slot = (size_t)pages[position / page_size] * page_size + position % page_size;
    int pool = cache->sizes->sliding_window > 0;
    return device->pools[pool] + slot / CHUNK_SLOTS * device->block_bytes[pool] + cache->offset +
           (size_t)head * cache->shape.bytes;
}

static inline weight_format cpu_packed_format(const cpu *device, const op *source,
                                              const weight *matrix) {
    bool rounds = device->code->may_round_floats && device->kernels->has_shorts &&
                  source->kind == OP_MATMUL && !format_is_quantized(matrix->format);
    return rounds ? FORMAT_OF_SHORTS : matrix->format;
}

/* cpu.c: the layout of one of an op's weights */
cpu_matrix cpu_plan_matrix(const cpu *device, const op *source, const weight *matrix);

/* pauses.c: thread_pool_for, in pieces between which the step may pause */
void cpu_share_out(cpu *device, int32_t count, thread_pool_task_fn *run, void *context);

/* rows.c: the ops in which a row of the result needs only the same row of the input. Runs the first
 * op and as many after it as can share one pass over the rows, and returns how many. The last
 * may be a matmul, whose inputs are then packed for cpu_matmul_run. */
size_t cpu_rows_run(cpu *device, const cpu_op *ops, size_t count);
cpu_room cpu_rows_room(const cpu *device, const op *source);

/* matmul.c */
void cpu_matmul_pack(const cpu *device, const op *source, int32_t row);
void cpu_matmul_run(cpu *device, const cpu_op *matmul);
cpu_room cpu_matmul_room(const cpu *device, const op *source);

/* moe.c: EXPERTS and HEADS */
void cpu_moe_run(cpu *device, const cpu_op *item);
cpu_room cpu_moe_room(const cpu *device, const op *source);

/* lora.c */
void cpu_lora_run(cpu *device, const op *source);
cpu_room cpu_lora_room(const cpu *device, const op *source);

/* nearby.c */
void cpu_nearby_run(cpu *device, const op *source);

/* delta_net.c */
size_t cpu_state_floats(const program_state *shape);
bool cpu_delta_net_bind(cpu *device, cpu_op *item);
void cpu_delta_net_run(cpu *device, const cpu_op *item);
cpu_room cpu_delta_net_room(const cpu *device, const op *source);

/* attention.c */
cpu_chunk_shape cpu_attention_shape(const program_kv_cache *cache, bool int8);
void cpu_attention_store(const cpu *device, const op *source, int32_t row, void *room);
void cpu_attention_run(cpu *device, const op *source);
cpu_room cpu_attention_room(const cpu *device, const op *source);

/* sample.c */
void cpu_sample_run(cpu *device, const op *source);
cpu_room cpu_sample_room(const op *source);
