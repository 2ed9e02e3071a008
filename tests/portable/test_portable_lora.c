/* PERMUTE, ADD and LORA against the reference, on the back ends of src/backend/gpu. */
#include "adapters.h"
#include "gpu.h"

TEST(columns) {
    program code = columns_program(3, 701);
    check_on_card("columns", &code, (run_plan){.tokens = 3}, (const int32_t[]){2, 0}, 1e-5f);
}

TEST(adapters) {
    device_name name;
    for (int32_t i = 0; gpu_device(i, &name); i++)
        check_adapted(name.text, (const int32_t[]){2, 1, 2, 1, 0}, 1e-5f, 1e-5f);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(columns),
        cmocka_unit_test(adapters),
    };
    return cmocka_run_group_tests(tests, hold_card, free_card);
}
