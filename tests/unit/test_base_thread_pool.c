/* The thread pool's promises: every task once, one task a thread at a time, results visible
 * afterwards, no waiting for a stalled thread's share, and no work while idle. Run it under TSan
 * too. */
#include "unit.h"

#include "base/memory.h"
#include "base/system.h"
#include "base/thread_pool.h"

#include <sched.h>
#include <stdatomic.h>
#include <time.h>

enum { MAX_TASKS = 300, MAX_THREADS = 9 };
static const double PATIENCE_SECONDS = 30;

typedef struct tally {
    int32_t threads;
    int32_t runs[MAX_TASKS]; /* plain, so that TSan sees any missing order */
    _Atomic bool occupied[MAX_THREADS];
    _Atomic int32_t faults;
    _Atomic int32_t arrived;
    int32_t expected;
} tally;

static void count_task(void *context, int32_t task, int32_t thread) {
    tally *counts = context;
    if (thread < 0 || thread >= counts->threads ||
        atomic_exchange(&counts->occupied[thread], true)) {
        counts->faults++;
        return;
    }
    counts->runs[task]++;
    if (task % 7 == 3)
        sched_yield();
    atomic_store(&counts->occupied[thread], false);
}

static void await_arrivals(tally *counts) {
    double deadline = system_seconds() + PATIENCE_SECONDS;
    while (counts->arrived < counts->expected && system_seconds() < deadline)
        sched_yield();
    counts->faults += counts->arrived < counts->expected;
}

static void meet(void *context, __attribute__((unused)) int32_t task,
                 __attribute__((unused)) int32_t thread) {
    tally *counts = context;
    counts->arrived++;
    await_arrivals(counts);
}

static void stall_in_first(void *context, int32_t task, __attribute__((unused)) int32_t thread) {
    tally *counts = context;
    counts->arrived++;
    if (task == 0)
        await_arrivals(counts);
}

/* Thread 1 stands for a fast core, and the others never finish a task before it is done. */
static void stall_all_but_one(void *context, __attribute__((unused)) int32_t task, int32_t thread) {
    tally *counts = context;
    counts->arrived++;
    if (thread != 1 && !counts->faults)
        await_arrivals(counts);
}

static void sleep_ms(long milliseconds) {
    nanosleep(&(struct timespec){.tv_nsec = milliseconds * 1000000}, NULL);
}

TEST(every_task_runs_once) {
    for (int32_t threads = 1; threads <= MAX_THREADS; threads += threads < 3 ? 1 : 6) {
        thread_pool *workers = thread_pool_new(threads, NULL);
        assert_int_equal(thread_pool_size(workers), threads);
        for (int32_t loop = 0; loop < 600; loop++) {
            int32_t count = loop % 50 == 49 ? MAX_TASKS : loop % 13;
            tally counts = {threads};
            thread_pool_for(workers, count, count_task, &counts);
            assert_int_equal(counts.faults, 0);
            for (int32_t task = 0; task < MAX_TASKS; task++)
                assert_int_equal(counts.runs[task], task < count);
        }
        thread_pool_free(workers);
    }
}

TEST(every_thread_takes_part_even_after_sleeping) {
    thread_pool *workers = thread_pool_new(4, NULL);
    for (int32_t loop = 0; loop < 3; loop++) {
        tally counts = {.expected = 4};
        thread_pool_for(workers, 4, meet, &counts);
        assert_int_equal(counts.faults, 0);
        sleep_ms(20);
    }
    thread_pool_free(workers);
}

TEST(others_finish_the_share_of_a_stalled_thread) {
    thread_pool *workers = thread_pool_new(3, NULL);
    tally counts = {.expected = 60};
    thread_pool_for(workers, 60, stall_in_first, &counts);
    assert_int_equal(counts.faults, 0);
    thread_pool_free(workers);
}

TEST(one_fast_worker_reaches_every_share) {
    for (int32_t threads = 9; threads <= 24; threads += 15) {
        thread_pool *workers = thread_pool_new(threads, NULL);
        tally counts = {.expected = 30 * threads};
        thread_pool_for(workers, counts.expected, stall_all_but_one, &counts);
        assert_int_equal(counts.faults, 0);
        thread_pool_free(workers);
    }
}

TEST(an_idle_pool_sleeps) {
    thread_pool *workers = thread_pool_new(3, NULL);
    thread_pool_for(workers, 30, count_task, &(tally){3});
    sleep_ms(100);
    clock_t before = clock();
    sleep_ms(200);
    assert_true(clock() - before < CLOCKS_PER_SEC / 50);
    thread_pool_free(workers);
}

TEST(bad_sizes_and_a_lack_of_memory_are_reported) {
    ingle_error error;
    assert_null(thread_pool_new(-1, &error));
    assert_contains(error.message, "from 1 to 1024, not -1");
    assert_null(thread_pool_new(THREAD_POOL_MAX_THREADS + 1, &error));
    assert_int_equal(error.status, INGLE_ERROR_ARGUMENT);
    mem_fail_after(0);
    assert_null(thread_pool_new(2, &error));
    assert_true(mem_fail_after(-1));
    assert_int_equal(error.status, INGLE_ERROR_MEMORY);
    thread_pool_free(NULL);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_runs_once),
        cmocka_unit_test(every_thread_takes_part_even_after_sleeping),
        cmocka_unit_test(others_finish_the_share_of_a_stalled_thread),
        cmocka_unit_test(one_fast_worker_reaches_every_share),
        cmocka_unit_test(an_idle_pool_sleeps),
        cmocka_unit_test(bad_sizes_and_a_lack_of_memory_are_reported),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
