/* Speculation over fake models. The steps' times are made up, so every figure here is repeatable,
 * and each client checks its tokens and log-probabilities against the model's definition. */
#include "rig.h"

#include <math.h>

enum { ORDERLY = 100, MAX_CLIENTS = 32 };

static const step_limits wide = {128, MAX_CLIENTS, 128, CONTEXT, 16, CONTEXT / 16};
static const rig_drafting ngram_only = {.row_cost = 0.1};
static const rig_drafting good_model = {.row_cost = 0.1, .draft_cost = 0.1, .draft_errors = 10};
static const rig_drafting *const both_sources[] = {&ngram_only, &good_model};

static client clients[MAX_CLIENTS], *const first = clients;

static void begin(rig *self, client *who, int32_t order, ingle_request_options options) {
    write_prompt(who, 10, (int32_t)(who - clients));
    who->order = order;
    assert_true(submit(self, who, options, NULL));
}

static ingle_request_options up_to(int32_t max_tokens) {
    return (ingle_request_options){.max_tokens = max_tokens};
}

/* ---- Look-up --------------------------------------------------------------------------------- */

TEST(ngram_finds_the_longest_match_and_of_equals_the_latest) {
    static const int32_t text[] = {1, 2, 3, 70, 2, 3, 71, 2, 3, 72, 1, 2, 3, 70, 9};
    static const int32_t sources[] = {0, 0, 0, 0, 2, 3, 0, 5, 6, 0, 1, 2, 3, 4, 0};
    ngram_drafter following = {0};
    for (int32_t count = 1; count <= (int32_t)COUNT_OF(text); count++) {
        ngram_drafter fresh = {0};
        ngram_follow(&fresh, text, count);
        ngram_follow(&following, text, count);
        assert_int_equal(fresh.source, sources[count - 1]);
        assert_int_equal(following.source, fresh.source);
        assert_int_equal(following.length, fresh.length);
        assert_true((ngram_chance(&fresh, 0) > 0) == (fresh.source > 0));
    }
}

TEST(ngram_learns_from_tokens_that_were_never_drafted) {
    int32_t text[400];
    uint64_t random = 0;
    for (size_t i = 0; i < COUNT_OF(text); i++)
        text[i] = i % 5 < 4 ? (int32_t)(i % 5) : 100 + (int32_t)(random_next(&random) >> 40);
    ngram_drafter ngram = {0};
    for (int32_t count = 1; count <= 398; count++)
        ngram_follow(&ngram, text, count);
    assert_true(ngram_chance(&ngram, 0) > 0.9 && ngram_chance(&ngram, 1) < 0.1);
}

/* ---- Answers end where they would have ------------------------------------------------------- */

TEST(every_limit_falls_at_its_own_token) {
    for (size_t source = 0; source < COUNT_OF(both_sources); source++)
        for (int32_t limit = 60; limit < 80; limit++) {
            step_limits limits = wide;
            limits.context = 10 + limit;
            limits.pages = DIV_UP(limits.context, 16);
            rig *self = rig_start(limits, UNLIMITED, both_sources[source]);
            begin(self, first, ORDERLY, up_to(-1));
            expect_finish(first, INGLE_FINISH_LENGTH, limit);
            begin(self, first, ORDERLY, up_to(limit - 5));
            expect_finish(first, INGLE_FINISH_LENGTH, limit - 5);
            ingle_stats stats = stats_of(self);
            assert_true(stats.accepted_tokens > 40);
            assert_int_equal(stats.generated_tokens, stats.steps + stats.accepted_tokens);
            rig_free(self);
        }
}

TEST(an_end_token_among_the_drafts_ends_the_answer) {
    for (int32_t end = 1; end < CYCLE; end++) {
        rig *self = rig_start(wide, UNLIMITED, &ngram_only);
        self->rules.end_tokens = (token_list){&end, 1};
        *first = (client){.count = 3 * CYCLE + 1, .order = ORDERLY};
        for (int32_t i = 0; i < first->count; i++)
            first->tokens[i] = i % CYCLE;
        submit(self, first, up_to(-1), NULL);
        expect_finish(first, INGLE_FINISH_END, end);
        assert_true(stats_of(self).steps <= 3 + 2 * (uint64_t)rig_overlaps);
        rig_free(self);
    }
}

