/* Programs that try norms, rotations and attention. */
#pragma once

#include "device.h"

typedef struct attention_case {
    int32_t tokens;
    int32_t group;
    program_kv_cache cache;
    int32_t sliding_window;
    int32_t page_size;
    bool chunked, sinks;
    float growth;
} attention_case;

/* Keys and values are ones that the cache holds exactly, so that only the sums' rounding is left.
 */
static inline program attention_program(attention_case test) {
    program code = {0};
    uint64_t seed = (uint64_t)test.tokens;
    program_kv_cache sizes = test.cache;
    int32_t queries = sizes.heads * test.group * sizes.key_size,
            keys = sizes.heads * sizes.key_size;
    int32_t width = queries + (int32_t)program_kv_cache_width(&sizes);
    float *values = random_floats(&code, (size_t)test.tokens * width, 2, &seed);
    for (int32_t i = 0; i < test.tokens * width; i++) {
        int32_t column = i % width - queries;
        bool first =
            column < keys ? column % sizes.key_size == 0 : (column - keys) % sizes.value_size == 0;
        if (column >= 0)
            values[i] = (first ? copysignf(127, values[i]) : rintf(values[i] * 63)) *
                        ldexpf(1, i / width % 2 - 6);
    }
    view inputs = add_inputs(&code, values, test.tokens, width);
    view output =
        program_add_buffer(&code, ROWS_TOKENS, sizes.heads * test.group * sizes.value_size);
    int32_t cache = program_add_kv_cache(&code, sizes);
    program_add(&code,
                (op){OP_KV_WRITE, view_slice(inputs, queries, width - queries), .cache = cache});
    op_attend attend = {cache,        test.sliding_window,   1 / sqrtf((float)sizes.key_size),
                        test.chunked, .growth = test.growth, .period = 20,
                        .lead = 1};
    if (test.sinks)
        attend.sinks = random_floats(&code, (size_t)sizes.heads * test.group, 4, &seed);
    program_add(&code, (op){OP_ATTEND, view_slice(inputs, 0, queries), output, .attend = attend});
    add_export(&code, output);
    return code;
}

/* Also writes a name for the case. */
static inline run_plan attention_plan(attention_case test, bool int8, char what[128]) {
    snprintf(what, 128, "%d tokens, group %d, keys of %d, sliding window %d, int8 %d", test.tokens,
             test.group, test.cache.key_size, test.sliding_window, int8);
    return (run_plan){
        .options.int8_cache = int8, .tokens = test.tokens, .page_size = test.page_size};
}

static const attention_case ATTENTION_CASES[] = {
    {1, 1, {1, 2, 1}},
    {70, 1, {3, 24, 24}},
    {131, 2, {2, 128, 128}},
    {75, 3, {1, 80, 80}, .page_size = 48},
    {66, 7, {1, 40, 72}},
    {21, 8, {2, 64, 64}},
    {18, 53, {1, 16, 16}},
    {600, 2, {1, 32, 16}},
    {90, 4, {1, 16, 16}, .sliding_window = 1},
    {590, 1, {2, 16, 16}, .sliding_window = 70, .page_size = 32},
    {560, 3, {1, 16, 16}, .sliding_window = 290},
};

/* What families other than the plain dense ones add. */
static const attention_case FURTHER_ATTENTION_CASES[] = {
    {150, 8, {2, 64, 64, 40}, .sliding_window = 40, .sinks = true},
    {700, 3, {1, 32, 32}, .sinks = true, .growth = 0.3f},
    {330, 5, {1, 128, 128, 100}, .sliding_window = 100, .page_size = 32, .chunked = true},
    {170, 4, {2, 512, 512}, .sinks = true},
    {140, 3, {1, 300, 270, 90}, .sliding_window = 90},
    {210, 20, {1, 576, 512, .values_in_keys = true}},
    {90, 7, {2, 96, 64, .values_in_keys = true}, .growth = 0.1f},
};

static inline program rows_program(int32_t tokens, int32_t head, int32_t pairs) {
    program code = {0};
    uint64_t seed = (uint64_t)head;
    int32_t width = 3 * head + 1;
    view inputs =
        add_inputs(&code, random_floats(&code, (size_t)tokens * width, 3, &seed), tokens, width);
    view normed = program_add_buffer(&code, ROWS_TOKENS, width);
    view heads = view_slice(normed, 1, 2 * head);
    const float *gains = random_floats(&code, (size_t)width, 2, &seed);
    program_add(&code, (op){OP_NORM, inputs, normed, .norm = {gains, width, 1e-2f}});
    program_add(&code, (op){OP_NORM, heads, heads, .norm = {gains, head, 1e-6f}});
    for (int32_t turn = 0; turn < 2; turn++) { /* the second has frequencies of its own */
        op_rope rope = {random_floats(&code, 64, 1, &seed), pairs, head, 1.25f};
        program_add(&code, (op){OP_ROPE, heads, heads, .rope = rope});
    }
    add_export(&code, normed);
    return code;
}
