/* Requests and cursors over a fake model, whose steps a test can hold still or make fail. */
#include "engine/cursor.h"
#include "rig.h"

static client first, second;

/* ---- One thing at a time --------------------------------------------------------------------- */

TEST(cancelling_stops_the_work_within_a_step) {
    /* The prompt takes four steps, so these are a cancellation in prefill and one in decode. */
    for (int32_t steps = 1; steps <= 6; steps += 5) {
        step_limits limits = roomy;
        limits.sequences = 1;
        rig *self = rig_new(limits, 0);
        ask(self, &first, 4 * roomy.tokens, 0, -1);
        ask(self, &second, 10, 1, -1);
        allow(self, steps);
        assert_int_equal(stats_of(self).waiting, 1);
        assert_false(ingle_request_next(second.request, 2, &second.last));
        ingle_request_cancel(second.request);
        ingle_request_cancel(first.request);
        allow(self, UNLIMITED);
        expect_finish(&first, INGLE_FINISH_CANCELLED, MAX(0, steps + 1 - 3));
        expect_finish(&second, INGLE_FINISH_CANCELLED, 0);
        assert_in_range(stats_of(self).steps, steps + 1, steps + 1 + rig_overlaps);
        rig_free(self);
    }
}

static void count_call(void *calls) {
    ++*(_Atomic int *)calls;
}

TEST(freeing_in_mid_step_neither_waits_nor_notifies) {
    rig *self = rig_new(roomy, 0);
    _Atomic int calls = 0;
    write_prompt(&first, 10, 0);
    submit(self, &first,
           (ingle_request_options){.max_tokens = -1, .notify = count_call, .user = &calls}, NULL);
    allow(self, 3);
    ingle_request_free(first.request);
    rig_free(self);
    assert_int_equal(calls, 3);
}

TEST(a_slow_reader_pauses_and_holds_up_no_one) {
    rig *self = rig_new(roomy, UNLIMITED);
    ask(self, &first, 10, 0, INGLE_MAX_UNREAD_EVENTS + 100);
    wait_until_idle(self);
    while (stats_of(self).steps < INGLE_MAX_UNREAD_EVENTS + (uint64_t)rig_overlaps)
        nap(1);
    assert_int_equal(stats_of(self).generated_tokens, INGLE_MAX_UNREAD_EVENTS + rig_overlaps);
    ask(self, &second, CONTEXT - 5, 1, -1);
    expect_finish(&second, INGLE_FINISH_LENGTH, 5);
    assert_int_equal(stats_of(self).preemptions, 1);
    expect_finish(&first, INGLE_FINISH_LENGTH, INGLE_MAX_UNREAD_EVENTS + 100);
    rig_free(self);
}

TEST(an_idle_engine_uses_no_processor_time) {
    rig *self = rig_new(roomy, UNLIMITED);
    ask(self, &first, 10, 0, 5);
    expect_finish(&first, INGLE_FINISH_LENGTH, 5);
    cursor *paused = cursor_new(self->core, 0, NULL);
    clock_t before = clock();
    nap(200);
    assert_true(clock() - before < CLOCKS_PER_SEC / 50);
    cursor_free(paused);
    rig_free(self);
}

TEST(a_full_context_goes_on_behind_a_shorter_prompt) {
    step_limits limits = roomy;
    limits.context = 100;
    rig *self = rig_new(limits, UNLIMITED);
    write_prompt(&first, 90, 0);
    submit(self, &first, (ingle_request_options){.max_tokens = 25, .pause_when_full = true}, NULL);
    read_events(&first);
    assert_int_equal(first.last.kind, INGLE_EVENT_WINDOW_FULL);
    ingle_error error;
    assert_false(request_continue(first.request, &(ingle_prompt){first.tokens, 90}, &error));
    assert_int_equal(error.status, INGLE_ERROR_CONTEXT);

    memmove(first.tokens, first.tokens + 50, 50 * sizeof *first.tokens);
    first.count = 50;
    ingle_prompt shorter = {first.tokens, 40};
    assert_true(request_continue(first.request, &shorter, NULL));
    assert_false(request_continue(first.request, &shorter, &error));
    assert_int_equal(error.status, INGLE_ERROR_ARGUMENT);
    read_events(&first);
    assert_int_equal(first.last.usage.generated_tokens, 25);
    assert_int_equal(first.count, 40 + 25);
    ingle_request_free(first.request);
    rig_free(self);
}

