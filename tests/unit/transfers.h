/* The check, for any device, that a sequence goes on from pages and states that another saved. */
#pragma once

#include "mixers.h"

enum { SAVED_PAGES = 3, MOVED_TOKENS = 7, LARGER_POOL = 300, GUARD = 0xA5 };

/* Two caches for the first pool, and between them one with a sliding window. */
static inline program caches_program(int32_t tokens, int32_t size) {
    const program_kv_cache caches[] = {{3, size, size}, {2, size, size, 40}, {1, size, size}};
    program code = {0};
    uint64_t seed = 1;
    view all = program_add_buffer(&code, ROWS_TOKENS, 6 * size);
    for (int32_t i = 0, column = 0; i < 3; i++) {
        int32_t width = caches[i].heads * size;
        view inputs = random_inputs(&code, tokens, 3 * width, 1, &seed);
        op_attend attend = {program_add_kv_cache(&code, caches[i]), caches[i].sliding_window, 0.3f};
        program_add(&code,
                    (op){OP_KV_WRITE, view_slice(inputs, width, 2 * width), .cache = attend.cache});
        program_add(&code, (op){OP_ATTEND, view_slice(inputs, 0, width),
                                view_slice(all, column, width), .attend = attend});
        column += width;
    }
    add_export(&code, all);
    return code;
}

/* A device, and where a sequence lies on it. */
typedef struct home {
    backend *device;
    step_limits limits;
    backend_needs needs;
    int32_t numbers[3][SAVED_PAGES + 1]; /* by pool_kind */
} home;

static inline void open_home(home *self, const char *name, const program *code, bool int8) {
    backend *trial = backend_open(name, &(backend_options){1, int8}, NULL);
    assert_true(trial && trial->type->measure(trial, code, &self->limits, &self->needs, NULL));
    backend_close(trial);
    self->device = open_device(name, (backend_options){1, int8}, code, self->limits);
}

/* Tokens stand for their positions. Returns the last one's result (free). */
static inline float *run_at_home(const home *self, const program *code, int32_t first,
                                 int32_t count) {
    int32_t *tokens = mem_array(2 * (size_t)count, sizeof *tokens), *saves = tokens + count;
    int32_t slot = self->numbers[POOL_STATES][0];
    for (int32_t i = 0; i < count; i++) {
        tokens[i] = first + i;
        saves[i] = i + 1 == count && !first ? slot : -1;
    }
    step_sequence run = {
        0, count, first, self->numbers[POOL_PAGES], self->numbers[POOL_SWA_PAGES], slot};
    step_output output = {count - 1,
                          mem_array((size_t)code->ops[code->op_count - 1].input.width, 4)};
    run_step(self->device, &(step){count, tokens, 1, &run, 1, 0, &output, .saves = saves});
    free(tokens);
    return output.hidden;
}

static inline void transfer(const home *self, pool_kind pool, int32_t count, uint8_t *bytes,
                            bool to_device) {
    ingle_error error;
    step_transfer copy = {pool, self->numbers[pool], count, bytes, to_device};
    if (!self->device->type->transfer(self->device, &copy, &error))
        fail_msg("%s", error.message);
}

static inline void move_pool(const home *from, const home *to, pool_kind pool) {
    int32_t count = pool == POOL_STATES ? 1 : SAVED_PAGES;
    size_t size = (size_t)count * backend_transfer_bytes(&from->needs, &from->limits, pool);
    uint8_t *saved = mem_array(2, size + 1), *again = saved + size + 1;
    memset(saved, GUARD, size + 1);
    again[size] = GUARD;
    transfer(from, pool, count, saved, false);
    transfer(to, pool, count, saved, true);
    transfer(to, pool, count, again, false);
    assert_int_equal(saved[size], GUARD);
    assert_memory_equal(saved, again, size + 1); /* so each byte was written */
    free(saved);
}

/* The second device has a larger pool, and `adjust_second` sees it as adjust_device does. The
 * program has rows for SAVED_PAGES and MOVED_TOKENS more, and is freed. */
static inline void check_transfer(const char *name, program *code, int32_t page_size, bool has_swa,
                                  bool int8, void (*adjust_second)(backend *device)) {
    int32_t saved = SAVED_PAGES * page_size;
    step_limits limits = {saved, 1, 1, saved + MOVED_TOKENS, page_size, 5, has_swa ? 6 : 0, 3};
    home first = {.limits = limits, .numbers = {{4, 1, 2, 0}, {0, 5, 3, 1}, {1}}};
    home second = {.limits = limits, .numbers = {{2, LARGER_POOL - 1, 0, 7}, {4, 2, 1, 0}, {2}}};
    second.limits.pages = LARGER_POOL;
    open_home(&first, name, code, int8);
    adjust_device = adjust_second;
    open_home(&second, name, code, int8);
    adjust_device = NULL;
    free(run_at_home(&first, code, 0, saved));
    for (pool_kind pool = POOL_PAGES; pool <= POOL_STATES; pool++)
        move_pool(&first, &second, pool);
    float *expected = run_at_home(&first, code, saved, MOVED_TOKENS);
    float *got = run_at_home(&second, code, saved, MOVED_TOKENS);
    assert_near(name, got, expected, (size_t)code->ops[code->op_count - 1].input.width, 0);
    free(got);
    free(expected);
    backend_close(first.device);
    backend_close(second.device);
    program_free(code);
}

static inline void check_transfers(const char *name, int32_t head_size, program_state state) {
    int32_t tokens = SAVED_PAGES * 32 + MOVED_TOKENS;
    program code = caches_program(tokens, head_size);
    check_transfer(name, &code, 16, true, false, NULL);
    code = caches_program(tokens, head_size);
    check_transfer(name, &code, 32, false, true, NULL);
    code = delta_net_program(tokens, state);
    check_transfer(name, &code, 16, false, false, NULL);
}
