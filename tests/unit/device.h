/* Runs small hand-built programs on a back end, for the tests that set fast kernels
 * against the reference. */
#pragma once

#include "unit.h"

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "base/hash.h"
#include "base/memory.h"

#include <math.h>
#include <stdio.h>

typedef struct device_name {
    char text[64];
} device_name;

/* Sets `name` to each device in turn: `for (int32_t i = 0; devices(i, &name); i++)`. */
typedef bool device_list(int32_t index, device_name *name);

static inline bool cpu_device(int32_t index, device_name *name) {
    const cpu_kernels *kernels = cpu_kernels_available(index);
    if (kernels)
        snprintf(name->text, sizeof name->text, "cpu:%s", kernels->name);
    return kernels != NULL;
}

static inline void *constants(program *code, size_t count, size_t item_bytes) {
    void *items = arena_array(&code->constants, count, item_bytes);
    assert_non_null(items);
    return items;
}

static inline float *random_floats(program *code, size_t count, float size, uint64_t *seed) {
    float *values = constants(code, count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = size * random_signed(seed);
    return values;
}

static inline const uint8_t *random_array(program *code, float_type type, size_t count, float size,
                                          uint64_t *seed) {
    uint8_t *items = (uint8_t *)constants(code, count + 1, 4) + 1; /* misaligned, as in a file */
    for (size_t i = 0; i < count; i++)
        float_store(type, items, i, size * random_signed(seed));
    return items;
}

static const weight_format FLOAT_MODES[] = {
    {FLOAT_BF16, FORMAT_MXFP4, 32}, {FLOAT_BF16, FORMAT_MXFP8, 32}, {FLOAT_BF16, FORMAT_NVFP4, 16}};

/* The first two rows hold only the lowest and only the highest code, to provoke any overflow. */
static inline const weight *random_matrix(program *code, int32_t rows, int32_t columns,
                                          weight_format format, uint64_t *seed) {
    weight *matrix = constants(code, 1, sizeof *matrix);
    *matrix = (weight){"matrix", rows, columns, format};
    size_t count = (size_t)rows * columns;
    if (!format_is_quantized(format)) {
        matrix->data.values = random_array(code, format.type, count, 0.1f, seed);
        return matrix;
    }
    if (!format_bits(format)) { /* it is not one of MLX's */
        matrix->source = WEIGHT_RANDOM;
        matrix->seed = random_next(seed);
        return matrix;
    }
    size_t row_bytes = weight_row_sizes(matrix).values;
    uint8_t *codes = constants(code, (size_t)rows, row_bytes);
    for (size_t i = row_bytes; i < rows * row_bytes; i++)
        codes[i] = i < 2 * row_bytes ? 0xFF : (uint8_t)random_next(seed);
    count /= (size_t)format.group;
    if (format_mode(format)) {
        uint8_t *scales = constants(code, count, 1);
        int32_t lowest = format_mode(format) == MODE_NVFP4   ? 1
                         : format_mode(format) == MODE_MXFP4 ? 118
                                                             : 112;
        for (size_t i = 0; i < count; i++)
            scales[i] =
                (uint8_t)(lowest + random_below(seed, format_mode(format) == MODE_NVFP4 ? 20 : 4));
        for (size_t i = 0; format_bits(format) == 8 && i < rows * row_bytes; i++)
            codes[i] -= (codes[i] & 0x7F) == 0x7F; /* which is NaN */
        matrix->data = (weight_row){codes, scales};
        return matrix;
    }
    float spacing = 0.2f / (float)(1 << format_bits(format));
    matrix->data = (weight_row){codes, random_array(code, format.type, count, spacing, seed),
                                random_array(code, format.type, count, 0.1f, seed)};
    return matrix;
}

/* Makes token t stand for row t of `values`. */
static inline view add_inputs(program *code, const float *values, int32_t rows, int32_t width) {
    weight *table = constants(code, 1, sizeof *table);
    *table = (weight){"inputs", rows, width, .data.values = (const uint8_t *)values};
    view inputs = program_add_buffer(code, ROWS_TOKENS, width);
    program_add(code, (op){OP_EMBED, .output = inputs, .embed = {table}});
    return inputs;
}

static inline view add_gather(program *code, view results) {
    view gathered = program_add_buffer(code, ROWS_OUTPUTS, results.width);
    program_add(code, (op){OP_GATHER, results, gathered});
    return gathered;
}

static inline void add_export(program *code, view results) {
    program_add(code, (op){OP_EXPORT, add_gather(code, results)});
}

/* If set, it sees each device between opening and compiling. */
static void (*adjust_device)(backend *device);

static inline backend *open_device(const char *name, backend_options options, const program *code,
                                   step_limits limits) {
    ingle_error error;
    backend *device = program_check(code, &error) ? backend_open(name, &options, &error) : NULL;
    if (device && adjust_device)
        adjust_device(device);
    if (!device || !device->type->compile(device, code, &limits, &error))
        fail_msg("%s: %s", name, error.message);
    return device;
}

static inline void run_step(backend *device, step *batch) {
    ingle_error error;
    if (!backend_run(device, batch, &error))
        fail_msg("%s", error.message);
}

/* A back end may lack a format that is not one of MLX's, but must then refuse it by name. */
static inline bool device_has_format(const char *name, weight_format format) {
    program code = {0};
    ingle_error error;
    weight table = {"table", 1, 256, format, WEIGHT_RANDOM};
    view rows = program_add_buffer(&code, ROWS_TOKENS, table.columns);
    program_add(&code, (op){OP_EMBED, .output = rows, .embed = {&table}});
    add_export(&code, rows);
    backend *device = backend_open(name, &(backend_options){1}, &error);
    assert_non_null(device);
    bool has = device->type->measure(device, &code, &(step_limits){1, 1, 1, 1, 16, 1},
                                     &(backend_needs){0}, &error);
    if (!has && (format_bits(format) || !strstr(error.message, format_name(format))))
        fail_msg("%s: %s", name, error.message);
    backend_close(device);
    program_free(&code);
    return has;
}

typedef struct run_plan {
    const char *device;
    backend_options options;
    int32_t tokens;
    int32_t chunk;
    int32_t page_size;
} run_plan;

/* Pages for sliding windows lie in order, and those that a step cannot need are replaced by the
 * last. */
static inline void list_swa_pages(const program *code, step_limits limits, int32_t position,
                                  int32_t *pages) {
    int32_t sliding_window = 0;
    for (size_t i = 0; i < code->cache_count; i++)
        sliding_window = MAX(sliding_window, code->caches[i].sliding_window);
    for (int32_t i = 0; i < limits.pages; i++)
        pages[i] = (i + 1) * limits.page_size <= position + 1 - sliding_window ? limits.pages : i;
}

/* Runs tokens 0, 1, 2 ... as one sequence, a chunk at a time, over pages that lie in reverse order.
 * Returns what the program exports for each (free). If it has states, every third step moves them
 * to another slot, and a chunk of several tokens ends in a rejected draft. */
static inline float *run_tokens(const program *code, run_plan plan) {
    size_t width = (size_t)code->ops[code->op_count - 1].input.width;
    int32_t page_size = plan.page_size ? plan.page_size : 16;
    int32_t drafts = code->state_count && plan.chunk > 1, rows = plan.chunk + drafts;
    int32_t page_count = DIV_UP(plan.tokens + drafts, page_size);
    step_limits limits = {rows,           1, 1, plan.tokens + drafts, page_size, page_count,
                          page_count + 1, 3};
    backend *device = open_device(plan.device, plan.options, code, limits);
    float *results = mem_array((size_t)plan.tokens * width, sizeof *results);
    int32_t *pages = mem_array(2 * (size_t)page_count, sizeof *pages);
    int32_t *tokens = mem_array(2 * (size_t)rows, sizeof *tokens), *saves = tokens + rows;
    step_output *outputs = mem_array((size_t)plan.chunk, sizeof *outputs);
    for (int32_t i = 0; i < page_count; i++)
        pages[i] = page_count - 1 - i;
    for (int32_t done = 0, slot = 0; done < plan.tokens; done += plan.chunk) {
        int32_t count = MIN(plan.chunk, plan.tokens - done);
        for (int32_t row = 0; row < count; row++) {
            tokens[row] = done + row;
            saves[row] = -1;
            outputs[row] = (step_output){row, results + (size_t)(done + row) * width};
        }
        list_swa_pages(code, limits, done, pages + page_count);
        step_sequence sequence = {0, count + drafts, done, pages, pages + page_count, slot};
        saves[count - 1] = slot ^= done / plan.chunk % 3 == 2;
        if (drafts)
            saves[count] = 2;
        step batch = {count + drafts, tokens, 1, &sequence, count, 0, outputs, .saves = saves};
        run_step(device, &batch);
    }
    free(outputs);
    free(tokens);
    free(pages);
    backend_close(device);
    return results;
}

/* The worst error, as a share of the largest expected value. */
static inline void assert_near(const char *what, const float *got, const float *expected,
                               size_t count, float tolerance) {
    float largest = 0;
    for (size_t i = 0; i < count; i++)
        largest = MAX(largest, fabsf(expected[i]));
    assert_true(largest > 0);
    for (size_t i = 0; i < count; i++)
        if (!(fabsf(got[i] - expected[i]) <= tolerance * largest))
            fail_msg("%s: item %zu is %g, not %g", what, i, got[i], expected[i]);
}

/* Each table must come near the reference, and give the very same values however the tokens are
 * chunked and shared out. `chunks` ends with 0. */
static inline void check_program(const char *what, const program *code, run_plan plan,
                                 const int32_t *chunks, float tolerance) {
    size_t count = (size_t)plan.tokens * (size_t)code->ops[code->op_count - 1].input.width;
    plan.chunk = plan.tokens;
    plan.options.threads = 1;
    plan.device = "reference";
    float *expected = run_tokens(code, plan);
    device_name name;
    for (int32_t i = 0; cpu_device(i, &name); i++) {
        char label[256];
        snprintf(label, sizeof label, "%s on %s", what, name.text);
        plan.device = name.text;
        float *whole = run_tokens(code, plan);
        assert_near(label, whole, expected, count, tolerance);
        for (int32_t at = 0; chunks[at]; at++) {
            run_plan other = plan;
            other.chunk = chunks[at];
            other.options.threads = 1 + (at + 1) % 3;
            float *chunked = run_tokens(code, other);
            snprintf(label, sizeof label, "%s on %s in chunks of %d", what, name.text, chunks[at]);
            assert_near(label, chunked, whole, count, 0);
            free(chunked);
        }
        free(whole);
    }
    free(expected);
}
