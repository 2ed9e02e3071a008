/* The card's PERMUTE, ADD and LORA against the reference. */
#include "adapters.h"
#include "gpu.h"

TEST(columns) {
    program code = columns_program(150, 701);
    check_on_card("columns", &code, (run_plan){.tokens = 150}, (const int32_t[]){1, 149, 0}, 1e-5f);
}

TEST(adapters) {
    device_name name;
    for (int32_t i = 0; gpu_device(i, &name); i++)
        check_adapted(name.text, (const int32_t[]){70, 1, 13, 2, 1, 9, 83, 0}, 1e-5f, 1e-5f);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(columns),
        cmocka_unit_test(adapters),
    };
    return cmocka_run_group_tests(tests, hold_card, free_card);
}
