/* Gates, tables, matmuls by head, experts and DeltaNet against the reference, on the back ends of
 * src/backend/gpu. */
#include "gpu.h"
#include "mixers.h"

static void check(const char *kind, size_t index, program code, int32_t tokens, int32_t chunk) {
    char what[64];
    snprintf(what, sizeof what, "%s %zu", kind, index);
    check_on_card(what, &code, (run_plan){.tokens = tokens}, (const int32_t[]){chunk, 0}, 2e-5f);
}

TEST(gates_and_tables) {
    if (getenv("INGLE_ONLY_SUBGROUPS"))
        skip();
    const weight_format formats[] = {
        FLOAT_MODES[2], FLOAT_MODES[1], {FLOAT_F16, FORMAT_AFFINE5, 32}, {FLOAT_BF16}};
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        check("gates", i, gates_program(5, 96, GATES[i], formats[i], i == 3), 5, 1);
}

TEST(matmuls_by_head) {
    check("heads", 0, heads_program(28, HEADS_CASES[0]), 28, 26);
}

/* One token takes each of its experts alone; many are sorted into tiles. */
TEST(experts) {
    for (size_t i = 0; i < COUNT_OF(EXPERTS_CASES); i++) {
        int32_t chunk = i == 0 ? 130 : i == 3 ? 30 : 1, tokens = i == 0 ? 140 : 2 * chunk + 1;
        experts_case test = EXPERTS_CASES[i];
        if (getenv("INGLE_ONLY_SUBGROUPS")) /* each format has kernels to compile */
            test.format = (weight_format){FLOAT_F16};
        check("experts", i, experts_program(tokens, test), tokens, chunk);
    }
}

TEST(delta_net) {
    check("state", 0, delta_net_program(7, DELTA_CASES[0]), 7, 1);
    check("state", 1, delta_net_program(20, DELTA_CASES[1]), 20, 3);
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
