/* What the files of the host share. It turns a program into a list of prepared launches, of which
 * each step takes those that suit its size. */
#pragma once

#include "backend/gpu/convert.h"
#include "backend/gpu/driver.h"
#include "backend/gpu/factors.h"
#include "backend/gpu/image_rows.h"
#include "backend/gpu/kernels.h"
#include "backend/gpu/stages.h"
#include "base/memory.h"
#include "base/thread_pool.h"

/* What the y of a launch's grid counts. */
typedef enum gpu_extent { BY_ROWS, BY_SEQUENCES, BY_SUPPLIED, BY_TASKS, BY_SPLIT_TASKS } gpu_extent;

typedef struct gpu_launch {
    uint32_t x, z;
    gpu_extent extent;
    int32_t which;       /* a row_kind, or a list of tasks */
    int32_t least, most; /* it runs only if the count is between these; a `most` of 0 is no limit */
    int32_t times, each; /* y = count * times / each, rounded up; 0 means 1 */
    int32_t members;     /* and one more for each of these that the count could reach */
    double flops;        /* for each y, and in attention each key; 0 if they are few */
    gpu_call *call;
    size_t op;
} gpu_launch;

/* The host's own buffers. Each is as large as its hungriest user needs. */
typedef enum gpu_room {
    ROOM_STEP,
    ROOM_ZEROS,  /* for bindings that are not read */
    ROOM_UNUSED, /* for one that is not written */
    ROOM_ROUTING,
    ROOM_INNER, /* experts' gated values, DeltaNet's mixed inputs, or a LORA's inner values */
    ROOM_PAIRS, /* experts' outputs */
    ROOM_PARTIALS,
    ROOM_SUPPLIED,
    ROOM_ADJUSTED,
    ROOM_RESULTS,
    ROOM_COUNT,
} gpu_room;

/* Program buffers whose lives do not overlap share one of the device's. */
typedef struct gpu_holder {
    uint64_t bytes;
    size_t last_op;
    gpu_range range;
} gpu_holder;

typedef struct gpu_sheet {
    gpu_range codes, terms, bias; /* the last has no buffer if there is none */
    weight_format format;
    int32_t columns;
    int32_t first_row, rows; /* of each member */
    int32_t first_member, members;
} gpu_sheet;

typedef struct gpu_matrix {
    const weight *sole; /* its only part, if another op could use the same sheets */
    gpu_sheet *sheets;
    int32_t count;
} gpu_matrix;

/* Layers that cut a step into the same tasks share a list. It has the runs of more than
 * `fewer` queries, and if `most` is not 0, of no more than that. */
typedef struct gpu_task_kind {
    int32_t heads, group, sliding_window, queries, fewer, most;
    int32_t chunked, mask, radius;
} gpu_task_kind;

typedef struct gpu_known_kernel {
    gpu_kernel_spec spec;
    gpu_kernel *kernel;
} gpu_known_kernel;

