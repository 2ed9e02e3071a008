/* The CPU's gates, matmuls by head, experts and DeltaNet against the reference. */
#include "mixers.h"

enum { TOKENS = 41 };

static const float ROUNDING = 2e-5f;
/* The inputs of each quantized matmul are rounded to within 1 / 254 of the largest nearby. */
static const float INT8_ROUNDING = 1e-2f;

static void check(const char *kind, size_t index, program code, float tolerance) {
    char what[64];
    snprintf(what, sizeof what, "%s %zu", kind, index);
    check_program(what, &code, (run_plan){.tokens = TOKENS}, (const int32_t[]){1, 3, 17, 0},
                  tolerance);
    program_free(&code);
}

static float rounding_of(weight_format format) {
    return input_span(format) ? INT8_ROUNDING : ROUNDING;
}

TEST(gates_and_tables) {
    for (size_t i = 0; i < COUNT_OF(GATES); i++)
        check("gates", i, gates_program(TOKENS, 96, GATES[i], FLOAT_MODES[i % 3], i % 2), ROUNDING);
    check("odd", 0, gates_program(TOKENS, 37, GATES[1], (weight_format){FLOAT_F16}, false),
          ROUNDING);
}

TEST(matmuls_by_head) {
    for (size_t i = 0; i < COUNT_OF(HEADS_CASES); i++)
        check("heads", i, heads_program(TOKENS, HEADS_CASES[i]),
              rounding_of(HEADS_CASES[i].format));
}

/* Each case also runs on floats, where no rounding can hide a mistake. */
TEST(experts) {
    for (size_t i = 0; i < COUNT_OF(EXPERTS_CASES); i++) {
        experts_case test = EXPERTS_CASES[i];
        check("experts", i, experts_program(TOKENS, test), 2 * rounding_of(test.format));
        test.format = (weight_format){FLOAT_BF16};
        check("float experts", i, experts_program(TOKENS, test), 2 * ROUNDING);
    }
}

TEST(delta_net) {
    for (size_t i = 0; i < COUNT_OF(DELTA_CASES); i++)
        check("state", i, delta_net_program(TOKENS, DELTA_CASES[i]), ROUNDING);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gates_and_tables),
        cmocka_unit_test(matmuls_by_head),
        cmocka_unit_test(experts),
        cmocka_unit_test(delta_net),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
