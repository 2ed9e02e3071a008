/* What weights take of a card's memory, which is known without one. */
#include "device.h"

#include "backend/cuda/device.h"
#include "checkpoint/ggml.h"

enum { ROWS = 14336, COLUMNS = 4096, GGML_TYPES = 64 };

/* Over the bytes that the parts take in a GGUF file. */
static double growth(const ggml_layout *first, const ggml_layout *second, op_kind kind,
                     matmul_epilogue epilogue) {
    const ggml_layout *layouts[] = {first, second, first};
    weight matrices[EXPERT_PARTS];
    op_experts experts = {.router = {.count = 4}};
    op_matmul matmul = {.part_count = 2, .epilogue = epilogue};
    double in_file = 0, as_read = 0;
    for (int i = 0; i < (kind == OP_EXPERTS ? EXPERT_PARTS : 2); i++) {
        matrices[i] = (weight){"matrix", ROWS, COLUMNS};
        assert_true(ggml_layout_bind(layouts[i], NULL, NULL, &matrices[i]));
        experts.parts[i].matrix = matmul.parts[i].matrix = &matrices[i];
        in_file += (double)ggml_layout_bytes(layouts[i], (size_t)ROWS * COLUMNS);
        as_read += (double)weight_bytes(&matrices[i]);
    }
    op source = kind == OP_EXPERTS ? (op){kind, .experts = experts} : (op){kind, .matmul = matmul};
    const cuda device = {.code = &(program){&source, 1}};
    return (as_read + (double)cuda_weights_overhead(&device)) / in_file;
}

TEST(any_two_types_keep_their_size_within_a_tenth) {
    for (uint32_t i = 0; i < GGML_TYPES * GGML_TYPES; i++) {
        const ggml_layout *first = ggml_layout_find(i / GGML_TYPES),
                          *second = ggml_layout_find(i % GGML_TYPES);
        if (!first || !second)
            continue;
        const double found[] = {growth(first, second, OP_MATMUL, MATMUL_STORE),
                                growth(first, second, OP_MATMUL, MATMUL_SWIGLU),
                                growth(first, second, OP_EXPERTS, MATMUL_STORE)};
        for (size_t way = 0; way < COUNT_OF(found); way++)
            if (found[way] > 1.1)
                fail_msg("%s with %s grows %.3f times", gguf_type_of(first->type)->name,
                         gguf_type_of(second->type)->name, found[way]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_two_types_keep_their_size_within_a_tenth),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