TEST(a_device_failure_reaches_everyone_and_stays) {
    rig *self = rig_new(roomy, 0);
    cursor *reader = cursor_new(self->core, 0, NULL);
    ask(self, &first, 10, 0, -1);
    allow(self, 2);
    ask(self, &second, 10, 1, -1);
    self->is_broken = true;
    allow(self, UNLIMITED);
    read_events(&second);
    assert_contains(second.last.error->message, "unplugged");
    ingle_request_free(second.request);
    expect_finish(&first, INGLE_FINISH_ERROR, 2);
    assert_false(stats_of(self).healthy);
    ingle_error refusal, failure;
    assert_false(submit(self, &first, (ingle_request_options){0}, &refusal));
    assert_false(cursor_read(reader, first.tokens, 1, &(float){0}, &failure));
    assert_true(refusal.status == INGLE_ERROR_DEVICE && failure.status == INGLE_ERROR_DEVICE);
    cursor_free(reader);
    rig_free(self);
}

TEST(logits_that_are_not_finite_fail_their_request_alone) {
    rig *self = rig_new(roomy, UNLIMITED);
    self->gives_nan = true;
    ask(self, &first, 10, 0, 5);
    expect_finish(&first, INGLE_FINISH_ERROR, 0);
    self->gives_nan = false;
    ask(self, &first, 10, 0, 5);
    expect_finish(&first, INGLE_FINISH_LENGTH, 5);
    rig_free(self);
}

TEST(running_out_of_memory_anywhere_fails_the_request_alone) {
    rig *self = rig_new(roomy, UNLIMITED);
    long count = 0;
    for (bool failed = true; failed; count++) {
        ingle_error error = {0};
        write_prompt(&first, 20, 0);
        mem_fail_after(count);
        if (submit(self, &first, (ingle_request_options){.max_tokens = 30, .prompt_logprobs = true},
                   &error)) {
            read_events(&first);
            error = first.last.error ? *first.last.error : error;
        }
        ingle_request_free(first.request);
        failed = mem_fail_after(-1);
        bool is_spared = rig_overlaps && first.count == 50; /* it only could not plan ahead */
        assert_true(error.status == (failed ? INGLE_ERROR_MEMORY : INGLE_OK) ||
                    (is_spared && error.status == INGLE_OK));
    }
    assert_true(count > 50 && first.count == 50);
    rig_free(self);
}

/* ---- Everything at once ---------------------------------------------------------------------- */

enum { THREADS = 16, ROUNDS = 60, CROWDED_CONTEXT = 200 };

typedef struct worker {
    rig *shared;
    pthread_t thread;
    uint64_t random;
    client who;
    int32_t faults, completed;
} worker;

static void *cancel_elsewhere(void *request) {
    ingle_request_cancel(request);
    return NULL;
}

static bool stream(worker *self) {
    client *who = &self->who;
    int32_t prompt = who->count, fate = random_below(&self->random, 6);
    ingle_request_options options = {.max_tokens = random_below(&self->random, 100),
                                     .prompt_logprobs = random_below(&self->random, 4) == 0};
    if (!submit(self->shared, who, options, NULL))
        return false;
    bool is_open = true;
    for (int32_t left = random_below(&self->random, 20); is_open && left > 0; left--)
        is_open = read_event(who, left % 2);
    pthread_t other;
    bool cancels = fate == 0 && pthread_create(&other, NULL, cancel_elsewhere, who->request) == 0;
    while (is_open && fate != 1)
        is_open = read_event(who, -1);
    if (cancels)
        pthread_join(other, NULL);
    ingle_request_free(who->request);
    if (fate <= 1)
        return !who->is_wrong;
    self->completed++;
    return !who->is_wrong && who->count == MIN(prompt + options.max_tokens, CROWDED_CONTEXT) &&
           who->scored == (options.prompt_logprobs ? prompt - 1 : 0);
}