TEST(a_slow_reader_pauses_in_the_midst_of_drafts) {
    uint64_t cut_short = 0;
    for (client *who = clients; who < clients + 3; who++) {
        rig *self = rig_start(wide, UNLIMITED, &ngram_only);
        begin(self, who, 99, up_to(INGLE_MAX_UNREAD_EVENTS + 100));
        wait_until_idle(self);
        ingle_stats stats = stats_of(self);
        assert_int_equal(stats.generated_tokens, INGLE_MAX_UNREAD_EVENTS);
        assert_int_equal(stats.pages_used, DIV_UP(10 + INGLE_MAX_UNREAD_EVENTS - 1, 16));
        cut_short += stats.steps + stats.accepted_tokens - stats.generated_tokens;
        expect_finish(who, INGLE_FINISH_LENGTH, INGLE_MAX_UNREAD_EVENTS + 100);
        rig_free(self);
    }
    assert_true(cut_short > 0);
}

TEST(drafting_goes_on_behind_a_shorter_prompt) {
    for (size_t source = 0; source < COUNT_OF(both_sources); source++) {
        step_limits limits = wide;
        limits.context = 300;
        rig *self = rig_start(limits, UNLIMITED, both_sources[source]);
        write_prompt(first, 200, 0);
        first->order = source == 0 ? ORDERLY : 0;
        submit(self, first, (ingle_request_options){.max_tokens = 250, .pause_when_full = true},
               NULL);
        read_events(first);
        assert_int_equal(first->count, 300);
        uint64_t steps = stats_of(self).steps;
        memmove(first->tokens, first->tokens + 190, 110 * sizeof *first->tokens);
        first->count = 110;
        assert_true(request_continue(first->request, &(ingle_prompt){first->tokens, 10}, NULL));
        read_events(first);
        assert_int_equal(first->count, 10 + 250);
        assert_true(stats_of(self).steps - steps < 150 / 3);
        ingle_request_free(first->request);
        rig_free(self);
    }
}

TEST(only_tokens_that_were_given_stay_in_the_prefix_cache) {
    for (size_t source = 0; source < COUNT_OF(both_sources); source++) {
        rig *self = rig_start(wide, UNLIMITED, both_sources[source]);
        begin(self, first, 90, up_to(500));
        expect_finish(first, INGLE_FINISH_LENGTH, 500);
        ingle_stats stats = stats_of(self);
        assert_in_range(stats.accepted_tokens, 100, stats.drafted_tokens - 100);
        assert_int_equal(stats.pages_cached, 509 / 16);
        submit(self, first, up_to(50), NULL);
        expect_finish(first, INGLE_FINISH_LENGTH, 50);
        assert_int_equal(first->last.usage.cached_tokens, 509 / 16 * 16);
        rig_free(self);
    }
}

/* Some of these steps are the draft model's. */
TEST(a_request_can_be_cancelled_or_freed_during_any_step) {
    for (int32_t steps = 0; steps < 24; steps++) {
        rig *self = rig_start(wide, 0, &good_model);
        begin(self, first, 0, up_to(-1));
        allow(self, steps / 2);
        uint64_t before = stats_of(self).steps;
        if (steps % 2) {
            ingle_request_cancel(first->request);
            allow(self, UNLIMITED);
            read_events(first);
            assert_int_equal(first->last.finish, INGLE_FINISH_CANCELLED);
        }
        ingle_request_free(first->request);
        allow(self, UNLIMITED);
        wait_until_idle(self);
        assert_int_equal(stats_of(self).steps, before + 1);
        rig_free(self);
    }
}

/* ---- Faults ---------------------------------------------------------------------------------- */

TEST(a_draft_model_is_left_out_where_it_cannot_work) {
    for (int32_t fault = 0; fault < 3; fault++) {
        rig_drafting drafting = good_model;
        drafting.draft_vocab_size = FAKE_VOCABULARY - 20;
        rig *self = rig_start(wide, UNLIMITED, &drafting);
        self->draft_gives_nan = fault == 0;
        ingle_request_options options = up_to(1000);
        options.sampling.logit_bias = &(ingle_token_value){FAKE_VOCABULARY - 1, 1};
        options.sampling.logit_bias_count = fault == 1;
        begin(self, first, 0, options);
        expect_finish(first, INGLE_FINISH_LENGTH, 1000);
        if (fault < 2)
            assert_int_equal(self->draft_steps, fault == 0);
        else /* until the answer has a token that it lacks */
            assert_in_range(self->draft_steps, 1, 500);
        rig_free(self);
    }
}