typedef struct gpu {
    backend base;
    gpu_driver *driver;
    int32_t threads;
    bool int8_cache;

    /* The plan */
    const program *code;
    step_limits limits;
    stage *stages;      /* [op] */
    int32_t *holder_of; /* [buffer] */
    gpu_holder *holders;
    int32_t holder_count;
    uint64_t room_bytes[ROOM_COUNT];
    op_rope ropes[GPU_MAX_ROPES];
    int32_t rope_count;
    gpu_task_kind task_kinds[GPU_MAX_TASK_LISTS];
    int32_t task_kind_count;
    int32_t vocab_size;
    factors_survey loras;
    int32_t supplied_width;
    bool is_encoder;

    /* What compiling makes */
    arena memory;
    gpu_range rooms[ROOM_COUNT];
    gpu_range **shards; /* [cache][shard] */
    gpu_range *states;
    gpu_known_kernel *kernels;
    size_t kernel_count, kernel_capacity;
    gpu_launch *launches;
    size_t launch_count, launch_capacity;
    gpu_matrix *matrices;
    size_t matrix_count, matrix_capacity;
    thread_pool *workers;     /* while loading */
    size_t present_op;        /* likewise */
    uint64_t unsettled_bytes; /* written since the driver last finished */

    /* For steps */
    gpu_step *step;
    uint32_t task_counts[GPU_MAX_TASK_LISTS];
    uint32_t keys[GPU_MAX_TASK_LISTS]; /* the most that a query of an encoder sees */
    uint32_t supplied_count;
    bool is_running; /* a step has been submitted, and its reads are still to come */
    bool adapts;     /* some row may have terms in a LORA */
    gpu_result *results;
    gpu_read *reads;
    size_t read_count; /* of the step that has been submitted */
    float **port_rows; /* [op]: a copy of the buffer of an INPUT or an OUTPUT */
    float *looked_up;  /* rows of a table that stays on the host */
    void *table_scratch;
    int32_t *token_marks; /* [vocab_size], zeros between uses */
    bool *on_host;        /* [logits]: the row's settings did not fit the step */
    float *host_logits;
    void *sampling_room;
} gpu;

/* ---- plan.c. Planning touches no device, and may be done again ----------------------------------
 */

bool gpu_plan(gpu *device, const program *code, const step_limits *limits, backend_needs *needs,
              ingle_error *error);
void gpu_plan_free(gpu *device);

static inline void gpu_need(gpu *device, gpu_room room, uint64_t bytes) {
    device->room_bytes[room] = MAX(device->room_bytes[room], bytes);
}

static inline row_kind gpu_rows_of(const gpu *device, view part) {
    return device->code->buffers[part.buffer].rows;
}

static inline int32_t gpu_most_rows(const gpu *device, view part) {
    return step_most_rows(&device->limits, gpu_rows_of(device, part));
}

static inline uint32_t gpu_stride(int32_t width) {
    return ROUND_UP((uint32_t)width, 16);
}

/* A view, and the range that holds it. */
typedef struct gpu_rows {
    gpu_range range;
    gpu_view view;
} gpu_rows;

static inline gpu_rows gpu_rows_at(const gpu *device, view part) {
    return (gpu_rows){
        device->holders[device->holder_of[part.buffer]].range,
        {(uint32_t)part.column, gpu_stride(device->code->buffers[part.buffer].width)}};
}

static inline gpu_rows gpu_rows_in(const gpu *device, gpu_room room, int32_t width) {
    return (gpu_rows){device->rooms[room], {0, gpu_stride(width)}};
}

/* ---- prepare.c. Failures go to the driver's -----------------------------------------------------
 */

void gpu_prepare(gpu *device);
/* Zeroed, and freed with the back end. */
void *gpu_array(gpu *device, size_t count, size_t item_bytes);
gpu_range gpu_allocate(gpu *device, uint64_t bytes);
/* `count` floats or other 32-bit words; zeros for NULL. */
gpu_range gpu_upload(gpu *device, const void *values, size_t count);

/* Appends a launch. `ranges` starts at binding 1, after the step. */
void gpu_add(gpu *device, gpu_kernel_spec spec, gpu_launch launch, const void *arguments,
             size_t argument_bytes, const gpu_range *ranges);
#define GPU_ADD_LAUNCH(device, spec, launch, arguments, ...) \
    gpu_add(device, spec, launch, &(arguments), sizeof(arguments), (const gpu_range[]){__VA_ARGS__})

enum { GPU_ROW_THREADS = 256 };

/* A thread for each column of each row. */
static inline gpu_launch gpu_by_columns(int32_t width, row_kind rows) {
    return (gpu_launch){DIV_UP((uint32_t)width, GPU_ROW_THREADS), 1, BY_ROWS, (int32_t)rows};
}

