/* The quantizer's linear algebra, against sums in double precision. */
#include "base/hash.h"
#include "base/memory.h"
#include "quantize/algebra.h"
#include "unit.h"

#include <math.h>

static float *draw(size_t count, uint64_t seed) {
    float *values = mem_array(count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = (float)(hash_add(seed, i) % 2001) / 1000 - 1;
    return values;
}

static double sum_of_products(operand left, operand right, size_t i, size_t j, size_t depth) {
    double sum = 0;
    for (size_t k = 0; k < depth; k++)
        sum += (double)left.data[i * left.down + k * left.across] *
               right.data[k * right.down + j * right.across];
    return sum;
}

static void check_matmul(const algebra *tools, size_t rows, size_t columns, size_t depth,
                         bool flip) {
    float *left = draw(rows * depth, 1), *right = draw(depth * columns, 2);
    float *sums = draw(rows * (columns + 1), 3), *before = draw(rows * (columns + 1), 3);
    gemm job = {sums,
                columns + 1,
                flip ? transposed(left, rows) : by_rows(left, depth),
                flip ? by_rows(right, columns) : transposed(right, depth),
                rows,
                columns,
                depth,
                -0.5f};
    algebra_add(tools, job);
    for (size_t i = 0; i < rows; i++)
        for (size_t j = 0, at = i * job.stride; j <= columns; j++, at++) {
            double added = j < columns ? sum_of_products(job.left, job.right, i, j, depth) : 0;
            assert_true(fabs(sums[at] - before[at] + added / 2) < 1e-4);
        }
    free(left);
    free(right);
    free(sums);
    free(before);
}

TEST(matmuls_of_any_size_on_every_kernel_table) {
    algebra tools;
    assert_true(algebra_open(&tools, 3, NULL));
    for (int32_t i = 0; (tools.kernels = cpu_kernels_available(i)); i++) {
        check_matmul(&tools, 1, 1, 1, false);
        check_matmul(&tools, 247, 19, 300, true);
        check_matmul(&tools, 7, 290, 64, false);
        check_matmul(&tools, 5, 5, 0, true);
    }
    algebra_close(&tools);
}

TEST(matmuls_that_are_laid_out_in_parts) {
    algebra tools;
    assert_true(algebra_open(&tools, 2, NULL));
    check_matmul(&tools, 3900, 3, 5, true);
    check_matmul(&tools, 3, 4200, 5, false);
    algebra_close(&tools);
}

static bool count_and_refuse(void *user, const char *stage, double share_done) {
    assert_string_equal(stage, "Testing");
    assert_true(share_done == 0.25);
    return ++*(int *)user < 2;
}

TEST(a_refusal_stops_a_matmul_and_is_final) {
    int calls = 0;
    relay caller = {{count_and_refuse, &calls}};
    algebra tools;
    assert_true(algebra_open(&tools, 1, NULL));
    tools.progress = relay_reporter(&caller);
    assert_true(report(tools.progress, "Testing", 1, 4, NULL));
    caller.seconds -= 1;
    float one = 1, sum = 0;
    algebra_add(&tools, (gemm){&sum, 1, by_rows(&one, 1), by_rows(&one, 1), 1, 1, 1, 1});
    ingle_error error = {0};
    assert_false(report(tools.progress, "Later", 2, 4, &error));
    assert_true(sum == 0 && calls == 2 && error.status == INGLE_ERROR_CANCELLED);
    algebra_close(&tools);
}

TEST(a_factor_gives_back_its_matrix) {
    const size_t size = 150, rows = 190, depth = 200;
    float *inputs = draw(rows * depth, 4), *matrix = mem_array(rows * size, sizeof *matrix);
    operand left = by_rows(inputs, depth), right = transposed(inputs, depth);
    algebra tools;
    assert_true(algebra_open(&tools, 2, NULL));
    algebra_add(&tools, (gemm){matrix, size, left, right, rows, size, depth, 1});
    algebra_factor(&tools, matrix, rows, size);
    for (size_t i = 0; i < rows; i++)
        for (size_t j = 0; j < MIN(i + 1, size); j++) {
            double got =
                sum_of_products(by_rows(matrix, size), transposed(matrix, size), i, j, j + 1);
            assert_true(fabs(got - sum_of_products(left, right, i, j, depth)) < 1e-3);
        }
    algebra_close(&tools);
    free(inputs);
    free(matrix);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(matmuls_of_any_size_on_every_kernel_table),
        cmocka_unit_test(matmuls_that_are_laid_out_in_parts),
        cmocka_unit_test(a_refusal_stops_a_matmul_and_is_final),
        cmocka_unit_test(a_factor_gives_back_its_matrix),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
