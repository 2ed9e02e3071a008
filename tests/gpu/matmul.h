/* Checks of matmuls, to within the ROUNDING that the test defines. */
#pragma once

#include "gpu.h"

/* A last chunk of another size puts a second kernel to work. */
#define SIZES(tokens, ...)      \
    tokens, (const int32_t[]) { \
        __VA_ARGS__, 0          \
    }

static inline void check_matmul(const char *what, program *code, op_matmul matmul, int32_t tokens,
                                const int32_t *chunks) {
    uint64_t seed = 1;
    int32_t columns = matmul.parts[0].matrix->columns, width = 0;
    for (int32_t i = 0; i < (matmul.epilogue == MATMUL_SWIGLU ? 1 : matmul.part_count); i++)
        width += matmul.parts[i].matrix->rows;
    view input =
        add_inputs(code, random_floats(code, (size_t)tokens * columns, 1, &seed), tokens, columns);
    /* The columns on either side show any write that strays. An odd width ends its buffer. */
    int32_t all = width + (width % 2 ? 6 : 40);
    view whole = add_inputs(code, random_floats(code, (size_t)tokens * all, 1, &seed), tokens, all);
    program_add(code, (op){OP_MATMUL, input, view_slice(whole, 6, width), .matmul = matmul});
    add_export(code, whole);
    check_on_card(what, code, (run_plan){.tokens = tokens}, chunks, ROUNDING);
}

/* random_matrix knows only MLX's formats. */
static inline const weight *any_matrix(program *code, int32_t rows, int32_t columns,
                                       weight_format format, uint64_t *seed) {
    if (format_mode(format) != MODE_NONE)
        return random_matrix(code, rows, columns, format, seed);
    weight *matrix = constants(code, 1, sizeof *matrix);
    *matrix = (weight){"matrix", rows, columns, format, WEIGHT_RANDOM, .seed = random_next(seed)};
    return matrix;
}

static inline void check_format(weight_format format, int32_t rows, int32_t columns, int32_t tokens,
                                const int32_t *chunks) {
    program code = {0};
    uint64_t seed = (uint64_t)rows * 1000 + columns + format_bits(format);
    char what[128];
    snprintf(what, sizeof what, "%d by %d, %s, group %d, type %d", rows, columns,
             format_name(format), format.group, format.type);
    op_matmul matmul = {{{any_matrix(&code, rows, columns, format, &seed)}}, 1};
    check_matmul(what, &code, matmul, tokens, chunks);
}

static inline bool card_has_format(weight_format format) {
    device_name name;
    return gpu_device(0, &name) && device_has_format(name.text, format);
}

static inline void check_mixed_parts(int32_t tokens, const int32_t *chunks) {
    for (matmul_epilogue epilogue = MATMUL_STORE; epilogue <= MATMUL_ADD; epilogue++) {
        program code = {0};
        uint64_t seed = 7;
        const weight_format formats[] = {
            {FLOAT_BF16, FORMAT_AFFINE4, 64},
            {FLOAT_F16, epilogue == MATMUL_ADD ? FORMAT_AFFINE3 : FORMAT_FLOATS, 32},
            {FLOAT_F16, FORMAT_AFFINE6, 128}};
        op_matmul matmul = {.part_count = 3, .epilogue = epilogue};
        for (int32_t i = 0; i < 3; i++)
            matmul.parts[i] =
                (matmul_part){random_matrix(&code, 50 - 17 * i, 128, formats[i], &seed),
                              i == 1 ? NULL : random_floats(&code, 50, 1, &seed)};
        check_matmul("parts", &code, matmul, tokens, chunks);
    }
}