TEST(a_failure_of_the_draft_models_device_stops_the_engine) {
    rig *self = rig_start(wide, UNLIMITED, &good_model);
    self->draft_is_broken = true;
    begin(self, first, 0, up_to(50));
    read_events(first);
    assert_contains(first->last.error->message, "draft unplugged");
    assert_false(stats_of(self).healthy);
    ingle_request_free(first->request);
    rig_free(self);
}

TEST(running_out_of_memory_costs_a_draft_or_the_request) {
    int32_t survived = 0;
    bool failed = true;
    for (long count = 0; failed; count++) {
        rig *self = rig_start(wide, UNLIMITED, &good_model);
        ingle_error error = {0};
        write_prompt(first, 10, 0);
        mem_fail_after(count);
        if (submit(self, first, up_to(70), &error)) {
            read_events(first);
            error = first->last.error ? *first->last.error : error;
        }
        ingle_request_free(first->request);
        failed = mem_fail_after(-1);
        assert_true(error.status == INGLE_OK ? first->count == 80
                                             : error.status == INGLE_ERROR_MEMORY);
        survived += failed && error.status == INGLE_OK;
        rig_free(self);
    }
    assert_true(survived > 0);
}

/* ---- Drafting where it pays, and nowhere else ------------------------------------------------ */

typedef struct outcome {
    double speed;  /* as a multiple of plain decoding's */
    double drafts; /* for each token */
    forecast_costs costs;
    double overlapped; /* of the steps */
} outcome;

static outcome race(rig_drafting drafting, int32_t count, int32_t order) {
    step_limits limits = wide;
    limits.pages = 64 * MAX_CLIENTS;
    outcome result = {0};
    for (int32_t speculates = 0; speculates < 2; speculates++) {
        rig *self = rig_start(limits, 0, speculates ? &drafting : NULL);
        self->drafting = drafting;
        for (int32_t i = 0; i < count; i++) {
            begin(self, &clients[i], order, up_to(1000));
            allow(self, 0);
        }
        allow(self, UNLIMITED);
        for (int32_t i = 0; i < count; i++)
            expect_finish(&clients[i], INGLE_FINISH_LENGTH, 1000);
        result = (outcome){speculates ? result.speed / rig_time : rig_time,
                           (double)stats_of(self).drafted_tokens / 1000 / count,
                           self->core->drafting.costs,
                           self->overlapped_steps / (double)stats_of(self).steps};
        rig_free(self);
    }
    return result;
}

TEST(ngram_gains_on_orderly_text_and_never_loses_much) {
    assert_true(race(ngram_only, 1, ORDERLY).speed > 5);
    assert_true(race(ngram_only, 1, 90).speed > 1.7);
    assert_true(race(ngram_only, 4, 97).speed > 1.4);
    assert_true(race(ngram_only, 1, 0).drafts < 0.01);
    for (int32_t order = 0; order <= 100; order += 20)
        for (int32_t cost = 1; cost <= 10; cost += 3)
            assert_true(race((rig_drafting){cost / 10.0, .jitter = 0.2}, 1, order).speed > 0.97);
}

TEST(the_cost_of_a_row_is_learnt_through_noise) {
    static const double costs[] = {0.02, 0.1, 0.5};
    for (size_t i = 0; i < COUNT_OF(costs); i++) {
        double learnt = race((rig_drafting){costs[i], .jitter = 0.1}, 1, 90).costs.row;
        assert_true(fabs(log(learnt / costs[i])) < log(1.5));
    }
}

TEST(a_full_batch_backs_off_unless_rows_are_cheap) {
    for (size_t source = 0; source < COUNT_OF(both_sources); source++) {
        rig_drafting drafting = *both_sources[source];
        drafting.row_cost = 0.3;
        outcome alone = race(drafting, 1, 80), crowded = race(drafting, MAX_CLIENTS, 80);
        assert_true(alone.drafts > 0.4 && alone.speed > 1.15);
        assert_true(crowded.drafts < 0.05 && crowded.speed > 0.98);
    }
    assert_true(race((rig_drafting){0.005}, MAX_CLIENTS, 90).speed > 1.4);
}

TEST(drafts_stop_the_overlap_only_where_they_pay_for_the_wait) {
    rig_drafting slow_host = {.row_cost = 0.01, .host_cost = 0.5};
    assert_true(race(slow_host, 1, 40).overlapped > 0.95);
    assert_true(race(slow_host, MAX_CLIENTS, 90).overlapped > 0.95);
    assert_true(race((rig_drafting){.row_cost = 0.01}, 1, 40).overlapped < 0.5);
    assert_true(race(slow_host, 1, ORDERLY).speed > 5);
}

