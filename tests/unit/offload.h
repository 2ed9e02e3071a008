/* Programs of several layers of experts, for trying a cache of them. */
#pragma once

#include "mixers.h"

typedef struct layers_case {
    int32_t hidden, inner, layers;
    op_router router;
    weight_format format;
    weight_format last_values; /* of the last layer's EXPERT_UP, which then has a pool of its own */
    bool biases;
} layers_case;

static inline const weight *expert_stack(program *code, int32_t rows, int32_t columns,
                                         weight_format format, uint64_t *seed) {
    weight *matrix = constants(code, 1, sizeof *matrix);
    *matrix = (weight){"stack", rows, columns, format, WEIGHT_RANDOM, .seed = random_next(seed)};
    return matrix;
}

/* The layers lie side by side, and their scores are inputs, so no error passes from one to another.
 */
static inline program layers_program(int32_t tokens, layers_case test) {
    program code = {0};
    uint64_t seed = (uint64_t)test.hidden;
    int32_t members = router_experts(&test.router);
    view input = random_inputs(&code, tokens, test.hidden, 1, &seed);
    view output = program_add_buffer(&code, ROWS_TOKENS, test.layers * test.hidden);
    for (code.layer = 1; code.layer <= test.layers; code.layer++) {
        op_experts experts = {test.router};
        for (int part = 0; part < EXPERT_PARTS; part++) {
            int32_t rows = members * (part == EXPERT_DOWN ? test.hidden : test.inner);
            bool is_odd = code.layer == test.layers && part == EXPERT_UP;
            experts.parts[part] = (matmul_part){
                expert_stack(&code, rows, part == EXPERT_DOWN ? test.inner : test.hidden,
                             is_odd ? test.last_values : test.format, &seed),
                test.biases ? random_floats(&code, (size_t)rows, 0.3f, &seed) : NULL};
        }
        view scores = random_inputs(
            &code, tokens, test.router.count + (test.router.shared == SHARED_GATED), 3, &seed);
        view own = view_slice(output, (code.layer - 1) * test.hidden, test.hidden);
        program_add(&code, (op){OP_EXPERTS, input, own, .experts = experts, .extra = scores});
    }
    code.layer = 0;
    add_export(&code, output);
    return code;
}
