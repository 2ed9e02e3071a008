/* The CPU's PERMUTE, ADD and LORA against the reference. */
#include "adapters.h"

TEST(columns) {
    program code = columns_program(9, 701);
    check_program("columns", &code, (run_plan){.tokens = 9}, (const int32_t[]){1, 4, 0}, 0);
    program_free(&code);
}

TEST(a_row_has_the_same_bits_in_any_batch) {
    device_name name;
    for (int32_t i = 0; cpu_device(i, &name); i++)
        check_adapted(name.text, (const int32_t[]){37, 1, 6, 2, 1, 29, 5, 0}, 2e-6f, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(columns),
        cmocka_unit_test(a_row_has_the_same_bits_in_any_batch),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
