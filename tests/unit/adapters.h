/* Programs that try PERMUTE, ADD and LORA, and steps whose sequences have different adapters. */
#pragma once

#include "mixers.h"

enum { ADAPTERS = 4, MAX_ADAPTED_SEQUENCES = 8 };

typedef struct lora_case {
    int32_t inputs, outputs; /* of each piece; with no inputs, rows are looked up */
    int32_t pieces;
    int32_t ranks[ADAPTERS];
    bool by_head;    /* each piece has inputs of its own */
    bool of_outputs; /* it comes after a GATHER */
} lora_case;

static const lora_case LORA_CASES[] = {
    {300, 277, 3, {0, 8, 3, 41}},
    {21, 13, 5, {0, 1, 17, 0}, .by_head = true, .of_outputs = true},
    {0, 150, 1, {5, 0, 16, 9}},
    {64, 1040, 1, {0, 4, 0, 2}, .of_outputs = true},
};

/* Pieces have gaps between them. The last adapter has gains and biases, and leaves a piece out. */
static inline op_lora random_lora(program *code, lora_case test, int32_t tokens, uint64_t *seed) {
    lora_piece *pieces = constants(code, (size_t)test.pieces, sizeof *pieces);
    lora_term *terms = constants(code, (size_t)test.pieces * ADAPTERS, sizeof *terms);
    op_lora lora = {pieces, terms, test.pieces, ADAPTERS};
    size_t inputs = (size_t)(test.inputs ? test.inputs : tokens), outputs = (size_t)test.outputs;
    for (int32_t i = 0; i < test.pieces; i++)
        pieces[i] = (lora_piece){test.by_head * (i * (test.inputs + 1) + 1), (int32_t)inputs,
                                 i * (test.outputs + 1) + 1, test.outputs};
    for (int32_t i = 0; i < test.pieces * ADAPTERS; i++) {
        bool is_last = i / test.pieces == ADAPTERS - 1;
        size_t rank = is_last && i % test.pieces == 1 ? 0 : (size_t)test.ranks[i / test.pieces];
        lora.max_rank = MAX(lora.max_rank, (int32_t)rank);
        if (rank)
            terms[i] = (lora_term){(int32_t)rank, random_floats(code, rank * inputs, 0.2f, seed),
                                   random_floats(code, rank * outputs, 0.5f, seed),
                                   is_last ? random_floats(code, outputs, 2, seed) : NULL,
                                   is_last ? random_floats(code, outputs, 1, seed) : NULL};
    }
    return lora;
}

static inline program lora_program(int32_t tokens, lora_case test) {
    program code = {0};
    uint64_t seed = (uint64_t)test.outputs;
    int32_t width = test.by_head ? test.pieces * (test.inputs + 1) : test.inputs;
    view output = random_inputs(&code, tokens, test.pieces * (test.outputs + 1), 1, &seed);
    view input = width ? random_inputs(&code, tokens, width, 1, &seed) : (view){0};
    if (test.of_outputs) {
        input = add_gather(&code, input);
        output = add_gather(&code, output);
    }
    program_add(&code,
                (op){OP_LORA, input, output, .lora = random_lora(&code, test, tokens, &seed)});
    program_add(&code, (op){OP_EXPORT, test.of_outputs ? output : add_gather(&code, output)});
    return code;
}

/* A PERMUTE, and an ADD with a score and one without. */
static inline program columns_program(int32_t tokens, int32_t width) {
    program code = {0};
    uint64_t seed = (uint64_t)width;
    view input = random_inputs(&code, tokens, width + 3, 2, &seed);
    view output = program_add_buffer(&code, ROWS_TOKENS, width);
    int32_t *order = constants(&code, (size_t)width, sizeof *order);
    for (int32_t i = 0; i < width; i++)
        order[i] = random_below(&seed, width);
    program_add(&code, (op){OP_PERMUTE, view_slice(input, 1, width), output, .order = order});
    program_add(&code, (op){OP_ADD, view_slice(input, 3, width), output});
    program_add(
        &code, (op){OP_ADD, view_slice(input, 0, width), output, .extra = view_slice(input, 2, 1)});
    add_export(&code, output);
    return code;
}

/* Sequence i has lengths[i] rows, which end with 0, and the adapter (i + 1) % ADAPTERS. They run in
 * steps of `together` sequences, whose outputs are their rows backwards. Returns what is exported
 * for each token (free). */
static inline float *run_adapted(const program *code, const char *name, int32_t threads,
                                 const int32_t *lengths, int32_t together) {
    size_t width = (size_t)code->ops[code->op_count - 1].input.width;
    int32_t total = 0;
    for (const int32_t *length = lengths; *length; length++)
        total += *length;
    int32_t page_count = DIV_UP(total, 16);
    backend *device =
        open_device(name, (backend_options){threads}, code,
                    (step_limits){total, MAX_ADAPTED_SEQUENCES, 1, total, 16, page_count});
    float *results = mem_array((size_t)total * width, sizeof *results);
    int32_t *tokens = mem_array((size_t)total + (size_t)page_count, sizeof *tokens);
    step_output *outputs = mem_array((size_t)total, sizeof *outputs);
    step_sequence sequences[MAX_ADAPTED_SEQUENCES];
    for (int32_t next = 0, done = 0; lengths[next];) {
        step batch = {0, tokens, 0, sequences, .outputs = outputs};
        for (; batch.sequence_count < together && lengths[next];
             batch.token_count += lengths[next++])
            sequences[batch.sequence_count++] = (step_sequence){
                batch.token_count, lengths[next], 0, tokens + total, .lora = (next + 1) % ADAPTERS};
        for (int32_t row = batch.token_count; row-- > 0;) {
            tokens[row] = done + row;
            outputs[batch.output_count++] =
                (step_output){row, results + (size_t)(done + row) * width};
        }
        run_step(device, &batch);
        done += batch.token_count;
    }
    free(outputs);
    free(tokens);
    backend_close(device);
    return results;
}

/* Every case, against the reference: all sequences in one step, and then each alone. */
static inline void check_adapted(const char *name, const int32_t *lengths, float tolerance,
                                 float apart_tolerance) {
    int32_t total = 0;
    for (const int32_t *length = lengths; *length; length++)
        total += *length;
    for (size_t i = 0; i < COUNT_OF(LORA_CASES); i++) {
        char what[96];
        snprintf(what, sizeof what, "adapters %zu on %s", i, name);
        program code = lora_program(total, LORA_CASES[i]);
        size_t count = (size_t)total * (size_t)code.ops[code.op_count - 1].input.width;
        float *expected = run_adapted(&code, "reference", 1, lengths, MAX_ADAPTED_SEQUENCES);
        float *mixed = run_adapted(&code, name, 1, lengths, MAX_ADAPTED_SEQUENCES);
        float *alone = run_adapted(&code, name, 3, lengths, 1);
        assert_near(what, mixed, expected, count, tolerance);
        assert_near(what, alone, mixed, count, apart_tolerance);
        free(alone);
        free(mixed);
        free(expected);
        program_free(&code);
    }
}