/* The input's binding. A buffer that is written cannot also be bound for reading. */
gpu_range gpu_unless_same(const gpu *device, gpu_rows input, gpu_rows output, uint32_t *same);

void gpu_add_norm(gpu *device, gpu_rows input, gpu_rows output, int32_t width, row_kind rows,
                  op_norm norm);
void gpu_add_gate(gpu *device, gpu_rows gates, gpu_rows values, int32_t width, row_kind rows,
                  op_gate gate, bool one_gate);
void gpu_add_copy(gpu *device, gpu_rows input, gpu_rows output, gpu_copy copy, int32_t heads,
                  row_kind rows);

/* ---- weights.c ----------------------------------------------------------------------------------
 */

/* Adds what the op's weights take beyond the checkpoint's own bytes. */
bool gpu_weights_plan(const gpu *device, const op *source, uint64_t *bytes, ingle_error *error);
/* Puts the parts one below the other. With several members there is one part. */
gpu_matrix gpu_weights_load(gpu *device, const matmul_part *parts, int32_t count, int32_t members);
int32_t gpu_unit_columns(weight_format format);
/* Appends the constants of a sheet, and returns the kernels' group_shift. */
uint32_t gpu_weights_constants(weight_format format, gpu_kernel_spec *spec);

/* ---- matmul.c: MATMUL, HEADS and EXPERTS --------------------------------------------------------
 */

void gpu_experts_plan(gpu *device, const op *source);
void gpu_add_matmul(gpu *device, const op *source);
void gpu_add_heads(gpu *device, const op *source);
void gpu_add_experts(gpu *device, const op *source);

/* ---- attention.c: ROPE, KV_WRITE and ATTEND -----------------------------------------------------
 */

bool gpu_attention_plan(gpu *device, backend_needs *needs, ingle_error *error);
void gpu_caches_take(gpu *device);
uint64_t gpu_entry_bytes(const gpu *device, const program_kv_cache *cache);
int32_t gpu_shard_heads(const gpu *device, const program_kv_cache *cache);
void gpu_add_attention(gpu *device, const stage *fused);
/* Writes a kind's tasks for a step, and returns how many. */
uint32_t gpu_tasks_write(const gpu_task_kind *kind, const step *batch, gpu_task *tasks,
                         uint32_t *splits);

/* ---- delta_net.c --------------------------------------------------------------------------------
 */

bool gpu_delta_net_plan(gpu *device, backend_needs *needs, ingle_error *error);
void gpu_states_take(gpu *device);
void gpu_add_delta_net(gpu *device, const op *source);

/* ---- lora.c -------------------------------------------------------------------------------------
 */

bool gpu_lora_plan(gpu *device, ingle_error *error);
void gpu_add_lora(gpu *device, const op *source);

/* ---- encoding.c ------------------------------------------------------------------------------ */

void gpu_add_supply(gpu *device, const op *source);
void gpu_write_supplied(const gpu *device, const step *batch);
/* LAYER_NORM or ACTIVATE. */
void gpu_add_mapping(gpu *device, const op *source);
void gpu_add_merge(gpu *device, const op *source);

/* ---- launch.c and gpu.c ---------------------------------------------------------------------- */

void gpu_launch_all(const gpu *device, const step *batch);
/* Takes the reads of the step that has been submitted, if that is still to do. */
void gpu_await_step(gpu *device);

/* ---- describe.c and draws.c: write device->step -------------------------------------------------
 */

uint64_t gpu_step_bytes(const gpu *device);
void gpu_describe(gpu *device, const step *batch);
/* Takes room at the end of the step. */
static inline void *gpu_step_take(gpu_step *header, size_t bytes, uint32_t *offset) {
    *offset = header->words;
    header->words += (uint32_t)(bytes / 4);
    return (uint32_t *)header + *offset;
}

uint64_t gpu_draws_bytes(const gpu *device);
void gpu_draws_describe(gpu *device, const step *batch);
