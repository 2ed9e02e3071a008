/* Experts that stay in main memory, with caches of every size, against the reference. */
#include "gpu.h"
#include "offload.h"

#include "backend/cuda/device.h"
#include "program/cost.h"

/* For two matmuls: as in test_cuda_mixers.c, and as in test_cpu_mixers.c for quantized weights. */
static const float CARD_ROUNDING = 2e-3f, INT8_ROUNDING = 2e-2f;
static const double WHOLE =
    100; /* as a share of the experts: tiles of small ones are mostly padding */

static struct {
    const program *code;
    double share;
    bool is_mapped;
    int32_t threads;
} wanted = {.threads = 3};

static void offload_experts(backend *device) {
    if (!device->can_offload_experts)
        return;
    backend_needs needs;
    static bool is_lesser; /* in turn, as AVX-512's panels have 32 rows and the others' 16 */
    is_lesser = !is_lesser;
    for (int32_t *table = &((cuda *)device)->host_kernels;
         is_lesser && cpu_kernels_available(*table + 2);)
        ++*table;
    device->offloads_experts = true;
    device->maps_experts = wanted.is_mapped;
    assert_true(device->type->measure(device, wanted.code, &(step_limits){1, 1, 1, 1, 16, 1},
                                      &needs, NULL));
    device->expert_cache_bytes =
        needs.least_expert_cache_bytes +
        (uint64_t)(wanted.share * (double)program_expert_bytes(wanted.code));
}

static void check(const char *kind, size_t index, program code, double share, int32_t tokens,
                  const int32_t *chunks, weight_format format) {
    char what[96];
    snprintf(what, sizeof what, "%s %zu, %s, share %g", kind, index, format_name(format), share);
    wanted.code = &code;
    wanted.share = share;
    adjust_device = offload_experts;
    check_on_card(what, &code, (run_plan){.options = {wanted.threads}, .tokens = tokens}, chunks,
                  share < WHOLE && input_span(format) ? INT8_ROUNDING : CARD_ROUNDING);
}

/* With rows that end within a tile, a run or a header, where the format allows it. */
static layers_case case_of(weight_format format, size_t index) {
    int32_t unit = format_is_quantized(format) ? format_column_step(format) : 2;
    return (layers_case){
        ROUND_UP(266, unit), ROUND_UP(70, unit), 3, {6, 2}, format, format, index % 2};
}

/* The CPU computes nothing here, so the card's own limit holds. */
TEST(every_format_is_unpacked) {
    for (int32_t i = 0; i < FORMAT_EXAMPLES + FORMAT_COUNT; i++) {
        weight_format format = i < FORMAT_EXAMPLES ? format_example(i)
                                                   : format_usual((format_id)(i - FORMAT_EXAMPLES));
        layers_case test = case_of(format, (size_t)i);
        test.layers = 1;
        check("whole", (size_t)i, layers_program(41, test), WHOLE, 41, (const int32_t[]){40, 0},
              format);
    }
}

TEST(every_format_displaces_and_is_displaced) {
    for (int32_t i = 0; i < FORMAT_EXAMPLES; i++) {
        weight_format format = format_example(i);
        wanted.is_mapped = i % 3 == 0;
        check("part", (size_t)i, layers_program(124, case_of(format, (size_t)i)), 0.7, 124,
              (const int32_t[]){41, 0}, format);
    }
    wanted.is_mapped = false;
}

/* The slower the CPU is, the more of the inner values the card fetches. */
TEST(every_format_is_fetched) {
    wanted.threads = 1;
    for (int32_t i = 0; i < FORMAT_EXAMPLES; i++) {
        weight_format format = format_example(i);
        layers_case test = case_of(format, (size_t)i);
        test.inner = ROUND_UP(1030, test.hidden % 16 ? 2 : format_column_step(format));
        test.layers = 1;
        check("fetched", (size_t)i, layers_program(19, test), 0, 19, (const int32_t[]){3, 0},
              format);
    }
    wanted.threads = 3;
}

TEST(every_kind_of_router) {
    for (size_t i = 0; i < COUNT_OF(EXPERTS_CASES); i++)
        for (int32_t half = 0; half < 2; half++)
            check("router", i, experts_program(205, EXPERTS_CASES[i]), half * 0.5, 205,
                  (const int32_t[]){3, 172, 0}, EXPERTS_CASES[i].format);
}

/* Floats keep the limit tight, so a slot that is read too early or too late shows. */
TEST(slots_change_hands_while_decoding) {
    const weight_format floats = {FLOAT_BF16};
    for (size_t i = 0; i < 4; i++) {
        layers_case test = {128,    64,
                            7,      {16, 2, .shared = i % 2 ? SHARED_GATED : SHARED_NONE},
                            floats, i < 2 ? floats : (weight_format){FLOAT_BF16, FORMAT_MXFP8, 32},
                            true};
        check("decoding", i, layers_program(300, test), (double[]){0, 0.3, 0.2, 0.9}[i], 300,
              (const int32_t[]){1, 2, 9, 70, 0}, floats);
    }
}

TEST(simulated_routing_is_the_cpu_s) {
    const weight_format floats = {FLOAT_BF16};
    program code = layers_program(
        50, (layers_case){128, 64, 3, {19, 4, .simulated = ROUTING_STICKY}, floats, floats});
    wanted.code = &code;
    wanted.share = 0.5;
    float *expected = run_tokens(&code, (run_plan){"cpu", .tokens = 50, .chunk = 7});
    for (int offloads = 0; offloads < 2; offloads++) {
        adjust_device = offloads ? offload_experts : NULL;
        float *got = run_tokens(&code, (run_plan){"cuda", {3}, 50, 7});
        assert_near("simulated", got, expected, (size_t)50 * 3 * 128, CARD_ROUNDING);
        free(got);
    }
    free(expected);
    program_free(&code);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_format_is_unpacked),
        cmocka_unit_test(every_format_displaces_and_is_displaced),
        cmocka_unit_test(every_format_is_fetched),
        cmocka_unit_test(every_kind_of_router),
        cmocka_unit_test(slots_change_hands_while_decoding),
        cmocka_unit_test(simulated_routing_is_the_cpu_s),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, hold_card, free_card);
}
