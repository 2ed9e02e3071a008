/* The card's gates, matmuls by head, experts and DeltaNet against the reference. */
#include "gpu.h"
#include "mixers.h"

/* For each matmul, as in test_cuda_matmul.c. */
static const float ROUNDING = 1e-3f;
static const float DELTA_ROUNDING = 1e-4f;

static void check(const char *kind, size_t index, program code, int32_t tokens,
                  const int32_t *chunks, float tolerance) {
    char what[64];
    snprintf(what, sizeof what, "%s %zu", kind, index);
    check_on_card(what, &code, (run_plan){.tokens = tokens}, chunks, tolerance);
}

TEST(gates_and_tables) {
    const weight_format formats[] = {FLOAT_MODES[0],
                                     FLOAT_MODES[1],
                                     FLOAT_MODES[2],
                                     {FLOAT_F16, FORMAT_AFFINE5, 32},
                                     {FLOAT_BF16}};
    for (size_t i = 0; i < 2 * COUNT_OF(formats); i++) {
        program code = gates_program(150, 96, GATES[i % COUNT_OF(GATES)], formats[i / 2], i % 2);
        check("gates", i, code, 150, (const int32_t[]){149, 0}, 2 * ROUNDING);
    }
}

TEST(matmuls_by_head) {
    for (size_t i = 0; i < COUNT_OF(HEADS_CASES); i++)
        check("heads", i, heads_program(75, HEADS_CASES[i]), 75, (const int32_t[]){2, 70, 0},
              ROUNDING);
    check("heads", 0, heads_program(700, HEADS_CASES[2]), 700, (const int32_t[]){600, 0}, ROUNDING);
}

TEST(experts) {
    for (size_t i = 0; i < COUNT_OF(EXPERTS_CASES); i++)
        check("experts", i, experts_program(205, EXPERTS_CASES[i]), 205,
              (const int32_t[]){3, 172, 0}, 2 * ROUNDING);
}

TEST(delta_net) {
    for (size_t i = 0; i < COUNT_OF(DELTA_CASES); i++)
        check("state", i, delta_net_program(100, DELTA_CASES[i]), 100,
              (const int32_t[]){1, 2, 37, 0}, DELTA_ROUNDING);
}

/* Without decay nothing hides an error that grows, and a huge one must not spoil the next rows. */
TEST(delta_net_at_any_rate_of_decay) {
    program code = delta_net_program(1500, (program_state){1, 4, 128, 64, 4});
    memcpy((float *)code.ops[1].delta_net.rates, (const float[]){0, -1e-3f, -16, -3000},
           4 * sizeof(float));
    check("rates", 0, code, 1500, (const int32_t[]){1500, 333, 0}, DELTA_ROUNDING);
}

enum { RAGGED_SEQUENCES = 7, RAGGED_ROWS = 256, RAGGED_SLOTS = 64, RAGGED_TOKENS = 100 };

typedef struct ragged_step {
    step_sequence sequences[RAGGED_SLOTS];
    int32_t tokens[RAGGED_ROWS], saves[RAGGED_ROWS];
    int32_t sequence_count, rows;
} ragged_step;

static void add_run(ragged_step *next, int32_t rows, int32_t position, int32_t slot,
                    uint64_t *seed) {
    static const int32_t pages[RAGGED_ROWS];
    next->sequences[next->sequence_count++] =
        (step_sequence){next->rows, rows, position, pages, pages, slot};
    for (; rows--; next->rows++) {
        next->tokens[next->rows] = 1 + (int32_t)random_below(seed, RAGGED_TOKENS - 1);
        next->saves[next->rows] = -1;
    }
}

/* Leaves out the results of token 0, and returns where the next step's go. */
static float *run_ragged(backend *device, ragged_step *next, int32_t width, float *results) {
    step_output outputs[RAGGED_ROWS];
    int32_t count = 0;
    for (int32_t row = 0; row < next->rows; row++)
        if (next->tokens[row]) {
            outputs[count++] = (step_output){row, results};
            results += width;
        }
    run_step(device, &(step){next->rows, next->tokens, next->sequence_count, next->sequences, count,
                             0, outputs, .saves = next->saves});
    return results;
}

/* Two steps of sequences that save their states here and there, and then one that goes on from
 * every slot. The third sequence is of token 0. Returns the count of results. */
static size_t run_snapshots(const char *name, const program *code, float *results) {
    static const int32_t lengths[2][RAGGED_SEQUENCES] = {{1, 40, 3, 2, 20, 77, 1},
                                                         {33, 1, 2, 60, 5, 1, 49}};
    const int32_t width = code->ops[code->op_count - 1].input.width;
    step_limits limits = {RAGGED_ROWS, RAGGED_SLOTS, RAGGED_SLOTS, RAGGED_ROWS, 16, 1,
                          1,           RAGGED_SLOTS};
    backend *device = open_device(name, (backend_options){0}, code, limits);
    uint64_t seed = 1;
    int32_t slots = RAGGED_SEQUENCES;
    float *end = results;
    for (int32_t turn = 0; turn < 2; turn++) {
        ragged_step next = {0};
        for (int32_t i = 0; i < RAGGED_SEQUENCES; i++) {
            int32_t rows = lengths[turn][i], first = next.rows;
            add_run(&next, rows, turn * lengths[0][i], i, &seed);
            next.saves[next.rows - 1 - (i % 2 ? rows / 3 : 0)] = i;
            for (int32_t row = first; row < next.rows; row++)
                if (i == 2)
                    next.tokens[row] = 0;
                else if (next.saves[row] < 0 &&
                         (row >= next.rows - i % 4 || random_below(&seed, 16) == 0))
                    next.saves[row] = slots++;
        }
        assert_true(slots < RAGGED_SLOTS);
        end = run_ragged(device, &next, width, end);
    }
    ragged_step last = {0};
    for (int32_t slot = 0; slot < slots; slot++)
        if (slot != 2)
            add_run(&last, slot ? 3 : 35, 1, slot, &seed);
    end = run_ragged(device, &last, width, end);
    backend_close(device);
    return (size_t)(end - results);
}

TEST(delta_net_keeps_snapshots_and_sequences_apart) {
    static const program_state cases[] = {
        {2, 4, 128, 128, 4}, {1, 7, 20, 44, 8}, {2, 2, 65, 260, 1}, {2, 6, 20, 45, 4}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        program code = delta_net_program(RAGGED_TOKENS, cases[i]);
        const weight *inputs = code.ops[0].embed.table;
        for (int32_t column = 0; column < inputs->columns; column++)
            ((float *)inputs->data.values)[column] = NAN;
        size_t most = (size_t)3 * RAGGED_ROWS * (size_t)code.ops[1].output.width;
        float *expected = mem_array(most, sizeof *expected), *got = mem_array(most, sizeof *got);
        size_t count = run_snapshots("reference", &code, expected);
        device_name name;
        for (int32_t at = 0; gpu_device(at, &name); at++) {
            run_snapshots(name.text, &code, got);
            assert_near(name.text, got, expected, count, DELTA_ROUNDING);
        }
        free(got);
        free(expected);
        program_free(&code);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gates_and_tables),
        cmocka_unit_test(matmuls_by_head),
        cmocka_unit_test(experts),
        cmocka_unit_test(delta_net),
        cmocka_unit_test(delta_net_at_any_rate_of_decay),
        cmocka_unit_test(delta_net_keeps_snapshots_and_sequences_apart),
    };
    return cmocka_run_group_tests(tests, hold_card, free_card);
}
