/* Tensors that are larger than a binding, on the back ends of src/backend/gpu. */
#define ROUNDING 2e-5f
#include "heads.h"
#include "matmul.h"
#include "mixers.h"

#include "backend/gpu/driver.h"

static uint64_t binding_bytes, taken_bytes;
static gpu_driver_type watched;
static gpu_buffer *(*real_buffer)(gpu_driver *self, uint64_t bytes);

static gpu_buffer *small_buffer(gpu_driver *self, uint64_t bytes) {
    assert_in_range(bytes, 1, binding_bytes);
    taken_bytes += bytes;
    return real_buffer(self, bytes);
}

static void shrink_bindings(backend *device) {
    if (device->type->close != gpu_close)
        return;
    gpu_driver *driver = gpu_driver_of(device);
    watched = *driver->type;
    real_buffer = watched.buffer;
    watched.buffer = small_buffer;
    driver->type = &watched;
    driver->binding_bytes = binding_bytes;
}

TEST(a_matrix_and_a_table_are_split_by_rows) {
    binding_bytes = 20000;
    check_format((weight_format){FLOAT_BF16, FORMAT_AFFINE4, 64}, 300, 640, SIZES(10, 1));
}

/* A sheet's factors follow its own scales. */
TEST(so_are_rows_with_factors) {
    binding_bytes = 20000;
    program code = {0};
    weight matrix = {"matrix", 301, 592, {FLOAT_F32, FORMAT_NVFP4_SCALED, 16}, WEIGHT_RANDOM};
    check_matmul("factors", &code, (op_matmul){{{&matrix}}, 1}, SIZES(2, 1));
}

TEST(weights_keep_their_size) {
    const weight_format formats[] = {{FLOAT_F16, FORMAT_Q2_K, 16},
                                     {FLOAT_F16, FORMAT_Q4_K, 32},
                                     {FLOAT_F16, FORMAT_Q6_K, 16},
                                     {FLOAT_F16, FORMAT_SYMMETRIC4, 32}};
    const uint64_t stored[] = {84, 144, 210, 144}; /* by ggml, for 256 columns */
    enum { ROWS = 4096 };
    binding_bytes = 200000;
    device_name name;
    gpu_device(0, &name);
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        program code = {0};
        weight table = {"table", ROWS, 256, formats[i], WEIGHT_RANDOM};
        view rows = program_add_buffer(&code, ROWS_TOKENS, table.columns);
        program_add(&code, (op){OP_EMBED, .output = rows, .embed = {&table}});
        add_export(&code, rows);
        taken_bytes = 0;
        backend_close(
            open_device(name.text, (backend_options){1}, &code, (step_limits){1, 1, 1, 16, 16, 1}));
        assert_in_range(taken_bytes, ROWS * stored[i], ROWS * stored[i] * 107 / 100);
        program_free(&code);
    }
}

TEST(experts_are_split_between_them_and_within_one) {
    for (binding_bytes = 7000; binding_bytes <= 21000; binding_bytes += 14000) {
        program code = experts_program(2, EXPERTS_CASES[0]);
        check_on_card("experts", &code, (run_plan){.tokens = 2}, (const int32_t[]){1, 0}, ROUNDING);
    }
}

TEST(a_cache_is_split_by_heads) {
    binding_bytes = 360000;
    program code = attention_program((attention_case){150, 1, {3, 512, 8}, .sinks = true});
    check_on_card("cache", &code, (run_plan){.tokens = 150}, (const int32_t[]){8, 0}, ROUNDING);
}

TEST(a_step_that_cannot_be_bound_is_refused) {
    binding_bytes = 20000;
    program code = heads_program(1, HEADS_CASES[0]);
    device_name name;
    gpu_device(0, &name);
    ingle_error error;
    backend *device = backend_open(name.text, &(backend_options){0}, &error);
    assert_non_null(device);
    shrink_bindings(device);
    step_limits limits = {100, 1, 1, 100, 16, 7};
    assert_false(device->type->measure(device, &code, &limits, &(backend_needs){0}, &error));
    assert_non_null(strstr(error.message, "lower --max-num-batched-tokens"));
    backend_close(device);
    program_free(&code);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_matrix_and_a_table_are_split_by_rows),
        cmocka_unit_test(so_are_rows_with_factors),
        cmocka_unit_test(weights_keep_their_size),
        cmocka_unit_test(experts_are_split_between_them_and_within_one),
        cmocka_unit_test(a_cache_is_split_by_heads),
        cmocka_unit_test(a_step_that_cannot_be_bound_is_refused),
    };
    adjust_device = shrink_bindings;
    return cmocka_run_group_tests(tests, hold_card, free_card);
}
