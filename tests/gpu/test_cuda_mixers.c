/* The card's gates, matmuls by head, experts and DeltaNet against the reference. */
#include "gpu.h"
#include "mixers.h"

/* For each matmul, as in test_cuda_matmul.c. */
static const float ROUNDING = 1e-3f;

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
              (const int32_t[]){1, 2, 37, 0}, 1e-4f);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gates_and_tables),
        cmocka_unit_test(matmuls_by_head),
        cmocka_unit_test(experts),
        cmocka_unit_test(delta_net),
    };
    return cmocka_run_group_tests(tests, hold_card, free_card);
}