static bool embed(worker *self) {
    client *who = &self->who;
    if (!submit(self->shared, who, (ingle_request_options){.embed = true}, NULL))
        return false;
    float sum = 0;
    for (int32_t count = 1; count <= who->count; count++)
        sum += (float)fake_token(fake_expected(who->tokens, count));
    bool ok = !read_event(who, -1) && *who->last.embedding == (float)((double)sum / who->count);
    ingle_request_free(who->request);
    return ok;
}

/* Reads on, or goes back and takes another way. */
static bool wander(worker *self) {
    client *who = &self->who;
    cursor *reader = cursor_new(self->shared->core, 0, NULL);
    bool ok = true;
    for (int32_t i = 0; ok && i < 20; i++) {
        float logit;
        ok = cursor_read(reader, who->tokens, who->count, &logit, NULL) &&
             logit == (float)fake_token(fake_expected(who->tokens, who->count));
        if (who->count == CROWDED_CONTEXT || random_below(&self->random, 5) == 0)
            who->count = random_below(&self->random, who->count);
        who->tokens[who->count++] = random_below(&self->random, FAKE_VOCABULARY);
    }
    cursor_free(reader);
    return ok;
}

static void *work(void *argument) {
    worker *self = argument;
    for (int32_t round = 0; round < ROUNDS; round++) {
        int32_t family = random_below(&self->random, 4), kind = random_below(&self->random, 8);
        write_prompt(&self->who, 1 + random_below(&self->random, CROWDED_CONTEXT - 1), family);
        self->who.order = round % 2 ? 95 : 0;
        self->faults += !(kind == 0 ? embed(self) : kind == 1 ? wander(self) : stream(self));
    }
    return NULL;
}

static ingle_stats crowd(step_limits limits, const rig_drafting *drafting) {
    rig *self = rig_start(limits, UNLIMITED, drafting);
    self->rules.pooling.mode = POOLING_MEAN;
    static worker workers[THREADS];
    for (int32_t i = 0; i < THREADS; i++) {
        workers[i] = (worker){self, .random = (uint64_t)i};
        assert_int_equal(pthread_create(&workers[i].thread, NULL, work, &workers[i]), 0);
    }
    for (int32_t i = 0; i < THREADS; i++) {
        stats_of(self);
        pthread_join(workers[i].thread, NULL);
    }
    for (int32_t i = 0; i < THREADS; i++)
        assert_true(workers[i].faults == 0 && workers[i].completed > 0);
    ingle_stats stats = stats_of(self);
    assert_true(stats.preemptions > 0 && stats.cached_tokens > 0);
    assert_int_equal(self->overlapped_steps > 100, rig_overlaps);
    rig_free(self);
    return stats;
}

static void crowd_with_each_source(step_limits limits) {
    assert_int_equal(crowd(limits, NULL).drafted_tokens, 0);
    ingle_stats stats = crowd(limits, &(rig_drafting){.row_cost = 0.02});
    assert_in_range(stats.accepted_tokens, 1000, stats.drafted_tokens - 1000);
    stats = crowd(limits, &(rig_drafting){0.02, .draft_cost = 0.05, .draft_errors = 20,
                                          .draft_context = 150});
    assert_in_range(stats.draft_model_accepted, 1000, stats.draft_model_drafted - 1000);
}

TEST(many_threads_on_a_small_cache_each_get_their_own_tokens) {
    step_limits limits = {64, 8, 12, .context = CROWDED_CONTEXT, .page_size = 16, .pages = 24};
    crowd_with_each_source(limits);
    limits.sliding_window = 20;
    limits.swa_pages = 16;
    limits.state_slots = 16;
    crowd_with_each_source(limits);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        BOTH_WAYS(cancelling_stops_the_work_within_a_step),
        BOTH_WAYS(freeing_in_mid_step_neither_waits_nor_notifies),
        BOTH_WAYS(a_slow_reader_pauses_and_holds_up_no_one),
        cmocka_unit_test(an_idle_engine_uses_no_processor_time),
        BOTH_WAYS(a_full_context_goes_on_behind_a_shorter_prompt),
        BOTH_WAYS(a_device_failure_reaches_everyone_and_stays),
        BOTH_WAYS(logits_that_are_not_finite_fail_their_request_alone),
        BOTH_WAYS(running_out_of_memory_anywhere_fails_the_request_alone),
        BOTH_WAYS(many_threads_on_a_small_cache_each_get_their_own_tokens),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
