/* As much of cmocka as the kernels' tests use, for WebAssembly. The first failure ends the run. */
#pragma once

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

struct CMUnitTest {
    const char *name;
    void (*run)(void **state);
};

#define cmocka_unit_test(function) \
    { #function, function }
#define fail_msg(...) (fprintf(stderr, __VA_ARGS__), abort())
#define assert_true(claim) ((claim) ? (void)0 : fail_msg("%s:%d: %s", __FILE__, __LINE__, #claim))
#define assert_non_null(pointer) assert_true((pointer) != NULL)
#define assert_int_equal(a, b) assert_true((a) == (b))

/* `main` returns how many tests have passed. */
#define main run_tests
#define cmocka_run_group_tests(tests, setup, teardown) \
    run_each(tests, sizeof(tests) / sizeof *(tests))

static inline int run_each(const struct CMUnitTest *tests, int count) {
    for (int i = 0; i < count; i++) {
        fprintf(stderr, "%s\n", tests[i].name);
        tests[i].run(NULL);
    }
    return count;
}

/* A thread pool's tasks are all done even if none of its threads ever runs. */
int pthread_refuse(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                   void *argument) {
    (void)thread, (void)attributes, (void)run, (void)argument;
    return 0;
}