TEST(a_step_with_a_prompt_has_no_drafts) {
    rig *self = rig_start(wide, 0, &ngram_only);
    begin(self, first, ORDERLY, up_to(3000));
    allow(self, 50);
    ask(self, &clients[1], 20 * (wide.tokens - 1), 1, 1);
    allow(self, 51);
    ingle_stats before = stats_of(self);
    allow(self, 71);
    assert_true(before.drafted_tokens > 0 &&
                stats_of(self).drafted_tokens == before.drafted_tokens);
    assert_int_equal(stats_of(self).generated_tokens, before.generated_tokens + 20 + 1);
    allow(self, UNLIMITED);
    expect_finish(&clients[1], INGLE_FINISH_LENGTH, 1);
    expect_finish(first, INGLE_FINISH_LENGTH, 3000);
    assert_true(stats_of(self).drafted_tokens > before.drafted_tokens);
    rig_free(self);
}

TEST(a_draft_model_is_dropped_if_it_is_wrong_or_slow) {
    assert_true(race(good_model, 1, 0).speed > 2.2);
    assert_true(race(good_model, 4, 0).speed > 1.4);
    assert_true(race(good_model, 1, ORDERLY).speed > 5);
    outcome wrong = race((rig_drafting){0.1, 0.1, .draft_errors = 100}, 1, 0);
    assert_true(wrong.drafts < 0.1 && wrong.speed > 0.97);
    outcome slow = race((rig_drafting){0.1, .draft_cost = 1.5}, 1, 0);
    assert_true(slow.drafts < 0.05 && slow.speed > 0.97);
}

TEST(drafting_stops_where_the_draft_model_has_doubts) {
    rig_drafting drafting = good_model;
    drafting.draft_has_doubts = true;
    assert_true(race(drafting, 1, 0).speed > 1.2 * race(good_model, 1, 0).speed);
}

TEST(a_draft_model_does_not_read_a_long_prompt_for_a_short_answer) {
    rig *self = rig_start(wide, UNLIMITED, &good_model);
    ask(self, first, 4000, 0, 5);
    expect_finish(first, INGLE_FINISH_LENGTH, 5);
    assert_int_equal(self->draft_steps, 0);
    ask(self, first, 4000, 0, 500);
    expect_finish(first, INGLE_FINISH_LENGTH, 500);
    assert_true(stats_of(self).draft_model_accepted > 250);

    int32_t steps = self->draft_steps; /* it has a prefix cache too */
    uint64_t drafted = stats_of(self).draft_model_drafted;
    ask(self, first, 4000, 0, 500);
    expect_finish(first, INGLE_FINISH_LENGTH, 500);
    assert_int_equal(self->draft_steps - steps, stats_of(self).draft_model_drafted - drafted);
    rig_free(self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ngram_finds_the_longest_match_and_of_equals_the_latest),
        cmocka_unit_test(ngram_learns_from_tokens_that_were_never_drafted),
        BOTH_WAYS(every_limit_falls_at_its_own_token),
        BOTH_WAYS(an_end_token_among_the_drafts_ends_the_answer),
        cmocka_unit_test(a_slow_reader_pauses_in_the_midst_of_drafts),
        BOTH_WAYS(drafting_goes_on_behind_a_shorter_prompt),
        BOTH_WAYS(only_tokens_that_were_given_stay_in_the_prefix_cache),
        cmocka_unit_test(a_request_can_be_cancelled_or_freed_during_any_step),
        BOTH_WAYS(a_draft_model_is_left_out_where_it_cannot_work),
        BOTH_WAYS(a_failure_of_the_draft_models_device_stops_the_engine),
        BOTH_WAYS(running_out_of_memory_costs_a_draft_or_the_request),
        BOTH_WAYS(ngram_gains_on_orderly_text_and_never_loses_much),
        cmocka_unit_test(the_cost_of_a_row_is_learnt_through_noise),
        cmocka_unit_test(a_full_batch_backs_off_unless_rows_are_cheap),
        WITH_OVERLAP(drafts_stop_the_overlap_only_where_they_pay_for_the_wait),
        cmocka_unit_test(a_step_with_a_prompt_has_no_drafts),
        BOTH_WAYS(a_draft_model_is_dropped_if_it_is_wrong_or_slow),
        cmocka_unit_test(drafting_stops_where_the_draft_model_has_doubts),
        cmocka_unit_test(a_draft_model_does_not_read_a_long_prompt_for_a_short_answer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
